package integration

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// watcher reads one item ahead of the test.
type watcher struct {
	changes chan store.Changes
	ended   chan error
}

func watchInBackground(t *testing.T, s *store.Store, prefix string, opts store.WatchOptions) watcher {
	t.Helper()
	w, items := watcher{make(chan store.Changes), make(chan error, 1)}, s.Watch(t.Context(), prefix, opts)
	go func() {
		for changes, err := range items {
			if err != nil {
				w.ended <- err
				return
			}
			select {
			case w.changes <- changes:
			case <-t.Context().Done():
				return
			}
		}
	}()
	return w
}

// until returns the first item that is wanted, or the watch's error.
func (w watcher) until(t *testing.T, wanted func(store.Changes) bool) (store.Changes, error) {
	t.Helper()
	for timeout := time.After(patience); ; {
		select {
		case changes := <-w.changes:
			if wanted(changes) {
				return changes, nil
			}
		case err := <-w.ended:
			return store.Changes{}, err
		case <-timeout:
			t.Fatal("timed out waiting on a watch")
		}
	}
}

func hasEvents(changes store.Changes) bool { return len(changes.Events) > 0 }

// next skips progress marks.
func (w watcher) next(t *testing.T) store.Changes {
	t.Helper()
	changes, err := w.until(t, hasEvents)
	require.NoError(t, err)
	return changes
}

func TestWatchStartsWhereItWasCalled(t *testing.T) {
	_, s := start(t)
	before := set(t, s, "/k", "0")
	next, stop := iter.Pull2(s.Watch(within(t, patience), "/k", store.WatchOptions{ExactKey: true, PrevKV: true}))
	defer stop()
	set(t, s, "/k2", "other")
	put, deleted := set(t, s, "/k", "1"), remove(t, s, "/k")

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
	_, s := start(t)
	set(t, s, "k", "1")
	compacted := set(t, s, "k", "2")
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
		require.ErrorIs(t, second(watchInBackground(t, s, tc.key, tc.opts).until(t, hasEvents)), tc.want)
	}
	var last error
	for _, last = range s.Watch(within(t, 500*time.Millisecond), "k", store.WatchOptions{AfterRevision: compacted}) {
		require.ErrorIs(t, last, context.DeadlineExceeded)
	}
	require.Error(t, last)
}

func TestWatchResumesOnAnotherMember(t *testing.T) {
	c, s := start(t, etcdtest.WithMembers(3))
	// Streams take turns over the members, so each has some.
	eventually(t, "all are healthy", func() bool { return healthy(t, s) == 3 })
	var watchers []watcher
	for range 6 {
		watchers = append(watchers, watchInBackground(t, s, "k", store.WatchOptions{AfterRevision: 1}))
	}
	writer := open(t, c.Config(), store.WithReceipts(receiptPrefix))
	m := c.Members()
	for _, fault := range []func(){func() {}, m[0].Freeze, m[1].Isolate, m[2].Stop} {
		fault()
		written := []int64{set(t, writer, "k", "a"), set(t, writer, "k", "b")}
		for _, w := range watchers {
			assert.Equal(t, written, []int64{w.next(t).Revision, w.next(t).Revision})
		}
		m[0].Heal()
		m[1].Heal()
		require.NoError(t, m[2].Restart())
		eventually(t, "all are healthy", func() bool { return healthy(t, s) == 3 })
	}
}

func TestProgressKeepsAQuietWatchAheadOfCompaction(t *testing.T) {
	c, other := start(t)
	link, cfg := ownLink(t, c)
	w := watchInBackground(t, open(t, cfg), "/quiet/", store.WatchOptions{})
	set(t, other, "/busy", "1")
	busy := set(t, other, "/busy", "2")
	require.NoError(t, second(w.until(t, func(changes store.Changes) bool { return changes.Revision == busy })))
	require.NoError(t, other.Compact(t.Context(), busy))
	link.Cut()
	written := set(t, other, "/quiet/k", "v")
	link.Heal()
	assert.Equal(t, written, w.next(t).Revision)
}

func TestWatchCanResumeFromEveryMark(t *testing.T) {
	_, s := start(t)
	w := watchInBackground(t, s, "/w/", store.WatchOptions{})
	var marks, written []int64
	for range 3 {
		written = append(written, set(t, s, "/w/k", "v"))
		elsewhere := set(t, s, "/elsewhere", "v")
		require.NoError(t, second(w.until(t, func(changes store.Changes) bool {
			marks = append(marks, changes.Revision)
			return changes.Revision == elsewhere
		})))
	}
	written = append(written, set(t, s, "/w/k", "v"))
	assert.IsIncreasing(t, marks)
	for _, mark := range marks {
		want := written[slices.IndexFunc(written, func(revision int64) bool { return revision > mark })]
		assert.Equal(t, want, watchInBackground(t, s, "/w/", store.WatchOptions{AfterRevision: mark}).next(t).Revision)
	}
}

func TestHugeRevisionArrivesWhole(t *testing.T) {
	c, _ := start(t)
	fill(t, c, numbered("/k/", 40), 256<<10)
	cfg := c.Config()
	cfg.MaxCallRecvMsgSize = 1 << 20
	w := watchInBackground(t, open(t, cfg), "/k/", store.WatchOptions{PrevKV: true})
	require.NoError(t, second(etcdClient(t, c.Config()).Delete(t.Context(), "/k/", clientv3.WithPrefix())))
	events := w.next(t).Events
	require.Len(t, events, 40)
	assert.Len(t, events[39].PrevKv.Value, 256<<10)
}

