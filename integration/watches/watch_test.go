package watches

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestWatchStartsWhereItWasCalled(t *testing.T) {
	_, s := rig.Start(t)
	before := rig.Set(t, s, "/k", "0")
	next, stop := iter.Pull2(s.Watch(rig.Within(t, rig.Patience), "/k", store.WatchOptions{ExactKey: true, PrevKV: true}))
	defer stop()
	rig.Set(t, s, "/k2", "other")
	put, deleted := rig.Set(t, s, "/k", "1"), rig.Remove(t, s, "/k")

	mark, err, _ := next()
	require.NoError(t, err)
	assert.Equal(t, store.Changes{Revision: before}, mark)
	for i, revision := range []int64{put, deleted} {
		changes, err, _ := next()
		require.NoError(t, err)
		assert.Equal(t, revision, changes.Revision)
		require.Len(t, changes.Events, 1)
		assert.Equal(t, fmt.Sprint(i), string(changes.Events[0].PrevKv.Value))
	}
}

func TestWatchEndsWithItsReason(t *testing.T) {
	_, s := rig.Start(t)
	rig.Set(t, s, "k", "1")
	compacted := rig.Set(t, s, "k", "2")
	require.NoError(t, s.Compact(t.Context(), compacted))
	for _, tc := range []struct {
		key  string
		opts store.WatchOptions
		want error
	}{
		{"k", store.WatchOptions{AfterRevision: 1}, store.ErrCompacted},
		{"k", store.WatchOptions{AfterRevision: compacted - 1, PrevKV: true}, store.ErrCompacted},
		{"k", store.WatchOptions{AfterRevision: compacted + 1}, store.ErrFutureRevision},
		{"k", store.WatchOptions{AfterRevision: -1}, store.ErrInvalid},
		{"", store.WatchOptions{ExactKey: true}, store.ErrInvalid},
	} {
		require.ErrorIs(t, rig.Second(rig.WatchInBackground(t, s, tc.key, tc.opts).Until(t, rig.HasEvents)), tc.want)
	}
	var last error
	for _, last = range s.Watch(rig.Within(t, 500*time.Millisecond), "k", store.WatchOptions{AfterRevision: compacted}) {
		require.ErrorIs(t, last, context.DeadlineExceeded)
	}
	require.Error(t, last)
}

func TestWatchResumesOnAnotherMember(t *testing.T) {
	c, s := rig.Start(t, etcdtest.WithMembers(3))
	// Streams take turns over the members, so each has some.
	rig.Eventually(t, "all are healthy", func() bool { return rig.Healthy(t, s) == 3 })
	var watchers []rig.Watcher
	for range 6 {
		watchers = append(watchers, rig.WatchInBackground(t, s, "k", store.WatchOptions{AfterRevision: 1}))
	}
	writer := rig.Open(t, c.Config(), store.WithReceipts(rig.ReceiptPrefix))
	m := c.Members()
	for _, fault := range []func(){func() {}, m[0].Freeze, m[1].Isolate, m[2].Stop} {
		fault()
		written := []int64{rig.Set(t, writer, "k", "a"), rig.Set(t, writer, "k", "b")}
		for _, w := range watchers {
			assert.Equal(t, written, []int64{w.Next(t).Revision, w.Next(t).Revision})
		}
		m[0].Heal()
		m[1].Heal()
		require.NoError(t, m[2].Restart())
		rig.Eventually(t, "all are healthy", func() bool { return rig.Healthy(t, s) == 3 })
	}
}

func TestProgressKeepsAQuietWatchAheadOfCompaction(t *testing.T) {
	c, other := rig.Start(t)
	rig.NeedsProgress(t, c) // Without it, a quiet watch gets only etcd's periodic marks.
	link, cfg := rig.OwnLink(t, c)
	w := rig.WatchInBackground(t, rig.Open(t, cfg), "/quiet/", store.WatchOptions{})
	rig.Set(t, other, "/busy", "1")
	busy := rig.Set(t, other, "/busy", "2")
	require.NoError(t, rig.Second(w.Until(t, func(changes store.Changes) bool { return changes.Revision == busy })))
	require.NoError(t, other.Compact(t.Context(), busy))
	link.Cut()
	written := rig.Set(t, other, "/quiet/k", "v")
	link.Heal()
	assert.Equal(t, written, w.Next(t).Revision)
}

