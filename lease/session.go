package lease

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// Session is one etcd lease that is kept alive, without writes, for keys that
// must go when their process does. It is safe for concurrent use.
type Session struct{ keeper *keeper }

// NewSession grants a lease on conn and keeps it alive. conn is as for NewRegistry.
// Most programs call Store.NewSession, which documents ctx and ttl.
func NewSession(ctx context.Context, conn grpc.ClientConnInterface, ttl time.Duration, cfg Config) (*Session, error) {
	s := newServices(conn, cfg)
	var grant rpc.Grant
	err := rpc.CheckTTL(ttl)
	if err == nil {
		grant, err = s.leases.Grant(ctx, ttl)
	}
	if err == nil && time.Since(grant.Sent) > grant.TTL/renewEvery {
		grant.Sent, err = s.renewOnce(ctx, grant.ID, grant.TTL)
	}
	if err != nil {
		return nil, fmt.Errorf("modrev: new session: %w", err)
	}
	s.metrics.Count(ctx, telemetry.LeaseGrant)
	k := s.newKeeper(ctx, grant.ID, grant.TTL, grant.Sent, func(err error) error {
		return fmt.Errorf("modrev: session %x: %w", int64(grant.ID), err)
	})
	go func() {
		k.run()
		if k.lost() {
			s.metrics.Count(k.ctx, telemetry.LeaseLoss)
			s.log.Warn("session lost", "cause", context.Cause(k.ctx))
		}
	}()
	return &Session{k}, nil
}

// ID returns the etcd lease, for PutOptions.LeaseID.
func (s *Session) ID() clientv3.LeaseID { return s.keeper.id }

// Context ends when the Session does, which is before etcd lets its keys expire.
// Its context.Cause is ErrLost if a renewal found the lease gone, ErrUnavailable
// if it could not be renewed in time, ErrReleased after Close, or ErrClosed.
func (s *Session) Context() context.Context { return s.keeper.ctx }

// Close ends the Session and revokes its lease, which deletes its keys. If ctx
// has ended, it takes up to 5 seconds for that all the same. It may be called again.
func (s *Session) Close(ctx context.Context) error {
	if err := s.keeper.release(ctx); err != nil {
		return s.keeper.annotate(err)
	}
	return nil
}
