// Package lease has named leases, which are the equivalent of Kubernetes'
// coordination Lease, and sessions. They come from Store.Leases and Store.NewSession.
//
// Holding a lease by the clock is only advice, since a process can be paused
// at any moment. What excludes a deposed holder is [Lease.Guard] on its writes
// to the store, and [Lease.Fence] on its writes elsewhere.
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
	// AcquireTime and RenewTime are by the writer's clock, and decide nothing.
	AcquireTime, RenewTime time.Time
	// Transitions counts changes of holder since the lease was created.
	Transitions int64
	// Key is the tenure's key; empty when the lease is free.
	Key string
	// Fence is Key's mod revision. It grows with every tenure, also after Delete.
	Fence int64
}

// Guard holds while this tenure does, renewals included. It never holds for a
// free or zero Lease.
func (l Lease) Guard() txn.Guard {
	if l.Key == "" || l.Fence <= 0 {
		return txn.Guard{Key: "\x00", ModRevision: math.MaxInt64}
	}
	return txn.Guard{Key: l.Key, ModRevision: l.Fence}
}
