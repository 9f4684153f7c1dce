package integration

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// grpcProxy puts etcd's grpc-proxy, wired as its command does, in front of
// endpoint, and returns its address.
func grpcProxy(t *testing.T, endpoint string, log *zap.Logger) string {
	t.Helper()
	backend, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{
		grpc.WithUnaryInterceptor(grpcproxy.AuthUnaryClientInterceptor), grpc.WithStreamInterceptor(grpcproxy.AuthStreamClientInterceptor),
	}})
	require.NoError(t, err)
	listener, server := listen(t), grpc.NewServer()
	kv, _ := grpcproxy.NewKvProxy(backend)
	watches, watchesDone := grpcproxy.NewWatchProxy(backend.Ctx(), log, backend)
	leases, leasesDone := grpcproxy.NewLeaseProxy(backend.Ctx(), backend)
	members, _ := grpcproxy.NewClusterProxy(log, backend, listener.Addr().String(), "")
	pb.RegisterKVServer(server, kv)
	pb.RegisterWatchServer(server, watches)
	pb.RegisterLeaseServer(server, leases)
	pb.RegisterClusterServer(server, members)
	pb.RegisterMaintenanceServer(server, grpcproxy.NewMaintenanceProxy(backend))
	pb.RegisterAuthServer(server, grpcproxy.NewAuthProxy(backend))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() {
		server.Stop()
		_ = backend.ActiveConnection().Close()
		// Close can hang on a watch (see TestMain), before it comes to the leases.
		_ = backend.Lease.Close()
		go func() { _ = backend.Close() }()
		<-watchesDone
		<-leasesDone
	})
	return listener.Addr().String()
}

// viaProxy returns c's configuration, with a grpc-proxy for each member.
func viaProxy(t *testing.T, c *etcdtest.Cluster) clientv3.Config {
	t.Helper()
	cfg := c.Config()
	for i, endpoint := range cfg.Endpoints {
		cfg.Endpoints[i] = grpcProxy(t, endpoint, zap.NewNop())
	}
	return cfg
}

func TestThroughGRPCProxy(t *testing.T) {
	c, _ := start(t)
	keys := numbered("/p/", 300)
	fill(t, c, keys, 1)
	s := open(t, viaProxy(t, c), store.WithReceipts(receiptPrefix))
	w := watchInBackground(t, s, "k", store.WatchOptions{})
	written := set(t, s, "k", "v")
	assert.Equal(t, written, w.next(t).Revision)
	kvs, _ := allPages(t, s, "/p/", store.ListOptions{})
	assert.Equal(t, keys, keysOf(kvs))
	concurrently(len(keys), func(i int) {
		found, err := s.Get(t.Context(), keys[i], store.GetOptions{})
		assert.NoError(t, err)
		assert.Equal(t, keys[i], string(found.KV.GetKey()))
	})
	require.NoError(t, second(s.Leases(leasePrefix).Renew(t.Context(), acquire(t, s, "a", time.Minute).Lease())))
	_, err := s.OptimisticPut(t.Context(), "leased", nil, 0, store.PutOptions{LeaseID: 1})
	require.ErrorIs(t, err, store.ErrLeaseNotFound)
	require.NotErrorIs(t, err, store.ErrOutcomeUnknown)
}

func TestProxyOfACutOffMemberIsSetAside(t *testing.T) {
	t.Parallel()
	c, _ := startThree(t)
	cfg := viaProxy(t, c)
	cfg.Endpoints = cfg.Endpoints[1:]
	s := open(t, cfg)
	c.Members()[1].Isolate()
	eventually(t, "it is set aside", func() bool { return healthy(t, s) == 1 })
	for range 6 {
		require.NoError(t, getting(s, "k")(within(t, 5*time.Second)))
	}
}

func TestGatewayThatOnlyFailsIsSetAside(t *testing.T) {
	c, _ := start(t)
	cfg := c.Config()
	for _, code := range []int{http.StatusInternalServerError, http.StatusForbidden} {
		listener := listen(t)
		gateway := &http.Server{Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) })}
		gateway.Protocols.SetUnencryptedHTTP2(true)
		go func() { _ = gateway.Serve(listener) }()
		t.Cleanup(func() { _ = gateway.Close() })
		cfg.Endpoints = append(cfg.Endpoints, listener.Addr().String())
	}
	s := open(t, cfg)
	assert.Equal(t, 1, healthy(t, s))
	for range 6 {
		assert.Zero(t, count(t, s, ""))
	}
}

func TestGatewayThatPassesOnlyKeyValueCallsIsUsed(t *testing.T) {
	c, _ := start(t)
	s := open(t, intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.Cluster_MemberList_FullMethodName || method == pb.Maintenance_Status_FullMethodName {
			return status.Error(codes.PermissionDenied, "403 (Forbidden)")
		}
		return call()
	}))
	assert.Positive(t, set(t, s, "k", "v"))
}

// revisions writes n keys under prefix, or that one key n times, each at a revision of its own.
func revisions(t *testing.T, c *etcdtest.Cluster, prefix string, exactKey bool, n, size int) {
	client, value := etcdClient(t, c.Config()), strings.Repeat("v", size)
	concurrently(10, func(caller int) {
		for i := caller; i < n; i += 10 {
			key := prefix
			if !exactKey {
				key += strconv.Itoa(i)
			}
			assert.NoError(t, second(client.Put(t.Context(), key, value)))
		}
	})
}

