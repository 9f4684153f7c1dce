// Package txn has the terms of a write that compares mod revisions: its request, its
// guards and its outcome. Package store commits one.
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
