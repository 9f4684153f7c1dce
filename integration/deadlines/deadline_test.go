package deadlines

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
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
)

func TestClientsWritesOutlastAStallOfTheLeadersLink(t *testing.T) {
	rig.Slow(t)
	c, s := rig.StartThree(t)
	client, keys := rig.NewClient(t, c.Config()), rig.Numbered("/k/", 100)
	rig.Fill(t, c, keys, 1)
	stored := rig.Get(t, s, keys[0]).ModRevision
	c.Members()[0].Link().SetLatency(8 * time.Millisecond) // so that the stall catches replies too
	rig.Throughout(t, func() {
		c.Members()[0].Link().Freeze()
		rig.Lasting(t.Context(), 3*time.Second)
		c.Members()[0].Link().Heal()
	}, func(ctx context.Context, i int) error {
		return rig.Second(client.Put(ctx, fmt.Sprint("/put/", i), ""))
	}, func(ctx context.Context, i int) error {
		key := keys[i%len(keys)]
		return rig.Second(client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", stored)).Then(clientv3.OpPut(key, "")).Commit())
	})
}

func TestRenewalMovesOffAFrozenLink(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	s := rig.Open(t, c.Config())
	const d = 4 * time.Second
	hold := rig.Acquire(t, s, "a", d)
	leader, err := c.Leader(t.Context())
	require.NoError(t, err)
	leader.Link().Freeze()
	frozen := time.Now()
	rig.Eventually(t, "the hold has outlived its duration", func() bool {
		require.True(t, hold.Valid(), context.Cause(hold.Context()))
		return hold.Lease().RenewTime.Sub(frozen) > d
	})
}

func TestCallsAvoidALeaderThatIsFarAway(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.StartThree(t)
	var streak atomic.Int64
	cfg := c.Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method == pb.KV_Range_FullMethodName && !rig.IsProbe(request) && streak.Add(1) > 0 && strings.HasSuffix(cc.Target(), rig.Address(c.Members()[0])) {
				streak.Store(0)
			}
			return next(ctx, method, request, reply, cc, opts...)
		}))
	s := rig.Open(t, cfg)
	c.Members()[0].Link().SetLatency(300 * time.Millisecond)
	rig.Eventually(t, "Gets go to the followers", func() bool {
		rig.Get(t, s, "k")
		return streak.Load() >= 200
	})
}

func TestHoldsOutlastAFrozenLeader(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c, s := rig.StartThree(t)
	var holds []*lease.Hold
	for i := range 12 { // so that some are about to renew
		hold, err := s.Leases(rig.LeasePrefix).Acquire(t.Context(), fmt.Sprint(i), "a", 8*time.Second)
		require.NoError(t, err)
		holds = append(holds, hold)
		rig.Lasting(t.Context(), 220*time.Millisecond)
	}
	c.Members()[0].Freeze()
	rig.Lasting(t.Context(), 8*time.Second)
	for _, hold := range holds {
		assert.NoError(t, context.Cause(hold.Context()))
	}
}

func TestFrozenFollowerFailsNoReadAndIsReadmitted(t *testing.T) {
	rig.Slow(t)
	c, s := rig.StartThree(t)
	rig.Fill(t, c, rig.Numbered("k", 300), 1) // enough for a List to stream
	c.Members()[1].Freeze()
	require.NoError(t, rig.Load(t, 3*time.Second, 0, rig.Reads(s)))
	assert.Equal(t, 2, rig.Healthy(t, s))
	c.Members()[1].Heal()
	rig.Eventually(t, "it is readmitted", func() bool { return rig.Healthy(t, s) == 3 })
}

func TestReadsLeaveAFrozenLinkOrAnIsolatedMember(t *testing.T) {
	rig.Slow(t)
	c, s := rig.StartThree(t)
	c.Members()[0].Link().Freeze()
	c.Members()[1].Isolate()
	require.NoError(t, rig.Load(t, 3*time.Second, 0, rig.Reads(s)))
}

func TestNothingFailsFiveSecondsAfterTheLeaderFroze(t *testing.T) {
	rig.Slow(t)
	c, s := rig.StartThree(t)
	c.Members()[0].Freeze()
	require.NoError(t, rig.Load(t, 7*time.Second, 5*time.Second, func(ctx context.Context, worker int) error {
		if worker%2 == 0 {
			return rig.Second(s.Get(ctx, "k", store.GetOptions{}))
		}
		return rig.Second(s.Update(ctx, fmt.Sprint(worker), rig.Increment, store.UpdateOptions{}))
	}))
}

func TestWriteToADeadLeaderIsNotWaitedOut(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.StartThree(t)
	cfg := c.Config()
	cfg.Endpoints = cfg.Endpoints[1:] // so that it is forwarded
	s := rig.Open(t, cfg)
	revision := rig.Set(t, s, "k", "1")
	c.Members()[0].Stop()
	var put store.PutResponse
	var flowed time.Time
	writing := rig.Background(func() (err error) {
		put, err = s.OptimisticPut(t.Context(), "k", nil, revision, store.PutOptions{})
		flowed = time.Now()
		return err
	})
	require.NoError(t, rig.Second(c.Leader(t.Context())))
	elected := time.Now()
	require.NoError(t, rig.Receive(t, writing))
	assert.True(t, put.Succeeded)
	assert.Less(t, flowed.Sub(elected), time.Second)
	t.Logf("the write ended %v after the election", flowed.Sub(elected))
}

func TestStatusAnswersWithinAShortDeadline(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t)
	link, cfg := rig.OwnLink(t, c)
	cfg.Endpoints = append(cfg.Endpoints, c.Config().Endpoints...)
	s := rig.Open(t, cfg)
	link.Freeze()
	status, err := s.Status(rig.Within(t, 1900*time.Millisecond))
	require.NoError(t, err)
	require.Error(t, status.Members[0].Err)
	assert.Positive(t, status.Members[1].DBSize)
}

func TestStreamsThatRequireALeaderOutlastAMomentWithoutOne(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c, s := rig.StartThree(t)
	// Without pre-vote, the member that returns forces an election. etcd may then end the streams of any client.
	if rig.OlderThan(t, c, 5, 0) {
		t.Skip("this version has no pre-vote by default")
	}
	cfg := c.Config()
	cfg.Endpoints = cfg.Endpoints[1:2]
	client, ctx := rig.NewClient(t, cfg), clientv3.WithRequireLeader(rig.Within(t, rig.Patience))
	renewals, events := rig.Must(client.KeepAlive(ctx, rig.Must(client.Grant(ctx, 600)).ID)), client.Watch(ctx, "k")
	rig.Receive(t, renewals)
	c.Members()[1].Isolate()
	rig.Eventually(t, "it has no leader", func() bool {
		return rig.Must(client.Status(t.Context(), cfg.Endpoints[0])).Leader == 0
	})
	rig.Lasting(ctx, 600*time.Millisecond)
	c.Members()[1].Heal()
	rig.Set(t, s, "k", "")
	assert.Len(t, rig.Receive(t, events).Events, 1)
	select {
	case <-renewals:
		t.Error("the renewals have ended")
	default:
	}
}
