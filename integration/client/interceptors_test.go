package client

import (
	"context"
	"fmt"
	"path"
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
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

type tenantKey struct{}

// onBothOfOurs runs test on NewClient, and on the client that Kubernetes embeds.
func onBothOfOurs(t *testing.T, test func(t *testing.T, connect func(clientv3.Config, ...store.Option) *clientv3.Client)) {
	t.Parallel()
	t.Run("NewClient", func(t *testing.T) {
		test(t, func(cfg clientv3.Config, opts ...store.Option) *clientv3.Client {
			return rig.NewClient(t, cfg, opts...)
		})
	})
	t.Run("Kubernetes", func(t *testing.T) {
		test(t, func(cfg clientv3.Config, opts ...store.Option) *clientv3.Client {
			return rig.KubernetesClient(t, rig.Open(t, cfg, append(opts, store.WithLazyConnect())...)).Client
		})
	})
}

func TestInterceptorSeesEachGetOnceAndCanRefuseIt(t *testing.T) {
	onBothOfOurs(t, func(t *testing.T, connect func(clientv3.Config, ...store.Option) *clientv3.Client) {
		var seen, leaked atomic.Int64
		refusal := status.Error(codes.PermissionDenied, "not this tenant")
		client := connect(rig.InterceptMessages(etcdtest.New(t).Config(), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
			switch request.(type) {
			case *pb.RangeRequest, *pb.TxnRequest:
				if !rig.IsProbe(request) {
					seen.Add(1)
				}
			}
			if ctx.Value(tenantKey{}) != nil {
				return refusal
			}
			return call(ctx)
		}))
		const callers = 128
		each := rig.Bulk(50)
		rig.Concurrently(callers, func(int) {
			for i := range each {
				if i%10 > 0 {
					assert.NoError(t, rig.Second(client.Get(t.Context(), "k")))
				} else if rig.Second(client.Get(context.WithValue(t.Context(), tenantKey{}, i), "k")) == nil {
					leaked.Add(1)
				}
			}
		})
		assert.Zero(t, leaked.Load())
		assert.EqualValues(t, callers*each, seen.Load())
	})
}

func TestMetadataOfAnInterceptorDecidesWhatIsBatched(t *testing.T) {
	t.Parallel()
	spy, cfg := rig.SpyOn(etcdtest.New(t).Config())
	cfg = rig.ViaGateway(t, rig.InterceptMessages(cfg, func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		md, _ := metadata.FromOutgoingContext(ctx)
		assert.Equal(t, []string{"once"}, md.Get("gateway"), "%T", request)
		if txn, ok := request.(*pb.TxnRequest); ok {
			for _, op := range txn.Success {
				assert.Equal(t, []string{string(op.GetRequestRange().Key)}, md.Get("tenant"))
			}
		}
		return call(ctx)
	}))
	client := rig.NewClient(t, rig.InterceptMessages(cfg, func(ctx context.Context, _, _ proto.Message, call func(context.Context) error) error {
		return call(metadata.AppendToOutgoingContext(ctx, "gateway", "once", "tenant", fmt.Sprint(ctx.Value(tenantKey{}))))
	}))
	getAs := func(tenant string) func(context.Context) error {
		return func(ctx context.Context) error {
			return rig.Second(client.Get(context.WithValue(ctx, tenantKey{}, tenant), tenant))
		}
	}
	require.NoError(t, getAs("a")(t.Context()))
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

func TestInterceptorBoundsAndCountsCallsWhileEtcdIsDown(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c := etcdtest.New(t)
		c.Members()[0].Stop()
		var failedPuts atomic.Int64
		cfg := c.Config()
		cfg.DialOptions = []grpc.DialOption{grpc.WithUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
				defer cancel()
				err := next(ctx, method, request, reply, cc, opts...)
				if err != nil && method == pb.KV_Put_FullMethodName {
					failedPuts.Add(1)
				}
				return err
			})}
		client, ctx := rig.Must(connect(cfg)), rig.Within(t, rig.Patience)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(rig.Second(client.Get(ctx, "k"))))
		for range 3 {
			assert.Equal(t, codes.DeadlineExceeded, status.Code(rig.Second(client.Put(ctx, "k", ""))))
		}
		assert.EqualValues(t, 3, failedPuts.Load())
	})
}

func TestInterceptorsSeeEachStreamAndWrappedWriteOnce(t *testing.T) {
	onBothOfOurs(t, func(t *testing.T, connect func(clientv3.Config, ...store.Option) *clientv3.Client) {
		var mu sync.Mutex
		seen := map[string]int{}
		note := func(ctx context.Context, method string) {
			mu.Lock()
			defer mu.Unlock()
			if name := path.Base(method); name != "MemberList" && name != "Status" && name != "Range" { // the probes
				seen[fmt.Sprint(name, ctx.Value(tenantKey{}))]++
			}
		}
		cfg := etcdtest.New(t, etcdtest.WithAuth()).Config()
		cfg.DialOptions = []grpc.DialOption{
			grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				note(ctx, method)
				return next(ctx, method, request, reply, cc, opts...)
			}),
			grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				note(ctx, method)
				return next(ctx, desc, cc, method, opts...)
			}),
		}
		client, ctx := connect(cfg, store.WithReceipts(rig.ReceiptPrefix)), context.WithValue(rig.Within(t, rig.Patience), tenantKey{}, 1)
		events := client.Watch(ctx, "k")
		require.NoError(t, rig.Second(client.Put(ctx, "k", "")))
		rig.Receive(t, events)
		require.NoError(t, rig.Second(client.KeepAliveOnce(ctx, rig.Must(client.Grant(ctx, 60)).ID)))
		mu.Lock()
		defer mu.Unlock()
		assert.Equal(t, map[string]int{"Authenticate<nil>": 1, "Watch1": 1, "Put1": 1, "LeaseGrant1": 1, "LeaseKeepAlive1": 1}, seen)
	})
}