func TestUnreadWatchIsBoundedAndDelaysNoOther(t *testing.T) {
	slow(t)
	c, _ := start(t)
	// The heap holds the embedded server too, so count what the client takes in.
	cfg, received := countBytes(c)
	s := open(t, cfg)
	unread := watchInBackground(t, s, "/big/", store.WatchOptions{})
	other := watchInBackground(t, s, "/small", store.WatchOptions{})
	fill(t, c, []string{"/big/first"}, 1)
	unread.next(t)

	keys := numbered("/big/", 200)
	fill(t, c, keys, 1<<20)
	written := set(t, s, "/small", "v")
	assert.Equal(t, written, other.next(t).Revision)
	assert.Less(t, received[0].Load(), int64(16<<20))
	for _, key := range keys {
		require.Equal(t, key, string(unread.next(t).Events[0].Kv.Key))
	}
}

func TestAThousandWatches(t *testing.T) {
	c, s := start(t)
	keys := numbered("/k/", 1000)
	watchers := make([]watcher, len(keys))
	for i, key := range keys {
		watchers[i] = watchInBackground(t, s, key, store.WatchOptions{AfterRevision: 1})
	}
	fill(t, c, keys, 1)
	for i, w := range watchers {
		require.Equal(t, keys[i], string(w.next(t).Events[0].Kv.Key))
	}
}

func TestAbandonedWatchLeaksNothing(t *testing.T) {
	s := open(t, etcdtest.New(t).Config())
	revision := set(t, s, "k", "v")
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
	eventually(t, "the watches' goroutines are gone", func() bool { return goleak.Find(baseline) == nil })
}

// backUp copies m's data, and returns a function that puts the copy back.
func backUp(t *testing.T, m *etcdtest.Member) (restore func()) {
	backup := t.TempDir()
	m.Stop()
	require.NoError(t, os.CopyFS(backup, os.DirFS(m.DataDir())))
	require.NoError(t, m.Restart())
	return func() {
		m.Stop()
		require.NoError(t, os.RemoveAll(m.DataDir()))
		require.NoError(t, os.CopyFS(m.DataDir(), os.DirFS(backup)))
		require.NoError(t, m.Restart())
	}
}

func TestRestoredClusterIsReported(t *testing.T) {
	c, s := start(t)
	restore := backUp(t, c.Members()[0])
	w := watchInBackground(t, s, "k", store.WatchOptions{AfterRevision: 1})
	set(t, s, "k", "v")
	w.next(t)

	restore()
	require.ErrorIs(t, receive(t, w.ended), store.ErrFutureRevision)
}

func TestWaitForFollowsAKeyWithoutReading(t *testing.T) {
	c, other := start(t)
	spy, cfg := spyOn(c.Config())
	s := open(t, cfg)
	seen := make(chan string)
	failed := errors.New("the pod failed")
	waiting := background(func() error {
		return second(s.WaitFor(t.Context(), "pod", func(kv *mvccpb.KeyValue) (bool, error) {
			seen <- string(kv.GetValue())
			if string(kv.GetValue()) == "failed" {
				return false, failed
			}
			return false, nil
		}))
	})
	assert.Empty(t, receive(t, seen))
	set(t, other, "pod2", "ignored")
	set(t, other, "pod", "pending")
	assert.Equal(t, "pending", receive(t, seen))
	remove(t, other, "pod")
	assert.Empty(t, receive(t, seen))
	set(t, other, "pod", "failed")
	receive(t, seen)
	require.ErrorIs(t, receive(t, waiting), failed)
	assert.Equal(t, 1, spy.count("Range")+spy.count("Txn"))

	last, err := s.WaitFor(within(t, time.Second), "pod", func(*mvccpb.KeyValue) (bool, error) { return false, nil })
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, fmt.Sprint("last seen with mod revision ", last.KV.ModRevision))
	assert.NotContains(t, err.Error(), "failed")
}

func TestWaitForPrefixOutlivesACompaction(t *testing.T) {
	c, other := start(t)
	link, cfg := ownLink(t, c)
	s := open(t, cfg)
	set(t, other, "/p/b", "")
	seen := make(chan []string)
	var final store.ListResponse
	waiting := background(func() (err error) {
		final, err = s.WaitForPrefix(t.Context(), "/p/", func(kvs []*mvccpb.KeyValue) (bool, error) {
			seen <- keysOf(kvs)
			return len(kvs) == 3, nil
		})
		return err
	})
	assert.Equal(t, []string{"/p/b"}, receive(t, seen))
	set(t, other, "/p/a", "")
	assert.Equal(t, []string{"/p/a", "/p/b"}, receive(t, seen))
	remove(t, other, "/p/b")
	assert.Equal(t, []string{"/p/a"}, receive(t, seen))

	link.Cut()
	set(t, other, "/p/c", "")
	set(t, other, "/p/d", "")
	compactAll(t, other)
	link.Heal()
	assert.Equal(t, []string{"/p/a", "/p/c", "/p/d"}, receive(t, seen))
	require.NoError(t, receive(t, waiting))
	assert.EqualValues(t, 3, final.Count)
}
