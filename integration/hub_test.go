package integration

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

// traffic counts what passes on the streams of a real connection.
type traffic struct {
	mu     sync.Mutex
	counts map[string]int
}

func countTraffic(cfg clientv3.Config) (*traffic, clientv3.Config) {
	s := &traffic{counts: map[string]int{}}
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(s))
	return s, cfg
}

func (s *traffic) HandleRPC(_ context.Context, event stats.RPCStats) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch e := event.(type) {
	case *stats.OutHeader:
		s.counts[e.FullMethod]++
	case *stats.OutPayload:
		if r, ok := e.Payload.(*pb.WatchRequest); ok && r.GetCreateRequest().GetFragment() {
			s.counts["asked for fragments"]++
		} else if r.GetCancelRequest() != nil {
			s.counts["open watches"]--
		}
	case *stats.InPayload:
		s.counts["bytes"] += e.Length
		if r, ok := e.Payload.(*pb.WatchResponse); ok {
			s.counts["events"] += len(r.Events)
			s.counts["largest message"] = max(s.counts["largest message"], proto.Size(r))
			if r.Created {
				s.counts["open watches"]++
			}
		}
	}
}

func (s *traffic) count(what string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[what]
}

func (*traffic) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*traffic) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*traffic) HandleConn(context.Context, stats.ConnStats)                       {}

func TestSmallEventsNeverComeInFragments(t *testing.T) {
	slow(t)
	c, _ := start(t)
	seen, cfg := countTraffic(c.Config())
	s, keys := open(t, cfg), numbered("/k/", 20_000)
	fill(t, c, keys, 2000) // more than a message may hold while a watch catches up
	w := watchInBackground(t, s, "/k/", store.WatchOptions{AfterRevision: 1})
	for events := 0; events < len(keys); {
		events += len(w.next(t).Events)
	}
	require.NoError(t, second(etcdClient(t, c.Config()).Delete(t.Context(), "/k/", clientv3.WithPrefix())))
	assert.Len(t, w.next(t).Events, len(keys))
	assert.Zero(t, seen.count("asked for fragments"))
}

func TestBacklogOfLargeValuesComesInBoundedMessages(t *testing.T) {
	c, _ := start(t)
	seen, cfg := countTraffic(c.Config())
	keys := numbered("/k/", 40)
	fill(t, c, keys, 1<<20)
	w := watchInBackground(t, open(t, cfg), "/k/", store.WatchOptions{AfterRevision: 1})
	for _, key := range keys {
		require.Equal(t, key, string(w.next(t).Events[0].Kv.Key))
	}
	assert.Less(t, seen.count("largest message"), 20<<20)
}

func TestWaitsShareAStream(t *testing.T) {
	c, writer := start(t, etcdtest.WithFlags("--max-concurrent-streams=32"))
	seen, cfg := countTraffic(c.Config())
	s, keys := open(t, cfg), numbered("/k/", 500)
	var waits []<-chan error
	for _, key := range keys {
		waits = append(waits, background(func() error {
			return second(s.WaitFor(t.Context(), key, func(kv *mvccpb.KeyValue) (bool, error) { return kv != nil, nil }))
		}))
	}
	eventually(t, "all are waiting", func() bool { return seen.count("open watches") == len(keys) })
	assert.Equal(t, 1, seen.count(pb.Watch_Watch_FullMethodName))
	assert.Nil(t, get(t, s, keys[0]))
	set(t, writer, keys[0], "")
	require.NoError(t, receive(t, waits[0]))
	eventually(t, "its watch is cancelled", func() bool { return seen.count("open watches") == len(keys)-1 })
}

func TestWatchesOfOneRangeShareOneAndOwnWhatTheyGet(t *testing.T) {
	c, writer := start(t)
	seen, cfg := countTraffic(c.Config())
	s := open(t, cfg)
	var watchers []watcher
	for range 20 { // each starts somewhere else
		watchers = append(watchers, watchInBackground(t, s, "k", store.WatchOptions{AfterRevision: set(t, writer, "k", "")}))
	}
	eventually(t, "etcd sends an event once", func() bool {
		before, written := seen.count("events"), set(t, writer, "k", "mine")
		for _, w := range watchers {
			changes, err := w.until(t, func(changes store.Changes) bool { return changes.Revision == written })
			require.NoError(t, err)
			require.Equal(t, "mine", string(changes.Events[0].Kv.Value))
			changes.Events[0].Kv.Value[0], changes.Events[0] = '!', nil
		}
		return seen.count("events") == before+1
	})
}

