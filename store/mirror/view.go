package mirror

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// An object that cannot be decoded is tried again, since a Transformer may only have
// lost its key service for a moment. The pause doubles between these two.
const firstRedecodePause, longestRedecodePause = 50 * time.Millisecond, 5 * time.Second

// Indexes has, by the name of each index, a function that returns the values
// under which an object is to be found. The functions must be safe for concurrent
// use, and must not change the object. One that panics makes that object undecodable.
type Indexes[T any] map[string]func(resource.Object[T]) []string

// View holds the objects of a Collection, decoded and indexed, and follows a
// Mirror. Each object is decoded once for each change, or less if the View falls
// behind. It is safe for concurrent use.
type View[T any] struct {
	mirror  *Mirror
	current atomic.Pointer[contents[T]]

	past       past[T]
	publishing sync.Mutex
	failures   chan struct{} // wakes retry

	closed  atomic.Bool
	stop    context.CancelFunc
	stopped chan struct{} // closed once it will advance no further
}

// NewView returns a View of c, whose prefix must start with m's. The View lasts
// until it or m is closed.
func NewView[T any](m *Mirror, c *resource.Collection[T], indexes Indexes[T]) (*View[T], error) {
	if m == nil || c == nil {
		return nil, fmt.Errorf("mirror: %w: a View needs a Mirror and a Collection", store.ErrInvalid)
	}
	for name, index := range indexes {
		if index == nil {
			return nil, m.annotate(fmt.Errorf("%w: the index %q has no function", store.ErrInvalid, name))
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	s, _, err := m.read(ctx, c.Prefix(), ReadOptions{}, source{})
	if err != nil {
		stop()
		return nil, err
	}
	v := &View[T]{mirror: m, failures: make(chan struct{}, 1), stop: stop, stopped: make(chan struct{})}
	needed, release := m.recent.pin(s.seq)
	first := newContents(c, maps.Clone(indexes)).at(s)
	first.position = v.past.restart(s.revision)
	v.current.Store(first)
	go func() {
		defer close(v.stopped)
		var retrying sync.WaitGroup
		retrying.Go(func() { v.retry(ctx) })
		v.follow(ctx, needed)
		release()
		stop()
		retrying.Wait()
	}()
	return v, nil
}

func (v *View[T]) follow(ctx context.Context, reached *atomic.Int64) {
	for c := v.current.Load(); ; {
		s, changes, err := v.mirror.next(ctx, c.source, c.collection.Prefix())
		if err != nil {
			return // it or the Mirror has stopped
		}
		c = v.publish(func(old *contents[T]) *contents[T] {
			next, r := old.with(s, changes, old.decode)
			if s.seq == old.source.seq+1 && s.listed == old.source.listed {
				next.position = v.past.add(r)
			} else { // the changes are those of several revisions
				next.position = v.past.restart(s.revision)
			}
			return next
		})
		reached.Store(s.seq)
	}
}

func (v *View[T]) publish(next func(old *contents[T]) *contents[T]) *contents[T] {
	v.publishing.Lock()
	defer v.publishing.Unlock()
	old := v.current.Load()
	c := next(old)
	v.current.Store(c)
	close(old.replaced)
	if c.failed.Len() > 0 {
		select {
		case v.failures <- struct{}{}:
		default:
		}
	}
	return c
}

// retry decodes again what has failed. It runs beside follow, so that a key service which
// is slow to fail holds up no other object.
func (v *View[T]) retry(ctx context.Context) {
	for wait := firstRedecodePause; ; wait = min(2*wait, longestRedecodePause) {
		if v.current.Load().failed.Len() == 0 {
			select {
			case <-v.failures:
				wait = firstRedecodePause
			case <-ctx.Done():
			}
		}
		if !pause(ctx, wait) {
			return
		}
		c := v.current.Load()
		for _, e := range c.retryable() {
			if ctx.Err() != nil {
				return
			}
			if decoded := c.decode(e); decoded.err == nil {
				v.publish(func(old *contents[T]) *contents[T] {
					var changes []change
					if old.source.get(e.key) == e { // or else it has changed meanwhile
						changes = []change{{after: e}}
					}
					next, r := old.with(old.source, changes, func(*entry) *item[T] { return decoded })
					r.redecoded = true
					next.position = v.past.add(r)
					return next
				})
			}
		}
	}
}

// Close stops the View, and leaves the Mirror open. Snapshots stay readable.
func (v *View[T]) Close() {
	v.closed.Store(true)
	v.stop()
	<-v.stopped
}

// err says why the View has stopped, or returns nil.
func (v *View[T]) err() error {
	select {
	case <-v.stopped:
		return cmp.Or(context.Cause(v.mirror.ctx), ErrClosed)
	default:
		return nil
	}
}

// Read returns the objects at one revision, which is no older than what the Mirror
// itself would have answered. It copies nothing. If some objects cannot be decoded, it
// returns a Snapshot of the others, and an error that is a *resource.DecodeError for each.
func (v *View[T]) Read(ctx context.Context, opts ReadOptions) (*Snapshot[T], error) {
	s, err := v.read(ctx, opts)
	if err != nil {
		return nil, err
	}
	return s, v.mirror.annotate(s.contents.err())
}

func (v *View[T]) read(ctx context.Context, opts ReadOptions) (*Snapshot[T], error) {
	if v.closed.Load() {
		return nil, v.mirror.annotate(ErrClosed)
	}
	prefix := v.current.Load().collection.Prefix()
	s, state, err := v.mirror.read(ctx, prefix, opts, v.mirror.listing(ctx, prefix))
	if err != nil {
		return nil, err
	}
	if s.views != nil {
		return &Snapshot[T]{state, v.decoded(s)}, nil
	}
	for {
		c := v.current.Load()
		if c.source.seq >= s.seq {
			state.Revision = max(state.Revision, c.source.revision)
			return &Snapshot[T]{state, c}, nil
		}
		select {
		case <-c.replaced:
		case <-ctx.Done():
			return nil, v.mirror.annotate(fmt.Errorf("the view is at revision %d, and the copy at %d: %w", c.source.revision, s.revision, ctx.Err()))
		case <-v.stopped:
			if v.current.Load() == c {
				return nil, v.mirror.annotate(ErrClosed)
			}
		}
	}
}

// decoded returns the contents of a list from etcd, which are made once for all its readers.
func (v *View[T]) decoded(s *snapshot) *contents[T] {
	once, _ := s.views.LoadOrStore(v, sync.OnceValue(func() *contents[T] { return v.current.Load().at(s) }))
	return once.(func() *contents[T])()
}
