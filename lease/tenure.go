package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/retry"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/txn"
)

// discardTimeout bounds the revoking of an etcd lease that would expire anyway.
const discardTimeout = time.Second

var errContended = fmt.Errorf("%w: the lease keeps changing", ErrUnavailable)

// tenure is a held Lease. etcd keeps it for at least Duration from sent.
type tenure struct {
	Lease
	etcdLease clientv3.LeaseID
	sent      time.Time
}

// begin starts a tenure from the state s, or from any later one that allowed
// accepts.
//
// The tenure's etcd lease is known to nobody else, so a tenure key that sits
// on it is ours: that settles an unknown outcome, where the holder's name,
// which two processes may share, would not.
func (r *Registry) begin(ctx context.Context, s state, holder string, d time.Duration, allowed func(state) error) (tenure, error) {
	if err := allowed(s); err != nil {
		return tenure{}, err
	}
	grant, err := r.leases.Grant(ctx, d)
	if err != nil {
		return tenure{}, err
	}
	id := grant.ID
	r.metrics.Count(ctx, telemetry.LeaseGrant)

	l, unsettled, err := r.install(ctx, s, Lease{Name: s.name, Holder: holder, Duration: d}, id, allowed)
	switch {
	case err == nil:
		return tenure{l, id, grant.Sent}, nil
	case unsettled && s.tenure != nil:
		// The new holder of a transfer may already be at work.
		return tenure{}, fault.Unknown(err)
	}
	if fenced := r.discard(ctx, id); unsettled && !fenced {
		return tenure{}, fault.Unknown(err)
	}
	return tenure{}, err
}

// install writes l on the etcd lease id. unsettled says whether an attempt's
// outcome was unknown.
func (r *Registry) install(ctx context.Context, s state, l Lease, id clientv3.LeaseID, allowed func(state) error) (_ Lease, unsettled bool, _ error) {
	l.Key = r.tenureKey(l.Name)
	backoff := retry.Start()
	for attempt := 0; ; attempt++ {
		if s.exists() {
			previous, err := s.recorded()
			if err != nil {
				return Lease{}, unsettled, err
			}
			if l.Transitions = previous.Transitions; previous.Holder != l.Holder {
				l.Transitions++
			}
		} else {
			l.Transitions = 0
		}
		l.AcquireTime = now()
		l.RenewTime = l.AcquireTime
		value := encodeRecord(l)
		result, err := r.committer.Commit(ctx, txn.Request{Writes: []txn.Write{
			{Key: l.Key, Value: value, ExpectedRevision: s.tenure.GetModRevision(), LeaseID: id},
			{Key: r.recordKey(l.Name), Value: value, ExpectedRevision: s.record.GetModRevision()},
		}})
		if result.Succeeded {
			l.Fence = result.Revision
			return l, false, nil
		}
		unknown := errors.Is(err, ErrOutcomeUnknown)
		unsettled = unsettled || unknown
		if errors.Is(err, txn.ErrLeaseNotFound) {
			return Lease{}, unsettled, fault.Unavailable("the tenure ran out before it could be recorded")
		}
		if err != nil && (!unknown || errors.Is(err, ErrNoSpace)) {
			return Lease{}, unsettled, withoutUnknown(ctx, err)
		}
		if attempt > 0 {
			if err := backoff.Wait(ctx, errContended); err != nil {
				return Lease{}, unsettled, err
			}
		}
		if s, err = r.read(ctx, l.Name); err != nil {
			return Lease{}, unsettled, err
		}
		if s.etcdLease() == id {
			l, err = s.lease()
			return l, false, err
		}
		if err := allowed(s); err != nil {
			return Lease{}, unsettled, err
		}
	}
}

// withoutUnknown returns the attempt's own failure, for begin to judge afresh.
func withoutUnknown(ctx context.Context, err error) error {
	if errors.Is(err, ErrOutcomeUnknown) {
		return fault.Classify(ctx, err)
	}
	return err
}

// discard revokes an etcd lease, even if ctx has ended, and reports success.
func (r *Registry) discard(ctx context.Context, id clientv3.LeaseID) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
	defer cancel()
	return id == clientv3.NoLease || r.leases.Revoke(ctx, id) == nil
}
