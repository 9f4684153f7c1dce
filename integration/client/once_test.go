package client

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// randomTxn returns a transaction on a few keys, which may nest others.
func randomTxn(random *rand.Rand, depth int) clientv3.Op {
	key := func() string { return fmt.Sprint("/k/", random.IntN(8)) }
	var compares []clientv3.Cmp
	for range random.IntN(3) {
		relation := []string{"=", "!=", "<", ">"}[random.IntN(4)]
		compare := []clientv3.Cmp{
			clientv3.Compare(clientv3.Version(key()), relation, random.IntN(3)),
			clientv3.Compare(clientv3.Value(key()), relation, fmt.Sprint(random.IntN(3))),
			clientv3.Compare(clientv3.CreateRevision(key()), relation, 0),
			clientv3.Compare(clientv3.Version(key()).WithRange("/k/9"), relation, 1),
		}
		compares = append(compares, compare[random.IntN(len(compare))])
	}
	var branches [2][]clientv3.Op
	for i := range branches {
		for range 1 + random.IntN(2) {
			ops := []clientv3.Op{
				clientv3.OpPut(key(), fmt.Sprint(random.IntN(3))), clientv3.OpPut(key(), "", clientv3.WithPrevKV()),
				clientv3.OpDelete(key(), clientv3.WithPrevKV()), clientv3.OpDelete(key(), clientv3.WithRange(key())),
				clientv3.OpGet(key()), clientv3.OpGet("/k/", clientv3.WithPrefix(), clientv3.WithLimit(2)),
			}
			if depth > 0 {
				ops = append(ops, randomTxn(random, depth-1))
			}
			branches[i] = append(branches[i], ops[random.IntN(len(ops))])
		}
	}
	return clientv3.OpTxn(compares, branches[0], branches[1])
}

func TestRebuiltReplyIsTheOneThatEtcdGave(t *testing.T) {
	t.Parallel()
	cfg, ctx := etcdtest.New(t).Config(), store.MarkUnknownOutcomes(rig.Within(t, 3*rig.Patience))
	var lost *pb.TxnResponse
	var losing atomic.Bool
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := next(ctx, method, request, reply, cc, opts...)
			if r, ok := reply.(*pb.TxnResponse); ok && err == nil && losing.Swap(false) && r.Succeeded && len(r.Responses) > 0 {
				if strings.HasPrefix(string(request.(*pb.TxnRequest).GetCompare()[0].GetKey()), rig.ReceiptPrefix) {
					lost = proto.CloneOf(r)
					return status.Error(codes.Unavailable, "the reply was lost")
				}
			}
			return err
		}))
	client, random, rebuilt, unknown := rig.NewClient(t, rig.ViaGateway(t, cfg), store.WithReceipts(rig.ReceiptPrefix)), rand.New(rand.NewPCG(5, 5)), 0, 0
	for i := range rig.Bulk(500) {
		op := clientv3.OpTxn(nil, []clientv3.Op{randomTxn(random, 1), clientv3.OpPut("/written", "")}, nil)
		lost = nil
		losing.Store(true)
		got, err := client.Do(ctx, op)
		if lost == nil {
			continue // etcd refused it, for writing a key twice
		}
		if err != nil {
			require.ErrorIs(t, err, store.ErrOutcomeUnknown)
			require.ErrorContains(t, err, "the reply was lost")
			unknown++
			continue
		}
		lost.Responses = lost.Responses[:len(lost.Responses)-1] // without the receipt's
		require.Equal(t, lost.String(), (*pb.TxnResponse)(got.Txn()).String(), "transaction %d", i)
		rebuilt++
	}
	assert.Greater(t, rebuilt, 10*unknown)
	assert.EqualValues(t, rebuilt+unknown, rig.Must(client.Get(ctx, "/written")).Kvs[0].Version, "each was applied once")
}

func TestClientWithReceiptsAppliesEachWriteOnce(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c, s := rig.StartThree(t)
	client, ctx := rig.NewClient(t, c.Config(), store.WithReceipts(rig.ReceiptPrefix)), rig.Within(t, 3*rig.Patience)
	const workers, increments = 4, 2000
	var done atomic.Int64
	working := rig.Background(func() error {
		rig.Concurrently(workers, func(int) {
			for i := range increments / workers {
				_, err := concurrency.NewSTM(client, func(stm concurrency.STM) error {
					n, _ := strconv.Atoi(stm.Get("n"))
					stm.Put("n", strconv.Itoa(n+1))
					return nil
				}, concurrency.WithAbortContext(ctx))
				assert.NoError(t, err)
				if done.Add(1); i%10 == 0 {
					assert.NoError(t, rig.Second(client.Put(ctx, "blind", "")))
				}
				if i%50 == 0 {
					rig.EachLink(c, func(link *etcdtest.Link) { link.DropReply() })
				}
			}
		})
		return nil
	})
	for _, after := range []int64{400, 1200} {
		rig.Eventually(t, "it has got that far", func() bool { return done.Load() >= after })
		leader := rig.Must(c.Leader(ctx))
		leader.Stop()
		require.NoError(t, rig.Second(c.Leader(ctx)))
		require.NoError(t, leader.Restart())
	}
	require.NoError(t, <-working)
	assert.Equal(t, strconv.Itoa(increments), string(rig.Get(t, s, "n").Value))
	assert.EqualValues(t, increments/10, rig.Get(t, s, "blind").Version)
	require.NoError(t, client.Close())
	assert.Zero(t, rig.Count(t, s, rig.ReceiptPrefix))
}

func TestReceiptsTakeNothingFromAClient(t *testing.T) {
	t.Parallel()
	client, ctx := rig.NewClient(t, etcdtest.New(t).Config(), store.WithReceipts(rig.ReceiptPrefix)), rig.Within(t, rig.Patience)
	var puts []clientv3.Op
	for key := range slices.Values(rig.Numbered("/k/", 128)) {
		puts = append(puts, clientv3.OpPut(key, ""))
	}
	require.NoError(t, rig.Second(client.Txn(ctx).Then(puts...).Commit()), "it has no room for a receipt")
	assert.GreaterOrEqual(t, rig.Must(client.Delete(ctx, "", clientv3.WithPrefix())).Deleted, int64(128))
	require.NoError(t, rig.Second(client.Put(rig.Within(t, 20*time.Second), "k", "")))
}
