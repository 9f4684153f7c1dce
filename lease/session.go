package lease

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/leasing"
)

// Session is an etcd lease that is renewed in the background. Attach keys to it that should disappear when
// this process does. Its renewals write nothing to etcd's history. It is safe for concurrent use.
type Session struct{ kept }

type kept = hidden.Field[*leasing.Keeper]

func (s *Session) keeper() *leasing.Keeper { return *hidden.Of(s) }

// ID returns the etcd lease, for PutOptions.LeaseID.
func (s *Session) ID() clientv3.LeaseID { return s.keeper().ID }

// Context ends when the Session does, which is before etcd lets its keys expire.
// Its context.Cause is ErrLost if a renewal found the lease gone, ErrUnavailable
// if it could not be renewed in time, ErrReleased after Close, or ErrClosed.
func (s *Session) Context() context.Context { return s.keeper().Context() }

// Valid reports whether the Session can still be relied on. It checks the clock, so it is right even if the
// process has just woken from a pause and Context has not ended yet.
func (s *Session) Valid() bool { return s.keeper().Valid() }

// Close ends the Session and revokes its lease, which deletes its keys. You may call it more than once.
//
// If ctx has already ended, Close still tries for up to 5 seconds. It stops waiting for etcd when the lease
// would have expired anyway, or after a second if that is later.
func (s *Session) Close(ctx context.Context) error {
	if err := s.keeper().Release(ctx); err != nil {
		return fmt.Errorf("modrev: close session %x: %w", int64(s.ID()), err)
	}
	return nil
}
