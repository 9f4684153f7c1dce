package rig

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
)

// LeasePrefix is where the tests keep named leases.
const LeasePrefix = "/leases/"

// Acquire holds the lease that the tests contend for.
func Acquire(t *testing.T, s *store.Store, holder string, d time.Duration) *lease.Hold {
	t.Helper()
	hold, err := s.Leases(LeasePrefix).Acquire(Within(t, Patience), "leader", holder, d)
	require.NoError(t, err)
	return hold
}

// Cause waits until hold has ended, and says why.
func Cause(t *testing.T, hold *lease.Hold) error {
	t.Helper()
	Receive(t, hold.Context().Done())
	assert.False(t, hold.Valid())
	return context.Cause(hold.Context())
}

// Outlive checks that hold lasts longer than it would without renewals.
func Outlive(t *testing.T, hold *lease.Hold) {
	t.Helper()
	Lasting(hold.Context(), hold.Lease().Duration*3/2)
	require.NoError(t, context.Cause(hold.Context()))
}
