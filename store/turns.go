package store

import (
	"context"
	"sync"
)

// turns queues the Updates of each key. Left to race, n callers would spend
// about n transactions on each update. A key that nobody is updating has no entry.
type turns struct {
	mu   sync.Mutex
	keys map[string]*turn
}

type turn struct {
	taken   chan struct{} // full while someone has the turn; senders queue in order
	callers int           // guarded by turns.mu
	last    *GetResponse  // what the last caller left, or nil; belongs to the turn
	outage  bool          // the last caller found etcd unavailable; likewise
}

// await returns once the caller has the turn on key, which it must pass on.
func (t *turns) await(ctx context.Context, closed <-chan struct{}, key string) (*turn, error) {
	t.mu.Lock()
	k := t.keys[key]
	if k == nil {
		if t.keys == nil {
			t.keys = map[string]*turn{}
		}
		k = &turn{taken: make(chan struct{}, 1)}
		t.keys[key] = k
	}
	k.callers++
	t.mu.Unlock()

	select {
	case k.taken <- struct{}{}:
		return k, nil
	case <-ctx.Done():
		t.leave(key, k)
		return nil, ctx.Err()
	case <-closed:
		t.leave(key, k)
		return nil, ErrClosed
	}
}

func (t *turns) pass(key string, k *turn) {
	t.leave(key, k)
	<-k.taken
}

func (t *turns) leave(key string, k *turn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if k.callers--; k.callers == 0 {
		delete(t.keys, key)
	}
}
