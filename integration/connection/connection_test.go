package connection

import (
	"context"
	"errors"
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
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

func TestNoCallReachesAnotherClusterBehindALoadBalancer(t *testing.T) {
	c, direct := rig.Start(t)
	stranger := etcdtest.New(t)
	rig.Fill(t, c, rig.Numbered("/p/", 1500), 1)
	var strays, dials atomic.Int64
	var first atomic.Pointer[net.Conn]
	s := rig.Open(t, rig.DialWith(c.Config(), func(ctx context.Context, to string) (net.Conn, error) {
		if dials.Add(1); strays.Add(-1) >= 0 {
			to = rig.Address(stranger.Members()[0])
		}
		conn, err := rig.DialTCP(ctx, to)
		first.CompareAndSwap(nil, &conn)
		return conn, err
	}))
	work := func() {
		w := rig.WatchInBackground(t, s, "large", store.WatchOptions{})
		for range 10 {
			require.Equal(t, rig.Set(t, s, "large", strings.Repeat("v", 100_000)), w.Next(t).Revision)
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
	rig.Get(t, s, "large")
	work()
	assert.EqualValues(t, 20, rig.Get(t, direct, "large").Version)
	assert.Zero(t, rig.Count(t, rig.Open(t, stranger.Config()), ""))
}

func TestNewWatchNeedsThePermissionThatAnOpenOneHad(t *testing.T) {
	c, root := rig.Start(t, etcdtest.WithAuth())
	s, admin := rig.Open(t, rig.AddUser(t, c, "/app/")), rig.EtcdClient(t, c.Config())
	earlier := rig.WatchInBackground(t, s, "/app/", store.WatchOptions{})
	revision := rig.Set(t, root, "/app/k", "1")
	earlier.Next(t)
	require.NoError(t, rig.Second(admin.RoleRevokePermission(t.Context(), "app", "/app/", "/app0")))
	require.NoError(t, rig.Second(admin.RoleGrantPermission(t.Context(), "app", "/app/", "", clientv3.PermissionType(clientv3.PermRead))))
	for _, after := range []int64{0, revision} {
		_, err := rig.WatchInBackground(t, s, "/app/", store.WatchOptions{AfterRevision: after}).Until(t, func(store.Changes) bool { return true })
		require.ErrorIs(t, err, store.ErrPermission)
	}
}

func as(ctx context.Context, t *testing.T, c *etcdtest.Cluster, user clientv3.Config) context.Context {
	reply, err := rig.EtcdClient(t, c.Config()).Authenticate(ctx, user.Username, user.Password)
	require.NoError(t, err)
	return metadata.AppendToOutgoingContext(ctx, "token", reply.Token)
}

func TestWhatIsSentForACallerHasItsCredentials(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth())
	root, user := as(t.Context(), t, c, c.Config()), as(t.Context(), t, c, rig.AddUser(t, c, "/app/", rig.ReceiptPrefix))
	s := rig.Open(t, clientv3.Config{Endpoints: c.Config().Endpoints}, store.WithReceipts(rig.ReceiptPrefix))
	for key, ctx := range map[string]context.Context{"/root": root, "/app/k": user} {
		require.NoError(t, rig.Second(s.OptimisticPut(ctx, key, nil, 0, store.PutOptions{TTL: time.Hour})))
	}
	m, err := mirror.Open(user, s, "/app/", mirror.Options{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, m.Close()) }()
	put, err := s.OptimisticPut(user, "/app/later", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	require.NoError(t, rig.Second(m.Count(rig.Within(t, rig.Patience), "/app/", mirror.ReadOptions{MinRevision: put.Revision})))

	discovery := resource.NewDiscovery(s, "/discovery/")
	require.NoError(t, discovery.Register(root, resource.Descriptor{Plural: "pods"}))
	require.NoError(t, rig.Second(discovery.Resolve(root, "pods")))
	require.ErrorIs(t, rig.Second(discovery.Resolve(user, "pods")), store.ErrPermission)
}

func TestGetsShareARequestOnlyWithinTheirScope(t *testing.T) {
	c, _ := rig.Start(t)
	spy, cfg := rig.SpyOn(c.Config())
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			md, _ := metadata.FromOutgoingContext(ctx)
			if txn, ok := request.(*pb.TxnRequest); ok {
				for _, op := range txn.Success {
					assert.Equal(t, []string{string(op.GetRequestRange().Key)}, md.Get("tenant"))
				}
			}
			return next(ctx, method, request, reply, cc, opts...)
		}))
	s := rig.Open(t, cfg)
	getAs := func(tenant string) func(context.Context) error {
		return func(ctx context.Context) error {
			return rig.Getting(s, tenant)(metadata.AppendToOutgoingContext(clientv3.WithRequireLeader(ctx), "tenant", tenant))
		}
	}
	resume := spy.Stall(t, getAs("a"))
	var gets []<-chan error
	for range 10 {
		gets = append(gets, rig.Queue(t.Context(), t, getAs("a")), rig.Queue(t.Context(), t, getAs("b")))
	}
	resume()
	for _, get := range gets {
		require.NoError(t, rig.Receive(t, get))
	}
	assert.Equal(t, 10, spy.LargestTxn())
}

