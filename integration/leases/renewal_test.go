package leases

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
)

func raftIndex(t *testing.T, c *etcdtest.Cluster) uint64 {
	t.Helper()
	status, err := rig.EtcdClient(t, c.Config()).Status(t.Context(), c.Config().Endpoints[0])
	require.NoError(t, err)
	return status.RaftIndex
}

func TestSessionKeepsItsKeysUntilItIsClosed(t *testing.T) {
	c, _ := rig.Start(t)
	seen, cfg := rig.CountTraffic(c.Config())
	s := rig.Open(t, cfg)
	granting, cancel := context.WithCancel(t.Context())
	var sessions []*lease.Session
	for _, key := range rig.Numbered("/s/", 50) {
		session, err := s.NewSession(granting, 4*time.Second)
		require.NoError(t, err)
		require.NoError(t, rig.Second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{LeaseID: session.ID()})))
		sessions = append(sessions, session)
	}
	cancel()
	before := raftIndex(t, c)
	rig.Lasting(t.Context(), 6*time.Second)
	assert.Equal(t, len(sessions), rig.Count(t, s, "/s/"))
	assert.Equal(t, before, raftIndex(t, c), "renewals write nothing")
	assert.Less(t, seen.Count(pb.Lease_LeaseKeepAlive_FullMethodName), 20, "renewals share a stream")

	require.NoError(t, sessions[0].Close(granting))
	assert.Nil(t, rig.Get(t, s, "/s/000000"))
	require.NoError(t, s.Revoke(t.Context(), sessions[1].ID()))
	rig.Receive(t, sessions[1].Context().Done())
	require.NoError(t, s.Close())
	for i, want := range []error{lease.ErrReleased, lease.ErrLost, lease.ErrClosed} {
		rig.Receive(t, sessions[i].Context().Done())
		require.ErrorIs(t, context.Cause(sessions[i].Context()), want)
	}
	require.ErrorIs(t, rig.Second(s.NewSession(t.Context(), 30)), store.ErrInvalid)
}

func TestHoldBehindAProxyThatCannotRenewEndsInTime(t *testing.T) {
	rig.Slow(t)
	c, rival := rig.Start(t, etcdtest.WithAuth())
	if rig.OlderThan(t, c, 5, 33) { // Older versions renew a lease without a token, so the proxy can.
		t.Skip("this version does not check who renews a lease")
	}
	hold := rig.Acquire(t, rig.Open(t, rig.ViaProxy(t, c)), "a", 10*time.Second) // the proxy gives up after 5 s
	rig.Acquire(t, rival, "b", time.Minute)
	require.ErrorIs(t, context.Cause(hold.Context()), lease.ErrUnavailable)
	require.ErrorContains(t, context.Cause(hold.Context()), "not renewed")
}

func TestHoldStandsOnASlowLinkAndBehindAProxy(t *testing.T) {
	t.Parallel()
	t.Run("slow", func(t *testing.T) {
		c, s := rig.Start(t)
		hold := rig.Acquire(t, s, "a", 5*time.Second)
		c.Members()[0].Link().SetLatency(1200 * time.Millisecond)
		rig.Outlive(t, hold)
	})
	t.Run("proxy", func(t *testing.T) {
		c, _ := rig.Start(t)
		rig.Outlive(t, rig.Acquire(t, rig.Open(t, rig.ViaProxy(t, c)), "a", 5*time.Second))
	})
}

func TestReleaseUnderAnEndedContext(t *testing.T) {
	c, s := rig.Start(t)
	ended, cancel := context.WithCancel(t.Context())
	hold := rig.Acquire(t, s, "a", time.Hour)
	cancel()
	require.NoError(t, hold.Release(ended))
	assert.Nil(t, rig.Get(t, s, hold.Lease().Key))

	hold = rig.Acquire(t, s, "a", time.Hour)
	c.Members()[0].Link().Freeze()
	hurried, cancel := context.WithTimeout(hold.Context(), time.Second)
	defer cancel()
	began := time.Now()
	require.ErrorIs(t, hold.Release(hurried), context.DeadlineExceeded)
	assert.Less(t, time.Since(began), 4*time.Second, "it would otherwise take 5 s")
}

