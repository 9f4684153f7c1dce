package leases

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
)

const instance = "/services/web/a"

// longTTL is for the tests in which no renewal or expiry may come to the Registration's help.
const longTTL = time.Hour

func register(t *testing.T, s *store.Store, value string, ttl time.Duration) *store.Registration {
	t.Helper()
	r, err := s.Register(rig.Within(t, rig.Patience), instance, []byte(value), ttl)
	require.NoError(t, err)
	require.NoError(t, r.Err())
	return r
}

// awaitRegistered waits until r has the key, with value, on a lease that is not among old.
func awaitRegistered(t *testing.T, s *store.Store, r *store.Registration, value string, old ...int64) (kv *mvccpb.KeyValue) {
	t.Helper()
	began := time.Now()
	rig.Eventually(t, "the key is registered", func() bool {
		kv = rig.Get(t, s, instance)
		return string(kv.GetValue()) == value && kv.Lease != 0 && r.Err() == nil && (len(old) == 0 || kv.Lease != old[0])
	})
	t.Log("that took", time.Since(began))
	return kv
}

func awaitErr(t *testing.T, r *store.Registration, want error) {
	t.Helper()
	rig.Eventually(t, "Err is "+want.Error(), func() bool { return errors.Is(r.Err(), want) })
}

func TestRegistrationOverwritesAndThenWritesNothing(t *testing.T) {
	c, s := rig.Start(t)
	rig.Set(t, s, instance, "an earlier run")
	ctx, cancel := context.WithCancel(t.Context())
	value := []byte("v")
	r := rig.Must(s.Register(ctx, instance, value, 5*time.Second))
	cancel()
	value[0] = 'x'
	before := raftIndex(t, c)
	rig.Lasting(t.Context(), 6*time.Second)
	require.NoError(t, r.Err())
	assert.Equal(t, before, raftIndex(t, c))

	rig.Remove(t, s, instance)
	awaitRegistered(t, s, r, "v")
	for range 2 {
		require.NoError(t, r.Close(ctx))
		assert.Nil(t, rig.Get(t, s, instance))
		require.ErrorIs(t, r.Err(), lease.ErrReleased)
	}
	assert.Empty(t, rig.Must(rig.EtcdClient(t, c.Config()).Leases(t.Context())).Leases)
}

func TestRegisterRefusesBadInput(t *testing.T) {
	c, s := rig.Start(t)
	require.ErrorIs(t, rig.Second(s.Register(t.Context(), "", nil, time.Minute)), store.ErrInvalid)
	for _, ttl := range []time.Duration{-time.Second, 0, 30} {
		require.ErrorIs(t, rig.Second(s.Register(t.Context(), instance, nil, ttl)), store.ErrInvalid)
	}
	for range 5 {
		ctx, cancel := context.WithCancel(t.Context())
		_, err := s.Register(ctx, instance, make([]byte, 3<<20), longTTL)
		cancel()
		require.ErrorIs(t, err, store.ErrTooLarge)
	}
	client := rig.EtcdClient(t, c.Config())
	rig.Eventually(t, "their leases are revoked", func() bool { return len(rig.Must(client.Leases(t.Context())).Leases) == 0 })

	r := register(t, s, "v", longTTL)
	require.NoError(t, s.Close())
	require.ErrorIs(t, r.Err(), store.ErrClosed)
	require.ErrorIs(t, rig.Second(s.Register(t.Context(), instance, nil, time.Minute)), store.ErrClosed)
}

func TestRegisterSettlesALostReply(t *testing.T) {
	c, other := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	var dropped atomic.Bool
	s := rig.Open(t, rig.Intercept(cfg, func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName && !dropped.Swap(true) {
			link.DropReply()
		}
		return call()
	}))
	register(t, s, "v", longTTL)
	assert.EqualValues(t, 1, rig.Get(t, other, instance).GetVersion())
}

func TestRegistrationOutlivesARevokedLeaseAndADelete(t *testing.T) {
	_, s := rig.Start(t)
	r := register(t, s, "v", longTTL)
	for range 3 {
		old := rig.Get(t, s, instance).Lease
		require.NoError(t, s.Revoke(t.Context(), clientv3.LeaseID(old)))
		renewed := awaitRegistered(t, s, r, "v", old)
		rig.Remove(t, s, instance)
		assert.Equal(t, renewed.Lease, awaitRegistered(t, s, r, "v").Lease, "a delete costs no lease")
	}
}

