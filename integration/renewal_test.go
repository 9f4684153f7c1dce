package integration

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
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
)

func raftIndex(t *testing.T, c *etcdtest.Cluster) uint64 {
	t.Helper()
	status, err := etcdClient(t, c.Config()).Status(t.Context(), c.Config().Endpoints[0])
	require.NoError(t, err)
	return status.RaftIndex
}

func TestSessionKeepsItsKeysUntilItIsClosed(t *testing.T) {
	c, _ := start(t)
	seen, cfg := countTraffic(c.Config())
	s := open(t, cfg)
	granting, cancel := context.WithCancel(t.Context())
	var sessions []*lease.Session
	for _, key := range numbered("/s/", 50) {
		session, err := s.NewSession(granting, 4*time.Second)
		require.NoError(t, err)
		require.NoError(t, second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{LeaseID: session.ID()})))
		sessions = append(sessions, session)
	}
	cancel()
	before := raftIndex(t, c)
	lasting(t.Context(), 6*time.Second)
	assert.Equal(t, len(sessions), count(t, s, "/s/"))
	assert.Equal(t, before, raftIndex(t, c), "renewals write nothing")
	assert.Less(t, seen.count(pb.Lease_LeaseKeepAlive_FullMethodName), 20, "renewals share a stream")

	require.NoError(t, sessions[0].Close(granting))
	assert.Nil(t, get(t, s, "/s/000000"))
	require.NoError(t, s.Revoke(t.Context(), sessions[1].ID()))
	receive(t, sessions[1].Context().Done())
	require.NoError(t, s.Close())
	for i, want := range []error{lease.ErrReleased, lease.ErrLost, lease.ErrClosed} {
		receive(t, sessions[i].Context().Done())
		require.ErrorIs(t, context.Cause(sessions[i].Context()), want)
	}
	require.ErrorIs(t, second(s.NewSession(t.Context(), 30)), store.ErrInvalid)
}

func TestHoldBehindAProxyThatCannotRenewEndsInTime(t *testing.T) {
	slow(t)
	c, rival := start(t, etcdtest.WithAuth())
	hold := acquire(t, open(t, viaProxy(t, c)), "a", 10*time.Second) // the proxy gives up after 5 s
	acquire(t, rival, "b", time.Minute)
	require.ErrorIs(t, context.Cause(hold.Context()), lease.ErrUnavailable)
	require.ErrorContains(t, context.Cause(hold.Context()), "not renewed")
}

func outlive(t *testing.T, hold *lease.Hold) {
	t.Helper()
	lasting(hold.Context(), hold.Lease().Duration*3/2)
	require.NoError(t, context.Cause(hold.Context()))
}

func TestHoldStandsOnASlowLinkAndBehindAProxy(t *testing.T) {
	t.Parallel()
	t.Run("slow", func(t *testing.T) {
		c, s := start(t)
		hold := acquire(t, s, "a", 5*time.Second)
		c.Members()[0].Link().SetLatency(1200 * time.Millisecond)
		outlive(t, hold)
	})
	t.Run("proxy", func(t *testing.T) {
		c, _ := start(t)
		outlive(t, acquire(t, open(t, viaProxy(t, c)), "a", 5*time.Second))
	})
}

func TestHoldsOutlastAFrozenLeader(t *testing.T) {
	slow(t)
	c, s := startThree(t)
	var holds []*lease.Hold
	for i := range 12 { // so that some are about to renew
		hold, err := s.Leases(leasePrefix).Acquire(t.Context(), fmt.Sprint(i), "a", 8*time.Second)
		require.NoError(t, err)
		holds = append(holds, hold)
		lasting(t.Context(), 220*time.Millisecond)
	}
	c.Members()[0].Freeze()
	lasting(t.Context(), 8*time.Second)
	for _, hold := range holds {
		assert.NoError(t, context.Cause(hold.Context()))
	}
}

func TestReleaseUnderAnEndedContext(t *testing.T) {
	c, s := start(t)
	ended, cancel := context.WithCancel(t.Context())
	hold := acquire(t, s, "a", time.Hour)
	cancel()
	require.NoError(t, hold.Release(ended))
	assert.Nil(t, get(t, s, hold.Lease().Key))

	hold = acquire(t, s, "a", time.Hour)
	c.Members()[0].Link().Freeze()
	hurried, cancel := context.WithTimeout(hold.Context(), 200*time.Millisecond)
	defer cancel()
	began := time.Now()
	require.ErrorIs(t, hold.Release(hurried), context.DeadlineExceeded)
	assert.Less(t, time.Since(began), 4*time.Second, "it would otherwise take 5 s")
}

func TestCrowdOfWaitersCostsLittleForEachHandover(t *testing.T) {
	slow(t)
	c := etcdtest.New(t)
	stores := []*store.Store{open(t, c.Config()), open(t, c.Config()), open(t, c.Config())}
	before := raftIndex(t, c)
	var holders atomic.Int64
	concurrently(100, func(i int) {
		hold, err := stores[i%3].Leases(leasePrefix).Acquire(within(t, 2*patience), "n", fmt.Sprint(i), time.Minute)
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
	traffic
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
	c, _ := start(t)
	ends, cfg := &streamEnds{errs: make(chan error, 1)}, c.Config()
	cfg.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(ends)}
	s := open(t, cfg)
	id, err := s.Grant(t.Context(), time.Minute)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	require.NoError(t, second(s.KeepAlive(ctx, id)))
	cancel()
	require.NoError(t, receive(t, ends.errs))
}

func TestHolderThatComesStraightBackStarvesNobody(t *testing.T) {
	c, hog := start(t)
	ctx, stop := context.WithCancel(t.Context())
	var tenures atomic.Int64
	hogging := background(func() error {
		for ctx.Err() == nil {
			if hold, err := hog.Leases(leasePrefix).Acquire(ctx, "leader", "hog", time.Minute); err == nil {
				tenures.Add(1)
				lasting(ctx, 10*time.Millisecond)
				_ = hold.Release(ctx)
			}
		}
		return nil
	})
	s := open(t, c.Config())
	for range 5 {
		before := tenures.Load()
		eventually(t, "the hog has it", func() bool { return tenures.Load() > before })
		require.NoError(t, acquire(t, s, "other", time.Minute).Release(t.Context()))
	}
	stop()
	require.NoError(t, receive(t, hogging))
}

func TestRenewalBehindAProxyIsConfirmed(t *testing.T) {
	c, _ := start(t)
	spy, cfg := spyOn(viaProxy(t, c))
	hold := acquire(t, open(t, cfg), "a", 9*time.Second)
	eventually(t, "it is renewed", func() bool { return hold.Lease().RenewTime.After(hold.Lease().AcquireTime) })
	assert.Positive(t, spy.count("LeaseTimeToLive"))
}
