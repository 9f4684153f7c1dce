package integration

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
	"github.com/modrev-kv/modrev/store"
)

// The tests of deadlines do not run in parallel, so that they have the machine.

func healthy(t *testing.T, s *store.Store) (n int) {
	t.Helper()
	status, err := s.Status(t.Context())
	require.NoError(t, err)
	for _, m := range status.Members {
		if m.Healthy {
			n++
		}
	}
	return n
}

// startThree returns a cluster that its first member leads, and a Store that knows it.
func startThree(t *testing.T, opts ...store.Option) (*etcdtest.Cluster, *store.Store) {
	t.Helper()
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[0]))
	s := open(t, c.Config(), opts...)
	eventually(t, "all are healthy", func() bool { return healthy(t, s) == 3 })
	return c, s
}

// load repeats call, with 2 s deadlines, for d. It returns the errors of the
// calls that ended after grace.
func load(t *testing.T, d, grace time.Duration, call func(ctx context.Context, worker int) error) error {
	t.Helper()
	began := time.Now()
	errs := make([]error, 6)
	concurrently(len(errs), func(worker int) {
		for time.Since(began) < d && errs[worker] == nil {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
			if err := call(ctx, worker); time.Since(began) >= grace {
				errs[worker] = err
			}
			cancel()
		}
	})
	return errors.Join(errs...)
}

func reads(s *store.Store) func(context.Context, int) error {
	return func(ctx context.Context, worker int) error {
		if worker%2 == 0 {
			return second(s.Get(ctx, "k", store.GetOptions{}))
		}
		return second(s.List(ctx, "k", store.ListOptions{}))
	}
}

func TestFrozenFollowerFailsNoReadAndIsReadmitted(t *testing.T) {
	slow(t)
	c, s := startThree(t)
	fill(t, c, numbered("k", 300), 1) // enough for a List to stream
	c.Members()[1].Freeze()
	require.NoError(t, load(t, 3*time.Second, 0, reads(s)))
	assert.Equal(t, 2, healthy(t, s))
	c.Members()[1].Heal()
	eventually(t, "it is readmitted", func() bool { return healthy(t, s) == 3 })
}

func TestReadsLeaveAFrozenLinkOrAnIsolatedMember(t *testing.T) {
	slow(t)
	c, s := startThree(t)
	c.Members()[0].Link().Freeze()
	c.Members()[1].Isolate()
	require.NoError(t, load(t, 3*time.Second, 0, reads(s)))
}

func TestNothingFailsFiveSecondsAfterTheLeaderFroze(t *testing.T) {
	slow(t)
	c, s := startThree(t)
	c.Members()[0].Freeze()
	require.NoError(t, load(t, 7*time.Second, 5*time.Second, func(ctx context.Context, worker int) error {
		if worker%2 == 0 {
			return second(s.Get(ctx, "k", store.GetOptions{}))
		}
		return second(s.Update(ctx, fmt.Sprint(worker), increment, store.UpdateOptions{}))
	}))
}

func TestWriteToADeadLeaderIsNotWaitedOut(t *testing.T) {
	slow(t)
	c, _ := startThree(t)
	cfg := c.Config()
	cfg.Endpoints = cfg.Endpoints[1:] // so that it is forwarded
	s := open(t, cfg)
	revision := set(t, s, "k", "1")
	c.Members()[0].Stop()
	var put store.PutResponse
	var flowed time.Time
	writing := background(func() (err error) {
		put, err = s.OptimisticPut(t.Context(), "k", nil, revision, store.PutOptions{})
		flowed = time.Now()
		return err
	})
	require.NoError(t, second(c.Leader(t.Context())))
	elected := time.Now()
	require.NoError(t, receive(t, writing))
	assert.True(t, put.Succeeded)
	assert.Less(t, flowed.Sub(elected), time.Second)
	t.Logf("the write ended %v after the election", flowed.Sub(elected))
}

func TestWriteOutlastsALostQuorum(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		t.Parallel()
		c, s := startThree(t, opt)
		revision := set(t, s, "k", "1")
		c.Members()[1].Stop()
		c.Members()[2].Stop()
		writing := background(func() error {
			return second(s.OptimisticPut(within(t, 30*time.Second), "k", []byte("2"), revision, store.PutOptions{}))
		})
		eventually(t, "the leader has stepped down", func() bool {
			status, _ := s.Status(t.Context())
			return status.Members[0].Role == store.RoleFollower
		})
		require.NoError(t, c.Members()[1].Restart())
		if err := receive(t, writing); receipts || !errors.Is(err, store.ErrOutcomeUnknown) {
			require.NoError(t, err)
		}
		assert.EqualValues(t, 2, get(t, s, "k").Version)
	})
}

