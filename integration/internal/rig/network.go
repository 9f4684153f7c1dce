package rig

import (
	"context"
	"crypto/rand"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/integration/etcdtest"
)

// EachLink calls do with the link of each member.
func EachLink(c *etcdtest.Cluster, do func(*etcdtest.Link)) {
	for _, m := range c.Members() {
		do(m.Link())
	}
}

// DialWith sends each of cfg's connections through dial.
func DialWith(cfg clientv3.Config, dial func(ctx context.Context, address string) (net.Conn, error)) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(dial))
	return cfg
}

// DialTCP is the plain dialer.
func DialTCP(ctx context.Context, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

// CountDials returns cfg with a count of the connections that it dials.
func CountDials(cfg clientv3.Config) (*atomic.Int64, clientv3.Config) {
	dials := new(atomic.Int64)
	return dials, DialWith(cfg, func(ctx context.Context, address string) (net.Conn, error) {
		dials.Add(1)
		return DialTCP(ctx, address)
	})
}

type countingConn struct {
	net.Conn
	received *atomic.Int64
}

// Read counts the bytes that it reads.
func (c countingConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	c.received.Add(int64(n))
	return n, err
}

// CountBytes returns c's configuration, and what it receives from each member.
func CountBytes(c *etcdtest.Cluster) (clientv3.Config, []*atomic.Int64) {
	var counts []*atomic.Int64
	byAddress := map[string]*atomic.Int64{}
	for _, m := range c.Members() {
		byAddress[Address(m)] = new(atomic.Int64)
		counts = append(counts, byAddress[Address(m)])
	}
	return DialWith(c.Config(), func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := DialTCP(ctx, address)
		return countingConn{conn, byAddress[address]}, err
	}), counts
}

// Listen returns a listener on loopback.
func Listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// GRPCProxy puts etcd's grpc-proxy, wired as its command does, in front of
// endpoint, and returns its address.
func GRPCProxy(t *testing.T, endpoint string, log *zap.Logger) string {
	t.Helper()
	backend, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{
		grpc.WithUnaryInterceptor(grpcproxy.AuthUnaryClientInterceptor), grpc.WithStreamInterceptor(grpcproxy.AuthStreamClientInterceptor),
	}})
	require.NoError(t, err)
	listener, server := Listen(t), grpc.NewServer()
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

// ViaProxy returns c's configuration, with a grpc-proxy for each member.
func ViaProxy(t *testing.T, c *etcdtest.Cluster) clientv3.Config {
	t.Helper()
	cfg := c.Config()
	for i, endpoint := range cfg.Endpoints {
		cfg.Endpoints[i] = GRPCProxy(t, endpoint, zap.NewNop())
	}
	return cfg
}

// Intercept lets around see each unary call, and make it or not.
func Intercept(cfg clientv3.Config, around func(method, target string, call func() error) error) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return around(method, cc.Target(), func() error { return next(ctx, method, request, reply, cc, opts...) })
		}))
	return cfg
}

// Address returns the host and port of m's link.
func Address(m *etcdtest.Member) string { return strings.TrimPrefix(m.Link().Endpoint(), "http://") }

// WithOwnScope gives ctx metadata that no other context has, so that its calls share no request or stream.
func WithOwnScope(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "scope", rand.Text())
}
