package client

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// tenantCredentials refuses every call whose context names a tenant.
type tenantCredentials struct{}

func (tenantCredentials) RequireTransportSecurity() bool { return false }

func (tenantCredentials) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	if ctx.Value(tenantKey{}) != nil {
		return nil, errors.New("not this tenant")
	}
	return map[string]string{}, nil
}

func TestPerRPCCredentialsSeeTheContextOfEachCall(t *testing.T) {
	onBothOfOurs(t, func(t *testing.T, connect func(clientv3.Config, ...store.Option) *clientv3.Client) {
		cfg := etcdtest.New(t).Config()
		cfg.DialOptions, cfg.MaxUnaryRetries = append(cfg.DialOptions, grpc.WithPerRPCCredentials(tenantCredentials{})), 1
		client, ctx := connect(cfg, store.WithSharedRevisions()), rig.Within(t, rig.Patience)
		var leaked atomic.Int64
		rig.Concurrently(64, func(caller int) {
			call := func(ctx context.Context) error { return rig.Second(client.Get(ctx, "k")) }
			if caller%2 == 0 {
				call = func(ctx context.Context) error { return rig.Second(client.Put(ctx, string(rune('0'+caller)), "")) }
			}
			for i := range 20 {
				if i%10 < 9 {
					assert.NoError(t, call(ctx))
				} else if call(context.WithValue(ctx, tenantKey{}, i)) == nil {
					leaked.Add(1)
				}
			}
		})
		assert.Zero(t, leaked.Load())
	})
}

func TestWriteWithACallOptionKeepsItsReceipt(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
	var lastServer atomic.Pointer[peer.Peer]
	cfg := c.Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			server := &peer.Peer{}
			if method == pb.KV_Txn_FullMethodName {
				lastServer.Store(server)
			}
			return next(ctx, method, request, reply, cc, append(opts, grpc.Peer(server))...)
		}))
	client := rig.NewClient(t, cfg, store.WithReceipts(rig.ReceiptPrefix))
	put := func() error { return rig.Second(client.Txn(ctx).Then(clientv3.OpPut("k", "")).Commit()) }
	require.NoError(t, put())
	assert.NotNil(t, lastServer.Load().Addr)
	c.Members()[0].Link().DropReply()
	require.NoError(t, put())
	assert.EqualValues(t, 2, rig.Must(client.Get(ctx, "k")).Kvs[0].Version)
}

func TestInterceptorThatLimitsConcurrencyDoesNotStarveProbesAndSignIns(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t, etcdtest.WithAuth()), rig.Within(t, rig.Patience)
	slots := make(chan struct{}, 2)
	cfg := rig.ViaGateway(t, rig.InterceptMessages(c.Config(), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		md, _ := metadata.FromOutgoingContext(ctx)
		assert.Equal(t, []string{"once"}, md.Get("gateway"), "%T", request)
		return call(ctx)
	}))
	cfg.Username, cfg.Password = "", "" // so that NewClient does not wait, and the callers come first
	client := rig.NewClient(t, rig.InterceptMessages(cfg, func(ctx context.Context, _, _ proto.Message, call func(context.Context) error) error {
		slots <- struct{}{}
		defer func() { <-slots }()
		return call(metadata.AppendToOutgoingContext(ctx, "gateway", "once"))
	}))
	client.Username, client.Password = c.Config().Username, c.Config().Password
	rig.Concurrently(16, func(int) { assert.NoError(t, rig.Second(client.Put(ctx, "k", ""))) })
}
