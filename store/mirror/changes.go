package mirror

import (
	"context"
	"iter"
	"strings"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
)

// All that we keep for a consumer is the last snapshot that it was told of. While it keeps up, it gets the
// next step from a short list of recent steps that all consumers share. If it is so slow that this step has
// been dropped, it gets the difference between its snapshot and the current one. A queue for each consumer
// would have to block the Mirror, grow without bound, or lose changes.
const (
	maxRecentSteps = 1024
	maxRecentBytes = 4 << 20
	// The list may grow this many times longer while a View needs it, because a View's watchers must see
	// every revision.
	viewFactor = 16
)

// Watch yields the changes to the copy under prefix, which must start with the
// Mirror's. It makes no request to etcd. The first item is the present state, as
// puts, and comes even if that is empty. Each later one has events, which are the
// consumer's own and have PrevKv unless the key is new.
//
// An item is one revision while the consumer keeps up. For one that falls behind by
// 1,024 revisions or 4 MiB, and after a relist, it is the difference since the last
// item: changes to one key are merged, and a delete has the item's Revision. A slow
// consumer delays nobody, and holds on to one old copy at most.
//
// It ends only with an error that says why.
func (m *Mirror) Watch(ctx context.Context, prefix string) iter.Seq2[store.Changes, error] {
	return func(yield func(store.Changes, error) bool) {
		s, _, err := m.read(ctx, prefix, ReadOptions{}, source{})
		if err != nil {
			yield(store.Changes{}, err)
			return
		}
		if !yield(asEvents(s.revision, s.since(newSnapshot(0, 0), prefix)), nil) {
			return
		}
		for {
			var changes []change
			if s, changes, err = m.next(ctx, s, prefix); err != nil {
				yield(store.Changes{}, m.annotate(err))
				return
			}
			if len(changes) > 0 && !yield(asEvents(s.revision, changes), nil) {
				return
			}
		}
	}
}

func asEvents(revision int64, changes []change) store.Changes {
	events := make([]*mvccpb.Event, len(changes))
	for i, c := range changes {
		events[i] = &mvccpb.Event{Type: mvccpb.Event_PUT, Kv: c.after.keyValue(), PrevKv: c.before.keyValue()}
		if c.after == nil {
			events[i].Type, events[i].Kv = mvccpb.Event_DELETE, &mvccpb.KeyValue{Key: []byte(c.key()), ModRevision: revision}
		}
	}
	return store.Changes{Revision: revision, Events: events}
}

// next waits for a snapshot whose keys differ from those of s, and returns it with
// the changes under prefix.
func (m *Mirror) next(ctx context.Context, s *snapshot, prefix string) (*snapshot, []change, error) {
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	if err := m.wait(ctx, s.changed); err != nil {
		return nil, nil, err
	}
	next, found := m.recent.get(s.seq + 1)
	if !found {
		current := m.current.Load()
		return current, current.since(s, prefix), nil
	}
	var changes []change
	for _, c := range next.changes {
		if strings.HasPrefix(c.key(), prefix) {
			changes = append(changes, c)
		}
	}
	return next.snapshot, changes, nil
}

// recentSteps holds the last steps of the copy. Their seqs are consecutive.
type recentSteps struct {
	mu    sync.Mutex
	steps []step
	bytes int
	pins  map[*atomic.Int64]bool // the seq that each View has reached
}

// pin keeps the steps after reached, within limits, until release is called.
func (b *recentSteps) pin(seq int64) (reached *atomic.Int64, release func()) {
	reached = new(atomic.Int64)
	reached.Store(seq)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pins[reached] = true
	return reached, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.pins, reached)
	}
}

// overfull reports whether the oldest step should go. The caller holds mu.
func (b *recentSteps) overfull() bool {
	if len(b.steps) <= maxRecentSteps && b.bytes <= maxRecentBytes {
		return false
	}
	for reached := range b.pins {
		if reached.Load() < b.steps[0].seq {
			return len(b.steps) > viewFactor*maxRecentSteps || b.bytes > viewFactor*maxRecentBytes
		}
	}
	return true
}

// step is a snapshot, and the changes that led to it.
type step struct {
	*snapshot
	changes []change
	bytes   int
}

func (b *recentSteps) add(s *snapshot, changes []change) {
	const entryOverhead = 100
	added := step{snapshot: s, changes: changes}
	for _, c := range changes {
		for _, e := range []*entry{c.before, c.after} {
			if e != nil {
				added.bytes += len(e.key) + len(e.value) + entryOverhead
			}
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.steps, b.bytes = append(b.steps, added), b.bytes+added.bytes
	for b.overfull() {
		b.bytes -= b.steps[0].bytes
		b.steps[0], b.steps = step{}, b.steps[1:]
	}
}

func (b *recentSteps) get(seq int64) (_ step, found bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.steps) == 0 || seq < b.steps[0].seq {
		return step{}, false
	}
	return b.steps[seq-b.steps[0].seq], true
}

func (b *recentSteps) clear() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.steps, b.bytes = nil, 0
}
