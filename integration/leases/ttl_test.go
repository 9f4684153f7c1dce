package leases

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func absent(kv *mvccpb.KeyValue) (bool, error) { return kv == nil, nil }

func TestKeyOutlivesCloseAndGoesNoSoonerThanItsTTL(t *testing.T) {
	c, other := rig.Start(t)
	s, began := rig.Open(t, c.Config()), time.Now()
	require.NoError(t, rig.Second(s.OptimisticPut(t.Context(), "k", nil, 0, store.PutOptions{TTL: 1500 * time.Millisecond})))
	require.NoError(t, s.Close())
	require.NoError(t, rig.Second(other.WaitFor(rig.Within(t, rig.Patience), "k", absent)))
	assert.GreaterOrEqual(t, time.Since(began), 1500*time.Millisecond)
}

func TestAlternatingTTLsShareFewLeases(t *testing.T) {
	c, _ := rig.Start(t)
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.OpenSharing(t, c, cfg)
	ttls := []time.Duration{time.Hour, 24 * time.Hour}
	keys := rig.Numbered("/k/", 5000)
	rig.Concurrently(250, func(writer int) {
		for i := writer * 20; i < (writer+1)*20; i++ {
			assert.NoError(t, rig.Second(s.OptimisticPut(t.Context(), keys[i], nil, 0, store.PutOptions{TTL: ttls[i%2]})))
		}
	})
	assert.Equal(t, 6, spy.Count("LeaseGrant"))

	kvs, _ := rig.AllPages(t, s, "/k/", store.ListOptions{})
	client, crowd, wanted := rig.EtcdClient(t, c.Config()), map[int64]int{}, map[int64]time.Duration{}
	for i, kv := range kvs {
		if crowd[kv.Lease]++; crowd[kv.Lease] == 1 {
			wanted[kv.Lease] = ttls[i%2]
		}
		require.Equal(t, ttls[i%2], wanted[kv.Lease])
	}
	for id, ttl := range wanted {
		assert.LessOrEqual(t, crowd[id], 1000)
		lease, err := client.TimeToLive(t.Context(), clientv3.LeaseID(id))
		require.NoError(t, err)
		assert.Equal(t, ttl+time.Minute, time.Duration(lease.GrantedTTL)*time.Second)
	}
}

func TestRevokedPoolLeaseIsReplaced(t *testing.T) {
	_, s := rig.Start(t)
	keys := rig.Numbered("k", 10) // each on a lease that would suit the last put
	for i, key := range keys {
		require.NoError(t, rig.Second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{TTL: time.Hour - time.Duration(i)*time.Second})))
	}
	for _, key := range keys {
		require.NoError(t, s.Revoke(t.Context(), clientv3.LeaseID(rig.Get(t, s, key).GetLease())))
	}
	put, err := s.OptimisticPut(t.Context(), "b", nil, 0, store.PutOptions{TTL: time.Hour})
	require.NoError(t, err)
	assert.True(t, put.Succeeded)
	assert.NotZero(t, rig.Get(t, s, "b").Lease)
}

func TestPlainLeases(t *testing.T) {
	_, s := rig.Start(t)
	ctx := t.Context()
	id, err := s.Grant(ctx, 99500*time.Millisecond)
	require.NoError(t, err)
	require.NoError(t, rig.Second(s.OptimisticPut(ctx, "k", nil, 0, store.PutOptions{LeaseID: id})))
	ttl, err := s.KeepAlive(ctx, id)
	require.NoError(t, err)
	assert.Equal(t, 100*time.Second, ttl)
	left, err := s.TimeToLive(ctx, id)
	require.NoError(t, err)
	assert.InDelta(t, 70, left.Seconds(), 30)

	require.NoError(t, s.Revoke(ctx, id))
	require.NoError(t, s.Revoke(ctx, id))
	assert.Nil(t, rig.Get(t, s, "k"))
	require.ErrorIs(t, rig.Second(s.KeepAlive(ctx, id)), store.ErrLeaseNotFound)
	require.ErrorIs(t, rig.Second(s.TimeToLive(ctx, id)), store.ErrLeaseNotFound)
	require.ErrorIs(t, rig.Second(s.Grant(ctx, 0)), store.ErrInvalid)
}

func TestCompactorsTakeTurnsAndAnnounceTheirRevision(t *testing.T) {
	c, s := rig.Start(t)
	old := rig.Set(t, s, "k", "1")
	rig.Set(t, s, "k", "2")
	announcements := rig.WatchInBackground(t, s, "compact_rev_key", store.WatchOptions{})
	announced := make(chan int64, 1)
	compactors := []*store.Store{
		rig.Open(t, c.Config(), store.WithCompaction(300*time.Millisecond)), rig.Open(t, c.Config(), store.WithCompaction(300*time.Millisecond)),
	}
	require.NoError(t, rig.Second(announcements.Until(t, func(changes store.Changes) bool {
		for _, event := range changes.Events {
			if revision, _ := strconv.ParseInt(string(event.Kv.Value), 10, 64); revision > old {
				assert.Less(t, revision, changes.Revision)
				announced <- revision
				return true
			}
		}
		return false
	})))
	revision := <-announced
	rig.Eventually(t, "the history is compacted", func() bool {
		return errors.Is(rig.Second(s.Get(t.Context(), "k", store.GetOptions{Revision: revision - 1})), store.ErrCompacted)
	})
	for _, compactor := range compactors {
		require.NoError(t, compactor.Close())
	}
	require.NoError(t, s.Compact(t.Context(), old), "it is compacted already")
	require.ErrorIs(t, s.Compact(t.Context(), 1<<40), store.ErrFutureRevision)
}
