package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

func TestNoCallReachesAnotherClusterBehindALoadBalancer(t *testing.T) {
	c, direct := start(t)
	stranger := etcdtest.New(t)
	fill(t, c, numbered("/p/", 1500), 1)
	var strays, dials atomic.Int64
	var first atomic.Pointer[net.Conn]
	s := open(t, dialWith(c.Config(), func(ctx context.Context, to string) (net.Conn, error) {
		if dials.Add(1); strays.Add(-1) >= 0 {
			to = address(stranger.Members()[0])
		}
		conn, err := dialTCP(ctx, to)
		first.CompareAndSwap(nil, &conn)
		return conn, err
	}))
	work := func() {
		w := watchInBackground(t, s, "large", store.WatchOptions{})
		for range 10 {
			require.Equal(t, set(t, s, "large", strings.Repeat("v", 100_000)), w.next(t).Revision)
			list, err := s.List(t.Context(), "/p/", store.ListOptions{})
			require.NoError(t, err)
			require.Len(t, list.Kvs, 1500)
		}
	}
	strays.Store(1000)
	work()
	assert.Less(t, dials.Load(), int64(20))

	strays.Store(2) // gRPC would redial this one by itself
	require.NoError(t, (*first.Load()).Close())
	get(t, s, "large")
	work()
	assert.EqualValues(t, 20, get(t, direct, "large").Version)
	assert.Zero(t, count(t, open(t, stranger.Config()), ""))
}

func TestNewWatchNeedsThePermissionThatAnOpenOneHad(t *testing.T) {
	c, root := start(t, etcdtest.WithAuth())
	s, admin := open(t, addUser(t, c, "/app/")), etcdClient(t, c.Config())
	earlier := watchInBackground(t, s, "/app/", store.WatchOptions{})
	revision := set(t, root, "/app/k", "1")
	earlier.next(t)
	require.NoError(t, second(admin.RoleRevokePermission(t.Context(), "app", "/app/", "/app0")))
	require.NoError(t, second(admin.RoleGrantPermission(t.Context(), "app", "/app/", "", clientv3.PermissionType(clientv3.PermRead))))
	for _, after := range []int64{0, revision} {
		_, err := watchInBackground(t, s, "/app/", store.WatchOptions{AfterRevision: after}).until(t, func(store.Changes) bool { return true })
		require.ErrorIs(t, err, store.ErrPermission)
	}
}

func as(ctx context.Context, t *testing.T, c *etcdtest.Cluster, user clientv3.Config) context.Context {
	reply, err := etcdClient(t, c.Config()).Authenticate(ctx, user.Username, user.Password)
	require.NoError(t, err)
	return metadata.AppendToOutgoingContext(ctx, "token", reply.Token)
}

func TestWhatIsSentForACallerHasItsCredentials(t *testing.T) {
	c, _ := start(t, etcdtest.WithAuth())
	root, user := as(t.Context(), t, c, c.Config()), as(t.Context(), t, c, addUser(t, c, "/app/", receiptPrefix))
	s := open(t, clientv3.Config{Endpoints: c.Config().Endpoints}, store.WithReceipts(receiptPrefix))
	for key, ctx := range map[string]context.Context{"/root": root, "/app/k": user} {
		require.NoError(t, second(s.OptimisticPut(ctx, key, nil, 0, store.PutOptions{TTL: time.Hour})))
	}
	m, err := mirror.Open(user, s, "/app/", mirror.Options{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, m.Close()) }()
	put, err := s.OptimisticPut(user, "/app/later", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	require.NoError(t, second(m.Count(within(t, patience), "/app/", mirror.ReadOptions{MinRevision: put.Revision})))

	discovery := resource.NewDiscovery(s, "/discovery/")
	require.NoError(t, discovery.Register(root, resource.Descriptor{Plural: "pods"}))
	require.NoError(t, second(discovery.Resolve(root, "pods")))
	require.ErrorIs(t, second(discovery.Resolve(user, "pods")), store.ErrPermission)
}

func TestGetsShareARequestOnlyWithinTheirScope(t *testing.T) {
	c, _ := start(t)
	cfg := c.Config()
	var requests atomic.Int64
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			requests.Add(1)
			md, _ := metadata.FromOutgoingContext(ctx)
			if txn, ok := request.(*pb.TxnRequest); ok {
				for _, op := range txn.Success {
					assert.Equal(t, []string{string(op.GetRequestRange().Key)}, md.Get("tenant"))
				}
			}
			return next(ctx, method, request, reply, cc, opts...)
		}))
	s := open(t, cfg)
	concurrently(256, func(i int) {
		tenant := fmt.Sprint(i % 2)
		for range 20 {
			assert.NoError(t, getting(s, tenant)(metadata.AppendToOutgoingContext(clientv3.WithRequireLeader(t.Context()), "tenant", tenant)))
		}
	})
	assert.Less(t, requests.Load(), int64(256*20/2))
}

