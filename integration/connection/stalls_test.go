package connection

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/internal/hidden"
)

func TestMemberIsTakenForAProxyOnlyWhileItsMemberListFails(t *testing.T) {
	t.Parallel()
	var failing atomic.Bool
	s := rig.Open(t, rig.Intercept(etcdtest.New(t).Config(), func(method, _ string, call func() error) error {
		if method == pb.Cluster_MemberList_FullMethodName && failing.Load() {
			return status.Error(codes.DeadlineExceeded, "an interceptor's timeout")
		}
		return call()
	}))
	for _, fails := range []bool{true, false} {
		failing.Store(fails)
		rig.Eventually(t, "a probe has seen it", func() bool {
			_, _ = s.Status(t.Context())
			return hidden.Of(s).Mirror.Cluster.Proxied() == fails
		})
	}
}

func TestHeldWriteThatRequiresALeaderIsToldWhenThereIsNone(t *testing.T) {
	t.Parallel()
	c, _ := rig.StartThree(t)
	client := rig.NewClient(t, c.Config())
	require.NoError(t, rig.Second(client.Put(t.Context(), "k", "")))
	for _, m := range c.Members() {
		m.Isolate()
		defer m.Heal()
	}
	// A probe that etcd has taken in is answered only after etcd's own timeout, of at least 5 seconds.
	var err error
	for ctx := rig.Within(t, 4500*time.Millisecond); ctx.Err() == nil && !errors.Is(err, rpctypes.ErrNoLeader); {
		call, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), 300*time.Millisecond)
		_, err = client.Put(call, "k", "")
		cancel()
	}
	assert.ErrorIs(t, err, rpctypes.ErrNoLeader)
}
