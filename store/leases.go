package store

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/parts"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/lease"
)

// Leases returns the named leases that are kept under prefix.
func (s *Store) Leases(prefix string) *lease.Registry {
	r := &lease.Registry{}
	*hidden.Of(r) = parts.Registry{Prefix: prefix, KV: s.kv, Committer: s.committer, Leases: s.leases, Watches: s.watches, Metrics: s.metrics, Log: s.log}
	return r
}

// NewSession grants an etcd lease and keeps it alive until the Session is
// closed. If this process dies, the keys on it go within about ttl, which is as
// for Grant. ctx bounds only the grant.
func (s *Store) NewSession(ctx context.Context, ttl time.Duration) (*lease.Session, error) {
	grant, err := s.grant(ctx, ttl)
	if err == nil {
		grant, err = s.leases.Refresh(ctx, grant)
	}
	if err != nil {
		return nil, annotateCall("new session", err)
	}
	s.metrics.Count(ctx, telemetry.LeaseGrant)
	session, name := &lease.Session{}, fmt.Sprintf("session %x", int64(grant.ID))
	*hidden.Of(session) = s.leases.Keep(ctx, grant, func(err error) error { return annotateCall(name, err) }, func(loss error) {
		if loss != nil {
			s.metrics.Count(context.WithoutCancel(ctx), telemetry.LeaseLoss)
			s.log.Warn("session lost", "cause", loss)
		}
	})
	return session, nil
}

func (s *Store) grant(ctx context.Context, ttl time.Duration) (leasing.Grant, error) {
	if err := leasing.CheckTTL(ttl); err != nil {
		return leasing.Grant{}, err
	}
	return s.leases.Grant(ctx, ttl)
}

// Grant returns a plain etcd lease, for PutOptions.LeaseID, that lasts at
// least ttl, which is between 1ms and 10 years. etcd rounds it up to whole
// seconds and to its own minimum, 2 seconds by default.
func (s *Store) Grant(ctx context.Context, ttl time.Duration) (clientv3.LeaseID, error) {
	grant, err := s.grant(ctx, ttl)
	return grant.ID, annotateCall("grant", err)
}

// KeepAlive restarts an etcd lease once and returns its TTL, or fails with
// ErrLeaseNotFound. If grpc-proxy cannot renew it, the result is only the time
// that it has left.
func (s *Store) KeepAlive(ctx context.Context, id clientv3.LeaseID) (time.Duration, error) {
	renewal, err := s.leases.Renew(ctx, id, 0)
	return renewal.TTL, annotateCall("keep alive", err)
}

// TimeToLive returns what is left of an etcd lease, rounded down to seconds,
// or fails with ErrLeaseNotFound.
func (s *Store) TimeToLive(ctx context.Context, id clientv3.LeaseID) (time.Duration, error) {
	left, err := s.leases.TimeToLive(ctx, id)
	return left, annotateCall("time to live", err)
}

// Revoke ends an etcd lease and deletes its keys. A lease that is already gone
// is no error.
func (s *Store) Revoke(ctx context.Context, id clientv3.LeaseID) error {
	return annotateCall("revoke", s.leases.Revoke(ctx, id))
}
