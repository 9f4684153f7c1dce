// Package fault defines the error classes and says what each etcd or gRPC
// error means for the attempt that met it.
package fault

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The classes. Package store documents them.
var (
	ErrInvalid        = errors.New("invalid argument")
	ErrCompacted      = errors.New("revision compacted")
	ErrFutureRevision = errors.New("revision not reached")
	ErrTooLarge       = errors.New("too large")
	ErrNoSpace        = errors.New("database full")
	ErrPermission     = errors.New("not permitted")
	ErrUnavailable    = errors.New("etcd unavailable")
	ErrLeaseNotFound  = errors.New("etcd lease not found")
	ErrGuardFailed    = errors.New("guard failed")
	ErrOutcomeUnknown = errors.New("outcome unknown")
	ErrClosed         = errors.New("store closed")
)

// Error is the failure of one attempt. It says nothing about earlier ones.
type Error struct {
	Class      error // one of the classes, or a context's error
	Cause      error // as gRPC reported it
	NotApplied bool  // the attempt was not applied, and never will be
	Transient  bool  // another attempt may succeed
	ByLibrary  bool  // this library ended the attempt, and not gRPC or a server
	// Ready, if not nil, says that the attempt was not sent for want of a member. It is closed when
	// that may have changed.
	Ready <-chan struct{}
}

func (e *Error) Error() string {
	cause := rpctypes.ErrorDesc(e.Cause)
	if cause == e.Class.Error() {
		return cause
	}
	return e.Class.Error() + ": " + cause
}

// Unwrap exposes the class, and the cause in both of etcd's spellings.
func (e *Error) Unwrap() []error {
	return []error{e.Class, e.Cause, rpctypes.Error(e.Cause)}
}

// Invalid returns an ErrInvalid that names its cause.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrInvalid, fmt.Errorf(format, args...))
}

// Unavailable returns the transient failure of an attempt that may have
// reached etcd.
func Unavailable(reason string) *Error {
	return &Error{Class: ErrUnavailable, Cause: status.Error(codes.Unavailable, reason), Transient: true, ByLibrary: true}
}

// Closed returns the failure of an attempt that Close interrupted.
func Closed() *Error {
	return &Error{Class: ErrClosed, Cause: status.Error(codes.Canceled, ErrClosed.Error())}
}

// AsNotApplied returns a copy of e for an attempt that is known not to have been applied, for example
// because it never left this process.
func (e *Error) AsNotApplied() *Error {
	marked := *e
	marked.NotApplied = true
	return &marked
}

// Final returns a copy of e after which no further attempt should be made.
func (e *Error) Final() *Error {
	final := *e
	final.Transient = false
	return &final
}

// ContextErr is ctx.Err, but it does not wait for the deadline's timer: gRPC
// and etcd can both report a deadline before that timer has fired.
func ContextErr(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	return nil
}

// Original returns what etcd's own client would have reported in place of
// err: a context's error, or else the first attempt's gRPC error.
func Original(err error) error {
	for _, ended := range []error{context.Canceled, context.DeadlineExceeded} {
		if errors.Is(err, ended) {
			return ended
		}
	}
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Cause
	}
	return err
}

// Unknown marks err as leaving the outcome of a write open.
func Unknown(err error) error {
	if errors.Is(err, ErrOutcomeUnknown) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
}

// Key quotes a key for a message, and shortens a long one.
func Key(key string) string {
	const longest = 256
	if len(key) > longest {
		return fmt.Sprintf("%q... (%d bytes)", key[:longest], len(key))
	}
	return fmt.Sprintf("%q", key)
}

// IsTransient reports whether the attempt behind err might fare better another time.
func IsTransient(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Transient
}

// WasHeld reports whether the attempt behind err was not sent, for want of a member to send it to.
func WasHeld(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Ready != nil
}

// Plain is an error whose text is known to quote no value.
type Plain string

func (p Plain) Error() string { return string(p) }

// LeftOut returns the error for an answer that lacks some objects, or nil if it lacks
// none. All of their errors are in its chain, and only the first is in its text.
func LeftOut[E error](errs []E) error {
	if len(errs) == 0 {
		return nil
	}
	all := make(leftOut, len(errs))
	for i, err := range errs {
		all[i] = err
	}
	return all
}

type leftOut []error

func (l leftOut) Unwrap() []error { return l }

func (l leftOut) Error() string {
	if len(l) == 1 {
		return l[0].Error()
	}
	return fmt.Sprintf("%v; %d more objects are left out too", l[0], len(l)-1)
}
