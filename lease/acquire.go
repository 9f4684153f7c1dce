package lease

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/watch"
)

// Acquire waits until the lease is free, begins a tenure and keeps it. ctx
// bounds only the wait, which outlasts any outage. Acquire never adopts a tenure
// because it has the same holder: a restarted process waits for its former self.
func (r *Registry) Acquire(ctx context.Context, name, holder string, d time.Duration) (*Hold, error) {
	var t tenure
	var crowd crowd
	err := conn.Unbounded.Retry(ctx, func() (again bool, err error) {
		t, err = r.createWhenFree(ctx, name, holder, d, &crowd)
		if err == nil {
			if t.grant, err = r.store().Leases.Refresh(ctx, t.grant); err != nil {
				r.discard(ctx, t.grant.ID)
			}
		}
		return errors.Is(err, ErrLost) || errors.Is(err, ErrUnavailable) && ctx.Err() == nil, err
	})
	if err != nil {
		return nil, annotate("acquire", name, err)
	}
	return r.hold(ctx, t), nil
}

func (r *Registry) createWhenFree(ctx context.Context, name, holder string, d time.Duration, c *crowd) (tenure, error) {
	for waited := false; ; waited = true {
		t, seenAt, held := r.create(ctx, name, holder, d)
		if !errors.Is(held, ErrHeld) {
			return t, held
		}
		if outrun := errors.Is(held, errOutrun); outrun || waited {
			c.beaten(outrun)
		}
		err := r.awaitTurn(ctx, name, seenAt, c)
		if ctx.Err() != nil {
			return tenure{}, fmt.Errorf("%w: %w", ctx.Err(), held)
		}
		if err != nil {
			return tenure{}, err
		}
	}
}

// awaitTurn returns nil once it is time for another attempt: the lease, held at
// the given revision, has been free for the crowd's delay, or may have.
func (r *Registry) awaitTurn(ctx context.Context, name string, after int64, c *crowd) error {
	watching, stop := context.WithCancel(ctx)
	defer stop()
	turn := time.AfterFunc(math.MaxInt64, stop)
	defer turn.Stop()
	err := r.watchTenure(watching, name, after, func(event *mvccpb.Event) bool {
		if event.Type == mvccpb.Event_DELETE {
			turn.Reset(c.delay())
		} else {
			turn.Stop()
			c.takenBy(event.Kv)
		}
		return true
	})
	if watching.Err() != nil {
		return ctx.Err()
	}
	return err
}

// watchTenure shows each change of name's tenure key after the given revision to
// more. It returns nil once more returns false, or changes may have been missed.
func (r *Registry) watchTenure(ctx context.Context, name string, after int64, more func(*mvccpb.Event) bool) error {
	w := watch.Watch{Range: watch.Range{Key: r.tenureKey(name)}, After: after}
	err := r.store().Watches.Run(ctx, w, func(_ int64, events []*mvccpb.Event) bool { return more(events[len(events)-1]) })
	if errors.Is(err, fault.ErrCompacted) || errors.Is(err, fault.ErrFutureRevision) {
		return nil
	}
	return err
}

const (
	// largestCrowd is the number of waiters for which the delays are shaped.
	largestCrowd                  = 1024
	shortestWindow, longestWindow = 20 * time.Millisecond, 2 * time.Second
)

// crowd keeps the waiters for a lease from all rushing at it when it falls free.
// An attempt that loses costs etcd three writes.
//
// A waiter that has been beaten once waits a random time within a window, and
// stays put if another takes the lease meanwhile. Late times are exponentially
// more likely, so the earliest waiter is well ahead of the second however many
// there are. A queue of keys, as in clientv3's Mutex, would be fair as well, but
// a waiter that crashed would hold up the rest until its lease expired.
type crowd struct {
	window          time.Duration // 0 until it has been beaten
	holder          string        // who took the lease last
	sameHolderTwice bool          // and the time before
}

func (c *crowd) takenBy(tenure *mvccpb.KeyValue) {
	l, _ := decodeRecord(tenure) // one that cannot be read has no holder
	c.sameHolderTwice, c.holder = l.Holder == c.holder, l.Holder
}

// beaten takes note that another waiter was first. outrun says that this one had
// written by then, which shows that the window is short for the round trip.
func (c *crowd) beaten(outrun bool) {
	if outrun {
		c.window = min(3*c.window, longestWindow)
	}
	c.window = max(c.window, shortestWindow)
}

func (c *crowd) delay() time.Duration {
	// A holder that comes straight back has not been beaten, so it never waits. It
	// must be raced, though the less often the larger the crowd has proved.
	if c.sameHolderTwice && c.window > 0 && rand.N(c.window) < 3*shortestWindow {
		return 0
	}
	fraction := math.Log1p((largestCrowd-1)*rand.Float64()) / math.Log(largestCrowd)
	return time.Duration(fraction * float64(c.window))
}