func TestWatchCanResumeFromEveryMark(t *testing.T) {
	c, s := rig.Start(t)
	rig.NeedsProgress(t, c) // Without it, a quiet watch gets only etcd's periodic marks.
	w := rig.WatchInBackground(t, s, "/w/", store.WatchOptions{})
	var marks, written []int64
	for range 3 {
		written = append(written, rig.Set(t, s, "/w/k", "v"))
		elsewhere := rig.Set(t, s, "/elsewhere", "v")
		require.NoError(t, rig.Second(w.Until(t, func(changes store.Changes) bool {
			marks = append(marks, changes.Revision)
			return changes.Revision == elsewhere
		})))
	}
	written = append(written, rig.Set(t, s, "/w/k", "v"))
	assert.IsIncreasing(t, marks)
	for _, mark := range marks {
		want := written[slices.IndexFunc(written, func(revision int64) bool { return revision > mark })]
		assert.Equal(t, want, rig.WatchInBackground(t, s, "/w/", store.WatchOptions{AfterRevision: mark}).Next(t).Revision)
	}
}

func TestHugeRevisionArrivesWhole(t *testing.T) {
	c, _ := rig.Start(t)
	rig.Fill(t, c, rig.Numbered("/k/", 40), 256<<10)
	cfg := c.Config()
	cfg.MaxCallRecvMsgSize = 1 << 20
	w := rig.WatchInBackground(t, rig.Open(t, cfg), "/k/", store.WatchOptions{PrevKV: true})
	require.NoError(t, rig.Second(rig.EtcdClient(t, c.Config()).Delete(t.Context(), "/k/", clientv3.WithPrefix())))
	events := w.Next(t).Events
	require.Len(t, events, 40)
	assert.Len(t, events[39].PrevKv.Value, 256<<10)
}

func TestUnreadWatchIsBoundedAndDelaysNoOther(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t)
	// The heap holds the embedded server too, so count what the client takes in.
	cfg, received := rig.CountBytes(c)
	seen, cfg := rig.CountTraffic(cfg)
	s := rig.Open(t, cfg)
	unread := rig.WatchInBackground(t, s, "/big/", store.WatchOptions{})
	other := rig.WatchInBackground(t, s, "/small", store.WatchOptions{})
	rig.Fill(t, c, []string{"/big/first"}, 1)
	unread.Next(t)

	keys := rig.Numbered("/big/", 200)
	rig.Fill(t, c, keys[:7], 1<<20)
	rig.Eventually(t, "its queue is nearly full", func() bool { return received[0].Load() > 7<<20 })
	before := seen.Count("cancelled watches and calls")
	rig.Fill(t, c, keys[7:12], 1<<20)
	rig.Eventually(t, "etcd is told to stop", func() bool { return seen.Count("cancelled watches and calls") > before })
	rig.Fill(t, c, keys[12:], 1<<20)
	written := rig.Set(t, s, "/small", "v")
	assert.Equal(t, written, other.Next(t).Revision)
	assert.Less(t, received[0].Load(), int64(16<<20))
	for _, key := range keys {
		require.Equal(t, key, string(unread.Next(t).Events[0].Kv.Key))
	}
}

func TestAThousandWatches(t *testing.T) {
	c, s := rig.Start(t)
	keys := rig.Numbered("/k/", 1000)
	watchers := make([]rig.Watcher, len(keys))
	for i, key := range keys {
		watchers[i] = rig.WatchInBackground(t, s, key, store.WatchOptions{AfterRevision: 1})
	}
	rig.Fill(t, c, keys, 1)
	for i, w := range watchers {
		require.Equal(t, keys[i], string(w.Next(t).Events[0].Kv.Key))
	}
}

