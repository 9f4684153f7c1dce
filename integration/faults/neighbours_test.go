package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

// startAlone is rig.Start for a test that takes all the CPU, and so must not run beside others.
func startAlone(t *testing.T) (*etcdtest.Cluster, *store.Store) {
	t.Helper()
	c := etcdtest.New(t)
	return c, rig.Open(t, c.Config())
}

func aboutTheSame(t *testing.T, what string, alone, beside int64) {
	t.Helper()
	t.Logf("%s: %d alone, %d beside the others", what, alone, beside)
	assert.Positive(t, alone, what)
	assert.LessOrEqual(t, beside, alone*3/2, what)
}

// harass has n callers repeat call until stop is called. It returns once each has called.
func harass(t *testing.T, n int, call func(ctx context.Context, i int)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running, started sync.WaitGroup
	for i := range n {
		started.Add(1)
		running.Go(func() {
			call(ctx, i)
			for started.Done(); ctx.Err() == nil; {
				call(ctx, i)
			}
		})
	}
	started.Wait()
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// goodKeysSent weighs a request by how often it names a well-behaved caller's key.
func goodKeysSent(m proto.Message) int {
	switch m.(type) {
	case *pb.RangeRequest, *pb.TxnRequest:
		return strings.Count(string(rig.Must(proto.Marshal(m))), "/app/good/")
	default:
		return 0
	}
}

func TestRefusedAndCancelledGetsCostTheOthersLittle(t *testing.T) {
	sent, cfg := rig.MeterOn(rig.AddUser(t, etcdtest.New(t, etcdtest.WithAuth()), "/app/"), goodKeysSent)
	s := rig.Open(t, cfg)
	work := func() {
		rig.Concurrently(64, func(i int) {
			for range rig.Bulk(50) {
				assert.NoError(t, rig.Second(s.Get(t.Context(), fmt.Sprint("/app/good/", i), store.GetOptions{})))
			}
		})
	}
	alone := sent.Of(work)
	huge := "/app/" + strings.Repeat("k", 3<<20)
	harass(t, 12, func(ctx context.Context, i int) {
		ctx, cancel := context.WithTimeout(ctx, []time.Duration{rig.Patience, rig.Patience, 100 * time.Microsecond}[i%3])
		defer cancel()
		key := []string{fmt.Sprint("/forbidden/", rand.Int()), huge, "/app/hasty"}[i%3]
		if _, err := s.Get(ctx, key, store.GetOptions{}); err != nil {
			assert.Less(t, len(err.Error()), 1000)
		}
		if key == huge {
			rig.Lasting(ctx, 50*time.Millisecond)
		}
	})
	aboutTheSame(t, "keys sent", alone, sent.Of(work))
}

func TestRefusedAndCancelledWritesCostTheOthersLittle(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithAuth())
	sent, cfg := rig.MeterOn(rig.AddUser(t, c, "/app/"), goodKeysSent)
	s := rig.OpenSharing(t, c, cfg)
	var keys atomic.Int64
	work := func() {
		rig.Concurrently(64, func(int) {
			for range rig.Bulk(30) {
				put, err := s.OptimisticPut(t.Context(), fmt.Sprint("/app/good/", keys.Add(1)), nil, 0, store.PutOptions{})
				assert.True(t, put.Succeeded, err)
			}
		})
	}
	alone := sent.Of(work)
	harass(t, 12, func(ctx context.Context, i int) {
		ctx, cancel := context.WithTimeout(ctx, []time.Duration{rig.Patience, rig.Patience, 100 * time.Microsecond}[i%3])
		defer cancel()
		key := fmt.Sprint([]string{"/forbidden/", "/app/dead-lease/", "/app/hasty/"}[i%3], rand.Int())
		_, _ = s.OptimisticPut(ctx, key, nil, 0, store.PutOptions{LeaseID: clientv3.LeaseID(i % 3 % 2 * rand.Int())})
	})
	aboutTheSame(t, "keys sent", alone, sent.Of(work))
}

