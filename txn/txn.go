// Package txn commits writes that compare mod revisions, and tells the truth
// about their outcome. Most programs use only its types, with package store.
//
// A write ends in one of four ways:
//
//   - Succeeded: it was applied exactly once, at Revision.
//   - Not Succeeded, and no error: it lost a comparison and was not applied.
//   - An error that is [ErrOutcomeUnknown]: it may have been applied, or may
//     yet be. Test for this first, for it can accompany any other class.
//   - Any other error: it was not applied and never will be.
package txn

import (
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
)

// The classes of error, for errors.Is. They are the values that package store
// exports and documents.
var (
	ErrInvalid        = fault.ErrInvalid
	ErrTooLarge       = fault.ErrTooLarge
	ErrNoSpace        = fault.ErrNoSpace
	ErrPermission     = fault.ErrPermission
	ErrUnavailable    = fault.ErrUnavailable
	ErrLeaseNotFound  = fault.ErrLeaseNotFound
	ErrGuardFailed    = fault.ErrGuardFailed
	ErrOutcomeUnknown = fault.ErrOutcomeUnknown
	ErrClosed         = fault.ErrClosed
)

// Write puts or deletes one key, if that key is at ExpectedRevision.
type Write struct {
	Key              string
	Value            []byte
	Delete           bool             // excludes Value and LeaseID
	ExpectedRevision int64            // 0: the key must not exist
	LeaseID          clientv3.LeaseID // 0 detaches the key from any lease
}

// Request is a set of writes to different keys, applied all or not at all.
type Request struct {
	Writes       []Write // at least one
	Guards       []Guard
	GetOnFailure bool // asks for Result.Current
}

// Result is the verdict on a Request.
type Result struct {
	Succeeded bool
	Revision  int64 // of the writes, or at which the comparison was lost
	// Current has an entry for each write, nil where the key is absent. It is
	// set when a comparison was lost and GetOnFailure asked for it.
	Current []*mvccpb.KeyValue
}

func (r Request) check() error {
	if len(r.Writes) == 0 {
		return fault.Invalid("no writes")
	}
	written := make(map[string]bool)
	for _, w := range r.Writes {
		switch {
		case w.Key == "":
			return fault.Invalid("empty key")
		case w.ExpectedRevision < 0:
			return fmt.Errorf("the write of %s: %w", fault.Key(w.Key), fault.CheckRevision(w.ExpectedRevision))
		case w.Delete && (len(w.Value) > 0 || w.LeaseID != 0):
			return fault.Invalid("the delete of %s has a value or a lease", fault.Key(w.Key))
		case written[w.Key]:
			return fault.Invalid("%s is written twice", fault.Key(w.Key))
		}
		written[w.Key] = true
	}
	return checkGuards(r.Guards)
}

// appliesAtMostOnce reports whether two copies of r cannot both be applied.
// A written key never returns to a non-zero revision, but it can be absent
// again, and a guard can hold twice.
func (r Request) appliesAtMostOnce() bool {
	for _, w := range r.Writes {
		if w.ExpectedRevision != 0 {
			return true
		}
	}
	return false
}

func (r Request) onlyDeletes() bool {
	for _, w := range r.Writes {
		if !w.Delete {
			return false
		}
	}
	return true
}
