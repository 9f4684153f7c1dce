package lease

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// As fractions of a lease's duration.
const (
	renewEvery  = 3
	clockMargin = 10 // for clocks that run at different rates
)

// revokeTimeout bounds a revocation whose caller's context has ended.
const revokeTimeout = 5 * time.Second

// processStart is where the grid of renewal times begins.
var processStart = time.Now()

// keeper renews one etcd lease, for a Hold or a Session.
//
// etcd keeps the lease for its duration from when it got the last renewal, which
// is no earlier than when that was sent. So the keeper counts from the sending,
// and ends a margin before anyone else can find the lease gone. Counting from
// the answer, as clientv3 does, would add the answer's delay to the holder's
// belief but not to the lease. A keeper that has ended never revives.
type keeper struct {
	*services
	renewer  *rpc.Renewer
	id       clientv3.LeaseID
	duration time.Duration
	annotate func(error) error // names the owner in the cause of ctx
	ctx      context.Context
	cancel   context.CancelCauseFunc
	renewed  chan struct{} // signalled after each renewal

	mu      sync.Mutex
	sent    time.Time // of the newest renewal that etcd has acknowledged
	failure error     // of the last renewal since
}

// newKeeper returns a keeper whose context has the values of ctx. The caller runs it.
func (s *services) newKeeper(ctx context.Context, id clientv3.LeaseID, duration time.Duration, sent time.Time, annotate func(error) error) *keeper {
	k := &keeper{services: s, renewer: s.conn.Renewer(ctx), id: id, duration: duration, sent: sent, annotate: annotate, renewed: make(chan struct{}, 1)}
	k.ctx, k.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	return k
}

// validFor is how long after its sending a renewal is relied on.
func validFor(duration time.Duration) time.Duration { return duration - duration/clockMargin }

func (k *keeper) end(cause error) { k.cancel(k.annotate(cause)) }

func (k *keeper) endIfFinal(err error) {
	if errors.Is(err, ErrLost) || errors.Is(err, ErrClosed) {
		k.end(err)
	}
}

// run returns when the keeper has ended. It does no I/O, so that nothing can
// delay that. A renewal starts on time even if the last one is still open.
func (k *keeper) run() {
	// Keepers that are due at about the same time renew together, which costs
	// etcd a third as much.
	period := k.duration / renewEvery
	next := k.expiry().Add(period - validFor(k.duration))
	next = next.Add(-next.Sub(processStart) % min(period/4, time.Second))
	renewal := time.NewTimer(time.Until(next))
	defer renewal.Stop()
	for k.valid() {
		select {
		case <-renewal.C:
			next = next.Add(period)
			renewal.Reset(time.Until(next))
			go k.renew()
		case <-time.After(time.Until(k.expiry())):
		case <-k.closed:
		case <-k.ctx.Done():
		}
	}
}

func (k *keeper) renew() {
	ctx, cancel := context.WithTimeout(k.ctx, validFor(k.duration))
	defer cancel()
	var sent time.Time
	err := rpc.Unbounded.Repeat(ctx, func() (again bool, err error) {
		sent, err = k.renewer.Renew(ctx, k.id, k.duration, k.noteFailure)
		sent, err = k.confirm(ctx, k.id, k.duration, sent, err)
		k.endIfFinal(err)
		return err != nil, err
	})
	if err != nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.expireIfDue()
	if k.ctx.Err() == nil && sent.After(k.sent) {
		k.sent, k.failure = sent, nil
		select {
		case k.renewed <- struct{}{}:
		default:
		}
	}
}

func (k *keeper) noteFailure(err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.failure = err
}

func (k *keeper) expiry() time.Time {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.sent.Add(validFor(k.duration))
}

// valid looks at the clock, so it is right even when the process has just woken.
func (k *keeper) valid() bool {
	select {
	case <-k.closed:
		k.end(ErrClosed)
	default:
		k.mu.Lock()
		defer k.mu.Unlock()
		k.expireIfDue()
	}
	return k.ctx.Err() == nil
}

// expireIfDue ends a keeper whose time is up. The caller holds mu.
func (k *keeper) expireIfDue() {
	if time.Since(k.sent) < validFor(k.duration) {
		return
	}
	cause := fmt.Errorf("%w: no renewal was acknowledged in time", ErrUnavailable)
	if k.failure != nil {
		cause = fmt.Errorf("%w: %w", cause, k.failure)
	}
	k.end(cause)
}

// lost reports whether the keeper, which has ended, was not ended on purpose.
func (k *keeper) lost() bool {
	cause := context.Cause(k.ctx)
	return !errors.Is(cause, ErrReleased) && !errors.Is(cause, ErrClosed)
}

// release ends the keeper and revokes its lease. That is mostly wanted at
// shutdown, when ctx has ended or derives from the keeper's, so it is then done
// all the same.
func (k *keeper) release(ctx context.Context) error {
	k.end(ErrReleased)
	if fault.ContextErr(ctx) != nil {
		timeout := revokeTimeout
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) > 0 {
			timeout = min(timeout, time.Until(deadline))
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), timeout)
		defer cancel()
	}
	return k.leases.Revoke(ctx, k.id)
}