func TestRegistrationOutlivesAnOutageLongerThanItsTTL(t *testing.T) {
	t.Parallel()
	t.Run("of the link, in which the key expires", func(t *testing.T) {
		c, other := rig.Start(t)
		link, cfg := rig.OwnLink(t, c)
		r := register(t, rig.Open(t, cfg), "v", 3*time.Second)
		link.Cut()
		rig.Eventually(t, "the key has expired", func() bool { return rig.Get(t, other, instance) == nil })
		require.ErrorIs(t, r.Err(), store.ErrUnavailable)
		link.Heal()
		awaitRegistered(t, other, r, "v")
	})
	t.Run("of etcd, which restarts the old lease", func(t *testing.T) {
		rig.Slow(t)
		c, s := rig.Start(t)
		r := register(t, s, "v", 8*time.Second)
		first := rig.Get(t, s, instance)
		c.Members()[0].Stop()
		awaitErr(t, r, store.ErrUnavailable)
		rig.Lasting(t.Context(), 8*time.Second)
		require.NoError(t, c.Members()[0].Restart())
		assert.Equal(t, first.CreateRevision, awaitRegistered(t, s, r, "v", first.Lease).CreateRevision, "it was never absent")
	})
}

func TestRegistrationOutlivesItsLeader(t *testing.T) {
	t.Parallel()
	c, s := rig.StartThree(t)
	r := register(t, s, "v", longTTL)
	c.Members()[0].Stop()
	assert.EqualValues(t, 1, awaitRegistered(t, s, r, "v").Version)
	rig.Eventually(t, "a delete is applied", func() bool {
		return rig.Second(s.DeletePrefix(t.Context(), instance, store.DeletePrefixOptions{})) == nil
	})
	awaitRegistered(t, s, r, "v")
}

func TestRegistrationOutlivesARestore(t *testing.T) {
	t.Parallel()
	for name, later := range map[string]int{"that is behind": 0, "that has caught up unseen": 10} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := etcdtest.New(t)
			restore := rig.BackUp(t, c.Members()[0])
			link, cfg := rig.OwnLink(t, c)
			r := register(t, rig.Open(t, cfg), "v", longTTL)
			link.Cut()
			awaitErr(t, r, store.ErrUnavailable)
			restore()
			other := rig.Open(t, c.Config())
			for range later {
				rig.Set(t, other, "/other", "v")
			}
			link.Heal()
			awaitRegistered(t, other, r, "v")
		})
	}
}

func TestRegistrationReplacesAnEarlierRunThatARestoreBringsBack(t *testing.T) {
	c, s := rig.Start(t)
	rig.Set(t, s, instance, "an earlier run")
	restore := rig.BackUp(t, c.Members()[0])
	r := register(t, s, "v", longTTL)
	restore()
	awaitRegistered(t, s, r, "v")
}

func TestRegistrationBacksOffWhileTheDatabaseIsFull(t *testing.T) {
	c, other := rig.Start(t, etcdtest.WithQuota(1<<20))
	spy, cfg := rig.SpyOn(c.Config())
	r := register(t, rig.Open(t, cfg), "v", longTTL)
	require.ErrorIs(t, rig.Second(other.OptimisticPut(t.Context(), "k", make([]byte, 1<<20), 0, store.PutOptions{})), store.ErrNoSpace)
	rig.Remove(t, other, instance)
	awaitErr(t, r, store.ErrNoSpace)
	began := time.Now()
	rig.Lasting(t.Context(), 4*time.Second)
	assert.Less(t, spy.Count("Txn"), 12+int(time.Since(began).Seconds()), "nine short pauses, and then at least a second each")
	assert.Equal(t, 1, spy.Count("LeaseGrant"))

	require.NoError(t, rig.Second(rig.EtcdClient(t, c.Config()).AlarmDisarm(t.Context(), &clientv3.AlarmMember{})))
	awaitRegistered(t, other, r, "v")
}

func TestRegistrationsOfOneKeyDoNotFight(t *testing.T) {
	c, s := rig.Start(t)
	for _, value := range []string{"second", "first"} { // only its lease tells a rival with the same value
		first := register(t, s, "first", longTTL)
		second := register(t, rig.Open(t, c.Config()), value, longTTL)
		awaitErr(t, first, lease.ErrHeld)
		c.Members()[0].Link().Cut() // so that both look at the key afresh
		c.Members()[0].Link().Heal()
		rig.Lasting(t.Context(), time.Second)
		assert.EqualValues(t, 2, awaitRegistered(t, s, second, value).Version)

		require.NoError(t, second.Close(t.Context()))
		awaitRegistered(t, s, first, "first")
		third := register(t, s, "third", longTTL)
		require.NoError(t, first.Close(t.Context()))
		assert.Equal(t, "third", string(rig.Get(t, s, instance).GetValue()))
		require.NoError(t, third.Close(t.Context()))
	}
}

func TestRegistrationLeavesAnEditThatKeptItsLease(t *testing.T) {
	c, s := rig.Start(t)
	r := register(t, s, "v", longTTL)
	require.NoError(t, rig.Second(s.Update(t.Context(), instance, rig.Always(&store.Edit{Value: []byte("draining")}), store.UpdateOptions{})))
	awaitErr(t, r, lease.ErrHeld)
	c.Members()[0].Link().Freeze() // so that Close cannot look again
	require.NoError(t, r.Close(rig.Within(t, 5*time.Second)))
	c.Members()[0].Link().Heal()
	require.NoError(t, r.Close(t.Context()))
	assert.Equal(t, "draining", string(rig.Get(t, s, instance).GetValue()))
}
