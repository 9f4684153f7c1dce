package storage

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
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func TestWritesCompareTheModRevision(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, _ bool, opt store.Option) {
		c, _ := rig.Start(t)
		s, ctx := rig.Open(t, c.Config(), opt), t.Context()
		created, err := s.OptimisticPut(ctx, "k", []byte("1"), 0, store.PutOptions{GetOnFailure: true})
		require.NoError(t, err)
		assert.Equal(t, store.PutResponse{Succeeded: true, Revision: rig.Get(t, s, "k").ModRevision}, created)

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
	rig.WithAndWithoutReceipts(t, func(t *testing.T, _ bool, opt store.Option) {
		c, _ := rig.Start(t)
		s := rig.Open(t, c.Config(), opt)
		guard := txn.Guard{Key: "guard", ModRevision: rig.Set(t, s, "guard", "")}
		old := rig.Set(t, s, "old", "v")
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
		require.ErrorIs(t, rig.Second(s.OptimisticPut(t.Context(), "new", nil, 0, store.PutOptions{Guards: request.Guards})), store.ErrGuardFailed)
		require.ErrorIs(t, rig.Second(s.OptimisticDelete(t.Context(), "old", old, store.DeleteOptions{Guards: request.Guards})), store.ErrGuardFailed)
		assert.Nil(t, rig.Get(t, s, "new"))

		request.Guards[1], request.Writes[1].ExpectedRevision = guard, old
		result, err = s.Commit(t.Context(), request)
		require.NoError(t, err)
		assert.Equal(t, txn.Result{Succeeded: true, Revision: rig.Get(t, s, "new").ModRevision}, result)
		assert.Nil(t, rig.Get(t, s, "old"))
	})
}

func TestBadWritesAreRefusedWithoutDoubt(t *testing.T) {
	_, s := rig.Start(t)
	ctx := t.Context()
	ended, cancel := context.WithCancel(ctx)
	cancel()
	put := func(key string, size int, revision int64, opts store.PutOptions) error {
		return rig.Second(s.OptimisticPut(ctx, key, make([]byte, size), revision, opts))
	}
	commit := func(writes ...txn.Write) error { return rig.Second(s.Commit(ctx, txn.Request{Writes: writes})) }
	var many []txn.Write
	for _, key := range rig.Numbered("k", 129) {
		many = append(many, txn.Write{Key: key})
	}
	for class, errs := range map[error][]error{
		store.ErrInvalid: {
			put("", 0, 0, store.PutOptions{}), put("k", 0, -1, store.PutOptions{}),
			put("k", 0, 0, store.PutOptions{Guards: []txn.Guard{{}}}),
			put("k", 0, 0, store.PutOptions{TTL: -time.Second}), put("k", 0, 0, store.PutOptions{TTL: 30}),
			put("k", 0, 0, store.PutOptions{TTL: 1<<63 - 1}), put("k", 0, 0, store.PutOptions{TTL: time.Hour, LeaseID: 1}),
			commit(), commit(many[0], many[0]), commit(txn.Write{Key: "k", Delete: true, Value: []byte("v")}),
			rig.Second(s.Get(ctx, "", store.GetOptions{})), rig.Second(s.Count(ctx, "", store.CountOptions{Revision: -1})),
		},
		store.ErrTooLarge: {
			put("k", 1600<<10, 0, store.PutOptions{}), put("k", 3<<20, 0, store.PutOptions{}), commit(many...),
		},
		store.ErrLeaseNotFound: {put("k", 0, 0, store.PutOptions{LeaseID: 1})},
		context.Canceled:       {rig.Second(s.OptimisticPut(ended, "k", nil, 0, store.PutOptions{}))},
	} {
		for i, err := range errs {
			require.ErrorIs(t, err, class, i)
			require.NotErrorIs(t, err, store.ErrOutcomeUnknown, i)
		}
	}
	assert.Zero(t, rig.Count(t, s, ""))
}

func TestSizeLimitsAtEitherEnd(t *testing.T) {
	c, _ := rig.Start(t)
	cfg := c.Config()
	cfg.MaxCallSendMsgSize = 10 << 20
	_, err := rig.Open(t, cfg).OptimisticPut(t.Context(), "k", make([]byte, 3<<20), 0, store.PutOptions{})
	require.ErrorIs(t, err, store.ErrTooLarge)
	require.NotErrorIs(t, err, store.ErrOutcomeUnknown)

	// The same words, but from the client, about the reply to a write that was applied.
	cfg.MaxCallRecvMsgSize = 500
	s := rig.Open(t, cfg)
	var request txn.Request
	for _, key := range rig.Numbered("k", 100) {
		request.Writes = append(request.Writes, txn.Write{Key: key})
	}
	_, err = s.Commit(t.Context(), request)
	require.ErrorIs(t, err, store.ErrTooLarge)
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)
	assert.Equal(t, 100, rig.Count(t, s, "k"))
}