func TestStreamsUseTheOpenConnectionWhenDialsHang(t *testing.T) {
	c, _ := rig.Start(t)
	var dialled atomic.Bool
	s := rig.Open(t, rig.DialWith(c.Config(), func(ctx context.Context, address string) (net.Conn, error) {
		if dialled.Swap(true) {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return rig.DialTCP(ctx, address)
	}))
	hold, w := rig.Acquire(t, s, "a", 4*time.Second), rig.WatchInBackground(t, s, "k", store.WatchOptions{})
	revision := rig.Set(t, s, "k", "v")
	assert.Equal(t, revision, w.Next(t).Revision)
	rig.Outlive(t, hold)
}

func TestFollowerThatHasLostRevisionsIsSetAside(t *testing.T) {
	t.Parallel()
	c, direct := rig.StartThree(t)
	for range 20 {
		rig.Set(t, direct, "/m/k", "")
	}
	var sick atomic.Bool
	cfg := c.Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := next(ctx, method, request, reply, cc, opts...)
			header := reply.(interface{ GetHeader() *pb.ResponseHeader }).GetHeader()
			if sick.Load() && strings.HasSuffix(cc.Target(), rig.Address(c.Members()[2])) && header.GetRevision() > 10 {
				header.Revision -= 10
			}
			return err
		}))
	s := rig.Open(t, cfg)
	w, m := rig.WatchInBackground(t, s, "/m/", store.WatchOptions{}), rig.OpenMirror(t, s, "")
	revision := rig.Set(t, s, "/m/k", "")
	w.Next(t)
	sick.Store(true)
	// Only a reply gives the member away. Lists go to the quickest members, so it may get none for a while.
	rig.Eventually(t, "it is set aside", func() bool {
		for range 12 {
			list, err := s.List(t.Context(), "/m/", store.ListOptions{})
			require.NoError(t, err)
			require.Equal(t, revision, list.Revision)
		}
		return rig.Healthy(t, s) == 2
	})
	assert.Equal(t, rig.Set(t, s, "/m/k", ""), w.Next(t).Revision)
	rig.Mirrored(t, m, direct, revision+1)
	sick.Store(false)
	rig.Eventually(t, "it is readmitted", func() bool { return rig.Healthy(t, s) == 3 })
}

