package conn

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/testkit/model"
)

func TestPatienceYieldsToADeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fail := func() error { return fault.Unavailable("down") }
		began := time.Now()
		require.ErrorContains(t, Bounded.Do(t.Context(), fail), "gave up after 30s: etcd unavailable: down")
		assert.InDelta(t, 30, time.Since(began).Seconds(), 0.25)

		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err := Bounded.Do(ctx, fail)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, fault.ErrUnavailable)
	})
}

func TestUnboundedOutlastsAnyOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		require.NoError(t, Unbounded.Do(t.Context(), func() error {
			if time.Since(began) < 10*time.Minute {
				return fault.Unavailable("down")
			}
			return nil
		}))
		assert.InDelta(t, 600, time.Since(began).Seconds(), 0.25)
	})
}

// inTurn returns an attempt that fails with each of errs, and then succeeds.
func inTurn(errs ...error) func() error {
	return func() (err error) {
		if len(errs) > 0 {
			err, errs = errs[0], errs[1:]
		}
		return err
	}
}

func TestWhatIsSentAgain(t *testing.T) {
	read, put := rpc.RangeOp(&pb.RangeRequest{}), rpc.PutOp(&pb.PutRequest{})
	lost, refused, final := rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCPermissionDenied
	for i, tc := range []struct {
		request proto.Message
		errs    []error
		want    error
		unknown bool
	}{
		{&pb.TxnRequest{Success: []*pb.RequestOp{read}}, []error{lost, final}, fault.ErrPermission, false},
		{&pb.TxnRequest{Failure: []*pb.RequestOp{rpc.TxnOp(&pb.TxnRequest{Success: []*pb.RequestOp{put}})}}, []error{lost}, fault.ErrUnavailable, true},
		{&pb.PutRequest{}, []error{refused, final}, fault.ErrPermission, false},
		{&pb.LeaseRevokeRequest{}, []error{lost, refused, final}, fault.ErrPermission, true},
	} {
		attempt := inTurn(tc.errs...)
		cc := Retrying{model.Conn(func(context.Context, proto.Message) (proto.Message, error) { return nil, attempt() })}
		err := cc.Invoke(t.Context(), "", tc.request, nil)
		require.ErrorIs(t, err, tc.want, i)
		assert.Equal(t, tc.unknown, errors.Is(err, fault.ErrOutcomeUnknown), i)
	}
}

func TestRereadIsBounded(t *testing.T) {
	compacted := fault.ErrCompacted
	require.NoError(t, Reread(inTurn(compacted, compacted, compacted)))
	require.ErrorIs(t, Reread(inTurn(compacted, compacted, compacted, compacted)), compacted)
}
