package storage

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func TestHotKeyTakesOneTransactionForEachUpdate(t *testing.T) {
	c, rival := rig.Start(t)
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg)
	add := func(s *store.Store) {
		for range 5 {
			assert.NoError(t, rig.Second(s.Update(t.Context(), "n", rig.Increment, store.UpdateOptions{})))
		}
	}
	rig.Concurrently(64, func(int) { add(s) })
	assert.Equal(t, "320", string(rig.Get(t, rival, "n").Value))
	assert.Equal(t, 320, spy.Count("Txn"))
	assert.Less(t, spy.Count("Range"), 32)

	rig.Concurrently(32, func(i int) { add([]*store.Store{s, rival}[i%2]) })
	assert.Equal(t, "480", string(rig.Get(t, rival, "n").Value))
}

func TestUpdateReportsTheKeyAsStored(t *testing.T) {
	_, s := rig.Start(t)
	update := func(edit *store.Edit, changed bool) *mvccpb.KeyValue {
		t.Helper()
		response, err := s.Update(t.Context(), "k", rig.Always(edit), store.UpdateOptions{})
		require.NoError(t, err)
		assert.Equal(t, changed, response.Changed)
		assert.Equal(t, rig.Get(t, s, "k").String(), response.KV.String())
		return response.KV
	}
	update(&store.Edit{Delete: true}, false)
	lease := update(&store.Edit{Value: []byte("1"), TTL: time.Hour}, true).Lease
	assert.NotZero(t, lease)
	assert.Equal(t, lease, update(&store.Edit{Value: []byte("2")}, true).Lease)
	update(nil, false)
	assert.Zero(t, update(&store.Edit{Value: []byte("3"), ClearTTL: true}, true).Lease)
	assert.Nil(t, update(&store.Edit{Delete: true}, true))

	require.ErrorIs(t, rig.Second(s.Update(t.Context(), "k", rig.Always(&store.Edit{ClearTTL: true, TTL: time.Hour}), store.UpdateOptions{})), store.ErrInvalid)
	require.ErrorIs(t, rig.Second(s.Update(t.Context(), "k", nil, store.UpdateOptions{})), store.ErrInvalid)
	guards := []txn.Guard{{Key: "g", ModRevision: 1}}
	require.ErrorIs(t, rig.Second(s.Update(t.Context(), "k", rig.Increment, store.UpdateOptions{Guards: guards})), store.ErrGuardFailed)
}

// holdTurn starts an Update that keeps its turn until finish is called, and then does last. A function loses
// its turn after 250 ms, which a busy machine can take. finish reports whether that is sure not to have happened.
func holdTurn(t *testing.T, s *store.Store, key string, last func(*mvccpb.KeyValue) (*store.Edit, error)) (finish func() (kept bool)) {
	t.Helper()
	entered, proceed, done := make(chan struct{}), make(chan struct{}), make(chan struct{})
	began, enter := time.Now(), sync.OnceFunc(func() { close(entered) })
	go func() {
		defer close(done)
		defer func() { _ = recover() }()
		_, _ = s.Update(t.Context(), key, func(current *mvccpb.KeyValue) (*store.Edit, error) {
			enter()
			<-proceed
			return last(current)
		}, store.UpdateOptions{})
	}()
	rig.Receive(t, entered)
	return func() bool {
		close(proceed)
		rig.Receive(t, done)
		return time.Since(began) < 250*time.Millisecond
	}
}

func TestGuessedValueDecidesNothing(t *testing.T) {
	c, rival := rig.Start(t)
	refusal := errors.New("not yet")
	for key, verdict := range map[string]error{"error": refusal, "nil edit": nil} {
		var seen []string
		var err error
		rig.Eventually(t, "an Update has queued behind one that kept its turn", func() bool {
			s := rig.Open(t, c.Config()) // one that has seen a turn run out makes the next ones shorter
			rig.Set(t, rival, key, "before")
			finish := holdTurn(t, s, key, rig.Always(&store.Edit{Value: []byte("guess")}))
			seen = nil
			queued := rig.Queue(t.Context(), t, func(ctx context.Context) error {
				return rig.Second(s.Update(ctx, key, func(current *mvccpb.KeyValue) (*store.Edit, error) {
					if seen = append(seen, string(current.Value)); len(seen) == 1 {
						current.Value[0] = '!' // a private copy
						assert.NoError(t, rig.Second(rival.Update(t.Context(), key, rig.Always(&store.Edit{Value: []byte("truth")}), store.UpdateOptions{})))
						return nil, verdict
					}
					return &store.Edit{Value: []byte("done")}, nil
				}, store.UpdateOptions{}))
			})
			kept := finish()
			err = rig.Receive(t, queued)
			return kept
		})
		require.NoError(t, err)
		assert.Equal(t, []string{"guess", "truth"}, seen)
	}
	_, err := rival.Update(t.Context(), "k", func(*mvccpb.KeyValue) (*store.Edit, error) { return nil, refusal }, store.UpdateOptions{})
	require.ErrorIs(t, err, refusal)
}