func TestWatchThatCatchesUpBehindAProxyMissesNothing(t *testing.T) {
	t.Parallel()
	slow(t)
	for _, exactKey := range []bool{false, true} {
		t.Run(fmt.Sprint("exactKey=", exactKey), func(t *testing.T) {
			c, direct := start(t)
			cfg, file := viaProxy(t, c), filepath.Join(t.TempDir(), "mirror.db")
			s, opts := open(t, cfg), store.WatchOptions{AfterRevision: set(t, direct, "/m/", ""), ExactKey: exactKey}
			require.NoError(t, openMirror(t, s, file).Close())
			const n = 3500
			paused := watchInBackground(t, s, "/m/", opts)
			for _, w := range []watcher{watchInBackground(t, s, "/m/", opts), watchInBackground(t, open(t, cfg), "/m/", opts)} {
				go func() {
					for t.Context().Err() == nil {
						select {
						case <-w.changes:
						case <-t.Context().Done():
						}
					}
				}()
			}
			revisions(t, c, "/m/", exactKey, n, 4<<10)
			late, m := watchInBackground(t, s, "/m/", opts), openMirror(t, s, file)
			for _, w := range []watcher{paused, late} {
				for i := range int64(n) {
					require.Equal(t, opts.AfterRevision+1+i, w.next(t).Revision)
				}
			}
			mirrored(t, m, direct, opts.AfterRevision+n)
		})
	}
}

func TestCompactedWatchOfAnotherClientOfTheProxyDoesNoHarm(t *testing.T) {
	c, direct := start(t)
	cfg := viaProxy(t, c)
	s := open(t, cfg)
	link, err := etcdtest.NewLink(cfg.Endpoints[0])
	require.NoError(t, err)
	t.Cleanup(link.Close)
	link.SetLatency(20 * time.Millisecond)
	rival := etcdClient(t, clientv3.Config{Endpoints: []string{link.Endpoint()}})
	compactAll(t, direct)
	for exactKey, opts := range map[bool][]clientv3.OpOption{true: {clientv3.WithRev(1)}, false: {clientv3.WithRev(1), clientv3.WithPrefix()}} {
		w := watchInBackground(t, s, "k", store.WatchOptions{ExactKey: exactKey})
		for range 3 {
			for compacted := rival.Watch(t.Context(), "k", opts...); len(compacted) == 0; {
				require.Equal(t, set(t, direct, "k", "v"), w.next(t).Revision)
			}
		}
		require.Equal(t, set(t, direct, "k", "v"), w.next(t).Revision)
	}
}

func TestWatchBehindAProxyHasItsKeysAndNeedsNoMorePermission(t *testing.T) {
	c, root := start(t, etcdtest.WithAuth())
	cfg := addUser(t, c, "/app/")
	require.NoError(t, second(etcdClient(t, c.Config()).RoleGrantPermission(t.Context(), "app", "/one", "", clientv3.PermissionType(clientv3.PermRead))))
	cfg.Endpoints = viaProxy(t, c).Endpoints
	s := open(t, cfg)
	prefix := watchInBackground(t, s, "/app/", store.WatchOptions{})
	key, only := watchInBackground(t, s, "/app/k", store.WatchOptions{ExactKey: true}), watchInBackground(t, s, "/one", store.WatchOptions{ExactKey: true})
	for _, name := range []string{"/app/k\x00", "/app/\xff\xff\xff"} {
		assert.Equal(t, set(t, root, name, ""), prefix.next(t).Revision)
	}
	assert.Equal(t, set(t, root, "/app/k", ""), key.next(t).Revision)
	assert.Equal(t, set(t, root, "/one", ""), only.next(t).Revision)
}

func readsTwo(first, second string, got *string) func(*store.Tx) error {
	return func(tx *store.Tx) error {
		_, _ = tx.Get(first) // the Tx remembers an error
		kv, err := tx.Get(second)
		*got = string(kv.GetValue())
		return err
	}
}

func TestTransactDoesNotReadALostHistoryFromTheProxy(t *testing.T) {
	c, _ := start(t)
	restore, cfg := backUp(t, c.Members()[0]), viaProxy(t, c)
	for _, value := range []string{"lost", "true"} {
		set(t, open(t, c.Config()), "b", value)
		var got string
		require.NoError(t, second(transact(t, open(t, cfg), readsTwo("a", "b", &got))))
		assert.Equal(t, value, got)
		restore()
	}
}

func TestTransactDoesNotReadAForbiddenKeyFromTheProxy(t *testing.T) {
	c, root := start(t, etcdtest.WithAuth())
	user, proxied := addUser(t, c, "/app/"), viaProxy(t, c)
	user.Endpoints = proxied.Endpoints
	set(t, root, "/secret", "hunter2")
	var got string
	require.NoError(t, second(transact(t, open(t, proxied), readsTwo("/app/a", "/secret", &got))))
	require.ErrorIs(t, second(transact(t, open(t, user), readsTwo("/app/a", "/secret", &got))), store.ErrPermission)
}
