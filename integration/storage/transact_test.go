package storage

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func balance(tx *store.Tx, key string) int {
	kv, _ := tx.Get(key) // the Tx remembers an error
	n, _ := strconv.Atoi(string(kv.GetValue()))
	return n
}

func TestTransactNeverSeesOrLeavesATornState(t *testing.T) {
	c, s := rig.Start(t)
	stores, accounts := []*store.Store{s, rig.Open(t, c.Config())}, rig.Numbered("/bank/", 6)
	rig.Concurrently(16, func(i int) {
		random := rand.New(rand.NewPCG(1, uint64(i)))
		for range rig.Bulk(25) {
			order := random.Perm(len(accounts))
			_, err := stores[i%2].Transact(t.Context(), func(tx *store.Tx) error {
				total := 0
				for _, key := range accounts {
					total += balance(tx, key)
				}
				assert.Zero(t, total)
				from, to := accounts[order[0]], accounts[order[1]]
				return errors.Join(
					tx.Write(from, store.Edit{Value: fmt.Append(nil, balance(tx, from)-1)}),
					tx.Write(to, store.Edit{Value: fmt.Append(nil, balance(tx, to)+1)}))
			}, store.TransactOptions{Prefetch: accounts[:i%4]})
			assert.NoError(t, err)
		}
	})
	assert.Len(t, rig.EtcdEvents(t, c, "/bank/"), 2*16*rig.Bulk(25))
}

func TestTransactRunsAgainOnlyIfWhatItReadHasChanged(t *testing.T) {
	_, s := rig.Start(t)
	for changed, want := range map[string]int{"read": 2, "absent": 2, "both": 2, "blind": 1, "prefetched": 1, "compaction": 2} {
		rig.Set(t, s, "read", "")
		runs := 0
		response, err := s.Transact(t.Context(), func(tx *store.Tx) error {
			balance(tx, "read")
			balance(tx, "absent")
			if runs++; runs == 1 && changed == "compaction" {
				rig.CompactAll(t, s)
			} else if runs == 1 {
				rig.Set(t, s, changed, "")
			}
			balance(tx, "both")
			return errors.Join(tx.Write("both", store.Edit{}), tx.Write("blind", store.Edit{}))
		}, store.TransactOptions{Prefetch: []string{"prefetched", "read"}})
		require.NoError(t, err)
		assert.Equal(t, want, runs, changed)
		assert.Equal(t, store.TransactResponse{Changed: true, Revision: rig.Get(t, s, "blind").ModRevision}, response)
	}
}

func TestTransactReadsItsOwnWritesAndKeepsLeases(t *testing.T) {
	_, s := rig.Start(t)
	ctx := t.Context()
	old, err := s.Grant(ctx, time.Hour)
	require.NoError(t, err)
	other, err := s.Grant(ctx, time.Hour)
	require.NoError(t, err)
	edits := map[string][]store.Edit{
		"kept": {}, "moved": {{LeaseID: other}}, "cleared": {{ClearTTL: true}}, "recreated": {{Delete: true}},
		"minute": {{TTL: time.Minute}}, "day": {{TTL: 24 * time.Hour}},
	}
	for key := range edits {
		require.NoError(t, rig.Second(s.Update(ctx, key, rig.Always(&store.Edit{LeaseID: old}), store.UpdateOptions{})))
	}
	write := func(tx *store.Tx) error {
		for key, first := range edits {
			value := []byte("7")
			for _, edit := range append(first, store.Edit{Value: value}) {
				require.NoError(t, tx.Write(key, edit))
			}
			if value[0] = '8'; key != "kept" { // which is written unread
				assert.Equal(t, 7, balance(tx, key))
			}
		}
		return nil
	}
	require.NoError(t, rig.Second(rig.Transact(t, s, write)))
	lease := func(key string) clientv3.LeaseID { return clientv3.LeaseID(rig.Get(t, s, key).Lease) }
	for key, want := range map[string]clientv3.LeaseID{"kept": old, "moved": other, "cleared": 0, "recreated": 0} {
		assert.Equal(t, want, lease(key), key)
	}

	require.NoError(t, s.Revoke(ctx, lease("day"))) // the pool does not know
	require.NoError(t, rig.Second(rig.Transact(t, s, write)))
	for key, want := range map[string]time.Duration{"minute": time.Minute, "day": 24 * time.Hour} {
		left, err := s.TimeToLive(ctx, lease(key))
		require.NoError(t, err)
		assert.InEpsilon(t, want, left, 0.5, key)
	}
}

