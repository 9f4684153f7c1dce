package connection

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestWriteOutlastsALostQuorum(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		t.Parallel()
		c, s := rig.StartThree(t, opt)
		revision := rig.Set(t, s, "k", "1")
		c.Members()[1].Stop()
		c.Members()[2].Stop()
		writing := rig.Background(func() error {
			return rig.Second(s.OptimisticPut(rig.Within(t, 30*time.Second), "k", []byte("2"), revision, store.PutOptions{}))
		})
		rig.Eventually(t, "the leader has stepped down", func() bool {
			status, _ := s.Status(t.Context())
			return status.Members[0].Role == store.RoleFollower
		})
		require.NoError(t, c.Members()[1].Restart())
		if err := rig.Receive(t, writing); receipts || !errors.Is(err, store.ErrOutcomeUnknown) {
			require.NoError(t, err)
		}
		assert.EqualValues(t, 2, rig.Get(t, s, "k").Version)
	})
}

func TestWritesFollowTheLeader(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithMembers(3))
	var target atomic.Value
	s := rig.Open(t, rig.Intercept(c.Config(), func(method, to string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName {
			target.Store(to)
		}
		return call()
	}))
	for _, m := range c.Members() {
		require.NoError(t, c.MoveLeader(t.Context(), m))
		streak := 0
		rig.Eventually(t, "writes go to the leader", func() bool {
			_, _ = s.Update(t.Context(), "k", rig.Increment, store.UpdateOptions{})
			if streak++; !strings.HasSuffix(fmt.Sprint(target.Load()), rig.Address(m)) {
				streak = 0
			}
			return streak == 10
		})
	}
}

func TestOtherMembersAreDialledOnlyWhenAsked(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[1]))
	var dialled sync.Map
	cfg := c.Config()
	cfg.Endpoints = cfg.Endpoints[:1]
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		dialled.Store(address, true)
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	})}
	rig.Set(t, rig.Open(t, cfg), "k", "v")
	for to := range dialled.Range {
		assert.Equal(t, rig.Address(c.Members()[0]), to)
	}

	cfg.AutoSyncInterval = 50 * time.Millisecond
	s := rig.Open(t, cfg)
	rig.Eventually(t, "the others are found", func() bool { return rig.Healthy(t, s) == 3 })
	c.Members()[0].Stop()
	assert.NotNil(t, rig.Get(t, s, "k"))
}

func TestLoadBalancerIsRedialledPastAFrozenMember(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[2]))
	var connections atomic.Int64
	cfg := c.Config()
	cfg.Endpoints = cfg.Endpoints[:1]
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", rig.Address(c.Members()[(connections.Add(1)-1)%3]))
	})}
	s := rig.Open(t, cfg)
	w := rig.WatchInBackground(t, s, "k", store.WatchOptions{})
	rig.Set(t, s, "k", "1")
	w.Next(t)
	c.Members()[0].Freeze()
	written := rig.Set(t, s, "k", "2")
	assert.Equal(t, written, w.Next(t).Revision)
}

func TestSlownessGetsPatience(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithMembers(3))
	var attempts atomic.Int64
	var slow atomic.Bool
	s := rig.Open(t, rig.Intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName {
			attempts.Add(1)
		}
		if slow.Load() {
			<-rig.Within(t, 1200*time.Millisecond).Done()
		}
		return call()
	}))
	slow.Store(true)
	for _, key := range rig.Numbered("k", 3) {
		require.NoError(t, rig.Second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{})))
	}
	assert.EqualValues(t, 3, attempts.Load())
}

func TestRemovedLeaderFailsNoWrite(t *testing.T) {
	c, _ := rig.Start(t)
	var attempts atomic.Int64
	s := rig.Open(t, rig.Intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName && attempts.Add(1) == 1 {
			return status.Error(codes.Unknown, "raft: stopped") // what it says as it goes
		}
		return call()
	}), store.WithReceipts(rig.ReceiptPrefix))
	put, err := s.OptimisticPut(t.Context(), "k", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	assert.True(t, put.Succeeded)
}

func TestStrangersAmongTheEndpointsGetNoCalls(t *testing.T) {
	c, _ := rig.Start(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	notEtcd := grpc.NewServer()
	go func() { _ = notEtcd.Serve(listener) }()
	defer notEtcd.Stop()
	_, cfg := rig.OwnLink(t, c)
	cfg.Endpoints = append(cfg.Endpoints, c.Config().Endpoints[0], listener.Addr().String(), etcdtest.New(t).Config().Endpoints[0])
	s := rig.Open(t, cfg)
	rig.Eventually(t, "the strangers are known", func() bool {
		status, _ := s.Status(t.Context())
		return !status.Members[2].Healthy && strings.Contains(fmt.Sprint(status.Members[3].Err), "other endpoints are not")
	})
	rig.Set(t, s, "k", "v")
	for range 8 {
		assert.Equal(t, 1, rig.Count(t, s, "k"))
	}

	_, err = store.Open(rig.Within(t, time.Second), clientv3.Config{Endpoints: cfg.Endpoints[2:3]})
	require.ErrorContains(t, err, "not etcd")
}