func TestStreamsUseTheOpenConnectionWhenDialsHang(t *testing.T) {
	c, _ := start(t)
	var dialled atomic.Bool
	s := open(t, dialWith(c.Config(), func(ctx context.Context, address string) (net.Conn, error) {
		if dialled.Swap(true) {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return dialTCP(ctx, address)
	}))
	hold, w := acquire(t, s, "a", 4*time.Second), watchInBackground(t, s, "k", store.WatchOptions{})
	revision := set(t, s, "k", "v")
	assert.Equal(t, revision, w.next(t).Revision)
	outlive(t, hold)
}

func TestFollowerThatHasLostRevisionsIsSetAside(t *testing.T) {
	t.Parallel()
	c, direct := startThree(t)
	for range 20 {
		set(t, direct, "/m/k", "")
	}
	var sick atomic.Bool
	cfg := c.Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := next(ctx, method, request, reply, cc, opts...)
			header := reply.(interface{ GetHeader() *pb.ResponseHeader }).GetHeader()
			if sick.Load() && strings.HasSuffix(cc.Target(), address(c.Members()[2])) && header.GetRevision() > 10 {
				header.Revision -= 10
			}
			return err
		}))
	s := open(t, cfg)
	w, m := watchInBackground(t, s, "/m/", store.WatchOptions{}), openMirror(t, s, "")
	revision := set(t, s, "/m/k", "")
	w.next(t)
	sick.Store(true)
	for range 12 {
		list, err := s.List(t.Context(), "/m/", store.ListOptions{})
		require.NoError(t, err)
		require.Equal(t, revision, list.Revision)
	}
	eventually(t, "it is set aside", func() bool { return healthy(t, s) == 2 })
	assert.Equal(t, set(t, s, "/m/k", ""), w.next(t).Revision)
	mirrored(t, m, direct, revision+1)
	sick.Store(false)
	eventually(t, "it is readmitted", func() bool { return healthy(t, s) == 3 })
}

func TestWaitsAndMirrorsGoOnInARestoredClusterWithANewID(t *testing.T) {
	c, _ := start(t)
	restored := etcdtest.New(t)
	afterwards := open(t, restored.Config())
	for range 10 {
		set(t, afterwards, "/m/restored", "")
	}
	compactAll(t, afterwards) // as --bump-revision and --mark-compacted leave it
	var to atomic.Pointer[etcdtest.Member]
	to.Store(c.Members()[0])
	s := open(t, dialWith(c.Config(), func(ctx context.Context, _ string) (net.Conn, error) { return dialTCP(ctx, address(to.Load())) }))
	m, waits := openMirror(t, s, ""), make(chan struct{})
	mirrored(t, m, s, set(t, s, "/m/lost", ""))
	began := sync.OnceFunc(func() { close(waits) })
	waiting := background(func() error {
		return second(s.WaitFor(t.Context(), "/m/restored", func(kv *mvccpb.KeyValue) (bool, error) { began(); return kv != nil, nil }))
	})
	w := watchInBackground(t, s, "/m/", store.WatchOptions{})
	receive(t, w.changes)
	receive(t, waits)
	to.Store(restored.Members()[0])
	c.Members()[0].Stop()

	require.NoError(t, receive(t, waiting))
	mirrored(t, m, afterwards, set(t, afterwards, "/m/new", ""))
	require.ErrorIs(t, second(w.until(t, hasEvents)), store.ErrFutureRevision)
}

func TestListDoesNotMixTwoHistories(t *testing.T) {
	c, s := start(t)
	fill(t, c, numbered("/p/", 3), 1)
	restore := backUp(t, c.Members()[0])
	revision := set(t, s, "/elsewhere", "")
	var err error
	for _, err = range s.Pages(within(t, patience), "/p/", store.ListOptions{Limit: 1, Revision: revision - 1}) {
		if err == nil && revision != 0 {
			restore()
			revision = 0
		}
	}
	require.ErrorIs(t, err, store.ErrFutureRevision)
}