func TestCrowdOfWaitersCostsLittleForEachHandover(t *testing.T) {
	rig.Slow(t)
	c := etcdtest.New(t)
	stores := []*store.Store{rig.Open(t, c.Config()), rig.Open(t, c.Config()), rig.Open(t, c.Config())}
	before := raftIndex(t, c)
	var holders atomic.Int64
	rig.Concurrently(100, func(i int) {
		hold, err := stores[i%3].Leases(rig.LeasePrefix).Acquire(rig.Within(t, 2*rig.Patience), "n", fmt.Sprint(i), time.Minute)
		if assert.NoError(t, err) {
			assert.EqualValues(t, 1, holders.Add(1))
			assert.NoError(t, writeUnder(t, stores[0], hold.Lease()))
			holders.Add(-1)
			assert.NoError(t, hold.Release(t.Context()))
		}
	})
	entries := raftIndex(t, c) - before - 100
	t.Log(entries, "raft entries")
	assert.Less(t, entries, uint64(1500))
}

// streamEnds reports how each keep-alive stream ended.
type streamEnds struct {
	rig.Traffic
	errs chan error
}

type keepAliveKey struct{}

func (*streamEnds) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	return context.WithValue(ctx, keepAliveKey{}, strings.HasSuffix(info.FullMethodName, "KeepAlive"))
}

func (s *streamEnds) HandleRPC(ctx context.Context, event stats.RPCStats) {
	if end, ok := event.(*stats.End); ok && ctx.Value(keepAliveKey{}) == true {
		s.errs <- end.Error
	}
}

// etcd 3.5 and 3.6 count a keep-alive stream that is cancelled as Unavailable.
func TestRenewalEndsItsStreamCleanly(t *testing.T) {
	c, _ := rig.Start(t)
	ends, cfg := &streamEnds{errs: make(chan error, 1)}, c.Config()
	cfg.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(ends)}
	s := rig.Open(t, cfg)
	id, err := s.Grant(t.Context(), time.Minute)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	require.NoError(t, rig.Second(s.KeepAlive(ctx, id)))
	cancel()
	require.NoError(t, rig.Receive(t, ends.errs))
}

func TestHolderThatComesStraightBackStarvesNobody(t *testing.T) {
	c, hog := rig.Start(t)
	ctx, stop := context.WithCancel(t.Context())
	var tenures atomic.Int64
	hogging := rig.Background(func() error {
		for ctx.Err() == nil {
			if hold, err := hog.Leases(rig.LeasePrefix).Acquire(ctx, "leader", "hog", time.Minute); err == nil {
				tenures.Add(1)
				rig.Lasting(ctx, 10*time.Millisecond)
				_ = hold.Release(ctx)
			}
		}
		return nil
	})
	s := rig.Open(t, c.Config())
	for range 5 {
		before := tenures.Load()
		rig.Eventually(t, "the hog has it", func() bool { return tenures.Load() > before })
		require.NoError(t, rig.Acquire(t, s, "other", time.Minute).Release(t.Context()))
	}
	stop()
	require.NoError(t, rig.Receive(t, hogging))
}

func TestRenewalBehindAProxyIsConfirmed(t *testing.T) {
	c, _ := rig.Start(t)
	spy, cfg := rig.SpyOn(rig.ViaProxy(t, c))
	hold := rig.Acquire(t, rig.Open(t, cfg), "a", 9*time.Second)
	rig.Eventually(t, "it is renewed", func() bool { return hold.Lease().RenewTime.After(hold.Lease().AcquireTime) })
	assert.Positive(t, spy.Count("LeaseTimeToLive"))
}

func TestSessionIsValidUntilItEnds(t *testing.T) {
	_, s := rig.Start(t)
	session := rig.Must(s.NewSession(t.Context(), time.Minute))
	assert.True(t, session.Valid())
	require.NoError(t, session.Close(context.Background()))
	assert.False(t, session.Valid())
}

// etcd ends a keep-alive stream at each renewal that it refuses.
func TestRefusedRenewalsCostOtherSessionsNothing(t *testing.T) {
	rig.Slow(t)
	c, root := rig.Start(t, etcdtest.WithAuth())
	if rig.OlderThan(t, c, 5, 33) {
		t.Skip("this version does not check who renews a lease")
	}
	s := rig.Open(t, rig.AddUser(t, c, "/app/"))
	sessions := make([]*lease.Session, 150)
	refused, healthy := sessions[:130], sessions[130:]
	rig.Concurrently(len(sessions), func(i int) {
		sessions[i] = rig.Must(s.NewSession(t.Context(), 10*time.Second))
		if i < len(refused) { // a user may not renew a lease that has a key which it may not write
			rig.Must(root.OptimisticPut(t.Context(), fmt.Sprint("/secret/", i), nil, 0, store.PutOptions{LeaseID: sessions[i].ID()}))
		}
	})
	c.Members()[0].Link().SetLatency(100 * time.Millisecond)
	for _, session := range refused {
		rig.Receive(t, session.Context().Done())
	}
	for _, session := range healthy {
		assert.True(t, session.Valid(), context.Cause(session.Context()))
	}
}
