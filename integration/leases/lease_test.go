package leases

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func writeUnder(t *testing.T, s *store.Store, l lease.Lease) error {
	return rig.Second(s.Update(t.Context(), "guarded", rig.Increment, store.UpdateOptions{Guards: []txn.Guard{l.Guard()}}))
}

func TestNamedLeaseLifeCycle(t *testing.T) {
	c, s := rig.Start(t)
	leases, ctx := s.Leases(rig.LeasePrefix), t.Context()
	require.ErrorIs(t, rig.Second(leases.Get(ctx, "n")), lease.ErrNotFound)
	require.ErrorIs(t, leases.Delete(ctx, "n"), lease.ErrNotFound)

	first, err := leases.Create(ctx, "n", "a", time.Minute)
	require.NoError(t, err)
	got, err := leases.Get(ctx, "n")
	require.NoError(t, err)
	assert.Equal(t, first, got)
	require.ErrorIs(t, rig.Second(leases.Create(ctx, "n", "a", time.Minute)), lease.ErrHeld)

	renewed, err := rig.Open(t, c.Config()).Leases(rig.LeasePrefix).Renew(ctx, first)
	require.NoError(t, err)
	assert.True(t, renewed.RenewTime.After(first.RenewTime))
	assert.Equal(t, first.Fence, renewed.Fence)
	require.NoError(t, writeUnder(t, s, first))

	next, err := leases.Transfer(ctx, first, "b")
	require.NoError(t, err)
	assert.Equal(t, "b", next.Holder)
	assert.EqualValues(t, 1, next.Transitions)
	assert.Greater(t, next.Fence, first.Fence)
	require.NoError(t, writeUnder(t, s, next))
	require.ErrorIs(t, writeUnder(t, s, first), store.ErrGuardFailed)
	require.ErrorIs(t, rig.Second(leases.Renew(ctx, first)), lease.ErrLost)
	require.ErrorIs(t, rig.Second(leases.Transfer(ctx, first, "c")), lease.ErrLost)

	hold, err := leases.Keep(ctx, next)
	require.NoError(t, err)
	require.NoError(t, hold.Release(ctx))
	require.ErrorIs(t, rig.Cause(t, hold), lease.ErrReleased)
	free, err := leases.Get(ctx, "n")
	require.NoError(t, err)
	assert.Empty(t, free.Holder)
	for _, l := range []lease.Lease{free, {}} {
		require.ErrorIs(t, writeUnder(t, s, l), store.ErrGuardFailed)
		require.ErrorIs(t, rig.Second(leases.Renew(ctx, l)), lease.ErrLost)
	}
	again, err := leases.Create(ctx, "n", "b", time.Minute)
	require.NoError(t, err)
	assert.EqualValues(t, 1, again.Transitions, "the holder did not change")

	require.NoError(t, leases.Delete(ctx, "n"))
	reborn, err := leases.Create(ctx, "n", "a", time.Minute)
	require.NoError(t, err)
	assert.Zero(t, reborn.Transitions)
	assert.Greater(t, reborn.Fence, again.Fence)
	left, err := rig.EtcdClient(t, c.Config()).Leases(ctx)
	require.NoError(t, err)
	assert.Len(t, left.Leases, 1, "ended tenures leave no etcd lease behind")

	for _, bad := range [][2]string{{"", "a"}, {"a/b", "a"}, {"m", ""}, {"m", "\xff"}} {
		require.ErrorIs(t, rig.Second(leases.Create(ctx, bad[0], bad[1], time.Minute)), lease.ErrInvalid)
	}
	require.ErrorIs(t, rig.Second(leases.Create(ctx, "m", "a", 0)), lease.ErrInvalid)
}

func TestLeaseRecordsOfVersion1Open(t *testing.T) {
	_, s := rig.Start(t)
	record := rig.Fixture(t, "lease-v1.json")
	rig.Set(t, s, rig.LeasePrefix+"old/record", record)
	fence := rig.Set(t, s, rig.LeasePrefix+"old/tenure", record)
	rig.Set(t, s, rig.LeasePrefix+"newer/record", `{"version":2}`)
	rig.Set(t, s, rig.LeasePrefix+"nested/old/record", record)

	listed, err := s.Leases(rig.LeasePrefix).List(t.Context())
	require.ErrorContains(t, err, "newer release")
	assert.Equal(t, []lease.Lease{{
		Name: "old", Holder: "node-1", Duration: 15 * time.Second, Transitions: 3, Key: rig.LeasePrefix + "old/tenure", Fence: fence,
		AcquireTime: time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC), RenewTime: time.Date(2026, 1, 2, 3, 14, 5, 0, time.UTC),
	}}, listed)

	require.NoError(t, rig.Second(s.Leases(rig.LeasePrefix).Create(t.Context(), "new", "node-1", 15*time.Second)))
	assert.Regexp(t, `^\{"version":1,"holderIdentity":"node-1","leaseDurationSeconds":15,"acquireTime":"[^"]{27}","renewTime":"[^"]{27}","leaseTransitions":0\}$`,
		string(rig.Get(t, s, rig.LeasePrefix+"new/record").Value))
}

