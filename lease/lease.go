// Package lease has named leases, which work like Kubernetes' coordination Lease, and sessions. You get
// them from Store.Leases and Store.NewSession.
//
// A process can be paused at any moment, also just after it has checked that it holds a lease. So that
// check alone cannot keep a former holder from acting. To exclude one, add [Lease.Guard] to its writes to
// the store, and pass [Lease.Fence] with its writes to any other system.
package lease

import (
	"errors"
	"math"
	"time"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/txn"
)

var (
	// ErrHeld means that the lease has a holder.
	ErrHeld = errors.New("lease is held")
	// ErrNotFound means that the lease was never created, or was deleted.
	ErrNotFound = errors.New("lease not found")
	// ErrLost means that the tenure, or the lease of a Session, has ended.
	ErrLost = leasing.ErrLost
	// ErrReleased is the cause with which Release ends a Hold's context, and
	// Close a Session's.
	ErrReleased = leasing.ErrReleased
)

// The classes of error, for errors.Is. They are the values that package store
// exports and documents.
var (
	ErrInvalid        = fault.ErrInvalid
	ErrNoSpace        = fault.ErrNoSpace
	ErrPermission     = fault.ErrPermission
	ErrUnavailable    = fault.ErrUnavailable
	ErrOutcomeUnknown = fault.ErrOutcomeUnknown
	ErrClosed         = fault.ErrClosed
)

// Lease describes a named lease at one moment. A tenure is one holder's
// unbroken possession of it.
type Lease struct {
	Name   string
	Holder string // empty when the lease is free
	// Duration is how long the tenure lasts without renewal, in whole seconds.
	Duration time.Duration
	// AcquireTime and RenewTime come from the clock of the process that wrote them. They are for information
	// only.
	AcquireTime, RenewTime time.Time
	// Transitions counts changes of holder since the lease was created.
	Transitions int64
	// Key is the tenure's key; empty when the lease is free.
	Key string
	// Fence is Key's mod revision. It grows with every tenure, also after Delete.
	Fence int64
}

// Guard returns a guard that holds for as long as this tenure lasts, across renewals. The guard of a free
// Lease, or of the zero Lease, never holds.
func (l Lease) Guard() txn.Guard {
	if l.Key == "" || l.Fence <= 0 {
		return txn.Guard{Key: "\x00", ModRevision: math.MaxInt64}
	}
	return txn.Guard{Key: l.Key, ModRevision: l.Fence}
}
