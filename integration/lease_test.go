package integration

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
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

const leasePrefix = "/leases/"

func writeUnder(t *testing.T, s *store.Store, l lease.Lease) error {
	return second(s.Update(t.Context(), "guarded", increment, store.UpdateOptions{Guards: []txn.Guard{l.Guard()}}))
}

func acquire(t *testing.T, s *store.Store, holder string, d time.Duration) *lease.Hold {
	t.Helper()
	hold, err := s.Leases(leasePrefix).Acquire(within(t, patience), "leader", holder, d)
	require.NoError(t, err)
	return hold
}

func cause(t *testing.T, hold *lease.Hold) error {
	t.Helper()
	receive(t, hold.Context().Done())
	assert.False(t, hold.Valid())
	return context.Cause(hold.Context())
}

func TestNamedLeaseLifeCycle(t *testing.T) {
	c, s := start(t)
	leases, ctx := s.Leases(leasePrefix), t.Context()
	require.ErrorIs(t, second(leases.Get(ctx, "n")), lease.ErrNotFound)
	require.ErrorIs(t, leases.Delete(ctx, "n"), lease.ErrNotFound)

	first, err := leases.Create(ctx, "n", "a", time.Minute)
	require.NoError(t, err)
	got, err := leases.Get(ctx, "n")
	require.NoError(t, err)
	assert.Equal(t, first, got)
	require.ErrorIs(t, second(leases.Create(ctx, "n", "a", time.Minute)), lease.ErrHeld)

	renewed, err := open(t, c.Config()).Leases(leasePrefix).Renew(ctx, first)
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
	require.ErrorIs(t, second(leases.Renew(ctx, first)), lease.ErrLost)
	require.ErrorIs(t, second(leases.Transfer(ctx, first, "c")), lease.ErrLost)

	hold, err := leases.Keep(ctx, next)
	require.NoError(t, err)
	require.NoError(t, hold.Release(ctx))
	require.ErrorIs(t, cause(t, hold), lease.ErrReleased)
	free, err := leases.Get(ctx, "n")
	require.NoError(t, err)
	assert.Empty(t, free.Holder)
	for _, l := range []lease.Lease{free, {}} {
		require.ErrorIs(t, writeUnder(t, s, l), store.ErrGuardFailed)
		require.ErrorIs(t, second(leases.Renew(ctx, l)), lease.ErrLost)
	}
	again, err := leases.Create(ctx, "n", "b", time.Minute)
	require.NoError(t, err)
	assert.EqualValues(t, 1, again.Transitions, "the holder did not change")

	require.NoError(t, leases.Delete(ctx, "n"))
	reborn, err := leases.Create(ctx, "n", "a", time.Minute)
	require.NoError(t, err)
	assert.Zero(t, reborn.Transitions)
	assert.Greater(t, reborn.Fence, again.Fence)
	left, err := etcdClient(t, c.Config()).Leases(ctx)
	require.NoError(t, err)
	assert.Len(t, left.Leases, 1, "ended tenures leave no etcd lease behind")

	for _, bad := range [][2]string{{"", "a"}, {"a/b", "a"}, {"m", ""}, {"m", "\xff"}} {
		require.ErrorIs(t, second(leases.Create(ctx, bad[0], bad[1], time.Minute)), lease.ErrInvalid)
	}
	require.ErrorIs(t, second(leases.Create(ctx, "m", "a", 0)), lease.ErrInvalid)
}

func TestLeaseRecordsOfVersion1Open(t *testing.T) {
	_, s := start(t)
	record := fixture(t, "lease-v1.json")
	set(t, s, leasePrefix+"old/record", record)
	fence := set(t, s, leasePrefix+"old/tenure", record)
	set(t, s, leasePrefix+"newer/record", `{"version":2}`)
	set(t, s, leasePrefix+"nested/old/record", record)

	listed, err := s.Leases(leasePrefix).List(t.Context())
	require.ErrorContains(t, err, "newer release")
	assert.Equal(t, []lease.Lease{{
		Name: "old", Holder: "node-1", Duration: 15 * time.Second, Transitions: 3, Key: leasePrefix + "old/tenure", Fence: fence,
		AcquireTime: time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC), RenewTime: time.Date(2026, 1, 2, 3, 14, 5, 0, time.UTC),
	}}, listed)

	require.NoError(t, second(s.Leases(leasePrefix).Create(t.Context(), "new", "node-1", 15*time.Second)))
	assert.Regexp(t, `^\{"version":1,"holderIdentity":"node-1","leaseDurationSeconds":15,"acquireTime":"[^"]{27}","renewTime":"[^"]{27}","leaseTransitions":0\}$`,
		string(get(t, s, leasePrefix+"new/record").Value))
}