func TestWaitsAndMirrorsGoOnInARestoredClusterWithANewID(t *testing.T) {
	c, _ := rig.Start(t)
	restored := etcdtest.New(t)
	afterwards := rig.Open(t, restored.Config())
	for range 10 {
		rig.Set(t, afterwards, "/m/restored", "")
	}
	rig.CompactAll(t, afterwards) // as --bump-revision and --mark-compacted leave it
	var to atomic.Pointer[etcdtest.Member]
	to.Store(c.Members()[0])
	s := rig.Open(t, rig.DialWith(c.Config(), func(ctx context.Context, _ string) (net.Conn, error) { return rig.DialTCP(ctx, rig.Address(to.Load())) }))
	m, waits := rig.OpenMirror(t, s, ""), make(chan struct{})
	rig.Mirrored(t, m, s, rig.Set(t, s, "/m/lost", ""))
	began := sync.OnceFunc(func() { close(waits) })
	waiting := rig.Background(func() error {
		return rig.Second(s.WaitFor(t.Context(), "/m/restored", func(kv *mvccpb.KeyValue) (bool, error) { began(); return kv != nil, nil }))
	})
	w := rig.WatchInBackground(t, s, "/m/", store.WatchOptions{})
	rig.Receive(t, w.Changes)
	rig.Receive(t, waits)
	to.Store(restored.Members()[0])
	c.Members()[0].Stop()

	require.NoError(t, rig.Receive(t, waiting))
	rig.Mirrored(t, m, afterwards, rig.Set(t, afterwards, "/m/new", ""))
	require.ErrorIs(t, rig.Second(w.Until(t, rig.HasEvents)), store.ErrFutureRevision)
}

func TestListDoesNotMixTwoHistories(t *testing.T) {
	c, s := rig.Start(t)
	rig.Fill(t, c, rig.Numbered("/p/", 3), 1)
	restore := rig.BackUp(t, c.Members()[0])
	revision := rig.Set(t, s, "/elsewhere", "")
	var err error
	for _, err = range s.Pages(rig.Within(t, rig.Patience), "/p/", store.ListOptions{Limit: 1, Revision: revision - 1}) {
		if err == nil && revision != 0 {
			restore()
			revision = 0
		}
	}
	require.ErrorIs(t, err, store.ErrFutureRevision)
}

func TestFailoverCostsAMirrorNoList(t *testing.T) {
	t.Parallel()
	c, _ := rig.StartThree(t)
	const keys, size = 500, 2000
	rig.Fill(t, c, rig.Numbered("/m/", keys), size)
	cfg, received := rig.CountBytes(c)
	s := rig.Open(t, cfg)
	// Only a connection that is older than the copy can vouch for it. rig.Healthy will not do here, because
	// Status also calls a member healthy whose first probe is still on its way.
	rig.Eventually(t, "each member has passed its first probe", func() bool {
		return !slices.ContainsFunc(hidden.Of(s).Mirror.Cluster.Health(), func(m telemetry.MemberHealth) bool { return !m.Healthy })
	})
	c.Members()[0].Link().SetLatency(8 * time.Millisecond) // so that it leads, and does not get the watch
	m := rig.OpenMirror(t, s, "")
	for _, follower := range c.Members()[1:] {
		follower.Link().Cut()
		rig.Mirrored(t, m, rig.Open(t, clientv3.Config{Endpoints: c.Config().Endpoints[:1]}), rig.Set(t, s, "/m/k", ""))
	}
	assert.Less(t, received[0].Load()+received[1].Load()+received[2].Load(), int64(keys*size*3/2))
}

func TestReleaseDoesNotOutwaitItsLease(t *testing.T) {
	c, s := rig.Start(t)
	session, err := s.NewSession(t.Context(), 2*time.Second)
	require.NoError(t, err)
	hold := rig.Acquire(t, s, "a", 2*time.Second)
	c.Members()[0].Link().Cut()
	began := time.Now()
	require.ErrorIs(t, session.Close(t.Context()), store.ErrUnavailable)
	require.ErrorIs(t, hold.Release(t.Context()), store.ErrUnavailable)
	assert.Less(t, time.Since(began), 10*time.Second, "each would otherwise take 30 s")
}

