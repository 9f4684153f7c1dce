package store

import (
	"fmt"

	"github.com/modrev-kv/modrev/internal/fault"
)

// The classes of error, for errors.Is. An error may also be, or only be, that
// of the caller's context. The cause stays in the chain.
var (
	// ErrInvalid means that an argument, a token or the configuration is wrong.
	ErrInvalid = fault.ErrInvalid
	// ErrCompacted means that the revision is no longer kept.
	ErrCompacted = fault.ErrCompacted
	// ErrFutureRevision means that the cluster has not reached the revision,
	// perhaps because it was restored from a backup.
	ErrFutureRevision = fault.ErrFutureRevision
	// ErrTooLarge means that a request or a reply exceeds a limit of the client
	// or the server, in bytes or in operations.
	ErrTooLarge = fault.ErrTooLarge
	// ErrNoSpace means that the database has reached its quota.
	ErrNoSpace = fault.ErrNoSpace
	// ErrPermission means that the credentials are wrong or do not suffice.
	ErrPermission = fault.ErrPermission
	// ErrUnavailable means that no member could serve the call.
	ErrUnavailable = fault.ErrUnavailable
	// ErrLeaseNotFound means that an etcd lease has expired or was revoked.
	ErrLeaseNotFound = fault.ErrLeaseNotFound
	// ErrGuardFailed means that a guard did not hold. The error is a *txn.GuardError.
	ErrGuardFailed = fault.ErrGuardFailed
	// ErrOutcomeUnknown means that a write may have been applied, or may yet
	// be. It can accompany any other class.
	ErrOutcomeUnknown = fault.ErrOutcomeUnknown
	// ErrClosed means that the Store was closed.
	ErrClosed = fault.ErrClosed
)

// ExpiredTokenError reports that the revision of a list in progress has been
// compacted. It is ErrCompacted.
type ExpiredTokenError struct {
	// Resume is a token that goes on from the same key at the newest revision.
	// The list is then no longer one snapshot.
	Resume string

	cause error
}

func (e *ExpiredTokenError) Error() string {
	return "the continue token has expired: its revision was compacted"
}

// Is reports whether target is ErrCompacted.
func (e *ExpiredTokenError) Is(target error) bool { return target == ErrCompacted }

// Unwrap returns etcd's error.
func (e *ExpiredTokenError) Unwrap() error { return e.cause }

// annotate names the call and the key that err, which may be nil, belongs to.
func annotate(verb, key string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("modrev: %s %s: %w", verb, fault.Key(key), err)
}

// annotateCall is annotate for a call that has no one key.
func annotateCall(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("modrev: %s: %w", verb, err)
}

func checkKey(key string) error {
	if key == "" {
		return fault.Invalid("empty key")
	}
	return nil
}