func TestFailoverCostsAMirrorNoList(t *testing.T) {
	t.Parallel()
	c, _ := startThree(t)
	const keys, size = 500, 2000
	fill(t, c, numbered("/m/", keys), size)
	cfg, received := countBytes(c)
	s := open(t, cfg)
	eventually(t, "all are healthy", func() bool { return healthy(t, s) == 3 })
	c.Members()[0].Link().SetLatency(8 * time.Millisecond) // so that it leads, and does not get the watch
	m := openMirror(t, s, "")
	for _, follower := range c.Members()[1:] {
		follower.Link().Cut()
		mirrored(t, m, open(t, clientv3.Config{Endpoints: c.Config().Endpoints[:1]}), set(t, s, "/m/k", ""))
	}
	assert.Less(t, received[0].Load()+received[1].Load()+received[2].Load(), int64(keys*size*3/2))
}

func TestReleaseDoesNotOutwaitItsLease(t *testing.T) {
	c, s := start(t)
	session, err := s.NewSession(t.Context(), 2*time.Second)
	require.NoError(t, err)
	hold := acquire(t, s, "a", 2*time.Second)
	c.Members()[0].Link().Cut()
	began := time.Now()
	require.ErrorIs(t, session.Close(t.Context()), store.ErrUnavailable)
	require.ErrorIs(t, hold.Release(t.Context()), store.ErrUnavailable)
	assert.Less(t, time.Since(began), 10*time.Second, "each would otherwise take 30 s")
}

func TestCloseEndsACallThatWaitsForALogin(t *testing.T) {
	c, _ := start(t)
	asked := make(chan struct{})
	s := open(t, c.Config(), store.WithLazyConnect(), store.WithLogin(func(context.Context) (store.Login, error) {
		close(asked)
		<-t.Context().Done()
		return store.Login{}, errors.New("too late")
	}))
	calls := []<-chan error{background(func() error { return getting(s, "k")(t.Context()) })}
	receive(t, asked)
	calls = append(calls, background(func() error { return second(s.Count(t.Context(), "", store.CountOptions{})) }))
	require.NoError(t, s.Close())
	for _, call := range calls {
		require.ErrorIs(t, receive(t, call), store.ErrClosed)
	}
}

func TestDeleteGoesAheadOfASlowModify(t *testing.T) {
	_, s := start(t)
	pods := collection[pod](t, s, "pods")
	require.NoError(t, second(pods.Create(t.Context(), web, pod{}, plainly)))
	require.ErrorIs(t, modify(t, s, func(p *pod) {
		p.Replicas++
		assert.NoError(t, pods.Delete(within(t, patience), web, resource.DeleteOptions{}))
	}), resource.ErrNotFound)
}

func TestIdleStoreIsQuietAndStillFailsOver(t *testing.T) {
	slow(t)
	t.Parallel()
	c, _ := startThree(t)
	spy, cfg := spyOn(c.Config())
	s := open(t, cfg)
	get(t, s, "k")
	requests := func() int { return spy.count("MemberList") + spy.count("Status") + spy.count("Range") }
	lasting(t.Context(), 2*time.Second)
	before := requests()
	lasting(t.Context(), 10*time.Second)
	assert.LessOrEqual(t, requests()-before, 6)

	c.Members()[0].Link().Freeze()
	began := time.Now()
	require.NoError(t, getting(s, "k")(within(t, 5*time.Second)))
	t.Log("the Get took", time.Since(began))
}

func TestQuietWatchLeavesASickMember(t *testing.T) {
	slow(t)
	t.Parallel()
	for name, sicken := range map[string]func(*etcdtest.Member){"frozen": (*etcdtest.Member).Freeze, "isolated": (*etcdtest.Member).Isolate} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _ := startThree(t)
			others := slices.Clone(c.Members()[:2])
			for _, m := range others {
				m.Link().Cut() // so that the watch goes to the third
			}
			s := open(t, c.Config())
			w := watchInBackground(t, s, "k", store.WatchOptions{})
			set(t, s, "k", "")
			w.next(t)
			for _, m := range others {
				m.Link().Heal()
			}
			eventually(t, "all are healthy", func() bool { return healthy(t, s) == 3 })
			writer := open(t, clientv3.Config{Endpoints: c.Config().Endpoints[:2]})
			lasting(t.Context(), time.Second)
			sicken(c.Members()[2])
			began := time.Now()
			assert.Equal(t, set(t, writer, "k", ""), w.next(t).Revision)
			assert.Less(t, time.Since(began), 20*time.Second, "the probe that keeps a connection open would take 40 s")
			t.Log("the event took", time.Since(began))
		})
	}
}
