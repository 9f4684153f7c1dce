package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/txn"
)

// discardTimeout bounds the attempt to revoke an etcd lease that is no longer needed. If that fails, the
// lease expires by itself.
const discardTimeout = time.Second

var errContended = fmt.Errorf("%w: the lease keeps changing", ErrUnavailable)

// tenure is a Lease that has a holder, together with the etcd lease that keeps it held.
type tenure struct {
	Lease
	grant leasing.Grant
}

// begin starts a tenure for holder. s is the state of the lease that the caller has read, and allowed says
// whether a tenure may begin from a given state. If the state changes meanwhile, begin reads it and asks
// allowed again.
//
// If the outcome of the write is unknown, begin reads the tenure key. Nobody else knows the etcd lease that
// begin has just granted, so a key on that lease must be ours. The holder's name could not tell that, since
// two processes may use the same name.
func (r *Registry) begin(ctx context.Context, s state, holder string, d time.Duration, allowed func(state) error) (tenure, error) {
	if err := allowed(s); err != nil {
		return tenure{}, err
	}
	grant, err := r.store().Leases.Grant(ctx, d)
	if err != nil {
		return tenure{}, err
	}
	id := grant.ID
	r.store().Metrics.Count(ctx, telemetry.LeaseGrant)

	pending := pendingTenure{Registry: r, lease: Lease{Name: s.name, Holder: holder, Duration: d, Key: r.tenureKey(s.name)}, etcdLease: id}
	err = pending.install(ctx, s, allowed)
	if err == nil {
		return tenure{pending.lease, leasing.Grant{ID: id, TTL: d, Sent: grant.Sent}}, nil
	}
	// This was a transfer, and the new holder may already be at work. So its etcd lease must not be revoked.
	if pending.attempts.MaybeApplied() && s.tenure != nil {
		return tenure{}, pending.attempts.Qualify(err)
	}
	// Once the etcd lease is revoked, an attempt that is still on its way can no longer be applied.
	if r.discard(ctx, id) && !pending.leftRecord(ctx) {
		return tenure{}, err
	}
	return tenure{}, pending.attempts.Qualify(err)
}

// pendingTenure is a tenure that is being written.
type pendingTenure struct {
	*Registry
	lease         Lease
	etcdLease     clientv3.LeaseID
	attempts      conn.Attempts
	firstExpected int64 // the record's mod revision before the first attempt whose outcome is unknown
}

// leftRecord reports whether an attempt may have been applied before the etcd lease was revoked. Revoking
// deletes only the tenure key, so such an attempt would have left a changed record behind.
func (c *pendingTenure) leftRecord(ctx context.Context) bool {
	if !c.attempts.MaybeApplied() {
		return false
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
	defer cancel()
	s, err := c.read(ctx, c.lease.Name)
	return err != nil || s.record.GetModRevision() != c.firstExpected
}

// install writes the tenure over the state s. If that has changed, it reads the new state, and tries again
// for as long as allowed accepts that.
func (c *pendingTenure) install(ctx context.Context, s state, allowed func(state) error) error {
	return conn.Bounded.Retry(ctx, func() (again bool, err error) {
		written, err := c.write(ctx, s)
		if written || err != nil {
			return false, err
		}
		s, err = c.read(ctx, c.lease.Name)
		if err != nil {
			return false, err
		}
		if s.etcdLease() == c.etcdLease {
			c.lease, err = s.lease()
			return false, err
		}
		if err := allowed(s); err != nil {
			return false, err
		}
		return true, errContended
	})
}

// write commits both keys once, provided that they are still as in s. If it returns false without an error,
// the comparison was lost or the outcome is unknown, and the caller must read the keys to learn which.
func (c *pendingTenure) write(ctx context.Context, s state) (written bool, _ error) {
	l := &c.lease
	l.Transitions = 0
	if s.exists() {
		previous, err := s.recorded()
		if err != nil {
			return false, err
		}
		l.Transitions = previous.Transitions
		if previous.Holder != l.Holder {
			l.Transitions++
		}
	}
	l.AcquireTime = now()
	l.RenewTime = l.AcquireTime
	value := encodeRecord(*l)
	result, err := c.commit(ctx, txn.Request{Writes: []txn.Write{
		{Key: l.Key, Value: value, ExpectedRevision: s.tenure.GetModRevision(), LeaseID: c.etcdLease},
		{Key: c.recordKey(l.Name), Value: value, ExpectedRevision: s.record.GetModRevision()},
	}})
	l.Fence = result.Revision
	unknown := errors.Is(err, ErrOutcomeUnknown)
	if unknown && !c.attempts.MaybeApplied() {
		c.firstExpected = s.record.GetModRevision()
		c.attempts.Add(fault.Classify(ctx, err))
	}
	switch {
	case errors.Is(err, txn.ErrLeaseNotFound):
		return false, fault.Unavailable("the tenure ran out before it could be recorded")
	case unknown && errors.Is(err, ErrNoSpace):
		return false, fault.Classify(ctx, err) // begin decides whether it stays unknown
	case unknown:
		return false, nil
	default:
		return result.Succeeded, err
	}
}

// discard revokes an etcd lease, even if ctx has ended, and reports success.
func (r *Registry) discard(ctx context.Context, id clientv3.LeaseID) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
	defer cancel()
	return id == clientv3.NoLease || r.store().Leases.Revoke(ctx, id) == nil
}