func TestOversizedReplyToAHugeCommitIsUnknown(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t, etcdtest.WithFlags("--max-txn-ops=100000", "--max-request-bytes=10000000"))
	cfg := c.Config()
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 10<<20, 512<<10
	var request txn.Request
	for _, key := range rig.Numbered("k", 66_000) {
		request.Writes = append(request.Writes, txn.Write{Key: key})
	}
	s := rig.Open(t, cfg)
	_, err := s.Commit(rig.Within(t, rig.Patience), request)
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)
	rig.Eventually(t, "it is applied", func() bool { return rig.Count(t, s, "k") == len(request.Writes) })
}

func TestDroppedReply(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, other := rig.Start(t)
		link, cfg := rig.OwnLink(t, c)
		s, ctx := rig.Open(t, cfg, opt), rig.Within(t, rig.Patience)
		check := func(succeeded bool, revision int64, err error) {
			t.Helper()
			if !receipts {
				require.ErrorIs(t, err, store.ErrOutcomeUnknown)
				return
			}
			require.NoError(t, err)
			assert.True(t, succeeded)
			assert.Equal(t, revision, rig.WatchInBackground(t, other, "k", store.WatchOptions{AfterRevision: revision - 1}).Next(t).Revision)
		}
		for version := range int64(2) { // a create, then an update
			link.DropReply()
			put, err := s.OptimisticPut(ctx, "k", nil, rig.Get(t, other, "k").GetModRevision(), store.PutOptions{})
			check(put.Succeeded, put.Revision, err)
			assert.Equal(t, version+1, rig.Get(t, other, "k").Version)
		}
		link.DropReply()
		deleted, err := s.OptimisticDelete(ctx, "k", rig.Get(t, other, "k").ModRevision, store.DeleteOptions{})
		check(deleted.Succeeded, deleted.Revision, err)
		assert.Nil(t, rig.Get(t, other, "k"))
	})
}

func TestLateRequest(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, other := rig.Start(t)
		link, cfg := rig.OwnLink(t, c)
		s, ctx := rig.Open(t, cfg, opt), rig.Within(t, rig.Patience)

		// An update is sent again, and its late copy can no longer match.
		held := link.HoldRequest()
		put, err := s.OptimisticPut(ctx, "updated", nil, rig.Set(t, other, "updated", "v"), store.PutOptions{})
		require.NoError(t, err)
		assert.True(t, put.Succeeded)
		held.Deliver()
		assert.EqualValues(t, 2, rig.Get(t, other, "updated").Version)

		// A create's late copy would match again after a delete.
		held = link.HoldRequest()
		put, err = s.OptimisticPut(ctx, "created", nil, 0, store.PutOptions{})
		if !receipts {
			require.ErrorIs(t, err, store.ErrOutcomeUnknown)
			assert.Nil(t, rig.Get(t, other, "created"), "it must not have been sent again")
			held.Deliver()
			assert.NotNil(t, rig.Get(t, other, "created"))
			return
		}
		require.NoError(t, err)
		assert.True(t, put.Succeeded)
		rig.Remove(t, other, "created")
		held.Deliver()
		assert.Nil(t, rig.Get(t, other, "created"))
	})
}

func TestRivalWithEqualBytesProvesNothing(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, rival := rig.Start(t)
		link, cfg := rig.OwnLink(t, c)
		spy, cfg := rig.SpyOn(cfg)
		s, five := rig.Open(t, cfg, opt), rig.Set(t, rival, "k", "5")
		rig.Set(t, s, "warm-up", "")

		// The Store hears of the broken connection only once the rival has won.
		held := link.HoldRequest()
		var put store.PutResponse
		var err error
		resume := spy.Jam(t, func(i int) {
			if i == 0 {
				put, err = s.OptimisticPut(t.Context(), "k", []byte("6"), five, store.PutOptions{})
			} else {
				_, _ = s.Get(t.Context(), "k", store.GetOptions{})
			}
		})
		rig.Receive(t, held.Caught())
		rig.Set(t, rival, "k", "6")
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
	c, other := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	s := rig.Open(t, cfg, store.WithReceipts(rig.ReceiptPrefix))
	held, fenced := link.HoldRequest(), link.DropReply()
	put, err := s.OptimisticPut(rig.Within(t, rig.Patience), "k", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	assert.True(t, put.Succeeded)
	rig.Receive(t, fenced)
	held.Deliver()
	assert.Equal(t, put.Revision, rig.Get(t, other, "k").CreateRevision)
}

func receiptLease(t *testing.T, s *store.Store) clientv3.LeaseID {
	t.Helper()
	kvs, _ := rig.AllPages(t, s, rig.ReceiptPrefix, store.ListOptions{})
	require.NotEmpty(t, kvs)
	for _, kv := range kvs {
		require.Equal(t, kvs[0].Lease, kv.Lease)
		require.Regexp(t, fmt.Sprintf(`^%s%016x/\d*$`, rig.ReceiptPrefix, kv.Lease), string(kv.Key))
		require.Equal(t, "1", string(kv.Value))
	}
	return clientv3.LeaseID(kvs[0].Lease)
}

func TestExpiredReceiptLeavesTheOutcomeUnknown(t *testing.T) {
	c, other := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	spy, cfg := rig.SpyOn(cfg)
	s := rig.Open(t, cfg, store.WithReceipts(rig.ReceiptPrefix))
	rig.Set(t, s, "warm-up", "")
	dropped := link.DropReply()
	var err error
	resume := spy.Jam(t, func(i int) {
		if i == 0 {
			_, err = s.OptimisticPut(t.Context(), "k", nil, 0, store.PutOptions{})
		} else {
			_, _ = s.Get(t.Context(), "k", store.GetOptions{})
		}
	})
	rig.Receive(t, dropped)
	require.NoError(t, other.Revoke(t.Context(), receiptLease(t, other)))
	resume()
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)

	// Between writes, the same loss costs nothing.
	rig.Set(t, s, "k", "1")
	require.NoError(t, other.Revoke(t.Context(), receiptLease(t, other)))
	rig.Set(t, s, "k", "2")
	assert.EqualValues(t, 3, rig.Get(t, other, "k").Version)
}