func TestQueuedUpdatesSurviveCancelsAndPanics(t *testing.T) {
	c, reader := rig.Start(t)
	var cancelledErr error
	rig.Eventually(t, "Updates have queued behind one that kept its turn", func() bool {
		s := rig.Open(t, c.Config()) // one that has seen a turn run out makes the next ones shorter
		rig.Set(t, reader, "n", "0")
		finish := holdTurn(t, s, "n", func(*mvccpb.KeyValue) (*store.Edit, error) { panic("in change") })
		update := func(ctx context.Context) error {
			return rig.Second(s.Update(ctx, "n", rig.Increment, store.UpdateOptions{}))
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancelled, patient := rig.Queue(ctx, t, update), rig.Queue(t.Context(), t, update)
		cancel()
		cancelledErr = rig.Receive(t, cancelled)
		kept := finish()
		require.NoError(t, rig.Receive(t, patient))
		return kept
	})
	require.ErrorIs(t, cancelledErr, context.Canceled)
	assert.Equal(t, "1", string(rig.Get(t, reader, "n").Value))
}

func TestChangeIsNotCalledAfterAnUnknownOutcome(t *testing.T) {
	c, s := rig.Start(t)
	rig.Set(t, s, "n", "5")
	c.Members()[0].Link().DropReply()
	calls := 0
	_, err := s.Update(t.Context(), "n", func(current *mvccpb.KeyValue) (*store.Edit, error) {
		calls++
		return rig.Increment(current)
	}, store.UpdateOptions{})
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)
	assert.Equal(t, 1, calls)
	assert.Equal(t, "6", string(rig.Get(t, s, "n").Value))
}

func TestCombinedUpdatesAreWrittenTogether(t *testing.T) {
	_, s := rig.Start(t)
	values := make([]bool, 64*5+1)
	rig.Concurrently(64, func(int) {
		for range 5 {
			response, err := s.Update(t.Context(), "n", rig.Increment, store.UpdateOptions{Combine: true})
			if assert.NoError(t, err) {
				n, _ := strconv.Atoi(string(response.KV.Value))
				values[n] = true
			}
		}
	})
	assert.NotContains(t, values[1:], false, "each caller got its own value")
	assert.Less(t, rig.Get(t, s, "n").Version, int64(64))
}

func TestUpdateIsFairBetweenStores(t *testing.T) {
	c, busy := rig.Start(t)
	var crowds, newcomers atomic.Int64
	ctx, stop := context.WithCancel(t.Context())
	rig.Concurrently(17, func(i int) {
		s, done := busy, &crowds
		if i == 0 {
			s, done = rig.Open(t, c.Config()), &newcomers
			defer stop()
			crowds.Store(0)
		}
		for ctx.Err() == nil && (i > 0 || newcomers.Load() < 30) {
			if rig.Second(s.Update(ctx, "n", rig.Increment, store.UpdateOptions{})) == nil {
				done.Add(1)
			}
		}
	})
	t.Log(crowds.Load(), "updates beside the newcomer's 30")
	assert.Less(t, crowds.Load(), int64(30*32))
}

func TestFourStoresShareAHotKey(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t)
	stores := []*store.Store{rig.Open(t, c.Config()), rig.Open(t, c.Config()), rig.Open(t, c.Config()), rig.Open(t, c.Config())}
	var done [4]atomic.Int64
	var total atomic.Int64
	rig.Concurrently(32, func(i int) {
		for total.Load() < 600 && assert.NoError(t, rig.Second(stores[i%4].Update(rig.Within(t, rig.Patience), "n", rig.Increment, store.UpdateOptions{}))) {
			done[i%4].Add(1)
			total.Add(1)
		}
	})
	for i := range done {
		assert.Greater(t, done[i].Load(), int64(30), "a fifth of an even share")
	}
}
