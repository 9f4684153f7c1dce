package leasing

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// A lease is renewed after each 1/renewEvery of its duration.
	renewEvery = 3
	// The last 1/clockMargin of its duration is not relied on, since clocks run at different rates.
	clockMargin = 10
)

const (
	// revokeTimeout bounds a revocation whose caller's context has ended.
	revokeTimeout = 5 * time.Second
	// shortestRevocation is the least time spent on revoking a lease. Even one that should have
	// expired is worth a try, since an election restarts it.
	shortestRevocation = time.Second
	// suspensionCheck is how often a Keeper looks at the clock, since its timers do not count the
	// time for which the machine was suspended.
	suspensionCheck = time.Second
)

// Package lease exports and documents these.
var (
	ErrLost     = errors.New("lease lost")
	ErrReleased = errors.New("lease released")
)

// Lost returns err, or ErrLost if that says that an etcd lease is gone.
func Lost(err error) error {
	if errors.Is(err, fault.ErrLeaseNotFound) {
		return ErrLost
	}
	return err
}

// processStart is the origin from which all Keepers round their renewal times, so that they
// coincide.
var processStart = time.Now()

// Keeper renews one etcd lease, for a Hold or a Session, and ends when the lease can no longer be relied
// on. A Keeper that has ended never starts again.
//
// etcd restarts a lease when a renewal arrives, which cannot be before the renewal was sent. So the Keeper
// counts from the sending, and ends a little before anyone else can find the lease gone. clientv3 counts
// from the answer instead. If that is delayed, its holder believes in the lease for longer than etcd keeps
// it.
type Keeper struct {
	ID      clientv3.LeaseID
	Renewed chan struct{} // signalled after each renewal

	leases   *Leases
	duration time.Duration
	annotate func(error) error // names the owner in the cause of ctx
	ctx      context.Context
	cancel   context.CancelCauseFunc
	// refused says that etcd has denied a renewal of this lease. Each denial ends its stream, so from
	// then on the Keeper stays off the shared one.
	refused  atomic.Bool
	renewing atomic.Int32 // the renewals in progress

	mu      sync.Mutex
	sent    time.Time // of the newest renewal that etcd has acknowledged
	failure error     // of the last renewal since
}

// Refresh renews a lease that took long to grant, so that its Keeper starts with time in hand.
func (l *Leases) Refresh(ctx context.Context, grant Grant) (Grant, error) {
	if elapsed(grant.Sent, time.Now()) <= grant.TTL/renewEvery {
		return grant, nil
	}
	renewal, err := l.Renew(ctx, grant.ID, grant.TTL)
	grant.Sent = renewal.Sent
	return grant, Lost(err)
}

// Keep starts a Keeper whose context has the values of ctx. Once the Keeper has ended, it calls
// ended with the cause if the lease was lost, and with nil if it was released or the Store closed.
func (l *Leases) Keep(ctx context.Context, grant Grant, annotate func(error) error, ended func(loss error)) *Keeper {
	k := &Keeper{ID: grant.ID, Renewed: make(chan struct{}, 1), leases: l, duration: grant.TTL, sent: grant.Sent, annotate: annotate}
	k.ctx, k.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	md, _ := metadata.FromOutgoingContext(ctx)
	delete(md, rpctypes.MetadataRequireLeaderKey) // a renewal is worth waiting out an election for
	r, release := l.share(metadata.NewOutgoingContext(ctx, md))
	go func() {
		k.run(r)
		release()
		cause := context.Cause(k.ctx)
		if errors.Is(cause, ErrReleased) || errors.Is(cause, fault.ErrClosed) {
			cause = nil
		}
		ended(cause)
	}()
	return k
}

// Context ends when the Keeper does.
func (k *Keeper) Context() context.Context { return k.ctx }

// validFor is how long after its sending a renewal is relied on.
func validFor(duration time.Duration) time.Duration { return duration - duration/clockMargin }

func (k *Keeper) end(cause error) { k.cancel(k.annotate(cause)) }

// EndIfFinal ends the Keeper if err shows that the lease is lost or the Store closed.
func (k *Keeper) EndIfFinal(err error) {
	if errors.Is(err, ErrLost) || errors.Is(err, fault.ErrClosed) {
		k.end(err)
	}
}

