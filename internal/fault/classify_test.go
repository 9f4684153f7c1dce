package fault

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestWhatEachErrorMeans(t *testing.T) {
	const refused, unknown, transient, final = true, false, true, false
	for _, tc := range []struct {
		err, class         error
		refused, transient bool
	}{
		{rpctypes.ErrGRPCEmptyKey, ErrInvalid, refused, final},
		{rpctypes.ErrGRPCTooManyOps, ErrTooLarge, refused, final},
		{rpctypes.ErrGRPCCompacted, ErrCompacted, refused, final},
		{rpctypes.ErrGRPCFutureRev, ErrFutureRevision, refused, final},
		{rpctypes.ErrGRPCLeaseNotFound, ErrLeaseNotFound, refused, final},
		{rpctypes.ErrGRPCInvalidAuthToken, ErrPermission, refused, final},
		{rpctypes.ErrGRPCCorrupt, ErrUnavailable, refused, final},
		{rpctypes.ErrGRPCNoLeader, ErrUnavailable, refused, transient},
		{rpctypes.ErrGRPCRequestTooManyRequests, ErrUnavailable, refused, transient},
		{rpctypes.ErrGRPCNoSpace, ErrNoSpace, unknown, final},
		{rpctypes.ErrGRPCTimeout, ErrUnavailable, unknown, transient},
		{status.Error(codes.Unknown, "raft: stopped"), ErrUnavailable, unknown, transient},
		{status.Error(codes.Unavailable, "error reading from server: EOF"), ErrUnavailable, unknown, transient},
		{status.Error(codes.ResourceExhausted, "trying to send message larger than max (3 vs. 2)"), ErrTooLarge, refused, final},
		{status.Error(codes.ResourceExhausted, "grpc: received message larger than max (3 vs. 2)"), ErrTooLarge, unknown, final},
		{errors.New("never heard of"), ErrUnavailable, unknown, final},
	} {
		errs := []error{tc.err}
		if FromEtcd(tc.err) { // grpc-proxy flattens the code
			errs = append(errs, status.Error(codes.Unknown, rpctypes.ErrorDesc(tc.err)))
		}
		for _, err := range errs {
			assert.Equal(t, &Error{Class: tc.class, Cause: err, NotApplied: tc.refused, Transient: tc.transient}, Classify(t.Context(), err))
		}
	}
}

func TestEndedContextOutranksOnlyUnavailability(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.Equal(t, &Error{Class: context.Canceled, Cause: rpctypes.ErrGRPCTimeout}, Classify(ctx, rpctypes.ErrGRPCTimeout))
	assert.ErrorIs(t, Classify(ctx, rpctypes.ErrGRPCCompacted), ErrCompacted)
}
