package storage

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
	"github.com/modrev-kv/modrev/txn"
)

func TestTheseCallsTakeOneRoundTrip(t *testing.T) {
	c, writer := rig.Start(t)
	rig.Fill(t, c, rig.Numbered("/small/", 3000), 100)
	type marked struct{}
	var requests atomic.Int64
	cfg := c.Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if ctx.Value(marked{}) != nil {
				requests.Add(1)
			}
			return next(ctx, method, request, reply, cc, opts...)
		}))
	s, ctx := rig.Open(t, cfg), context.WithValue(t.Context(), marked{}, true)
	m, pods := rig.OpenMirror(t, s, ""), rig.Collection[rig.Pod](t, s, "pods")
	for name, call := range map[string]func(){
		"list":   func() { assert.Len(t, rig.Must(s.List(ctx, "/small/", store.ListOptions{})).Kvs, 3000) },
		"create": func() { rig.Must(pods.Create(ctx, rig.Web, rig.Pod{}, resource.WriteOptions{})) },
		"consistent get": func() {
			revision := rig.Set(t, writer, "/elsewhere", "")
			assert.GreaterOrEqual(t, rig.Must(m.Get(ctx, "/m/k", rig.Consistently)).Revision, revision)
		},
	} {
		call()
		assert.EqualValues(t, 1, requests.Swap(0), name)
	}
}

func TestABatchHasOneReceiptThatTellsEachVerdict(t *testing.T) {
	c, other := rig.Start(t)
	rig.NeedsNesting(t, c) // Older versions share no revisions.
	spy, cfg := rig.SpyOn(c.Config())
	var lost atomic.Int64
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := next(ctx, method, request, reply, cc, opts...)
			if batch, ok := request.(*pb.TxnRequest); ok && len(batch.Success) > 20 {
				lost.Add(1)
				return status.Error(codes.Unavailable, "the reply was lost")
			}
			return err
		}))
	s := rig.Open(t, cfg, store.WithSharedRevisions(), store.WithReceipts(rig.ReceiptPrefix))
	rig.Set(t, s, "first", "")
	taken := rig.Set(t, other, "taken", "winner")
	guarded := create("guarded", 1)
	guarded.Guards = []txn.Guard{{Key: "elsewhere", ModRevision: 1}}
	requests := []txn.Request{create("taken", 1), guarded}
	for i := range 20 {
		requests = append(requests, create(fmt.Sprint("/k/", i), 1))
	}
	got := commitTogether(t, spy, s, requests...)
	assert.EqualValues(t, 1, lost.Load())

	require.NoError(t, got[0].err)
	assert.Equal(t, taken, got[0].Current[0].ModRevision)
	require.ErrorIs(t, got[1].err, store.ErrGuardFailed)
	require.NotErrorIs(t, got[1].err, store.ErrOutcomeUnknown)
	for i, o := range got[2:] {
		require.NoError(t, o.err)
		assert.Equal(t, txn.Result{Succeeded: true, Revision: rig.Get(t, other, fmt.Sprint("/k/", i)).ModRevision}, o.Result)
	}
	receipts := 0
	for _, event := range rig.EtcdEvents(t, c, rig.ReceiptPrefix) {
		if event.Type == mvccpb.Event_PUT && event.Kv.Version > 1 && !strings.HasSuffix(string(event.Kv.Key), "/") {
			receipts++
		}
	}
	assert.LessOrEqual(t, receipts, 2, "one for the first write, and one for the batch")
}
