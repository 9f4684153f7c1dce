package watches

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

func TestSmallEventsNeverComeInFragments(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t)
	seen, cfg := rig.CountTraffic(c.Config())
	s, keys := rig.Open(t, cfg), rig.Numbered("/k/", 20_000)
	rig.Fill(t, c, keys, 2000) // more than a message may hold while a watch catches up
	w := rig.WatchInBackground(t, s, "/k/", store.WatchOptions{AfterRevision: 1})
	for events := 0; events < len(keys); {
		events += len(w.Next(t).Events)
	}
	require.NoError(t, rig.Second(rig.EtcdClient(t, c.Config()).Delete(t.Context(), "/k/", clientv3.WithPrefix())))
	assert.Len(t, w.Next(t).Events, len(keys))
	assert.Zero(t, seen.Count("asked for fragments"))
}

func TestBacklogOfLargeValuesComesInBoundedMessages(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t)
	seen, cfg := rig.CountTraffic(c.Config())
	keys := rig.Numbered("/k/", 130) // over the limit for a distant etcd too, which a busy machine can resemble
	rig.Fill(t, c, keys, 1<<20)
	w := rig.WatchInBackground(t, rig.Open(t, cfg), "/k/", store.WatchOptions{AfterRevision: 1})
	for _, key := range keys {
		require.Equal(t, key, string(w.Next(t).Events[0].Kv.Key))
	}
	assert.Less(t, seen.Count("largest message"), 20<<20)
}

func TestWaitsShareAStream(t *testing.T) {
	c, writer := rig.Start(t, etcdtest.WithFlags("--max-concurrent-streams=32"))
	seen, cfg := rig.CountTraffic(c.Config())
	s, keys := rig.Open(t, cfg), rig.Numbered("/k/", 500)
	var waits []<-chan error
	for _, key := range keys {
		waits = append(waits, rig.Background(func() error {
			return rig.Second(s.WaitFor(t.Context(), key, func(kv *mvccpb.KeyValue) (bool, error) { return kv != nil, nil }))
		}))
	}
	rig.Eventually(t, "all are waiting", func() bool { return seen.Count("open watches") == len(keys) })
	assert.Equal(t, 1, seen.Count(pb.Watch_Watch_FullMethodName))
	assert.Nil(t, rig.Get(t, s, keys[0]))
	rig.Set(t, writer, keys[0], "")
	require.NoError(t, rig.Receive(t, waits[0]))
	rig.Eventually(t, "its watch is cancelled", func() bool { return seen.Count("open watches") == len(keys)-1 })
}

func TestWatchesOfOneRangeShareOneAndOwnWhatTheyGet(t *testing.T) {
	c, writer := rig.Start(t)
	seen, cfg := rig.CountTraffic(c.Config())
	s := rig.Open(t, cfg)
	var watchers []rig.Watcher
	for range 20 { // each starts somewhere else
		watchers = append(watchers, rig.WatchInBackground(t, s, "k", store.WatchOptions{AfterRevision: rig.Set(t, writer, "k", "")}))
	}
	rig.Eventually(t, "etcd sends an event once", func() bool {
		before, written := seen.Count("events"), rig.Set(t, writer, "k", "mine")
		for _, w := range watchers {
			changes, err := w.Until(t, func(changes store.Changes) bool { return changes.Revision == written })
			require.NoError(t, err)
			require.Equal(t, "mine", string(changes.Events[0].Kv.Value))
			changes.Events[0].Kv.Value[0], changes.Events[0] = '!', nil
		}
		return seen.Count("events") == before+1
	})
}

func TestEveryWatchGetsEveryRevisionOnceWhateverItsPace(t *testing.T) {
	c, writer := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	s := rig.Open(t, cfg)
	writes := int64(rig.Bulk(400))
	first := rig.Set(t, writer, "/w/0", "") // each revision from here on is one write
	rig.Concurrently(13, func(i int) {
		random := rand.New(rand.NewPCG(11, uint64(i)))
		if i == 0 {
			for n := range writes {
				rig.Set(t, writer, fmt.Sprint("/w/", n%7), strings.Repeat("v", random.IntN(2)*random.IntN(150_000)))
				if random.IntN(100) == 0 {
					link.Cut()
					link.Heal()
				}
			}
			return
		}
		for cursor := first; cursor < first+writes; {
			for changes, err := range s.Watch(rig.Within(t, 2*rig.Patience), "/w/", store.WatchOptions{AfterRevision: cursor, PrevKV: i%4 == 0}) {
				if !assert.NoError(t, err) || !assert.Len(t, changes.Events, 1, "a mark here would skip a write") || !assert.Equal(t, cursor+1, changes.Revision) {
					return
				}
				cursor++
				if n := random.IntN(200); n == 0 || cursor == first+writes {
					break
				} else if n == 1 {
					rig.Lasting(t.Context(), time.Second)
				}
			}
		}
	})
}

