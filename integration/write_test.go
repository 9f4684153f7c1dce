package integration

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

const receiptPrefix = "/receipts/"

// withAndWithoutReceipts runs test twice, in parallel.
func withAndWithoutReceipts(t *testing.T, test func(t *testing.T, receipts bool, opt store.Option)) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) { test(t, false, store.Option{}) })
	t.Run("receipts", func(t *testing.T) { test(t, true, store.WithReceipts(receiptPrefix)) })
}

func TestWritesCompareTheModRevision(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, _ bool, opt store.Option) {
		c, _ := start(t)
		s, ctx := open(t, c.Config(), opt), t.Context()
		created, err := s.OptimisticPut(ctx, "k", []byte("1"), 0, store.PutOptions{GetOnFailure: true})
		require.NoError(t, err)
		assert.Equal(t, store.PutResponse{Succeeded: true, Revision: get(t, s, "k").ModRevision}, created)

		lost, err := s.OptimisticPut(ctx, "k", []byte("2"), 0, store.PutOptions{})
		require.NoError(t, err)
		assert.Equal(t, store.PutResponse{Revision: created.Revision}, lost)
		lost, err = s.OptimisticPut(ctx, "k", []byte("2"), created.Revision+1, store.PutOptions{GetOnFailure: true})
		require.NoError(t, err)
		assert.False(t, lost.Succeeded)
		assert.Equal(t, "1", string(lost.KV.Value))

		kept, err := s.OptimisticDelete(ctx, "k", 0, store.DeleteOptions{GetOnFailure: true})
		require.NoError(t, err)
		assert.False(t, kept.Succeeded)
		assert.Equal(t, created.Revision, kept.KV.ModRevision)
		deleted, err := s.OptimisticDelete(ctx, "k", created.Revision, store.DeleteOptions{GetOnFailure: true})
		require.NoError(t, err)
		assert.Equal(t, store.DeleteResponse{Succeeded: true, Revision: created.Revision + 1}, deleted)
		again, err := s.OptimisticDelete(ctx, "k", created.Revision, store.DeleteOptions{GetOnFailure: true})
		require.NoError(t, err)
		assert.Equal(t, store.DeleteResponse{Revision: deleted.Revision}, again)
	})
}

func TestCommitIsAllOrNothingAndGuardsOutrankComparisons(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, _ bool, opt store.Option) {
		c, _ := start(t)
		s := open(t, c.Config(), opt)
		guard := txn.Guard{Key: "guard", ModRevision: set(t, s, "guard", "")}
		old := set(t, s, "old", "v")
		request := txn.Request{
			Writes:       []txn.Write{{Key: "new", Value: []byte("v")}, {Key: "old", Delete: true, ExpectedRevision: old - 1}},
			Guards:       []txn.Guard{{Key: "absent"}, guard},
			GetOnFailure: true,
		}
		result, err := s.Commit(t.Context(), request)
		require.NoError(t, err)
		assert.False(t, result.Succeeded)
		assert.Nil(t, result.Current[0])
		assert.Equal(t, old, result.Current[1].ModRevision)

		request.Guards[1].ModRevision++
		_, err = s.Commit(t.Context(), request)
		require.ErrorIs(t, err, store.ErrGuardFailed)
		require.ErrorContains(t, err, `"guard"`)
		require.ErrorIs(t, second(s.OptimisticPut(t.Context(), "new", nil, 0, store.PutOptions{Guards: request.Guards})), store.ErrGuardFailed)
		require.ErrorIs(t, second(s.OptimisticDelete(t.Context(), "old", old, store.DeleteOptions{Guards: request.Guards})), store.ErrGuardFailed)
		assert.Nil(t, get(t, s, "new"))

		request.Guards[1], request.Writes[1].ExpectedRevision = guard, old
		result, err = s.Commit(t.Context(), request)
		require.NoError(t, err)
		assert.Equal(t, txn.Result{Succeeded: true, Revision: get(t, s, "new").ModRevision}, result)
		assert.Nil(t, get(t, s, "old"))
	})
}