// intercept lets around see each unary call, and make it or not.
func intercept(cfg clientv3.Config, around func(method, target string, call func() error) error) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return around(method, cc.Target(), func() error { return next(ctx, method, request, reply, cc, opts...) })
		}))
	return cfg
}

func address(m *etcdtest.Member) string { return strings.TrimPrefix(m.Link().Endpoint(), "http://") }

func TestWritesFollowTheLeader(t *testing.T) {
	c, _ := start(t, etcdtest.WithMembers(3))
	var target atomic.Value
	s := open(t, intercept(c.Config(), func(method, to string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName {
			target.Store(to)
		}
		return call()
	}))
	for _, m := range c.Members() {
		require.NoError(t, c.MoveLeader(t.Context(), m))
		streak := 0
		eventually(t, "writes go to the leader", func() bool {
			_, _ = s.Update(t.Context(), "k", increment, store.UpdateOptions{})
			if streak++; !strings.HasSuffix(fmt.Sprint(target.Load()), address(m)) {
				streak = 0
			}
			return streak == 10
		})
	}
}

func TestOtherMembersAreDialledOnlyWhenAsked(t *testing.T) {
	c, _ := start(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[1]))
	var dialled sync.Map
	cfg := c.Config()
	cfg.Endpoints = cfg.Endpoints[:1]
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		dialled.Store(address, true)
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	})}
	set(t, open(t, cfg), "k", "v")
	for to := range dialled.Range {
		assert.Equal(t, address(c.Members()[0]), to)
	}

	cfg.AutoSyncInterval = 50 * time.Millisecond
	s := open(t, cfg)
	eventually(t, "the others are found", func() bool { return healthy(t, s) == 3 })
	c.Members()[0].Stop()
	assert.NotNil(t, get(t, s, "k"))
}

func TestLoadBalancerIsRedialledPastAFrozenMember(t *testing.T) {
	slow(t)
	c, _ := start(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[2]))
	var connections atomic.Int64
	cfg := c.Config()
	cfg.Endpoints = cfg.Endpoints[:1]
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", address(c.Members()[(connections.Add(1)-1)%3]))
	})}
	s := open(t, cfg)
	w := watchInBackground(t, s, "k", store.WatchOptions{})
	set(t, s, "k", "1")
	w.next(t)
	c.Members()[0].Freeze()
	written := set(t, s, "k", "2")
	assert.Equal(t, written, w.next(t).Revision)
}

func TestSlownessGetsPatience(t *testing.T) {
	c, _ := start(t, etcdtest.WithMembers(3))
	var attempts atomic.Int64
	var slow atomic.Bool
	s := open(t, intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName {
			attempts.Add(1)
		}
		if slow.Load() {
			<-within(t, 1200*time.Millisecond).Done()
		}
		return call()
	}))
	slow.Store(true)
	for _, key := range numbered("k", 3) {
		require.NoError(t, second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{})))
	}
	assert.EqualValues(t, 3, attempts.Load())
}

func TestRemovedLeaderFailsNoWrite(t *testing.T) {
	c, _ := start(t)
	var attempts atomic.Int64
	s := open(t, intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName && attempts.Add(1) == 1 {
			return status.Error(codes.Unknown, "raft: stopped") // what it says as it goes
		}
		return call()
	}), store.WithReceipts(receiptPrefix))
	put, err := s.OptimisticPut(t.Context(), "k", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	assert.True(t, put.Succeeded)
}

func TestStrangersAmongTheEndpointsGetNoCalls(t *testing.T) {
	c, _ := start(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	notEtcd := grpc.NewServer()
	go func() { _ = notEtcd.Serve(listener) }()
	defer notEtcd.Stop()
	_, cfg := ownLink(t, c)
	cfg.Endpoints = append(cfg.Endpoints, c.Config().Endpoints[0], listener.Addr().String(), etcdtest.New(t).Config().Endpoints[0])
	s := open(t, cfg)
	eventually(t, "the strangers are known", func() bool {
		status, _ := s.Status(t.Context())
		return !status.Members[2].Healthy && strings.Contains(fmt.Sprint(status.Members[3].Err), "other endpoints are not")
	})
	set(t, s, "k", "v")
	for range 8 {
		assert.Equal(t, 1, count(t, s, "k"))
	}

	_, err = store.Open(within(t, time.Second), clientv3.Config{Endpoints: cfg.Endpoints[2:3]})
	require.ErrorContains(t, err, "not etcd")
}
