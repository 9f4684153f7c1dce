package mirror

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"sort"
	"sync"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// A View remembers its last revisions, with the objects as it decoded them. A watcher is
// only a position among those, so it costs no memory, and one that stalls delays nobody.
const (
	maxRemembered      = 10_000
	maxRememberedBytes = 32 << 20 // of the stored values, old and new
	// A watcher gets a progress mark after this many revisions that its filter left empty,
	// so that it always has one to resume from.
	markEvery = 1000
)

// WatchOptions are the options of a View's Watch.
type WatchOptions[T any] struct {
	// AfterRevision is one that the View still remembers, such as a Snapshot's or an earlier
	// item's. With 0, the first item has the present objects, as Added.
	AfterRevision int64
	// Filter, if not nil, selects the objects. One that begins to match is Added, and one
	// that ceases to is Deleted. It runs on the watcher's goroutine.
	Filter func(resource.Object[T]) bool
}

// Watch yields the changes to the View's objects, one whole revision at a time, with nothing
// missed or repeated. It costs etcd nothing, and decodes nothing. The values are shared, as a
// Snapshot's are, and each event has Previous if there is one. An object that cannot be
// decoded passes any filter, with Err. If it can be later, it is Modified at the View's
// revision of that time.
//
// It ends only with an error that says why. That is store.ErrCompacted if the View does not
// remember the revisions that come next: it keeps 10,000, or 32 MiB of values, and none from
// before the Mirror last had to list again.
func (v *View[T]) Watch(ctx context.Context, opts WatchOptions[T]) iter.Seq2[resource.Changes[T], error] {
	return func(yield func(resource.Changes[T], error) bool) {
		if err := v.watch(ctx, opts, func(changes resource.Changes[T]) bool { return yield(changes, nil) }); err != nil {
			yield(resource.Changes[T]{}, v.mirror.annotate(err))
		}
	}
}

func (v *View[T]) watch(ctx context.Context, opts WatchOptions[T], deliver func(resource.Changes[T]) bool) error {
	if err := cmp.Or(fault.CheckRevision(opts.AfterRevision), ctx.Err(), v.err()); err != nil {
		return err
	}
	at := cursor{revision: opts.AfterRevision}
	if c := v.current.Load(); opts.AfterRevision == 0 {
		at = cursor{c.source.revision, c.position}
		present := revision[T]{number: at.revision}
		c.items.Scan(func(_ string, i *item[T]) bool {
			present.changes = append(present.changes, transition[T]{after: i})
			return true
		})
		if !deliver(present.through(opts.Filter)) {
			return nil
		}
	}
	for skipped := 0; ; {
		c := v.current.Load()
		next, err := v.past.next(&at)
		switch {
		case err != nil || ctx.Err() != nil:
			return cmp.Or(ctx.Err(), err)
		case next == nil:
			select {
			case <-c.replaced:
			case <-ctx.Done():
			case <-v.stopped:
				if v.current.Load() == c {
					return v.err()
				}
			}
			continue
		}
		changes := next.through(opts.Filter)
		if skipped++; len(changes.Events) > 0 || skipped == markEvery {
			if skipped = 0; !deliver(changes) {
				return nil
			}
		}
	}
}

// transition is what became of one object. One of the two may be nil.
type transition[T any] struct{ before, after *item[T] }

// revision is what one did to a View. It never changes.
type revision[T any] struct {
	number  int64
	changes []transition[T]
	bytes   int
	// redecoded says that nothing has changed in etcd: an object could at last be decoded.
	redecoded bool
}

// through returns r as a watcher with that filter sees it.
func (r *revision[T]) through(filter func(resource.Object[T]) bool) resource.Changes[T] {
	passes := func(i *item[T]) bool { return i != nil && (i.err != nil || filter == nil || filter(i.object)) }
	changes := resource.Changes[T]{Revision: r.number}
	for _, t := range r.changes {
		var event resource.Event[T]
		was, is := passes(t.before), passes(t.after)
		switch {
		case was && is:
			event = resource.Event[T]{Type: resource.Modified, Object: t.after.object}
		case is:
			event = resource.Event[T]{Type: resource.Added, Object: t.after.object}
		case was:
			event = resource.Event[T]{Type: resource.Deleted, Object: resource.Object[T]{Ref: t.before.object.Ref, Revision: r.number}}
		default:
			continue
		}
		if was && t.before.err == nil {
			event.Previous = new(t.before.object)
		}
		if is && t.after.err != nil {
			event.Err = t.after.err
		}
		changes.Events = append(changes.Events, event)
	}
	return changes
}

// past is the revisions that a View remembers. It is safe for concurrent use.
type past[T any] struct {
	mu        sync.RWMutex
	revisions []*revision[T]
	dropped   int64 // how many came before those
	floor     int64 // it has every revision after this one
	bytes     int
}

// cursor is a watcher's place in the past.
type cursor struct {
	revision int64 // that it has reached
	position int64 // one more than the number of revisions before its next; 0 if that is to be looked up
}

// add remembers r, and returns the position after it.
func (p *past[T]) add(r *revision[T]) (position int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(r.changes) > 0 {
		p.revisions, p.bytes = append(p.revisions, r), p.bytes+r.bytes
	}
	for len(p.revisions) > maxRemembered || p.bytes > maxRememberedBytes && len(p.revisions) > 1 {
		p.floor, p.bytes, p.dropped = max(p.floor, p.revisions[0].number), p.bytes-p.revisions[0].bytes, p.dropped+1
		p.revisions[0], p.revisions = nil, p.revisions[1:]
	}
	return p.dropped + int64(len(p.revisions)) + 1
}

// restart forgets all up to floor, and returns the position after that.
func (p *past[T]) restart(floor int64) (position int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.revisions, p.dropped, p.floor, p.bytes = nil, p.dropped+int64(len(p.revisions))+1, floor, 0
	return p.dropped + 1
}

// next moves at past the revision that follows it, and returns that, or nil if there is none yet.
func (p *past[T]) next(at *cursor) (*revision[T], error) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	i := int(at.position - 1 - p.dropped)
	if at.position == 0 && at.revision >= p.floor {
		i = sort.Search(len(p.revisions), func(i int) bool {
			r := p.revisions[i]
			return r.number > at.revision || r.number == at.revision && r.redecoded
		})
	}
	if i < 0 {
		return nil, fmt.Errorf("%w: the watch is at revision %d, and the view remembers what came after %d", store.ErrCompacted, at.revision, p.floor)
	}
	if i == len(p.revisions) {
		return nil, nil
	}
	at.revision, at.position = p.revisions[i].number, p.dropped+int64(i)+2
	return p.revisions[i], nil
}