func TestTransactWritesNothingUnlessAllIsWell(t *testing.T) {
	_, s := rig.Start(t)
	revision, mine := rig.Set(t, s, "k", "1"), errors.New("mine")
	var escaped *store.Tx
	for _, tc := range []struct {
		change func(*store.Tx) error
		guards []txn.Guard
		want   error
	}{
		{change: func(tx *store.Tx) error { escaped = tx; return nil }},
		{change: func(tx *store.Tx) error { return rig.Second(tx.Get("k")) }, guards: []txn.Guard{{Key: "k", ModRevision: txn.AnyRevision}}},
		{change: func(tx *store.Tx) error { return tx.Write("absent", store.Edit{Delete: true}) }},
		{change: func(tx *store.Tx) error { return errors.Join(tx.Write("k", store.Edit{}), mine) }, want: mine},
		{change: func(tx *store.Tx) error { _ = tx.Write("k", store.Edit{}); balance(tx, ""); return nil }, want: store.ErrInvalid},
		{change: func(tx *store.Tx) error { _ = tx.Write("k", store.Edit{TTL: time.Hour, LeaseID: 1}); return nil }, want: store.ErrInvalid},
		{change: func(tx *store.Tx) error { return tx.Write("k", store.Edit{LeaseID: 1}) }, want: store.ErrLeaseNotFound},
		{change: func(tx *store.Tx) error { return tx.Write("k", store.Edit{}) }, guards: []txn.Guard{{Key: "k"}}, want: store.ErrGuardFailed},
		{change: func(*store.Tx) error { return nil }, guards: []txn.Guard{{Key: "k"}}, want: store.ErrGuardFailed},
		{change: func(*store.Tx) error { return nil }, guards: []txn.Guard{{Key: "k", ModRevision: -1}}, want: store.ErrInvalid},
		{want: store.ErrInvalid},
	} {
		response, err := rig.Transact(t, s, tc.change, tc.guards...)
		require.ErrorIs(t, err, tc.want)
		if err == nil {
			assert.Equal(t, store.TransactResponse{Revision: revision}, response)
		}
	}
	require.ErrorIs(t, escaped.Write("k", store.Edit{}), store.ErrInvalid)
	assert.Equal(t, revision+1, rig.Set(t, s, "k", "2"))
}

func TestTransactIsNotRunAgainAfterALostReply(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, _ := rig.Start(t)
		s, runs := rig.Open(t, c.Config(), opt), 0
		rig.Set(t, s, "k", "1")
		_, err := rig.Transact(t, s, func(tx *store.Tx) error {
			runs++
			defer c.Members()[0].Link().DropReply()
			return tx.Write("k", store.Edit{Value: fmt.Append(nil, balance(tx, "k")+1)})
		})
		assert.Equal(t, map[bool]rig.Verdict{true: rig.Applied, false: rig.Maybe}[receipts], rig.VerdictOf(true, err))
		assert.Equal(t, 1, runs)
		assert.Equal(t, "2", string(rig.Get(t, s, "k").Value))
	})
}

func TestAGuardCanAskOnlyThatAKeyExists(t *testing.T) {
	_, s := rig.Start(t)
	opts := store.UpdateOptions{Guards: []txn.Guard{{Key: "absent"}, {Key: "tenant", ModRevision: txn.AnyRevision}}}
	var failed *txn.GuardError
	require.ErrorAs(t, rig.Second(s.Update(t.Context(), "k", rig.Always(&store.Edit{}), opts)), &failed)
	assert.Equal(t, &txn.GuardError{Key: "tenant", Expected: txn.AnyRevision}, failed)
	for range 2 {
		rig.Set(t, s, "tenant", "")
		require.NoError(t, rig.Second(s.Update(t.Context(), "k", rig.Always(&store.Edit{}), opts)))
	}
}

func TestDeletePrefixHasTheFourOutcomes(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, _ := rig.Start(t)
		s, ctx := rig.Open(t, c.Config(), opt), t.Context()
		rig.Fill(t, c, append(rig.Numbered("/a/", 300), "/a", "/a0", "/b/1", "/b/2", "\xff", "\xff\xff"), 1)
		written := rig.Set(t, s, "/a/late", "")

		response, err := s.DeletePrefix(ctx, "/a/", store.DeletePrefixOptions{UnchangedSince: written - 1})
		require.NoError(t, err)
		assert.Equal(t, store.DeletePrefixResponse{Revision: written}, response)
		require.ErrorIs(t, rig.Second(s.DeletePrefix(ctx, "/a/", store.DeletePrefixOptions{Guards: []txn.Guard{{Key: "/a"}}})), store.ErrGuardFailed)
		response, err = s.DeletePrefix(ctx, "/a/", store.DeletePrefixOptions{UnchangedSince: written})
		require.NoError(t, err)
		assert.Equal(t, store.DeletePrefixResponse{Succeeded: true, Deleted: 301, Revision: written + 1}, response)
		assert.Equal(t, 2, rig.Count(t, s, "/a"))
		for prefix, want := range map[string]int64{"/a/": 0, "\xff": 2} {
			response, err = s.DeletePrefix(ctx, prefix, store.DeletePrefixOptions{UnchangedSince: math.MaxInt64})
			require.NoError(t, err)
			assert.True(t, response.Succeeded)
			assert.Equal(t, want, response.Deleted)
		}

		c.Members()[0].Link().DropReply()
		response, err = s.DeletePrefix(ctx, "/b/", store.DeletePrefixOptions{})
		assert.Zero(t, rig.Count(t, s, "/b/"))
		refused := []string{""}
		if receipts {
			require.NoError(t, err)
			assert.EqualValues(t, 2, response.Deleted)
			refused = append(refused, "/", rig.ReceiptPrefix, rig.ReceiptPrefix+"0")
		} else {
			require.ErrorIs(t, err, store.ErrOutcomeUnknown)
		}
		for _, prefix := range refused {
			require.ErrorIs(t, rig.Second(s.DeletePrefix(ctx, prefix, store.DeletePrefixOptions{})), store.ErrInvalid)
		}
	})
}

func TestATxThatIsNotFromTransactIsInvalid(t *testing.T) {
	for _, tx := range []*store.Tx{nil, {}} {
		require.ErrorIs(t, rig.Second(tx.Get("k")), store.ErrInvalid)
		require.ErrorIs(t, tx.Write("k", store.Edit{}), store.ErrInvalid)
	}
}