// run starts each renewal, and returns when the Keeper has ended. It does no I/O itself, so nothing can
// delay the end. A renewal starts on time even if the previous one has not been answered.
func (k *Keeper) run(r *renewer) {
	// Keepers that are due at about the same time renew together, which costs
	// etcd a third as much.
	period := k.duration / renewEvery
	next := k.expiry().Add(period - validFor(k.duration))
	next = next.Add(-next.Sub(processStart) % min(period/4, time.Second))
	renewal := time.NewTimer(time.Until(next))
	defer renewal.Stop()
	for k.Valid() {
		select {
		case <-renewal.C:
			next = next.Add(period)
			renewal.Reset(time.Until(next))
			go k.renew(r)
		case <-time.After(min(time.Until(k.expiry()), suspensionCheck)):
		case <-k.leases.closed:
		case <-k.ctx.Done():
		}
	}
}

// renew keeps trying to renew the lease once. It uses the shared stream of r, unless that may be what
// stands in the way: an earlier renewal is still waiting on it, or a refusal has ended it.
func (k *Keeper) renew(r *renewer) {
	ownStream := k.renewing.Add(1) > 1
	defer k.renewing.Add(-1)
	ctx, cancel := context.WithTimeout(k.ctx, validFor(k.duration))
	defer cancel()
	var renewal Renewal
	err := conn.Unbounded.Retry(ctx, func() (again bool, err error) {
		if ownStream || k.refused.Load() {
			renewal, err = k.leases.Renew(conn.InScopeOf(r.scope, ctx), k.ID, k.duration)
		} else if renewal, err = r.renew(ctx, k.ID); err == nil {
			renewal, err = k.leases.confirm(ctx, k.ID, renewal, k.duration)
		}
		if err != nil && ctx.Err() == nil {
			k.noteFailure(err)
		}
		ownStream = ownStream || errors.Is(err, errOtherRefused)
		return err != nil, err
	})
	if err != nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.expireIfDue()
	if k.ctx.Err() == nil && renewal.Sent.After(k.sent) {
		k.sent, k.failure = renewal.Sent, nil
		select {
		case k.Renewed <- struct{}{}:
		default:
		}
	}
}

func (k *Keeper) noteFailure(err error) {
	if k.EndIfFinal(Lost(err)); errors.Is(err, fault.ErrPermission) && !fault.IsTransient(err) {
		k.refused.Store(true)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.failure = err
}

func (k *Keeper) expiry() time.Time {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.sent.Add(validFor(k.duration))
}

// Valid reports whether the lease can still be relied on. It checks the clock itself, so it is
// right even if the process has just woken from a pause or a suspension, and run has not noticed yet.
func (k *Keeper) Valid() bool {
	select {
	case <-k.leases.closed:
		k.end(fault.ErrClosed)
	default:
		k.mu.Lock()
		defer k.mu.Unlock()
		k.expireIfDue()
	}
	return k.ctx.Err() == nil
}

// expireIfDue ends a keeper whose time is up. The caller holds mu.
func (k *Keeper) expireIfDue() {
	if elapsed(k.sent, k.leases.now()) < validFor(k.duration) {
		return
	}
	cause := fmt.Errorf("%w: no renewal was acknowledged in time", fault.ErrUnavailable)
	if k.failure != nil {
		cause = fmt.Errorf("%w: %w", cause, k.failure)
	}
	k.end(cause)
}

// Stop ends the Keeper, and leaves its lease to expire.
func (k *Keeper) Stop() { k.end(ErrReleased) }

// Release ends the Keeper and revokes its lease. It revokes even if ctx has ended, because at
// shutdown ctx usually has, or derives from the Keeper's own. It waits no longer than the lease
// would last anyway, or shortestRevocation if that is more.
func (k *Keeper) Release(ctx context.Context) error {
	k.Stop()
	timeout := max(time.Until(k.expiry())+k.duration/clockMargin, shortestRevocation)
	deadline, bounded := ctx.Deadline()
	if fault.ContextErr(ctx) != nil {
		ctx, timeout = context.WithoutCancel(ctx), min(timeout, revokeTimeout)
	}
	if left := time.Until(deadline); left > 0 {
		timeout = min(timeout, left)
	} else if !bounded {
		timeout = min(timeout, conn.NoReplyTimeout)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return k.leases.Revoke(ctx, k.ID)
}