func TestCallersThatRunOutOfTimeCostTheOthersFewCalls(t *testing.T) {
	rig.Slow(t)
	for _, combine := range []bool{false, true} {
		t.Run(fmt.Sprint("combine=", combine), func(t *testing.T) {
			_, s := startAlone(t)
			update := func(ctx context.Context, called func()) error {
				return rig.Second(s.Update(ctx, "n", func(kv *mvccpb.KeyValue) (*store.Edit, error) {
					called()
					return rig.Increment(kv)
				}, store.UpdateOptions{Combine: combine}))
			}
			work := func() int64 {
				var calls atomic.Int64
				rig.Concurrently(32, func(int) {
					for range 10 {
						assert.NoError(t, update(rig.Within(t, rig.Patience), func() { calls.Add(1) }))
					}
				})
				return calls.Load()
			}
			alone := work()
			harass(t, 100, func(ctx context.Context, _ int) {
				ctx, cancel := context.WithTimeout(ctx, 10*time.Millisecond+rand.N(10*time.Millisecond))
				defer cancel()
				_ = update(ctx, func() { rig.Lasting(t.Context(), 200*time.Microsecond) })
			})
			aboutTheSame(t, "calls of the function", alone, work())
		})
	}
}

func TestCombineUnderDeadlinesWastesFewCalls(t *testing.T) {
	rig.Slow(t)
	_, s := startAlone(t)
	var calls atomic.Int64
	stop := harass(t, 1000, func(ctx context.Context, _ int) {
		ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond+rand.N(100*time.Millisecond))
		defer cancel()
		_, _ = s.Update(ctx, "n", func(kv *mvccpb.KeyValue) (*store.Edit, error) {
			calls.Add(1)
			for began := time.Now(); time.Since(began) < 200*time.Microsecond; { // it stands for work
			}
			return rig.Increment(kv)
		}, store.UpdateOptions{Combine: true})
	})
	rig.Eventually(t, "it has worked for a while", func() bool { return calls.Load() > 5000 })
	stop()
	applied, _ := strconv.ParseInt(string(rig.Get(t, s, "n").GetValue()), 10, 64)
	aboutTheSame(t, "updates applied, and calls of the function", applied, calls.Load())
}

func TestOversizedWatchIsRefusedAlone(t *testing.T) {
	_, s := rig.Start(t)
	opts := store.WatchOptions{AfterRevision: rig.Set(t, s, "/first", "")}
	var ordinary, oversized []rig.Watcher
	for i := range 100 {
		ordinary = append(ordinary, rig.WatchInBackground(t, s, fmt.Sprint("/k", strings.Repeat("k", i)), opts))
	}
	opts.AfterRevision = rig.Set(t, s, "/"+strings.Repeat("k", 100), "")
	for _, w := range ordinary {
		w.Next(t)
	}
	for i := range 20 {
		oversized = append(oversized, rig.WatchInBackground(t, s, strings.Repeat("p", 1100<<10+i), opts))
	}
	for _, w := range oversized {
		err := rig.Second(w.Until(t, rig.HasEvents))
		require.ErrorIs(t, err, store.ErrTooLarge)
		assert.Less(t, len(err.Error()), 1000)
	}
	rig.Set(t, s, "/"+strings.Repeat("k", 100), "")
	for _, w := range ordinary {
		assert.Len(t, w.Next(t).Events, 1)
	}
}

func TestWatchesThatAreNotReadCostABacklogNothing(t *testing.T) {
	rig.Slow(t)
	c, _ := startAlone(t)
	fetched, cfg := rig.MeterOn(c.Config(), func(m proto.Message) int {
		if r, ok := m.(*pb.WatchResponse); ok && len(r.Events) > 0 && strings.HasPrefix(string(r.Events[0].Kv.Key), "/backlog/") {
			return proto.Size(r)
		}
		return 0
	})
	s, keys, value := rig.Open(t, cfg), rig.Numbered("/backlog/", 230), strings.Repeat("v", 100<<10)
	for _, key := range keys {
		rig.Set(t, s, key, value)
	}
	work := func() {
		left := len(keys)
		for changes, err := range s.Watch(rig.Within(t, rig.Patience), "/backlog/", store.WatchOptions{AfterRevision: 1}) {
			require.NoError(t, err)
			if left -= len(changes.Events); left == 0 {
				break
			}
		}
	}
	alone := fetched.Of(work)

	// Watches of different ranges share no event, and these would hold 200 MiB.
	key := "/unread/" + strings.Repeat("k", 100)
	for range 20 {
		rig.Set(t, s, key, value)
	}
	unread := make([]rig.Watcher, 100)
	for i := range unread {
		unread[i] = rig.WatchInBackground(t, s, key[:len(key)-i], store.WatchOptions{AfterRevision: 1})
	}
	for _, w := range unread {
		w.Next(t)
	}
	aboutTheSame(t, "bytes fetched", alone, fetched.Of(work))
}

