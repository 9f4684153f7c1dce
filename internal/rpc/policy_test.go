package rpc

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/internal/fault"
)

func TestPatienceYieldsToADeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fail := func() error { return fault.Unavailable("down") }
		began := time.Now()
		require.ErrorContains(t, Bounded.Do(t.Context(), fail), "gave up after 30s: etcd unavailable: down")
		assert.InDelta(t, 30, time.Since(began).Seconds(), 0.25)

		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err := Bounded.Do(ctx, fail)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, fault.ErrUnavailable)
	})
}

func TestUnboundedOutlastsAnyOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		require.NoError(t, Unbounded.Do(t.Context(), func() error {
			if time.Since(began) < 10*time.Minute {
				return fault.Unavailable("down")
			}
			return nil
		}))
		assert.InDelta(t, 600, time.Since(began).Seconds(), 0.25)
	})
}

// inTurn returns an attempt that fails with each of errs, and then succeeds.
func inTurn(errs ...error) func() error {
	return func() (err error) {
		if len(errs) > 0 {
			err, errs = errs[0], errs[1:]
		}
		return err
	}
}

func TestEnsureRemembersAnAttemptThatMayHaveApplied(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ensure := func(errs ...error) error { return Ensure(t.Context(), fault.ErrLeaseNotFound, inTurn(errs...)) }
		require.NoError(t, ensure(rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCLeaseNotFound))
		require.NotErrorIs(t, ensure(rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCPermissionDenied), fault.ErrOutcomeUnknown)
		err := ensure(rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCPermissionDenied)
		require.ErrorIs(t, err, fault.ErrOutcomeUnknown)
		require.ErrorIs(t, err, fault.ErrPermission)
	})
}

func TestRereadIsBounded(t *testing.T) {
	compacted := fault.ErrCompacted
	require.NoError(t, Reread(inTurn(compacted, compacted, compacted)))
	require.ErrorIs(t, Reread(inTurn(compacted, compacted, compacted, compacted)), compacted)
}