func TestBadWritesAreRefusedWithoutDoubt(t *testing.T) {
	_, s := start(t)
	ctx := t.Context()
	ended, cancel := context.WithCancel(ctx)
	cancel()
	put := func(key string, size int, revision int64, opts store.PutOptions) error {
		return second(s.OptimisticPut(ctx, key, make([]byte, size), revision, opts))
	}
	commit := func(writes ...txn.Write) error { return second(s.Commit(ctx, txn.Request{Writes: writes})) }
	var many []txn.Write
	for _, key := range numbered("k", 129) {
		many = append(many, txn.Write{Key: key})
	}
	for class, errs := range map[error][]error{
		store.ErrInvalid: {
			put("", 0, 0, store.PutOptions{}), put("k", 0, -1, store.PutOptions{}),
			put("k", 0, 0, store.PutOptions{Guards: []txn.Guard{{}}}),
			put("k", 0, 0, store.PutOptions{TTL: -time.Second}), put("k", 0, 0, store.PutOptions{TTL: 30}),
			put("k", 0, 0, store.PutOptions{TTL: 1<<63 - 1}), put("k", 0, 0, store.PutOptions{TTL: time.Hour, LeaseID: 1}),
			commit(), commit(many[0], many[0]), commit(txn.Write{Key: "k", Delete: true, Value: []byte("v")}),
			second(s.Get(ctx, "", store.GetOptions{})), second(s.Count(ctx, "", store.CountOptions{Revision: -1})),
		},
		store.ErrTooLarge: {
			put("k", 1600<<10, 0, store.PutOptions{}), put("k", 3<<20, 0, store.PutOptions{}), commit(many...),
		},
		store.ErrLeaseNotFound: {put("k", 0, 0, store.PutOptions{LeaseID: 1})},
		context.Canceled:       {second(s.OptimisticPut(ended, "k", nil, 0, store.PutOptions{}))},
	} {
		for i, err := range errs {
			require.ErrorIs(t, err, class, i)
			require.NotErrorIs(t, err, store.ErrOutcomeUnknown, i)
		}
	}
	assert.Zero(t, count(t, s, ""))
}

func TestSizeLimitsAtEitherEnd(t *testing.T) {
	c, _ := start(t)
	cfg := c.Config()
	cfg.MaxCallSendMsgSize = 10 << 20
	_, err := open(t, cfg).OptimisticPut(t.Context(), "k", make([]byte, 3<<20), 0, store.PutOptions{})
	require.ErrorIs(t, err, store.ErrTooLarge)
	require.NotErrorIs(t, err, store.ErrOutcomeUnknown)

	// The same words, but from the client, about the reply to a write that was applied.
	cfg.MaxCallRecvMsgSize = 500
	s := open(t, cfg)
	var request txn.Request
	for _, key := range numbered("k", 100) {
		request.Writes = append(request.Writes, txn.Write{Key: key})
	}
	_, err = s.Commit(t.Context(), request)
	require.ErrorIs(t, err, store.ErrTooLarge)
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)
	assert.Equal(t, 100, count(t, s, "k"))
}

func TestOversizedReplyToAHugeCommitIsUnknown(t *testing.T) {
	slow(t)
	c, _ := start(t, etcdtest.WithFlags("--max-txn-ops=100000", "--max-request-bytes=10000000"))
	cfg := c.Config()
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 10<<20, 512<<10
	var request txn.Request
	for _, key := range numbered("k", 66_000) {
		request.Writes = append(request.Writes, txn.Write{Key: key})
	}
	s := open(t, cfg)
	_, err := s.Commit(within(t, patience), request)
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)
	eventually(t, "it is applied", func() bool { return count(t, s, "k") == len(request.Writes) })
}

func TestDroppedReply(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, other := start(t)
		link, cfg := ownLink(t, c)
		s, ctx := open(t, cfg, opt), within(t, patience)
		check := func(succeeded bool, revision int64, err error) {
			t.Helper()
			if !receipts {
				require.ErrorIs(t, err, store.ErrOutcomeUnknown)
				return
			}
			require.NoError(t, err)
			assert.True(t, succeeded)
			assert.Equal(t, revision, watchInBackground(t, other, "k", store.WatchOptions{AfterRevision: revision - 1}).next(t).Revision)
		}
		for version := range int64(2) { // a create, then an update
			link.DropReply()
			put, err := s.OptimisticPut(ctx, "k", nil, get(t, other, "k").GetModRevision(), store.PutOptions{})
			check(put.Succeeded, put.Revision, err)
			assert.Equal(t, version+1, get(t, other, "k").Version)
		}
		link.DropReply()
		deleted, err := s.OptimisticDelete(ctx, "k", get(t, other, "k").ModRevision, store.DeleteOptions{})
		check(deleted.Succeeded, deleted.Revision, err)
		assert.Nil(t, get(t, other, "k"))
	})
}

