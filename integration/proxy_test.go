package integration

import (
	"net"
	"net/http"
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
