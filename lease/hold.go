package lease

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/retry"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/internal/watch"
)

// As fractions of a lease's Duration.
const (
	renewEvery     = 3
	renewalTimeout = 5  // so that a stuck renewal is tried again in time
	clockMargin    = 10 // for clocks that run at different rates

	minRenewalTimeout = 400 * time.Millisecond
)

// Hold renews a tenure in the background until it is released or lost. It is
// safe for concurrent use.
type Hold struct {
	registry *Registry
	ctx      context.Context
	end      context.CancelCauseFunc

	mu      sync.Mutex
	tenure  tenure
	failure error // of the last renewal
}

// Acquire waits until the lease is free, begins a tenure and keeps it. ctx
// bounds only the wait, which outlasts any outage. Acquire never adopts a tenure
// because it has the same holder: a restarted process waits for its former self.
func (r *Registry) Acquire(ctx context.Context, name, holder string, d time.Duration) (*Hold, error) {
	for backoff := (retry.Backoff{}); ; {
		t, seenAt, err := r.create(ctx, name, holder, d)
		if err == nil && time.Since(t.sent) > t.Duration/renewEvery {
			id := t.etcdLease
			if t, err = r.renew(ctx, t.Lease, func(tenure) {}); err != nil {
				r.discard(ctx, id)
			}
		}
		switch {
		case err == nil:
			return r.hold(ctx, t), nil
		case errors.Is(err, ErrHeld):
			held := err
			if err = r.awaitChange(ctx, name, seenAt); ctx.Err() != nil {
				err = fmt.Errorf("%w: %w", ctx.Err(), held)
			}
		case errors.Is(err, ErrLost) || errors.Is(err, ErrUnavailable) && ctx.Err() == nil:
			err = backoff.Wait(ctx, err)
		}
		if err != nil {
			return nil, annotate("acquire", name, err)
		}
	}
}

// awaitChange returns nil once name's tenure key may have changed after the
// given revision.
func (r *Registry) awaitChange(ctx context.Context, name string, after int64) error {
	w := watch.Watch{Conn: r.conn, Metrics: r.metrics, Key: r.tenureKey(name)}
	err := w.Run(ctx, after, func(_ int64, events []*mvccpb.Event) bool { return len(events) == 0 })
	if errors.Is(err, fault.ErrCompacted) || errors.Is(err, fault.ErrFutureRevision) {
		return nil
	}
	return err
}

// Keep renews a tenure that the caller already has, from Create or Transfer,
// or fails with ErrLost. ctx bounds only the first renewal.
func (r *Registry) Keep(ctx context.Context, l Lease) (*Hold, error) {
	t, err := r.renew(ctx, l, func(tenure) {})
	if err != nil {
		return nil, annotate("keep", l.Name, err)
	}
	return r.hold(ctx, t), nil
}

func (r *Registry) hold(ctx context.Context, t tenure) *Hold {
	h := &Hold{registry: r, tenure: t}
	h.ctx, h.end = context.WithCancelCause(context.WithoutCancel(ctx))
	r.metrics.Holds(h.ctx, 1)
	go h.renewLoop()
	go h.watchLoop()
	go h.expireLoop()
	return h
}

// Lease returns the lease as last renewed.
func (h *Hold) Lease() Lease { return h.current().Lease }

// Context ends when the Hold does. Its context.Cause is ErrLost if the tenure
// is known to have ended, ErrUnavailable if it could not be renewed in time,
// ErrReleased or ErrClosed.
func (h *Hold) Context() context.Context { return h.ctx }

// Valid reports whether the Hold stands. It looks at the clock, so it is right
// even when the process has just woken and Context has not ended yet.
func (h *Hold) Valid() bool {
	select {
	case <-h.registry.closed:
		h.finish(ErrClosed)
	default:
		h.mu.Lock()
		defer h.mu.Unlock()
		h.expireIfDue()
	}
	return h.ctx.Err() == nil
}

// Release ends the Hold, and then the tenure if it still stands, so that a
// waiter takes over at once. It may be called again, and after a loss.
func (h *Hold) Release(ctx context.Context) error {
	alive := ctx.Err() == nil
	if h.finish(ErrReleased); alive && ctx.Err() != nil { // ctx is the Hold's own
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), min(h.Lease().Duration, retry.Patience))
		defer cancel()
	}
	t := h.current()
	return annotate("release", t.Name, h.registry.leases.Revoke(ctx, t.etcdLease))
}

func (h *Hold) current() tenure {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.tenure
}

func (h *Hold) finish(cause error) { h.end(annotate("hold", h.Lease().Name, cause)) }

func (t tenure) expiry() time.Time { return t.sent.Add(t.Duration - t.Duration/clockMargin) }

func (t tenure) renewalTimeout() time.Duration {
	return max(t.Duration/renewalTimeout, minRenewalTimeout)
}

// expireIfDue ends a Hold whose time is up. The caller holds mu.
func (h *Hold) expireIfDue() {
	if time.Now().Before(h.tenure.expiry()) {
		return
	}
	cause := fmt.Errorf("%w: no renewal was acknowledged in time", ErrUnavailable)
	if h.failure != nil {
		cause = fmt.Errorf("%w: %w", cause, h.failure)
	}
	h.end(annotate("hold", h.tenure.Name, cause))
}

// renewed moves the expiry, unless it has passed: a Hold never revives.
func (h *Hold) renewed(t tenure) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.expireIfDue(); h.ctx.Err() == nil {
		h.tenure, h.failure = t, nil
	}
}

// expireLoop does no I/O, so that nothing can delay the Hold's end.
func (h *Hold) expireLoop() {
	r := h.registry
	for h.Valid() {
		select {
		case <-time.After(time.Until(h.current().expiry())):
		case <-r.closed:
		case <-h.ctx.Done():
		}
	}
	r.metrics.Holds(h.ctx, -1)
	if cause := context.Cause(h.ctx); !errors.Is(cause, ErrReleased) && !errors.Is(cause, ErrClosed) {
		r.metrics.Count(h.ctx, telemetry.LeaseLoss)
		r.log.Warn("lease lost", "lease", fault.Key(h.Lease().Name), "cause", cause)
	}
}

func (h *Hold) renewLoop() {
	for backoff := (retry.Backoff{}); ; {
		t := h.current()
		select {
		case <-time.After(time.Until(t.sent.Add(t.Duration / renewEvery))):
		case <-h.ctx.Done():
			return
		}
		ctx, cancel := context.WithTimeout(h.ctx, t.renewalTimeout())
		t, err := h.registry.renew(ctx, t.Lease, h.renewed)
		cancel()
		if h.endOn(err) {
			return
		}
		if err == nil {
			h.renewed(t)
			backoff = retry.Backoff{}
			continue
		}
		h.mu.Lock()
		h.failure = err
		h.mu.Unlock()
		_ = backoff.Wait(h.ctx, err) // the loop sees the Hold's end
	}
}

// watchLoop notices a loss at once, where a renewal would take a while.
func (h *Hold) watchLoop() {
	l := h.Lease()
	after := l.Fence
	for {
		err := h.registry.awaitChange(h.ctx, l.Name, after)
		if err == nil {
			var s state
			s, err = h.registry.readTenure(h.ctx, l)
			after = s.revision
		}
		if err != nil {
			h.endOn(err) // after any other error, renewals still notice a loss
			return
		}
	}
}

// endOn ends the Hold if err is final, and reports whether it has ended.
func (h *Hold) endOn(err error) bool {
	if errors.Is(err, ErrLost) || errors.Is(err, ErrClosed) {
		h.finish(err)
	}
	return h.ctx.Err() != nil
}