func TestLateRequest(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, other := start(t)
		link, cfg := ownLink(t, c)
		s, ctx := open(t, cfg, opt), within(t, patience)

		// An update is sent again, and its late copy can no longer match.
		held := link.HoldRequest()
		put, err := s.OptimisticPut(ctx, "updated", nil, set(t, other, "updated", "v"), store.PutOptions{})
		require.NoError(t, err)
		assert.True(t, put.Succeeded)
		held.Deliver()
		assert.EqualValues(t, 2, get(t, other, "updated").Version)

		// A create's late copy would match again after a delete.
		held = link.HoldRequest()
		put, err = s.OptimisticPut(ctx, "created", nil, 0, store.PutOptions{})
		if !receipts {
			require.ErrorIs(t, err, store.ErrOutcomeUnknown)
			assert.Nil(t, get(t, other, "created"), "it must not have been sent again")
			held.Deliver()
			assert.NotNil(t, get(t, other, "created"))
			return
		}
		require.NoError(t, err)
		assert.True(t, put.Succeeded)
		remove(t, other, "created")
		held.Deliver()
		assert.Nil(t, get(t, other, "created"))
	})
}

func TestRivalWithEqualBytesProvesNothing(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, rival := start(t)
		link, cfg := ownLink(t, c)
		spy, cfg := spyOn(cfg)
		s, five := open(t, cfg, opt), set(t, rival, "k", "5")
		set(t, s, "warm-up", "")

		// The Store hears of the broken connection only once the rival has won.
		held := link.HoldRequest()
		var put store.PutResponse
		var err error
		resume := spy.jam(t, func(i int) {
			if i == 0 {
				put, err = s.OptimisticPut(t.Context(), "k", []byte("6"), five, store.PutOptions{})
			} else {
				_, _ = s.Get(t.Context(), "k", store.GetOptions{})
			}
		})
		receive(t, held.Caught())
		set(t, rival, "k", "6")
		resume()
		assert.False(t, put.Succeeded)
		if receipts {
			require.NoError(t, err)
		} else {
			require.ErrorIs(t, err, store.ErrOutcomeUnknown)
		}
	})
}

func TestReceiptSurvivesALostFence(t *testing.T) {
	c, other := start(t)
	link, cfg := ownLink(t, c)
	s := open(t, cfg, store.WithReceipts(receiptPrefix))
	held, fenced := link.HoldRequest(), link.DropReply()
	put, err := s.OptimisticPut(within(t, patience), "k", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	assert.True(t, put.Succeeded)
	receive(t, fenced)
	held.Deliver()
	assert.Equal(t, put.Revision, get(t, other, "k").CreateRevision)
}

func receiptLease(t *testing.T, s *store.Store) clientv3.LeaseID {
	t.Helper()
	kvs, _ := allPages(t, s, receiptPrefix, store.ListOptions{})
	require.NotEmpty(t, kvs)
	for _, kv := range kvs {
		require.Equal(t, kvs[0].Lease, kv.Lease)
		require.Regexp(t, fmt.Sprintf(`^%s%016x/\d*$`, receiptPrefix, kv.Lease), string(kv.Key))
		require.Equal(t, "1", string(kv.Value))
	}
	return clientv3.LeaseID(kvs[0].Lease)
}

func TestExpiredReceiptLeavesTheOutcomeUnknown(t *testing.T) {
	c, other := start(t)
	link, cfg := ownLink(t, c)
	spy, cfg := spyOn(cfg)
	s := open(t, cfg, store.WithReceipts(receiptPrefix))
	set(t, s, "warm-up", "")
	dropped := link.DropReply()
	var err error
	resume := spy.jam(t, func(i int) {
		if i == 0 {
			_, err = s.OptimisticPut(t.Context(), "k", nil, 0, store.PutOptions{})
		} else {
			_, _ = s.Get(t.Context(), "k", store.GetOptions{})
		}
	})
	receive(t, dropped)
	require.NoError(t, other.Revoke(t.Context(), receiptLease(t, other)))
	resume()
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)

	// Between writes, the same loss costs nothing.
	set(t, s, "k", "1")
	require.NoError(t, other.Revoke(t.Context(), receiptLease(t, other)))
	set(t, s, "k", "2")
	assert.EqualValues(t, 3, get(t, other, "k").Version)
}