func TestConsistentReadsWakeNoOtherWatch(t *testing.T) {
	rig.Slow(t)
	c, s := startAlone(t)
	m, writer, watches := rig.OpenMirror(t, s, ""), rig.Open(t, c.Config()), 1000
	var woken atomic.Int64
	for i := range watches {
		items := s.Watch(t.Context(), fmt.Sprint("/idle/", i, "/"), store.WatchOptions{})
		go items(func(store.Changes, error) bool { return woken.Add(1) > 0 })
	}
	const reads = 300
	began := time.Now()
	for range reads {
		rig.Set(t, writer, "/elsewhere", "")
		require.NoError(t, rig.Second(m.List(t.Context(), "/m/", rig.Consistently)))
	}
	t.Log(woken.Load(), "items for", watches, "idle watches in", time.Since(began))
	// Each has a mark of its own every few seconds, and a few as it starts.
	assert.Less(t, woken.Load(), int64(watches)*int64(10+time.Since(began)/time.Second))
}

// valuesListed weighs a reply by the values of the mirrored keys in it.
func valuesListed(m proto.Message) (bytes int) {
	reply, _ := m.(*pb.RangeResponse)
	if chunk, ok := m.(*pb.RangeStreamResponse); ok {
		reply = chunk.RangeResponse
	}
	for _, kv := range reply.GetKvs() {
		bytes += len(kv.Value)
	}
	return bytes
}

func TestCutConnectionCostsAllReadersOfAViewOneList(t *testing.T) {
	rig.Slow(t)
	c, writer := rig.Start(t)
	rig.NeedsProgress(t, c) // Without it, every consistent read goes to etcd.
	for _, key := range rig.Numbered("/m/pods/", 50) {
		rig.Set(t, writer, key, fmt.Sprintf(`{"image":%q}`, strings.Repeat("x", 100<<10)))
	}
	link, cfg := rig.OwnLink(t, c)
	listed, cfg := rig.MeterOn(cfg, valuesListed)
	s := rig.Open(t, cfg)
	v := rig.ViewOfPods(t, s, rig.OpenMirror(t, s, ""), nil)
	oneList := listed.Total.Load()
	var reads atomic.Int64
	stop := harass(t, 100, func(ctx context.Context, i int) {
		if i%10 == 0 {
			ctx = rig.Within(t, time.Millisecond)
		}
		if snapshot, err := v.Read(ctx, rig.Consistently); err == nil && snapshot != nil {
			reads.Add(1)
		}
	})
	aboutTheSame(t, "bytes of one list, and after the cut", oneList, listed.Of(func() {
		link.Cut()
		link.Heal()
		rig.Eventually(t, "the copy is compared with a list", func() bool { return listed.Total.Load() >= 2*oneList })
		after := reads.Load()
		rig.Eventually(t, "all have read again", func() bool { return reads.Load() > after+500 })
		stop()
	}))
	// This comes last, because a reader that waits 250 ms for a write rightly lists from etcd.
	revision := rig.Set(t, writer, "/m/pods/new", "{}")
	require.NoError(t, rig.Second(v.Read(rig.Within(t, rig.Patience), mirror.ReadOptions{MinRevision: revision})))
}

// lateEvents holds up the events of watches while it is locked.
type lateEvents struct {
	rig.Traffic
	sync.RWMutex
}

func (l *lateEvents) HandleRPC(_ context.Context, event stats.RPCStats) {
	if in, ok := event.(*stats.InPayload); ok {
		if r, ok := in.Payload.(*pb.WatchResponse); ok && len(r.Events) > 0 {
			l.RLock()
			defer l.RUnlock()
		}
	}
}

func TestConsistentReadsAreLocalAgainAfterALateEvent(t *testing.T) {
	c, writer := rig.Start(t)
	rig.NeedsProgress(t, c) // Without it, every consistent read goes to etcd.
	late := &lateEvents{}
	listed, cfg := rig.MeterOn(c.Config(), valuesListed)
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(late))
	s := rig.Open(t, cfg)
	m := rig.OpenMirror(t, s, "")
	rig.Mirrored(t, m, s, rig.Set(t, writer, "/m/k", "v"))
	writeAndRead := func() {
		revision := rig.Set(t, writer, "/m/k", "v")
		assert.Equal(t, revision, rig.Must(m.List(t.Context(), "/m/", rig.Consistently)).Revision)
	}
	late.Lock()
	assert.Positive(t, listed.Of(writeAndRead), "it went to etcd")
	late.Unlock()
	rig.Eventually(t, "20 in a row are local", func() bool {
		return listed.Of(func() {
			for range 20 {
				writeAndRead()
			}
		}) == 0
	})
}