func TestProgressComesOnDemand(t *testing.T) {
	c, writer := rig.Start(t)
	rig.NeedsProgress(t, c) // Without it, a quiet watch gets only etcd's periodic marks.
	s := rig.Open(t, c.Config())
	m, err := mirror.Open(t.Context(), s, "/quiet/", mirror.Options{})
	require.NoError(t, err)
	defer func() { require.NoError(t, m.Close()) }()
	// A mark a second would take longer than this context lasts.
	ctx := rig.Within(t, 30*time.Second)
	for range 60 {
		written := rig.Set(t, writer, "/busy", "")
		// A watch that starts after the last write must not silence the others.
		rig.WatchInBackground(t, s, fmt.Sprint("/other/", written), store.WatchOptions{AfterRevision: written})
		require.NoError(t, rig.Second(m.Count(ctx, "/quiet/", mirror.ReadOptions{MinRevision: written})))
	}
}

func TestProxyIsNotAskedForProgress(t *testing.T) {
	c, _ := rig.Start(t)
	core, logged := observer.New(zap.ErrorLevel)
	s := rig.Open(t, clientv3.Config{Endpoints: []string{rig.GRPCProxy(t, c.Config().Endpoints[0], zap.New(core))}})
	keys := rig.Numbered("/k/", 20)
	var watchers []rig.Watcher
	for _, key := range keys {
		watchers = append(watchers, rig.WatchInBackground(t, s, key, store.WatchOptions{}))
	}
	rig.Lasting(t.Context(), 2500*time.Millisecond)
	for i, w := range watchers {
		assert.Equal(t, rig.Set(t, s, keys[i], ""), w.Next(t).Revision)
	}
	assert.Empty(t, logged.All())
}

func TestLateWatchBehindAProxyOutlivesItsStreamsToken(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth(), rig.ShortJWT(t))
	s := rig.Open(t, rig.ViaProxy(t, c))
	w := rig.WatchInBackground(t, s, "k", store.WatchOptions{})
	first := rig.Set(t, s, "k", "1")
	w.Next(t)
	rig.Lasting(t.Context(), 3*time.Second)
	// From an earlier revision, so that the proxy needs a watch of its own.
	assert.Equal(t, first, rig.WatchInBackground(t, s, "k", store.WatchOptions{AfterRevision: first - 1}).Next(t).Revision)
}

func TestRestoreIsNoticedWithoutAReconnect(t *testing.T) {
	c, _ := rig.Start(t)
	restore := rig.BackUp(t, c.Members()[0])
	s := rig.Open(t, rig.ViaProxy(t, c)) // which keeps our streams open throughout
	w := rig.WatchInBackground(t, s, "k", store.WatchOptions{})
	rig.Set(t, s, "k", "v")
	w.Next(t)

	restore()
	require.ErrorIs(t, rig.Second(w.Until(t, rig.HasEvents)), store.ErrFutureRevision)
}

func TestNewWatchesDoNotSilenceProgress(t *testing.T) {
	c, writer := rig.Start(t)
	rig.NeedsProgress(t, c) // Without it, a quiet watch gets only etcd's periodic marks.
	s := rig.Open(t, c.Config())
	quiet := rig.WatchInBackground(t, s, "/quiet/", store.WatchOptions{})
	ctx, stop := context.WithCancel(t.Context())
	churning := rig.Background(func() error {
		for ctx.Err() == nil {
			written, _ := writer.Update(ctx, "/busy", rig.Increment, store.UpdateOptions{})
			go func() {
				ctx, cancel := context.WithTimeout(ctx, time.Second)
				defer cancel()
				for _, err := range s.Watch(ctx, fmt.Sprint("/", written.Revision), store.WatchOptions{AfterRevision: max(1, written.Revision-2)}) {
					if err != nil {
						return
					}
				}
			}()
			rig.Lasting(ctx, 5*time.Millisecond)
		}
		return nil
	})
	for range 3 {
		written := rig.Set(t, writer, "/elsewhere", "")
		require.NoError(t, rig.Second(quiet.Until(t, func(changes store.Changes) bool { return changes.Revision >= written })))
	}
	stop()
	require.NoError(t, rig.Receive(t, churning))
}