func TestCloseEndsACallThatWaitsForALogin(t *testing.T) {
	c, _ := rig.Start(t)
	asked := make(chan struct{})
	s := rig.Open(t, c.Config(), store.WithLazyConnect(), store.WithLogin(func(context.Context) (store.Login, error) {
		close(asked)
		<-t.Context().Done()
		return store.Login{}, errors.New("too late")
	}))
	calls := []<-chan error{rig.Background(func() error { return rig.Getting(s, "k")(t.Context()) })}
	rig.Receive(t, asked)
	calls = append(calls, rig.Background(func() error { return rig.Second(s.Count(t.Context(), "", store.CountOptions{})) }))
	require.NoError(t, s.Close())
	for _, call := range calls {
		require.ErrorIs(t, rig.Receive(t, call), store.ErrClosed)
	}
}

func TestDeleteGoesAheadOfASlowModify(t *testing.T) {
	_, s := rig.Start(t)
	pods := rig.Collection[rig.Pod](t, s, "pods")
	require.NoError(t, rig.Second(pods.Create(t.Context(), rig.Web, rig.Pod{}, rig.Plainly)))
	require.ErrorIs(t, rig.Modify(t, s, func(p *rig.Pod) {
		p.Replicas++
		assert.NoError(t, pods.Delete(rig.Within(t, rig.Patience), rig.Web, resource.DeleteOptions{}))
	}), resource.ErrNotFound)
}

func TestIdleStoreIsQuietAndStillFailsOver(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c, _ := rig.StartThree(t)
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg)
	rig.Get(t, s, "k")
	requests := func() int { return spy.Count("MemberList") + spy.Count("Status") + spy.Count("Range") }
	rig.Lasting(t.Context(), 2*time.Second)
	before := requests()
	rig.Lasting(t.Context(), 10*time.Second)
	assert.LessOrEqual(t, requests()-before, 6)

	c.Members()[0].Link().Freeze()
	began := time.Now()
	require.NoError(t, rig.Getting(s, "k")(rig.Within(t, 5*time.Second)))
	t.Log("the Get took", time.Since(began))
}

func TestQuietWatchLeavesASickMember(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	for name, sicken := range map[string]func(*etcdtest.Member){"frozen": (*etcdtest.Member).Freeze, "isolated": (*etcdtest.Member).Isolate} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _ := rig.StartThree(t)
			others := slices.Clone(c.Members()[:2])
			for _, m := range others {
				m.Link().Cut() // so that the watch goes to the third
			}
			s := rig.Open(t, c.Config())
			w := rig.WatchInBackground(t, s, "k", store.WatchOptions{})
			rig.Set(t, s, "k", "")
			w.Next(t)
			for _, m := range others {
				m.Link().Heal()
			}
			rig.Eventually(t, "all are healthy", func() bool { return rig.Healthy(t, s) == 3 })
			writer := rig.Open(t, clientv3.Config{Endpoints: c.Config().Endpoints[:2]})
			rig.Lasting(t.Context(), time.Second)
			sicken(c.Members()[2])
			began := time.Now()
			assert.Equal(t, rig.Set(t, writer, "k", ""), w.Next(t).Revision)
			assert.Less(t, time.Since(began), 20*time.Second, "the probe that keeps a connection open would take 40 s")
			t.Log("the event took", time.Since(began))
		})
	}
}

// A gateway that routes each call by itself can lead one connection to two clusters.
func TestReplyOfAnotherClusterReachesNoCaller(t *testing.T) {
	c, writer := rig.Start(t)
	stranger := etcdtest.New(t)
	rig.Set(t, writer, "k", "ours")
	rig.Fill(t, stranger, []string{"k"}, 1)
	elsewhere, cfg := rig.EtcdClient(t, stranger.Config()).ActiveConnection(), c.Config()
	var strayed atomic.Bool
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if strings.HasSuffix(method, "/Range") && !strayed.Swap(true) {
				return elsewhere.Invoke(ctx, method, request, reply)
			}
			return next(ctx, method, request, reply, cc, opts...)
		}))
	assert.Equal(t, "ours", string(rig.Get(t, rig.Open(t, cfg), "k").Value))
	assert.True(t, strayed.Load())
}