func TestReceiptsAreBoundedAndVanish(t *testing.T) {
	c, other := rig.Start(t)
	s := rig.Open(t, c.Config(), store.WithReceipts(rig.ReceiptPrefix))
	keys := rig.Numbered("/k/", 1500)
	rig.Concurrently(len(keys), func(i int) {
		put, err := s.OptimisticPut(rig.Within(t, rig.Patience), keys[i], nil, 0, store.PutOptions{})
		assert.NoError(t, err)
		assert.True(t, put.Succeeded)
	})
	assert.LessOrEqual(t, rig.Count(t, other, rig.ReceiptPrefix), 1025)
	left, err := other.TimeToLive(t.Context(), receiptLease(t, other))
	require.NoError(t, err)
	assert.LessOrEqual(t, left, time.Minute, "which is when they would go after a crash")

	require.NoError(t, s.Close())
	assert.Zero(t, rig.Count(t, other, rig.ReceiptPrefix))
}

func TestFullDatabase(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, _ := rig.Start(t, etcdtest.WithQuota(4<<20))
		s, ctx := rig.Open(t, c.Config(), opt), rig.Within(t, rig.Patience)
		rig.Concurrently(32, func(writer int) {
			for _, key := range rig.Numbered(fmt.Sprintf("/k/%d/", writer), 10_000) {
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
		rig.Eventually(t, "the alarm shows", func() bool {
			status, err := s.Status(ctx)
			return err == nil && fmt.Sprint(status.Members[0].Alarms) == "[NOSPACE]"
		})

		kvs, _ := rig.AllPages(t, s, "/k/", store.ListOptions{KeysOnly: true})
		rig.Concurrently(len(kvs), func(i int) {
			if i%4 == 0 {
				assert.ErrorIs(t, rig.Second(s.OptimisticPut(ctx, fmt.Sprint("/more/", i), nil, 0, store.PutOptions{})), store.ErrNoSpace)
			}
			deleted, err := s.OptimisticDelete(ctx, string(kvs[i].Key), kvs[i].ModRevision, store.DeleteOptions{})
			assert.NoError(t, err)
			assert.True(t, deleted.Succeeded)
		})

		client := rig.KubernetesClient(t, s)
		revision, err := s.Revision(ctx)
		require.NoError(t, err)
		require.NoError(t, rig.Second(client.Compact(ctx, revision, clientv3.WithCompactPhysical())))
		require.NoError(t, rig.Second(client.Defragment(ctx, client.Endpoints()[0])))
		rig.Eventually(t, "writes work again", func() bool {
			require.NoError(t, rig.Second(client.AlarmDisarm(ctx, (*clientv3.AlarmMember)(&pb.AlarmMember{}))))
			return rig.Second(s.Update(ctx, "recovered", rig.Increment, store.UpdateOptions{})) == nil
		})
	})
}

func TestReceiptsOfVersion1AreLeftAlone(t *testing.T) {
	c, other := rig.Start(t)
	var left map[string]string
	require.NoError(t, json.Unmarshal([]byte(rig.Fixture(t, "receipts-v1.json")), &left))
	for key, value := range left {
		rig.Set(t, other, key, value)
	}
	s := rig.Open(t, c.Config(), store.WithReceipts(rig.ReceiptPrefix))
	c.Members()[0].Link().DropReply()
	rig.Set(t, s, "k", "v")
	require.NoError(t, s.Close())
	assert.Len(t, left, rig.Count(t, other, rig.ReceiptPrefix))
}
