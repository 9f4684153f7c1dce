package integration

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"path"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func transact(t *testing.T, s *store.Store, change func(*store.Tx) error, guards ...txn.Guard) (store.TransactResponse, error) {
	return s.Transact(within(t, patience), change, store.TransactOptions{Guards: guards})
}

func balance(tx *store.Tx, key string) int {
	kv, _ := tx.Get(key) // the Tx remembers an error
	n, _ := strconv.Atoi(string(kv.GetValue()))
	return n
}

func TestTransactNeverSeesOrLeavesATornState(t *testing.T) {
	c, s := start(t)
	stores, accounts := []*store.Store{s, open(t, c.Config())}, numbered("/bank/", 6)
	concurrently(16, func(i int) {
		random := rand.New(rand.NewPCG(1, uint64(i)))
		for range bulk(25) {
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
	assert.Len(t, etcdEvents(t, c, "/bank/"), 2*16*bulk(25))
}

func TestTransactRunsAgainOnlyIfWhatItReadHasChanged(t *testing.T) {
	_, s := start(t)
	for changed, want := range map[string]int{"read": 2, "absent": 2, "both": 2, "blind": 1, "prefetched": 1, "compaction": 2} {
		set(t, s, "read", "")
		runs := 0
		response, err := s.Transact(t.Context(), func(tx *store.Tx) error {
			balance(tx, "read")
			balance(tx, "absent")
			if runs++; runs == 1 && changed == "compaction" {
				compactAll(t, s)
			} else if runs == 1 {
				set(t, s, changed, "")
			}
			balance(tx, "both")
			return errors.Join(tx.Write("both", store.Edit{}), tx.Write("blind", store.Edit{}))
		}, store.TransactOptions{Prefetch: []string{"prefetched", "read"}})
		require.NoError(t, err)
		assert.Equal(t, want, runs, changed)
		assert.Equal(t, store.TransactResponse{Changed: true, Revision: get(t, s, "blind").ModRevision}, response)
	}
}

func TestTransactReadsItsOwnWritesAndKeepsLeases(t *testing.T) {
	_, s := start(t)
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
		require.NoError(t, second(s.Update(ctx, key, always(&store.Edit{LeaseID: old}), store.UpdateOptions{})))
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
	require.NoError(t, second(transact(t, s, write)))
	lease := func(key string) clientv3.LeaseID { return clientv3.LeaseID(get(t, s, key).Lease) }
	for key, want := range map[string]clientv3.LeaseID{"kept": old, "moved": other, "cleared": 0, "recreated": 0} {
		assert.Equal(t, want, lease(key), key)
	}

	require.NoError(t, s.Revoke(ctx, lease("day"))) // the pool does not know
	require.NoError(t, second(transact(t, s, write)))
	for key, want := range map[string]time.Duration{"minute": time.Minute, "day": 24 * time.Hour} {
		left, err := s.TimeToLive(ctx, lease(key))
		require.NoError(t, err)
		assert.InEpsilon(t, want, left, 0.5, key)
	}
}

func TestTransactWritesNothingUnlessAllIsWell(t *testing.T) {
	_, s := start(t)
	revision, mine := set(t, s, "k", "1"), errors.New("mine")
	var escaped *store.Tx
	for _, tc := range []struct {
		change func(*store.Tx) error
		guards []txn.Guard
		want   error
	}{
		{change: func(tx *store.Tx) error { escaped = tx; return nil }},
		{change: func(tx *store.Tx) error { return second(tx.Get("k")) }, guards: []txn.Guard{{Key: "k", ModRevision: txn.AnyRevision}}},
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
		response, err := transact(t, s, tc.change, tc.guards...)
		require.ErrorIs(t, err, tc.want)
		if err == nil {
			assert.Equal(t, store.TransactResponse{Revision: revision}, response)
		}
	}
	require.ErrorIs(t, escaped.Write("k", store.Edit{}), store.ErrInvalid)
	assert.Equal(t, revision+1, set(t, s, "k", "2"))
}

func TestTransactIsNotRunAgainAfterALostReply(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, _ := start(t)
		s, runs := open(t, c.Config(), opt), 0
		set(t, s, "k", "1")
		_, err := transact(t, s, func(tx *store.Tx) error {
			runs++
			defer c.Members()[0].Link().DropReply()
			return tx.Write("k", store.Edit{Value: fmt.Append(nil, balance(tx, "k")+1)})
		})
		assert.Equal(t, map[bool]verdict{true: applied, false: maybe}[receipts], verdictOf(true, err))
		assert.Equal(t, 1, runs)
		assert.Equal(t, "2", string(get(t, s, "k").Value))
	})
}

func TestAGuardCanAskOnlyThatAKeyExists(t *testing.T) {
	_, s := start(t)
	opts := store.UpdateOptions{Guards: []txn.Guard{{Key: "absent"}, {Key: "tenant", ModRevision: txn.AnyRevision}}}
	var failed *txn.GuardError
	require.ErrorAs(t, second(s.Update(t.Context(), "k", always(&store.Edit{}), opts)), &failed)
	assert.Equal(t, &txn.GuardError{Key: "tenant", Expected: txn.AnyRevision}, failed)
	for range 2 {
		set(t, s, "tenant", "")
		require.NoError(t, second(s.Update(t.Context(), "k", always(&store.Edit{}), opts)))
	}
}

func TestDeletePrefixHasTheFourOutcomes(t *testing.T) {
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		c, _ := start(t)
		s, ctx := open(t, c.Config(), opt), t.Context()
		fill(t, c, append(numbered("/a/", 300), "/a", "/a0", "/b/1", "/b/2", "\xff", "\xff\xff"), 1)
		written := set(t, s, "/a/late", "")

		response, err := s.DeletePrefix(ctx, "/a/", store.DeletePrefixOptions{UnchangedSince: written - 1})
		require.NoError(t, err)
		assert.Equal(t, store.DeletePrefixResponse{Revision: written}, response)
		require.ErrorIs(t, second(s.DeletePrefix(ctx, "/a/", store.DeletePrefixOptions{Guards: []txn.Guard{{Key: "/a"}}})), store.ErrGuardFailed)
		response, err = s.DeletePrefix(ctx, "/a/", store.DeletePrefixOptions{UnchangedSince: written})
		require.NoError(t, err)
		assert.Equal(t, store.DeletePrefixResponse{Succeeded: true, Deleted: 301, Revision: written + 1}, response)
		assert.Equal(t, 2, count(t, s, "/a"))
		for prefix, want := range map[string]int64{"/a/": 0, "\xff": 2} {
			response, err = s.DeletePrefix(ctx, prefix, store.DeletePrefixOptions{UnchangedSince: math.MaxInt64})
			require.NoError(t, err)
			assert.True(t, response.Succeeded)
			assert.Equal(t, want, response.Deleted)
		}

		c.Members()[0].Link().DropReply()
		response, err = s.DeletePrefix(ctx, "/b/", store.DeletePrefixOptions{})
		assert.Zero(t, count(t, s, "/b/"))
		refused := []string{""}
		if receipts {
			require.NoError(t, err)
			assert.EqualValues(t, 2, response.Deleted)
			refused = append(refused, "/", receiptPrefix, receiptPrefix+"0")
		} else {
			require.ErrorIs(t, err, store.ErrOutcomeUnknown)
		}
		for _, prefix := range refused {
			require.ErrorIs(t, second(s.DeletePrefix(ctx, prefix, store.DeletePrefixOptions{})), store.ErrInvalid)
		}
	})
}

