package lease

import (
	"context"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// Hold renews a tenure in the background until it is released or lost. It is
// safe for concurrent use.
type Hold struct {
	// The keeper renews the etcd lease, and that alone keeps the Hold valid. The goroutines that store
	// RenewTime and watch the tenure key can end the Hold early, but they never delay a renewal.
	keeper   *leasing.Keeper
	registry *Registry
	lease    atomic.Pointer[Lease]
}

// Keep renews a tenure that the caller already has, from Create or Transfer,
// or fails with ErrLost. ctx bounds only the first renewal.
func (r *Registry) Keep(ctx context.Context, l Lease) (*Hold, error) {
	t, err := r.renew(ctx, l)
	if err != nil {
		return nil, annotate("keep", l.Name, err)
	}
	return r.hold(ctx, t), nil
}

func (r *Registry) hold(ctx context.Context, t tenure) *Hold {
	h, store := &Hold{registry: r}, r.store()
	h.lease.Store(&t.Lease)
	store.Metrics.Holds(ctx, 1)
	h.keeper = store.Leases.Keep(ctx, t.grant, func(err error) error { return annotate("hold", t.Name, err) }, func(loss error) {
		ctx := context.WithoutCancel(ctx)
		if store.Metrics.Holds(ctx, -1); loss != nil {
			store.Metrics.Count(ctx, telemetry.LeaseLoss)
			store.Log.Warn("lease lost", "lease", fault.Key(t.Name), "cause", loss)
		}
	})
	go h.stampLoop()
	go h.watchLoop()
	return h
}

// Lease returns the lease as last renewed.
func (h *Hold) Lease() Lease { return *h.lease.Load() }

// Context ends when the Hold does. Its context.Cause is ErrLost if the tenure
// is known to have ended, ErrUnavailable if it could not be renewed in time,
// ErrReleased or ErrClosed.
func (h *Hold) Context() context.Context { return h.keeper.Context() }

// Valid reports whether the Hold can still be relied on. It checks the clock, so it is right even if the
// process has just woken from a pause and Context has not ended yet.
func (h *Hold) Valid() bool { return h.keeper.Valid() }

// Release ends the Hold and its tenure, so that a waiter can take over at once. You may call it more than
// once, and after the lease was lost.
//
// At shutdown ctx has often ended already, or derives from the Hold's own context. Release then still tries
// for up to 5 seconds, or until ctx's deadline if that is sooner and still to come. In any case it stops
// waiting for etcd when the tenure would have expired anyway, or after a second if that is later.
func (h *Hold) Release(ctx context.Context) error {
	return annotate("release", h.Lease().Name, h.keeper.Release(ctx))
}

// stampLoop stores RenewTime after each renewal.
func (h *Hold) stampLoop() {
	for {
		select {
		case <-h.keeper.Renewed:
		case <-h.Context().Done():
			return
		}
		l := h.Lease()
		s, err := h.registry.readTenure(h.Context(), l)
		if err == nil {
			l, err = h.registry.stamp(h.Context(), s, l)
		}
		if err == nil {
			h.lease.Store(&l)
		}
		h.keeper.EndIfFinal(err)
	}
}

// watchLoop watches the tenure key, so that the Hold ends as soon as the tenure does. Otherwise only the
// next renewal would notice.
func (h *Hold) watchLoop() {
	l := h.Lease()
	for after := l.Fence; ; {
		err := h.registry.watchTenure(h.Context(), l.Name, after, func(*mvccpb.Event) bool { return false })
		var s state
		if err == nil {
			s, err = h.registry.readTenure(h.Context(), l)
		}
		if err != nil {
			h.keeper.EndIfFinal(err) // after any other error, renewals still notice a loss
			return
		}
		after = s.revision
	}
}
