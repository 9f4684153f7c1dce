package client

import (
	"bytes"
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/store"
)

// make compat runs the random comparison on versions that really have these gaps.
func TestWriteThatAnOldVersionWouldNotCheckInATransactionGoesAsItIs(t *testing.T) {
	t.Parallel()
	var last atomic.Pointer[proto.Message]
	cfg := rig.InterceptMessages(rig.FakeVersion(etcdtest.New(t).Config(), "3.5.27"), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		switch request.(type) {
		case *pb.PutRequest, *pb.TxnRequest:
			last.Store(&request)
		}
		return call(ctx)
	})
	client, ctx := rig.NewClient(t, rig.ViaGateway(t, cfg), store.WithReceipts(rig.ReceiptPrefix)), rig.Within(t, rig.Patience)
	put := rpc.PutOp(&pb.PutRequest{Key: []byte("k")})
	require.NoError(t, rig.Second(client.Txn(ctx).Then(clientv3.OpPut("k", "")).Else(clientv3.OpPut("k", "")).Commit()))
	assert.Equal(t, fmt.Sprint(&pb.TxnRequest{Success: []*pb.RequestOp{put}, Failure: []*pb.RequestOp{put}}), fmt.Sprint(*last.Load()))
	for _, opt := range []clientv3.OpOption{clientv3.WithPrevKV(), clientv3.WithLease(rig.Must(client.Grant(ctx, 60)).ID)} {
		require.NoError(t, rig.Second(client.Put(ctx, "k", "", opt)))
		assert.IsType(t, &pb.PutRequest{}, *last.Load())
	}
	require.NoError(t, rig.Second(client.Put(ctx, "k", "")))
	assert.Contains(t, fmt.Sprint(*last.Load()), rig.ReceiptPrefix, "any other still has its receipt")
}

func TestCancelledWriteDoesNotReadItsCallersBuffers(t *testing.T) {
	c, s := rig.Start(t)
	rig.NeedsNesting(t, c) // Only writes that may share a revision wait in a queue.
	spy, cfg := rig.SpyOn(c.Config())
	slotAsked, slotMade := make(chan struct{}, 1), make(chan struct{})
	var slow atomic.Bool
	// The batch leaves the queue, and waits for a receipt's slot before it is encoded.
	cfg = rig.InterceptMessages(cfg, func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		if _, isSlot := request.(*pb.PutRequest); isSlot && slow.Swap(false) {
			slotAsked <- struct{}{}
			<-slotMade
		}
		return call(ctx)
	})
	client := rig.NewClient(t, rig.ViaGateway(t, cfg), store.WithReceipts(rig.ReceiptPrefix), store.WithSharedRevisionsAcross(func(key string) string { return key }))
	var jams atomic.Int64
	jam := func(ctx context.Context) error {
		return rig.Second(client.Put(ctx, fmt.Sprint("jam", jams.Add(1)), ""))
	}
	require.NoError(t, jam(t.Context()))
	resume := spy.Stall(t, jam)

	ctx, cancel := context.WithCancel(t.Context())
	key, value := []byte("key"), []byte("original")
	slow.Store(true)
	cancelled := rig.Queue(ctx, t, func(ctx context.Context) error {
		return rig.Second(clientv3.RetryKVClient(client).Put(ctx, &pb.PutRequest{Key: key, Value: value}, grpc.WaitForReady(true)))
	})
	sibling := rig.Queue(t.Context(), t, jam)
	rig.Receive(t, slotAsked)
	cancel()
	require.Error(t, rig.Receive(t, cancelled))
	copy(key, "bad")
	copy(value, bytes.Repeat([]byte("x"), len(value)))
	close(slotMade)
	resume()
	require.NoError(t, rig.Receive(t, sibling))
	assert.Nil(t, rig.Get(t, s, "bad"))
	assert.Equal(t, "original", string(rig.Get(t, s, "key").GetValue()))
}