func TestTenureSettlesItsOwnOutcome(t *testing.T) {
	c, s := rig.Start(t)
	link, leases := c.Members()[0].Link(), s.Leases(rig.LeasePrefix)
	link.DropReply()
	l, err := leases.Create(t.Context(), "dropped", "a", time.Minute)
	require.NoError(t, err)
	link.DropReply()
	l, err = leases.Transfer(t.Context(), l, "b")
	require.NoError(t, err)
	require.NoError(t, writeUnder(t, s, l))

	held := link.HoldRequest()
	require.NoError(t, rig.Second(leases.Create(t.Context(), "late", "a", time.Minute)))
	require.NoError(t, leases.Delete(t.Context(), "late"))
	held.Deliver()
	require.ErrorIs(t, rig.Second(leases.Get(t.Context(), "late")), lease.ErrNotFound)
}

func TestWaiterTakesOverOnReleaseWithoutPolling(t *testing.T) {
	c, s := rig.Start(t)
	first := rig.Acquire(t, s, "same name", time.Hour)
	spy, cfg := rig.SpyOn(c.Config())
	waiter := rig.Open(t, cfg).Leases(rig.LeasePrefix)

	_, err := waiter.Acquire(rig.Within(t, time.Second), "leader", "same name", time.Hour)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorIs(t, err, lease.ErrHeld)
	assert.Equal(t, 1, spy.Count("Txn")+spy.Count("Range")+spy.Count("LeaseGrant"))

	var next *lease.Hold
	ctx, cancel := context.WithCancel(t.Context())
	waiting := rig.Background(func() (err error) {
		next, err = waiter.Acquire(ctx, "leader", "b", time.Hour)
		return err
	})
	rig.Eventually(t, "the waiter has looked", func() bool { return spy.Count("Txn") == 2 })
	require.NoError(t, first.Release(t.Context()))
	require.NoError(t, rig.Receive(t, waiting))
	cancel()
	assert.True(t, next.Valid(), "the context bounds only the wait")
	require.NoError(t, first.Release(t.Context()))
	require.NoError(t, writeUnder(t, s, next.Lease()))
}

func TestHoldEndsWithACause(t *testing.T) {
	c, s := rig.Start(t)
	deposed := rig.Acquire(t, s, "a", time.Hour)
	require.NoError(t, s.Leases(rig.LeasePrefix).Delete(t.Context(), "leader"))
	require.ErrorIs(t, rig.Cause(t, deposed), lease.ErrLost)

	closing := rig.Open(t, c.Config())
	closed := rig.Acquire(t, closing, "a", time.Hour)
	require.NoError(t, closing.Close())
	assert.False(t, closed.Valid())
	require.ErrorIs(t, rig.Cause(t, closed), lease.ErrClosed)
}

func TestHoldEndsBeforeARivalAcquires(t *testing.T) {
	c, rival := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	s := rig.Open(t, cfg)
	hold := rig.Acquire(t, s, "a", 3*time.Second)
	// A renewal's reply is late, and then the link freezes.
	link.Freeze()
	<-rig.Within(t, 1500*time.Millisecond).Done()
	link.Heal()
	rig.Eventually(t, "the renewal is acknowledged", func() bool {
		return hold.Lease().RenewTime.After(hold.Lease().AcquireTime) || !hold.Valid()
	})
	link.Freeze()

	rig.Acquire(t, rival, "b", time.Minute)
	require.Error(t, hold.Context().Err())
	require.ErrorIs(t, rig.Cause(t, hold), lease.ErrUnavailable)
	link.Heal()
	require.ErrorIs(t, writeUnder(t, s, hold.Lease()), store.ErrGuardFailed)
}

func TestHoldSurvivesAFullDatabase(t *testing.T) {
	_, s := rig.Start(t, etcdtest.WithQuota(1<<20))
	l, err := s.Leases(rig.LeasePrefix).Create(t.Context(), "n", "a", time.Minute)
	require.NoError(t, err)
	require.ErrorIs(t, rig.Second(s.OptimisticPut(t.Context(), "k", make([]byte, 1<<20), 0, store.PutOptions{})), store.ErrNoSpace)
	renewed, err := s.Leases(rig.LeasePrefix).Renew(t.Context(), l)
	require.NoError(t, err)
	assert.Equal(t, l, renewed)
}

func TestReleaseWorksUnderTheHoldsOwnContext(t *testing.T) {
	_, s := rig.Start(t)
	hold := rig.Acquire(t, s, "a", time.Hour)
	require.NoError(t, hold.Release(hold.Context()))
	assert.Nil(t, rig.Get(t, s, hold.Lease().Key))
}

func TestRefusedRenewTimeDoesNotUseUpTheRenewal(t *testing.T) {
	c, other := rig.Start(t)
	l, err := other.Leases(rig.LeasePrefix).Create(t.Context(), "n", "a", 5*time.Second)
	require.NoError(t, err)
	var read atomic.Bool
	s := rig.Open(t, rig.Intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName && read.Swap(true) {
			return rpctypes.ErrGRPCRequestTooManyRequests
		}
		return call()
	}))
	hold, err := s.Leases(rig.LeasePrefix).Keep(rig.Within(t, 10*time.Second), l)
	require.NoError(t, err)
	assert.True(t, hold.Valid())
}
