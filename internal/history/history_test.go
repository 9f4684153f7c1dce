package history

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

func TestOnlyProofEndsAnEpoch(t *testing.T) {
	var tracker Tracker
	first := tracker.Epoch()
	first.Saw(&pb.ResponseHeader{ClusterId: 1, Revision: 10}, 0)
	first.Saw(&pb.ResponseHeader{ClusterId: 1, Revision: 8}, 0) // a member that lags
	first.Saw(&pb.ResponseHeader{ClusterId: 1, Revision: 9}, 9) // an answer that was overtaken
	first.Saw(&pb.ResponseHeader{Revision: 99}, 0)              // a proxy's own
	require.NoError(t, first.Err())
	assert.EqualValues(t, 10, first.Newest())

	first.Saw(&pb.ResponseHeader{ClusterId: 1, Revision: 9}, 10)
	require.ErrorIs(t, first.Err(), fault.ErrFutureRevision)
	second := tracker.Epoch()
	first.Saw(&pb.ResponseHeader{ClusterId: 1, Revision: 11}, 0) // late, from before the restore
	assert.EqualValues(t, 9, second.Newest())

	second.Saw(&pb.ResponseHeader{ClusterId: 2, Revision: 50}, 9)
	require.ErrorContains(t, second.Err(), "replaced")
}