func TestRebuiltReplyOfAnUndefinedComparison(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
	client := rig.NewClient(t, c.Config(), store.WithReceipts(rig.ReceiptPrefix))
	put := func(value string) []*pb.RequestOp {
		return []*pb.RequestOp{rpc.PutOp(&pb.PutRequest{Key: []byte("k"), Value: []byte(value)})}
	}
	request := &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("k"), Result: 9}}, Success: put("true"), Failure: put("false")}
	dropped := c.Members()[0].Link().DropReply()
	reply, err := clientv3.RetryKVClient(client).Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{rpc.TxnOp(request)}}, grpc.WaitForReady(true))
	require.NoError(t, err)
	rig.Receive(t, dropped)
	assert.Equal(t, string(rig.Must(client.Get(ctx, "k")).Kvs[0].Value), fmt.Sprint(reply.Responses[0].GetResponseTxn().Succeeded))
}

func TestUserWhoMayNotWriteTheReceiptsIsToldTheirPrefix(t *testing.T) {
	t.Parallel()
	cfg, ctx := rig.AddUser(t, etcdtest.New(t, etcdtest.WithAuth()), "/app/"), rig.Within(t, rig.Patience)
	core, logged := observer.New(zap.WarnLevel)
	cfg.Logger = zap.New(core)
	client := rig.NewClient(t, cfg, store.WithReceipts(rig.ReceiptPrefix))
	for range 3 {
		require.NoError(t, rig.Second(client.Put(ctx, "/app/k", "")))
	}
	warnings := logged.FilterMessageSnippet("receipts").All()
	require.Len(t, warnings, 1)
	assert.Equal(t, rig.ReceiptPrefix, warnings[0].ContextMap()["prefix"])

	_, err := rig.Open(t, cfg, store.WithReceipts(rig.ReceiptPrefix)).OptimisticPut(ctx, "/app/new", nil, 0, store.PutOptions{})
	require.ErrorIs(t, err, store.ErrPermission)
	require.ErrorContains(t, err, rig.ReceiptPrefix)
}

// as returns a context with a token of its own, for a Store that has none.
func as(t *testing.T, c *etcdtest.Cluster, user clientv3.Config) context.Context {
	token := rig.Must(rig.EtcdClient(t, c.Config()).Authenticate(t.Context(), user.Username, user.Password)).Token
	return metadata.AppendToOutgoingContext(rig.Within(t, rig.Patience), "token", token)
}

func TestReceiptSlotOfAnotherCallerGivesAndTakesNothing(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithAuth())
	userConfig := rig.AddUser(t, c, "/app/", rig.ReceiptPrefix)
	root, user, admin := as(t, c, c.Config()), as(t, c, userConfig), rig.EtcdClient(t, c.Config())
	s := rig.Open(t, clientv3.Config{Endpoints: c.Config().Endpoints}, store.WithReceipts(rig.ReceiptPrefix))
	create := func(ctx context.Context, key string) error {
		return rig.Second(s.OptimisticPut(ctx, key, nil, 0, store.PutOptions{}))
	}
	require.NoError(t, create(user, "/app/k"), "which makes the slot")
	require.NoError(t, rig.Second(admin.RoleRevokePermission(t.Context(), "app", rig.ReceiptPrefix, clientv3.GetPrefixRangeEnd(rig.ReceiptPrefix))))
	dropped := c.Members()[0].Link().DropReply()
	require.NoError(t, create(root, "/root"))
	rig.Receive(t, dropped)
	require.ErrorIs(t, create(user, "/app/other"), store.ErrPermission)
}

func TestPageIsNotCountedWithAnotherCallersLandmarks(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithAuth())
	keys := rig.Numbered("/k/", 3000)
	rig.Fill(t, c, keys, 1)
	userConfig := rig.AddUser(t, c, "/k/000") // the first thousand
	root, user := as(t, c, c.Config()), as(t, c, userConfig)
	client := rig.NewClient(t, clientv3.Config{Endpoints: c.Config().Endpoints})
	revision := rig.Must(client.Get(root, keys[0])).Header.Revision
	page := func(ctx context.Context, n int) error {
		return rig.Second(client.Get(ctx, keys[10*n]+"\x00", clientv3.WithRange("/k0"), clientv3.WithLimit(10), clientv3.WithRev(revision)))
	}
	for n := range 20 {
		require.NoError(t, page(root, n))
	}
	require.ErrorContains(t, page(user, 10), "permission denied")
}