func TestEveryWatchGetsEveryRevisionOnceWhateverItsPace(t *testing.T) {
	c, writer := start(t)
	link, cfg := ownLink(t, c)
	s := open(t, cfg)
	writes := int64(bulk(400))
	first := set(t, writer, "/w/0", "") // each revision from here on is one write
	concurrently(13, func(i int) {
		random := rand.New(rand.NewPCG(11, uint64(i)))
		if i == 0 {
			for n := range writes {
				set(t, writer, fmt.Sprint("/w/", n%7), strings.Repeat("v", random.IntN(2)*random.IntN(150_000)))
				if random.IntN(100) == 0 {
					link.Cut()
					link.Heal()
				}
			}
			return
		}
		for cursor := first; cursor < first+writes; {
			for changes, err := range s.Watch(within(t, 2*patience), "/w/", store.WatchOptions{AfterRevision: cursor, PrevKV: i%4 == 0}) {
				if !assert.NoError(t, err) || !assert.Len(t, changes.Events, 1, "a mark here would skip a write") || !assert.Equal(t, cursor+1, changes.Revision) {
					return
				}
				cursor++
				if n := random.IntN(200); n == 0 || cursor == first+writes {
					break
				} else if n == 1 {
					lasting(t.Context(), time.Second)
				}
			}
		}
	})
}

func TestProgressComesOnDemand(t *testing.T) {
	c, writer := start(t)
	s := open(t, c.Config())
	m, err := mirror.Open(t.Context(), s, "/quiet/", mirror.Options{})
	require.NoError(t, err)
	defer func() { require.NoError(t, m.Close()) }()
	// A mark a second would take longer than this context lasts.
	ctx := within(t, 30*time.Second)
	for range 60 {
		written := set(t, writer, "/busy", "")
		// A watch that starts after the last write must not silence the others.
		watchInBackground(t, s, fmt.Sprint("/other/", written), store.WatchOptions{AfterRevision: written})
		require.NoError(t, second(m.Count(ctx, "/quiet/", mirror.ReadOptions{MinRevision: written})))
	}
}

func TestProxyIsNotAskedForProgress(t *testing.T) {
	c, _ := start(t)
	core, logged := observer.New(zap.ErrorLevel)
	s := open(t, clientv3.Config{Endpoints: []string{grpcProxy(t, c.Config().Endpoints[0], zap.New(core))}})
	keys := numbered("/k/", 20)
	var watchers []watcher
	for _, key := range keys {
		watchers = append(watchers, watchInBackground(t, s, key, store.WatchOptions{}))
	}
	lasting(t.Context(), 2500*time.Millisecond)
	for i, w := range watchers {
		assert.Equal(t, set(t, s, keys[i], ""), w.next(t).Revision)
	}
	assert.Empty(t, logged.All())
}

func TestLateWatchBehindAProxyOutlivesItsStreamsToken(t *testing.T) {
	c, _ := start(t, etcdtest.WithAuth(), shortJWT(t))
	s := open(t, viaProxy(t, c))
	w := watchInBackground(t, s, "k", store.WatchOptions{})
	first := set(t, s, "k", "1")
	w.next(t)
	lasting(t.Context(), 3*time.Second)
	// From an earlier revision, so that the proxy needs a watch of its own.
	assert.Equal(t, first, watchInBackground(t, s, "k", store.WatchOptions{AfterRevision: first - 1}).next(t).Revision)
}

func TestRestoreIsNoticedWithoutAReconnect(t *testing.T) {
	c, _ := start(t)
	restore := backUp(t, c.Members()[0])
	s := open(t, viaProxy(t, c)) // which keeps our streams open throughout
	w := watchInBackground(t, s, "k", store.WatchOptions{})
	set(t, s, "k", "v")
	w.next(t)

	restore()
	require.ErrorIs(t, second(w.until(t, hasEvents)), store.ErrFutureRevision)
}

func TestNewWatchesDoNotSilenceProgress(t *testing.T) {
	c, writer := start(t)
	s := open(t, c.Config())
	quiet := watchInBackground(t, s, "/quiet/", store.WatchOptions{})
	ctx, stop := context.WithCancel(t.Context())
	churning := background(func() error {
		for ctx.Err() == nil {
			written, _ := writer.Update(ctx, "/busy", increment, store.UpdateOptions{})
			go func() {
				ctx, cancel := context.WithTimeout(ctx, time.Second)
				defer cancel()
				for _, err := range s.Watch(ctx, fmt.Sprint("/", written.Revision), store.WatchOptions{AfterRevision: max(1, written.Revision-2)}) {
					if err != nil {
						return
					}
				}
			}()
			lasting(ctx, 5*time.Millisecond)
		}
		return nil
	})
	for range 3 {
		written := set(t, writer, "/elsewhere", "")
		require.NoError(t, second(quiet.until(t, func(changes store.Changes) bool { return changes.Revision >= written })))
	}
	stop()
	require.NoError(t, receive(t, churning))
}