// Each caller fills a prefix of its own and deletes it, again and again.
func TestFaultsNeverMakeAPrefixDeleteLie(t *testing.T) {
	slow(t)
	withAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		t.Parallel()
		rounds(t, func(t *testing.T, seed uint64) {
			c, s := startThree(t, opt)
			type outcome struct {
				store.DeletePrefixResponse
				verdict verdict
			}
			var outcomes sync.Map // by prefix
			during(t, c, seed, 4, func(running context.Context, id int, random *rand.Rand) {
				for n := 0; running.Err() == nil; n++ {
					prefix, request := fmt.Sprintf("/d/%d.%d/", id, n), txn.Request{}
					for _, key := range numbered(prefix, 1+random.IntN(4)) {
						request.Writes = append(request.Writes, txn.Write{Key: key})
					}
					ctx, cancel := context.WithTimeout(t.Context(), patience)
					if filled, err := s.Commit(ctx, request); err == nil {
						response, err := s.DeletePrefix(ctx, prefix, store.DeletePrefixOptions{UnchangedSince: filled.Revision * random.Int64N(2)})
						outcomes.Store(prefix, outcome{response, verdictOf(response.Succeeded, err)})
					}
					cancel()
					lasting(running, time.Duration(random.IntN(20))*time.Millisecond)
				}
			})
			happened := map[string]store.DeletePrefixResponse{}
			for _, event := range etcdEvents(t, c, "/d/") {
				if prefix := path.Dir(string(event.Kv.Key)) + "/"; event.Type == mvccpb.Event_DELETE {
					happened[prefix] = store.DeletePrefixResponse{Succeeded: true, Deleted: happened[prefix].Deleted + 1, Revision: event.Kv.ModRevision}
				}
			}
			require.NotEmpty(t, happened)
			for prefix, value := range outcomes.Range {
				if o := value.(outcome); o.verdict != maybe || receipts {
					require.Equal(t, happened[prefix.(string)], o.DeletePrefixResponse, "%s: %v", prefix, o.verdict)
					require.True(t, o.verdict == applied || !receipts, "%s: %v", prefix, o.verdict)
				}
			}
		})
	})
}

func TestATxThatIsNotFromTransactIsInvalid(t *testing.T) {
	for _, tx := range []*store.Tx{nil, {}} {
		require.ErrorIs(t, second(tx.Get("k")), store.ErrInvalid)
		require.ErrorIs(t, tx.Write("k", store.Edit{}), store.ErrInvalid)
	}
}
