package fault

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// byMessage is keyed by message because codes differ between etcd versions
// and grpc-proxy flattens them. An error that is not listed may have been
// applied.
var byMessage = func() map[string]Error {
	table := map[string]Error{}
	add := func(meaning Error, errs ...error) {
		for _, err := range errs {
			table[rpctypes.ErrorDesc(err)] = meaning
		}
	}
	add(Error{Class: ErrInvalid, NotApplied: true},
		rpctypes.ErrEmptyKey, rpctypes.ErrKeyNotFound, rpctypes.ErrValueProvided, rpctypes.ErrLeaseProvided,
		rpctypes.ErrDuplicateKey, rpctypes.ErrInvalidSortOption, rpctypes.ErrLeaseTTLTooLarge)
	add(Error{Class: ErrTooLarge, NotApplied: true}, rpctypes.ErrRequestTooLarge, rpctypes.ErrTooManyOps)
	add(Error{Class: ErrCompacted, NotApplied: true}, rpctypes.ErrCompacted)
	add(Error{Class: ErrFutureRevision, NotApplied: true}, rpctypes.ErrFutureRev)
	add(Error{Class: ErrLeaseNotFound, NotApplied: true}, rpctypes.ErrLeaseNotFound)
	add(Error{Class: ErrPermission, NotApplied: true},
		rpctypes.ErrPermissionDenied, rpctypes.ErrAuthFailed, rpctypes.ErrUserEmpty,
		rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision)
	add(Error{Class: ErrUnavailable, NotApplied: true}, rpctypes.ErrCorrupt)
	add(Error{Class: ErrUnavailable, NotApplied: true, Transient: true},
		rpctypes.ErrNoLeader, rpctypes.ErrNotCapable, rpctypes.ErrTooManyRequests,
		rpctypes.ErrGRPCNotSupportedForLearner, errors.New("raft proposal dropped"))
	add(Error{Class: ErrUnavailable, Transient: true},
		rpctypes.ErrTimeout, rpctypes.ErrTimeoutDueToLeaderFail, rpctypes.ErrTimeoutDueToConnectionLost,
		rpctypes.ErrTimeoutWaitAppliedIndex, rpctypes.ErrLeaderChanged, rpctypes.ErrStopped,
		errors.New("not a primary lessor"), errors.New("raft: stopped"))
	// The last of etcd's three quota checks fails after it has written.
	add(Error{Class: ErrNoSpace}, rpctypes.ErrNoSpace)
	return table
}()

// untranslated holds the errors that Snapshot, before etcd 3.6, sends as its auth package words them.
var untranslated = map[string]error{
	"auth: invalid auth token":        rpctypes.ErrGRPCInvalidAuthToken,
	"auth: user name is empty":        rpctypes.ErrGRPCUserEmpty,
	"auth: revision in header is old": rpctypes.ErrGRPCAuthOldRevision,
}

// Classify says what err, the non-nil result of one attempt under ctx, means.
func Classify(ctx context.Context, err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	message := rpctypes.ErrorDesc(err)
	if translated, ok := untranslated[message]; ok {
		err, message = translated, rpctypes.ErrorDesc(translated)
	}
	e, known := byMessage[message]
	if !known {
		e = byCode(status.Code(err), message)
	}
	e.Cause = err
	if ended := ContextErr(ctx); ended != nil && errors.Is(e.Class, ErrUnavailable) {
		e.Class, e.Transient = ended, false
	}
	return &e
}

// FromEtcd reports whether err is one that etcd gives, and a gateway would not.
func FromEtcd(err error) bool {
	if err == nil {
		return false
	}
	_, known := byMessage[rpctypes.ErrorDesc(err)]
	return known
}

func byCode(code codes.Code, message string) Error {
	switch {
	case strings.HasPrefix(message, "trying to send message larger than max"):
		return Error{Class: ErrTooLarge, NotApplied: true}
	case strings.Contains(message, "larger than max"):
		return Error{Class: ErrTooLarge} // see OversizedMessage
	}
	switch code {
	case codes.InvalidArgument, codes.Unimplemented:
		return Error{Class: ErrInvalid, NotApplied: true}
	case codes.PermissionDenied, codes.Unauthenticated:
		return Error{Class: ErrPermission, NotApplied: true}
	case codes.Unavailable, codes.Canceled, codes.DeadlineExceeded, codes.Internal, codes.ResourceExhausted:
		return Error{Class: ErrUnavailable, Transient: true}
	default:
		return Error{Class: ErrUnavailable}
	}
}

// OversizedMessage returns the size of the message that exceeded a receive
// limit, and that limit, or zeros. gRPC uses the same words for a request that
// the server refused and for a reply that the client could not take.
func (e *Error) OversizedMessage() (size, limit int) {
	_, err := fmt.Sscanf(rpctypes.ErrorDesc(e.Cause), "grpc: received message larger than max (%d vs. %d)", &size, &limit)
	if err != nil {
		return 0, 0
	}
	return size, limit
}

// WatchRefusal classifies the reason with which etcd cancelled a watch.
func WatchRefusal(reason string) *Error {
	if _, message, ok := strings.Cut(reason, " desc = "); ok {
		reason = message
	}
	return Classify(context.Background(), status.Error(codes.Unknown, reason))
}