func TestTenureSettlesItsOwnOutcome(t *testing.T) {
	c, s := start(t)
	link, leases := c.Members()[0].Link(), s.Leases(leasePrefix)
	link.DropReply()
	l, err := leases.Create(t.Context(), "dropped", "a", time.Minute)
	require.NoError(t, err)
	link.DropReply()
	l, err = leases.Transfer(t.Context(), l, "b")
	require.NoError(t, err)
	require.NoError(t, writeUnder(t, s, l))

	held := link.HoldRequest()
	require.NoError(t, second(leases.Create(t.Context(), "late", "a", time.Minute)))
	require.NoError(t, leases.Delete(t.Context(), "late"))
	held.Deliver()
	require.ErrorIs(t, second(leases.Get(t.Context(), "late")), lease.ErrNotFound)
}

func TestWaiterTakesOverOnReleaseWithoutPolling(t *testing.T) {
	c, s := start(t)
	first := acquire(t, s, "same name", time.Hour)
	spy, cfg := spyOn(c.Config())
	waiter := open(t, cfg).Leases(leasePrefix)

	_, err := waiter.Acquire(within(t, time.Second), "leader", "same name", time.Hour)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorIs(t, err, lease.ErrHeld)
	assert.Equal(t, 1, spy.count("Txn")+spy.count("Range")+spy.count("LeaseGrant"))

	var next *lease.Hold
	ctx, cancel := context.WithCancel(t.Context())
	waiting := background(func() (err error) {
		next, err = waiter.Acquire(ctx, "leader", "b", time.Hour)
		return err
	})
	eventually(t, "the waiter has looked", func() bool { return spy.count("Txn") == 2 })
	require.NoError(t, first.Release(t.Context()))
	require.NoError(t, receive(t, waiting))
	cancel()
	assert.True(t, next.Valid(), "the context bounds only the wait")
	require.NoError(t, first.Release(t.Context()))
	require.NoError(t, writeUnder(t, s, next.Lease()))
}

func TestHoldEndsWithACause(t *testing.T) {
	c, s := start(t)
	deposed := acquire(t, s, "a", time.Hour)
	require.NoError(t, s.Leases(leasePrefix).Delete(t.Context(), "leader"))
	require.ErrorIs(t, cause(t, deposed), lease.ErrLost)

	closing := open(t, c.Config())
	closed := acquire(t, closing, "a", time.Hour)
	require.NoError(t, closing.Close())
	assert.False(t, closed.Valid())
	require.ErrorIs(t, cause(t, closed), lease.ErrClosed)
}

func TestHoldEndsBeforeARivalAcquires(t *testing.T) {
	c, rival := start(t)
	link, cfg := ownLink(t, c)
	s := open(t, cfg)
	hold := acquire(t, s, "a", 3*time.Second)
	// A renewal's reply is late, and then the link freezes.
	link.Freeze()
	<-within(t, 1500*time.Millisecond).Done()
	link.Heal()
	eventually(t, "the renewal is acknowledged", func() bool {
		return hold.Lease().RenewTime.After(hold.Lease().AcquireTime) || !hold.Valid()
	})
	link.Freeze()

	acquire(t, rival, "b", time.Minute)
	require.Error(t, hold.Context().Err())
	require.ErrorIs(t, cause(t, hold), lease.ErrUnavailable)
	link.Heal()
	require.ErrorIs(t, writeUnder(t, s, hold.Lease()), store.ErrGuardFailed)
}

func TestRenewalMovesOffAFrozenLink(t *testing.T) {
	slow(t)
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	s := open(t, c.Config())
	const d = 4 * time.Second
	hold := acquire(t, s, "a", d)
	leader, err := c.Leader(t.Context())
	require.NoError(t, err)
	leader.Link().Freeze()
	frozen := time.Now()
	eventually(t, "the hold has outlived its duration", func() bool {
		require.True(t, hold.Valid(), context.Cause(hold.Context()))
		return hold.Lease().RenewTime.Sub(frozen) > d
	})
}

func TestHoldSurvivesAFullDatabase(t *testing.T) {
	_, s := start(t, etcdtest.WithQuota(1<<20))
	l, err := s.Leases(leasePrefix).Create(t.Context(), "n", "a", time.Minute)
	require.NoError(t, err)
	require.ErrorIs(t, second(s.OptimisticPut(t.Context(), "k", make([]byte, 1<<20), 0, store.PutOptions{})), store.ErrNoSpace)
	renewed, err := s.Leases(leasePrefix).Renew(t.Context(), l)
	require.NoError(t, err)
	assert.Equal(t, l, renewed)
}

func TestReleaseWorksUnderTheHoldsOwnContext(t *testing.T) {
	_, s := start(t)
	hold := acquire(t, s, "a", time.Hour)
	require.NoError(t, hold.Release(hold.Context()))
	assert.Nil(t, get(t, s, hold.Lease().Key))
}

func TestRefusedRenewTimeDoesNotUseUpTheRenewal(t *testing.T) {
	c, other := start(t)
	l, err := other.Leases(leasePrefix).Create(t.Context(), "n", "a", 5*time.Second)
	require.NoError(t, err)
	var read atomic.Bool
	s := open(t, intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName && read.Swap(true) {
			return rpctypes.ErrGRPCRequestTooManyRequests
		}
		return call()
	}))
	hold, err := s.Leases(leasePrefix).Keep(within(t, 10*time.Second), l)
	require.NoError(t, err)
	assert.True(t, hold.Valid())
}
