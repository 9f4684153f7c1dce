package integration

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func increment(current *mvccpb.KeyValue) (*store.Edit, error) {
	n, _ := strconv.Atoi(string(current.GetValue()))
	return &store.Edit{Value: []byte(strconv.Itoa(n + 1))}, nil
}

func always(edit *store.Edit) func(*mvccpb.KeyValue) (*store.Edit, error) {
	return func(*mvccpb.KeyValue) (*store.Edit, error) { return edit, nil }
}

func TestHotKeyTakesOneTransactionForEachUpdate(t *testing.T) {
	c, rival := start(t)
	spy, cfg := spyOn(c.Config())
	s := open(t, cfg)
	add := func(s *store.Store) {
		for range 5 {
			assert.NoError(t, second(s.Update(t.Context(), "n", increment, store.UpdateOptions{})))
		}
	}
	concurrently(64, func(int) { add(s) })
	assert.Equal(t, "320", string(get(t, rival, "n").Value))
	assert.Equal(t, 320, spy.count("Txn"))
	assert.Less(t, spy.count("Range"), 32)

	concurrently(32, func(i int) { add([]*store.Store{s, rival}[i%2]) })
	assert.Equal(t, "480", string(get(t, rival, "n").Value))
}

func TestUpdateReportsTheKeyAsStored(t *testing.T) {
	_, s := start(t)
	update := func(edit *store.Edit, changed bool) *mvccpb.KeyValue {
		t.Helper()
		response, err := s.Update(t.Context(), "k", always(edit), store.UpdateOptions{})
		require.NoError(t, err)
		assert.Equal(t, changed, response.Changed)
		assert.Equal(t, get(t, s, "k").String(), response.KV.String())
		return response.KV
	}
	update(&store.Edit{Delete: true}, false)
	lease := update(&store.Edit{Value: []byte("1"), TTL: time.Hour}, true).Lease
	assert.NotZero(t, lease)
	assert.Equal(t, lease, update(&store.Edit{Value: []byte("2")}, true).Lease)
	update(nil, false)
	assert.Zero(t, update(&store.Edit{Value: []byte("3"), ClearTTL: true}, true).Lease)
	assert.Nil(t, update(&store.Edit{Delete: true}, true))

	require.ErrorIs(t, second(s.Update(t.Context(), "k", always(&store.Edit{ClearTTL: true, TTL: time.Hour}), store.UpdateOptions{})), store.ErrInvalid)
	require.ErrorIs(t, second(s.Update(t.Context(), "k", nil, store.UpdateOptions{})), store.ErrInvalid)
	guards := []txn.Guard{{Key: "g", ModRevision: 1}}
	require.ErrorIs(t, second(s.Update(t.Context(), "k", increment, store.UpdateOptions{Guards: guards})), store.ErrGuardFailed)
}

// holdTurn starts an Update that keeps its turn until the returned function is
// called, and then does last.
func holdTurn(t *testing.T, s *store.Store, key string, last func(*mvccpb.KeyValue) (*store.Edit, error)) (finish func()) {
	t.Helper()
	entered, proceed, done := make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		defer func() { _ = recover() }()
		_, _ = s.Update(t.Context(), key, func(current *mvccpb.KeyValue) (*store.Edit, error) {
			close(entered)
			<-proceed
			return last(current)
		}, store.UpdateOptions{})
	}()
	receive(t, entered)
	return func() {
		close(proceed)
		receive(t, done)
	}
}