func TestReceiptsAreBoundedAndVanish(t *testing.T) {
	c, other := start(t)
	s := open(t, c.Config(), store.WithReceipts(receiptPrefix))
	keys := numbered("/k/", 1500)
	concurrently(len(keys), func(i int) {
		put, err := s.OptimisticPut(within(t, patience), keys[i], nil, 0, store.PutOptions{})
		assert.NoError(t, err)
		assert.True(t, put.Succeeded)
	})
	assert.LessOrEqual(t, count(t, other, receiptPrefix), 1025)
	left, err := other.TimeToLive(t.Context(), receiptLease(t, other))
	require.NoError(t, err)
	assert.LessOrEqual(t, left, time.Minute, "which is when they would go after a crash")

	require.NoError(t, s.Close())
	assert.Zero(t, count(t, other, receiptPrefix))
}

func TestFullDatabase(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, _ := start(t, etcdtest.WithQuota(4<<20))
		s, ctx := open(t, c.Config(), opt), within(t, patience)
		concurrently(32, func(writer int) {
			for _, key := range numbered(fmt.Sprintf("/k/%d/", writer), 10_000) {
				_, err := s.OptimisticPut(ctx, key, make([]byte, 10_000), 0, store.PutOptions{})
				if err == nil {
					continue
				}
				assert.ErrorIs(t, err, store.ErrNoSpace)
				assert.Equal(t, !receipts, errors.Is(err, store.ErrOutcomeUnknown))
				if found, _ := s.Get(ctx, key, store.GetOptions{}); receipts {
					assert.Nil(t, found.KV, "reported as not applied")
				}
				return
			}
		})
		eventually(t, "the alarm shows", func() bool {
			status, err := s.Status(ctx)
			return err == nil && fmt.Sprint(status.Members[0].Alarms) == "[NOSPACE]"
		})

		kvs, _ := allPages(t, s, "/k/", store.ListOptions{KeysOnly: true})
		concurrently(len(kvs), func(i int) {
			if i%4 == 0 {
				assert.ErrorIs(t, second(s.OptimisticPut(ctx, fmt.Sprint("/more/", i), nil, 0, store.PutOptions{})), store.ErrNoSpace)
			}
			deleted, err := s.OptimisticDelete(ctx, string(kvs[i].Key), kvs[i].ModRevision, store.DeleteOptions{})
			assert.NoError(t, err)
			assert.True(t, deleted.Succeeded)
		})

		client := kubernetesClient(t, s)
		revision, err := s.Revision(ctx)
		require.NoError(t, err)
		require.NoError(t, second(client.Compact(ctx, revision, clientv3.WithCompactPhysical())))
		require.NoError(t, second(client.Defragment(ctx, client.Endpoints()[0])))
		eventually(t, "writes work again", func() bool {
			require.NoError(t, second(client.AlarmDisarm(ctx, (*clientv3.AlarmMember)(&pb.AlarmMember{}))))
			return second(s.Update(ctx, "recovered", increment, store.UpdateOptions{})) == nil
		})
	})
}

func TestReceiptsOfVersion1AreLeftAlone(t *testing.T) {
	c, other := start(t)
	var left map[string]string
	require.NoError(t, json.Unmarshal([]byte(fixture(t, "receipts-v1.json")), &left))
	for key, value := range left {
		set(t, other, key, value)
	}
	s := open(t, c.Config(), store.WithReceipts(receiptPrefix))
	c.Members()[0].Link().DropReply()
	set(t, s, "k", "v")
	require.NoError(t, s.Close())
	assert.Len(t, left, count(t, other, receiptPrefix))
}
