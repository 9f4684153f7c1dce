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

// awaitTurn waits for a lease that was held at the revision after. It returns nil when it is time to try
// for the lease again. That is when the lease has been free for the crowd's delay, or when the watch may
// have missed a change.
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

// watchTenure calls more with each change of name's tenure key after the given revision. It returns nil
// when more returns false, and also when a compaction or a restore may have hidden a change. The caller
// must then read the lease again.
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

// crowd is what one waiter has learnt about the others that want the same lease. It keeps them from all
// rushing at the lease when it falls free, since each attempt that loses costs etcd three writes.
//
// A waiter that has lost once waits for a random time before its next attempt, and skips the attempt if
// another takes the lease meanwhile. Long delays are exponentially more likely than short ones. So however
// many waiters there are, the earliest is usually well ahead of the second.
//
// A queue of keys, as in clientv3's Mutex, would also be fair. But a waiter that crashed would then hold up
// the others until its own lease expired.
type crowd struct {
	window          time.Duration // the longest delay; 0 until this waiter has lost to another
	holder          string        // who took the lease last
	sameHolderTwice bool          // one holder has taken the lease the last two times
}

func (c *crowd) takenBy(tenure *mvccpb.KeyValue) {
	l, _ := decodeRecord(tenure) // one that cannot be read has no holder
	c.sameHolderTwice, c.holder = l.Holder == c.holder, l.Holder
}

// beaten records that another waiter got the lease first. outrun says that this waiter had already sent its
// own write by then. The delays were then too short to keep the two apart, so the window grows.
func (c *crowd) beaten(outrun bool) {
	if outrun {
		c.window = min(3*c.window, longestWindow)
	}
	c.window = max(c.window, shortestWindow)
}

func (c *crowd) delay() time.Duration {
	// A holder that releases the lease and at once acquires it again has never lost, so it never waits. The
	// others would starve unless they sometimes tried at once too. The wider the window, the more waiters
	// there probably are, and the less often each of them does so.
	if c.sameHolderTwice && c.window > 0 && rand.N(c.window) < 3*shortestWindow {
		return 0
	}
	fraction := math.Log1p((largestCrowd-1)*rand.Float64()) / math.Log(largestCrowd)
	return time.Duration(fraction * float64(c.window))
}