func TestAbandonedWatchLeaksNothing(t *testing.T) {
	s := rig.Open(t, etcdtest.New(t).Config())
	revision := rig.Set(t, s, "k", "v")
	watchOnce := func() {
		for changes, err := range s.Watch(t.Context(), "k", store.WatchOptions{AfterRevision: revision - 1}) {
			require.NoError(t, err)
			assert.Equal(t, revision, changes.Revision)
			break
		}
	}
	watchOnce()
	baseline := goleak.IgnoreCurrent()
	for range 20 {
		_ = s.Watch(t.Context(), "k", store.WatchOptions{})
		watchOnce()
	}
	rig.Eventually(t, "the watches' goroutines are gone", func() bool { return goleak.Find(baseline) == nil })
}

func TestRestoredClusterIsReported(t *testing.T) {
	c, s := rig.Start(t)
	restore := rig.BackUp(t, c.Members()[0])
	w := rig.WatchInBackground(t, s, "k", store.WatchOptions{AfterRevision: 1})
	rig.Set(t, s, "k", "v")
	w.Next(t)

	restore()
	require.ErrorIs(t, rig.Receive(t, w.Ended), store.ErrFutureRevision)
}

func TestWaitForFollowsAKeyWithoutReading(t *testing.T) {
	c, other := rig.Start(t)
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg)
	seen := make(chan string)
	failed := errors.New("the pod failed")
	waiting := rig.Background(func() error {
		return rig.Second(s.WaitFor(t.Context(), "pod", func(kv *mvccpb.KeyValue) (bool, error) {
			seen <- string(kv.GetValue())
			if string(kv.GetValue()) == "failed" {
				return false, failed
			}
			return false, nil
		}))
	})
	assert.Empty(t, rig.Receive(t, seen))
	rig.Set(t, other, "pod2", "ignored")
	rig.Set(t, other, "pod", "pending")
	assert.Equal(t, "pending", rig.Receive(t, seen))
	rig.Remove(t, other, "pod")
	assert.Empty(t, rig.Receive(t, seen))
	rig.Set(t, other, "pod", "failed")
	rig.Receive(t, seen)
	require.ErrorIs(t, rig.Receive(t, waiting), failed)
	assert.Equal(t, 1, spy.Count("Range")+spy.Count("Txn"))

	last, err := s.WaitFor(rig.Within(t, time.Second), "pod", func(*mvccpb.KeyValue) (bool, error) { return false, nil })
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, fmt.Sprint("last seen with mod revision ", last.KV.ModRevision))
	assert.NotContains(t, err.Error(), "failed")
}

func TestWaitForPrefixOutlivesACompaction(t *testing.T) {
	c, other := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	s := rig.Open(t, cfg)
	rig.Set(t, other, "/p/b", "")
	seen := make(chan []string)
	var final store.ListResponse
	waiting := rig.Background(func() (err error) {
		final, err = s.WaitForPrefix(t.Context(), "/p/", func(kvs []*mvccpb.KeyValue) (bool, error) {
			seen <- rig.KeysOf(kvs)
			return len(kvs) == 3, nil
		})
		return err
	})
	assert.Equal(t, []string{"/p/b"}, rig.Receive(t, seen))
	rig.Set(t, other, "/p/a", "")
	assert.Equal(t, []string{"/p/a", "/p/b"}, rig.Receive(t, seen))
	rig.Remove(t, other, "/p/b")
	assert.Equal(t, []string{"/p/a"}, rig.Receive(t, seen))

	link.Cut()
	rig.Set(t, other, "/p/c", "")
	rig.Set(t, other, "/p/d", "")
	rig.CompactAll(t, other)
	link.Heal()
	assert.Equal(t, []string{"/p/a", "/p/c", "/p/d"}, rig.Receive(t, seen))
	require.NoError(t, rig.Receive(t, waiting))
	assert.EqualValues(t, 3, final.Count)
}
