package connection

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// make compat runs all the tests on releases that really are this old.
func TestEverythingWorksDuringARollingUpgrade(t *testing.T) {
	t.Parallel()
	for name, isOld := range map[string][3]bool{"one is old": {false, true, false}, "all are": {true, true, true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, writer := rig.StartThree(t)
			cfg, ctx := c.Config(), rig.Within(t, rig.Patience)
			var askedForProgress atomic.Int64
			for i, endpoint := range cfg.Endpoints {
				if !isOld[i] {
					continue
				}
				_, old := rig.MeterOn(rig.FakeVersion(clientv3.Config{Endpoints: []string{endpoint}}, "3.4.23"), func(m proto.Message) int {
					if r, ok := m.(*pb.WatchRequest); ok && r.GetProgressRequest() != nil {
						askedForProgress.Add(1)
					}
					return 0
				})
				cfg.Endpoints[i] = rig.ViaGateway(t, old).Endpoints[0]
			}
			s, client := rig.Must(store.Open(ctx, cfg)), rig.NewClient(t, cfg)
			defer s.Close()
			rig.Eventually(t, "all are healthy", func() bool { return rig.Healthy(t, s) == 3 })
			m := rig.OpenMirror(t, s, "")
			rig.Concurrently(6, func(int) { // each has streams of its own, and those take turns over the members
				ctx := rig.WithOwnScope(ctx)
				session := rig.Must(concurrency.NewSession(client, concurrency.WithContext(ctx)))
				lock := concurrency.NewMutex(session, "/lock")
				assert.NoError(t, lock.Lock(ctx))
				events := client.Watch(ctx, "/m/k")
				written := rig.Set(t, writer, "/m/k", "")
				// On a member that lags, the watch begins with the writes of those who held the lock before.
				var seen int64
				for seen < written {
					for _, event := range rig.Receive(t, events).Events {
						seen = event.Kv.ModRevision
					}
				}
				assert.Equal(t, written, seen)
				rig.Set(t, writer, "/elsewhere", "")
				for changes, err := range s.Watch(ctx, "/m/k", store.WatchOptions{AfterRevision: written - 1}) {
					assert.NoError(t, err)
					assert.Equal(t, written, changes.Revision)
					break
				}
				assert.Equal(t, written, rig.Must(m.List(ctx, "/m/", rig.Consistently)).Kvs[0].ModRevision)
				assert.NoError(t, lock.Unlock(ctx))
			})
			assert.Zero(t, askedForProgress.Load())

			require.ErrorIs(t, rig.Second(store.Open(ctx, cfg, store.WithSharedRevisions())), clientv3.ErrOldCluster)
			cfg.RejectOldCluster = true
			assert.Equal(t, clientv3.ErrOldCluster, rig.Second(store.NewClient(cfg)))
		})
	}
}

func TestMemberWhoseListProvesNoQuorumIsProbedWithARead(t *testing.T) {
	t.Parallel()
	c, _ := rig.StartThree(t)
	cfg := rig.InterceptMessages(rig.FakeVersion(c.Config(), "3.4.23"), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		if list, ok := request.(*pb.MemberListRequest); ok { // as a leader of that version answers for its first seconds alone
			list.Linearizable, ctx = false, t.Context()
		}
		return call(ctx)
	})
	s := rig.Must(store.Open(rig.Within(t, rig.Patience), cfg))
	defer s.Close()
	c.Members()[0].Isolate()
	fresh := rig.Must(store.Open(t.Context(), cfg, store.WithLazyConnect()))
	defer fresh.Close()
	assert.False(t, rig.Must(fresh.Status(t.Context())).Members[0].Healthy, "to a Store that has yet to learn its version")
	require.NoError(t, rig.Getting(s, "k")(rig.Within(t, 20*time.Second)))
	assert.False(t, rig.Must(s.Status(t.Context())).Members[0].Healthy)
}

func TestConnectionThatFindsALeaderBeforeTheFirstIsKeptAndLearnsTheVersion(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t)
	rig.NeedsProgress(t, c)
	meter, cfg := rig.MeterOn(c.Config(), func(m proto.Message) int {
		if r, ok := m.(*pb.WatchRequest); ok && r.GetProgressRequest() != nil {
			return 1
		}
		return 0
	})
	dials, cfg := rig.CountDials(cfg)
	// The first connection finds no leader and the later ones do, as at the end of an election, or behind a
	// load balancer.
	var first atomic.Pointer[grpc.ClientConn]
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			first.CompareAndSwap(nil, cc)
			if list, ok := request.(*pb.MemberListRequest); ok && list.Linearizable && cc == first.Load() {
				return rpctypes.ErrGRPCNoLeader
			}
			return next(ctx, method, request, reply, cc, opts...)
		}))
	s := rig.Open(t, cfg, store.WithLazyConnect())
	require.True(t, rig.Receive(t, rig.Must(s.Client()).Watch(t.Context(), "k", clientv3.WithCreatedNotify())).Created)
	assert.Less(t, dials.Load(), int64(10))
	rig.Eventually(t, "the watch asks for progress, as only a known version allows", func() bool { return meter.Total.Load() > 0 })
}