func TestGuessedValueDecidesNothing(t *testing.T) {
	c, s := start(t)
	rival := open(t, c.Config())
	refusal := errors.New("not yet")
	for key, verdict := range map[string]error{"error": refusal, "nil edit": nil} {
		finish := holdTurn(t, s, key, always(&store.Edit{Value: []byte("guess")}))
		var seen []string
		queued := queue(t.Context(), t, func(ctx context.Context) error {
			return second(s.Update(ctx, key, func(current *mvccpb.KeyValue) (*store.Edit, error) {
				if seen = append(seen, string(current.Value)); len(seen) == 1 {
					current.Value[0] = '!' // a private copy
					assert.NoError(t, second(rival.Update(t.Context(), key, always(&store.Edit{Value: []byte("truth")}), store.UpdateOptions{})))
					return nil, verdict
				}
				return &store.Edit{Value: []byte("done")}, nil
			}, store.UpdateOptions{}))
		})
		finish()
		require.NoError(t, receive(t, queued))
		assert.Equal(t, []string{"guess", "truth"}, seen)
	}
	_, err := s.Update(t.Context(), "k", func(*mvccpb.KeyValue) (*store.Edit, error) { return nil, refusal }, store.UpdateOptions{})
	require.ErrorIs(t, err, refusal)
}

func TestQueuedUpdatesSurviveCancelsAndPanics(t *testing.T) {
	_, s := start(t)
	finish := holdTurn(t, s, "n", func(*mvccpb.KeyValue) (*store.Edit, error) { panic("in change") })
	update := func(ctx context.Context) error { return second(s.Update(ctx, "n", increment, store.UpdateOptions{})) }
	ctx, cancel := context.WithCancel(t.Context())
	cancelled, patient := queue(ctx, t, update), queue(t.Context(), t, update)
	cancel()
	require.ErrorIs(t, receive(t, cancelled), context.Canceled)
	finish()
	require.NoError(t, receive(t, patient))
	assert.Equal(t, "1", string(get(t, s, "n").Value))
}

func TestChangeIsNotCalledAfterAnUnknownOutcome(t *testing.T) {
	c, s := start(t)
	set(t, s, "n", "5")
	c.Members()[0].Link().DropReply()
	calls := 0
	_, err := s.Update(t.Context(), "n", func(current *mvccpb.KeyValue) (*store.Edit, error) {
		calls++
		return increment(current)
	}, store.UpdateOptions{})
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)
	assert.Equal(t, 1, calls)
	assert.Equal(t, "6", string(get(t, s, "n").Value))
}

func TestCombinedUpdatesAreWrittenTogether(t *testing.T) {
	_, s := start(t)
	values := make([]bool, 64*5+1)
	concurrently(64, func(int) {
		for range 5 {
			response, err := s.Update(t.Context(), "n", increment, store.UpdateOptions{Combine: true})
			if assert.NoError(t, err) {
				n, _ := strconv.Atoi(string(response.KV.Value))
				values[n] = true
			}
		}
	})
	assert.NotContains(t, values[1:], false, "each caller got its own value")
	assert.Less(t, get(t, s, "n").Version, int64(64))
}

func TestUpdateIsFairBetweenStores(t *testing.T) {
	c, busy := start(t)
	var crowds, newcomers atomic.Int64
	ctx, stop := context.WithCancel(t.Context())
	concurrently(17, func(i int) {
		s, done := busy, &crowds
		if i == 0 {
			s, done = open(t, c.Config()), &newcomers
			defer stop()
			crowds.Store(0)
		}
		for ctx.Err() == nil && (i > 0 || newcomers.Load() < 30) {
			if second(s.Update(ctx, "n", increment, store.UpdateOptions{})) == nil {
				done.Add(1)
			}
		}
	})
	t.Log(crowds.Load(), "updates beside the newcomer's 30")
	assert.Less(t, crowds.Load(), int64(30*32))
}

func TestFourStoresShareAHotKey(t *testing.T) {
	c, _ := start(t)
	stores := []*store.Store{open(t, c.Config()), open(t, c.Config()), open(t, c.Config()), open(t, c.Config())}
	var done [4]atomic.Int64
	var total atomic.Int64
	concurrently(32, func(i int) {
		for total.Load() < 600 && assert.NoError(t, second(stores[i%4].Update(within(t, patience), "n", increment, store.UpdateOptions{}))) {
			done[i%4].Add(1)
			total.Add(1)
		}
	})
	for i := range done {
		assert.Greater(t, done[i].Load(), int64(30), "a fifth of an even share")
	}
}
