package client_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// These tests pin what the package assumes of clientv3 and gRPC, so that a new release of either
// which breaks an assumption fails here, by name.

// plainShell returns etcd's own client, with interceptors that note the order in which they are called.
func plainShell(t *testing.T, order *[]string) *clientv3.Client {
	note := func(name string) grpc.UnaryClientInterceptor {
		return func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if *order = append(*order, name); name == "innermost" {
				return status.Error(codes.Unavailable, "clientv3's own interceptor would try again")
			}
			return next(ctx, method, request, reply, cc, opts...)
		}
	}
	shell, err := clientv3.New(clientv3.Config{Endpoints: []string{"unix:///nowhere"}, DialOptions: []grpc.DialOption{
		grpc.WithUnaryInterceptor(note("replaced")), grpc.WithChainUnaryInterceptor(note("chained")),
		grpc.WithUnaryInterceptor(note("outermost")), grpc.WithChainUnaryInterceptor(note("innermost")),
	}})
	require.NoError(t, err)
	t.Cleanup(func() { _ = shell.Close() })
	return shell
}

func TestNewMakesNoCallAndBuildsNoBalancer(t *testing.T) {
	var order []string
	assert.Equal(t, connectivity.Idle, plainShell(t, &order).ActiveConnection().GetState())
	assert.Empty(t, order)
}

func TestLastOutermostInterceptorReplacesClientv3sAndLastChainedIsInnermost(t *testing.T) {
	var order []string
	_, err := plainShell(t, &order).Get(t.Context(), "k")
	require.Error(t, err)
	assert.Equal(t, []string{"outermost", "chained", "innermost"}, order)
}

func TestEachShellHasATargetOfItsOwn(t *testing.T) {
	assert.NotEqual(t, plainShell(t, nil).ActiveConnection().CanonicalTarget(), plainShell(t, nil).ActiveConnection().CanonicalTarget())
}

// connections counts those that gRPC has opened.
type connections struct{ open atomic.Int64 }

func (c *connections) HandleConn(_ context.Context, event stats.ConnStats) {
	if _, began := event.(*stats.ConnBegin); began {
		c.open.Add(1)
	}
}
func (*connections) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*connections) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*connections) HandleRPC(context.Context, stats.RPCStats)                         {}

func TestOnlyTheShellsOwnConnectionGetsOurBalancer(t *testing.T) {
	first, second := etcdtest.New(t).Config(), etcdtest.New(t).Config()
	var dialled connections
	first.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(&dialled)}
	s, err := store.Open(t.Context(), first)
	require.NoError(t, err)
	defer s.Close()
	client, err := s.Kubernetes()
	require.NoError(t, err)
	assert.Equal(t, connectivity.Ready, client.ActiveConnection().GetState(), "Connect waits for the balancer")
	require.NoError(t, client.Sync(t.Context()))
	assert.EqualValues(t, 1, dialled.open.Load(), "the Store's")

	direct, err := client.Dial(second.Endpoints[0])
	require.NoError(t, err)
	elsewhere, err := pb.NewMaintenanceClient(direct).Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	require.NoError(t, direct.Close())
	ours, err := client.MemberList(t.Context())
	require.NoError(t, err, "closing another connection does not close the client")
	assert.NotEqual(t, ours.Header.ClusterId, elsewhere.Header.ClusterId)

	client.SetEndpoints(second.Endpoints...)
	status, err := s.Status(t.Context())
	require.NoError(t, err)
	assert.Equal(t, second.Endpoints[0], status.Members[0].Endpoint, "SetEndpoints waits for the balancer")
	require.NoError(t, client.Close())
}