func TestErrorOfAMirrorOfAHugePrefixIsShort(t *testing.T) {
	_, s := rig.Start(t)
	_, err := mirror.Open(t.Context(), s, strings.Repeat("p", 3<<20), mirror.Options{})
	require.ErrorIs(t, err, store.ErrTooLarge)
	assert.Less(t, len(err.Error()), 1000)
}

func TestSessionsWithTheSameMetadataShareAStream(t *testing.T) {
	c, _ := rig.Start(t)
	seen, cfg := rig.CountTraffic(c.Config())
	renewals, cfg := rig.MeterOn(cfg, func(m proto.Message) int {
		if _, ok := m.(*pb.LeaseKeepAliveResponse); ok {
			return 1
		}
		return 0
	})
	s, ctx := rig.Open(t, cfg), metadata.AppendToOutgoingContext(t.Context(), "tenant", "a")
	const sessions = 200
	for range sessions {
		require.NoError(t, rig.Second(s.NewSession(ctx, 15*time.Second)))
	}
	rig.Eventually(t, "all have renewed", func() bool { return renewals.Total.Load() >= sessions })
	t.Log(seen.Count(pb.Lease_LeaseKeepAlive_FullMethodName), "streams")
	assert.Less(t, seen.Count(pb.Lease_LeaseKeepAlive_FullMethodName), 10, "one, unless a slow renewal adds another")
}

func TestLeasesThatEtcdWillNotRenewCostTheOthersLittle(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithAuth())
	var good sync.Map
	var sent, answered atomic.Int64
	_, cfg := rig.MeterOn(rig.AddUser(t, c, "/app/"), func(m proto.Message) int {
		if r, ok := m.(interface{ GetID() int64 }); ok {
			_, isGood := good.Load(r.GetID())
			if _, isRequest := m.(*pb.LeaseKeepAliveRequest); isGood && isRequest {
				sent.Add(1)
			} else if _, isAnswer := m.(*pb.LeaseKeepAliveResponse); isGood && isAnswer {
				answered.Add(1)
			}
		}
		return 0
	})
	s, root := rig.Open(t, cfg), rig.Open(t, c.Config())
	const sessions, renewals, ttl = 20, 8, 6 * time.Second
	for i := range sessions + 3 {
		session := rig.Must(s.NewSession(t.Context(), ttl))
		if i%8 == 0 { // the user may not write this key, and so may not renew its lease
			require.NoError(t, rig.Second(root.OptimisticPut(t.Context(), fmt.Sprint("/forbidden/", i), nil, 0, store.PutOptions{LeaseID: session.ID()})))
		} else {
			good.Store(int64(session.ID()), true)
		}
	}
	rig.Eventually(t, "each has renewed that often", func() bool { return answered.Load() >= renewals*sessions })
	aboutTheSame(t, "renewals needed, and sent", renewals*sessions, sent.Load())
}

func TestOddTTLsAndFailedPutsCostThePoolsOtherUsersNoLease(t *testing.T) {
	c, _ := startAlone(t)
	const ttl = 24 * time.Hour
	grants, cfg := rig.MeterOn(c.Config(), func(m proto.Message) int {
		if r, ok := m.(*pb.LeaseGrantRequest); ok && time.Duration(r.TTL)*time.Second < 2*ttl {
			return 1
		}
		return 0
	})
	var n atomic.Int64
	put := func(s *store.Store, ttl time.Duration, size int) error {
		return rig.Second(s.OptimisticPut(t.Context(), fmt.Sprint("/k/", n.Add(1)), make([]byte, size), 0, store.PutOptions{TTL: ttl}))
	}
	work := func(s *store.Store, between func()) func() {
		return func() {
			for range 3 {
				require.NoError(t, errors.Join(put(s, ttl, 0), put(s, ttl, 0)))
				between()
			}
		}
	}
	alone, s := grants.Of(work(rig.Open(t, cfg), func() {})), rig.Open(t, cfg)
	aboutTheSame(t, "grants", alone, grants.Of(work(s, func() {
		rig.Concurrently(16, func(int) {
			for range rig.Bulk(70) {
				assert.NoError(t, put(s, 2*ttl+time.Duration(n.Add(1))*2*time.Minute, 0))
			}
			assert.ErrorIs(t, put(s, ttl, 3<<20), store.ErrTooLarge)
		})
	})))
}
