package store

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/lease"
)

// Leases returns the named leases that are kept under prefix.
func (s *Store) Leases(prefix string) *lease.Registry {
	return lease.NewRegistry(s.streams, prefix, s.leaseConfig())
}

// NewSession grants an etcd lease and keeps it alive until the Session is
// closed. If this process dies, the keys on it go within about ttl, which is as
// for Grant. ctx bounds only the grant.
func (s *Store) NewSession(ctx context.Context, ttl time.Duration) (*lease.Session, error) {
	return lease.NewSession(ctx, s.streams, ttl, s.leaseConfig())
}

func (s *Store) leaseConfig() lease.Config {
	return lease.Config{Closed: s.ctx.Done(), Logger: s.settings.log, MeterProvider: s.settings.meters}
}

// Grant returns a plain etcd lease, for PutOptions.LeaseID, that lasts at
// least ttl, which is between 1ms and 10 years. etcd rounds it up to whole
// seconds and to its own minimum, 2 seconds by default.
func (s *Store) Grant(ctx context.Context, ttl time.Duration) (clientv3.LeaseID, error) {
	if err := rpc.CheckTTL(ttl); err != nil {
		return clientv3.NoLease, annotateCall("grant", err)
	}
	grant, err := s.leases.Grant(ctx, ttl)
	return grant.ID, annotateCall("grant", err)
}

// KeepAlive restarts an etcd lease once and returns its TTL, or fails with
// ErrLeaseNotFound. If grpc-proxy cannot renew it, the result is only the time
// that it has left.
func (s *Store) KeepAlive(ctx context.Context, id clientv3.LeaseID) (time.Duration, error) {
	ttl, _, err := s.leases.RenewOnce(ctx, id)
	return ttl, annotateCall("keep alive", err)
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
