package watches

import (
	"fmt"
	"iter"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

// pull returns a function that describes the next item of a watch.
func pull(t *testing.T, items iter.Seq2[resource.Changes[rig.Pod], error]) func() (string, int64, error) {
	next, stop := iter.Pull2(items)
	t.Cleanup(stop)
	return func() (string, int64, error) {
		changes, err, _ := next()
		var events []string
		for _, event := range changes.Events {
			events = append(events, fmt.Sprint(event.Type, " ", event.Object.Name))
		}
		return strings.Join(events, ", "), changes.Revision, err
	}
}

func TestViewsWatchFiltersWholeRevisionsAndResumes(t *testing.T) {
	_, s := rig.Start(t)
	rig.Set(t, s, "/m/pods/a", `{"image":"mine"}`)
	rig.Set(t, s, "/m/pods/b", `{"image":"other"}`)
	v, ctx := rig.ViewOfPods(t, s, rig.OpenMirror(t, s, ""), nil), rig.Within(t, rig.Patience)
	opts := mirror.WatchOptions[rig.Pod]{Filter: func(p resource.Object[rig.Pod]) bool { return p.Value.Image == "mine" }}
	snapshot, live := rig.Must(v.Read(ctx, rig.Consistently)), pull(t, v.Watch(ctx, opts))
	events, _, err := live()
	require.NoError(t, err)
	assert.Equal(t, "ADDED a", events)

	rig.Set(t, s, "/m/pods/b", `{"image":"mine"}`)
	rig.Set(t, s, "/m/pods/c", `{"image":"other"}`)
	rig.Set(t, s, "/m/pods/a", `{"image":"other"}`)
	rig.Set(t, s, "/m/pods/a", `{"image":"mine"}`)
	rig.Set(t, s, "/m/pods/a", `{"image":"mine","replicas":1}`)
	require.NoError(t, rig.Second(s.DeletePrefix(ctx, "/m/pods/", store.DeletePrefixOptions{})))
	opts.AfterRevision = snapshot.Revision
	for _, want := range []string{"ADDED b", "DELETED a", "ADDED a", "MODIFIED a", "DELETED a, DELETED b"} {
		events, revision, err := live()
		require.NoError(t, err)
		assert.Equal(t, want, events)
		events, _, err = pull(t, v.Watch(ctx, opts))()
		require.NoError(t, err)
		assert.Equal(t, want, events, "after %d", opts.AfterRevision)
		opts.AfterRevision = revision
	}
	_, _, err = pull(t, v.Watch(ctx, mirror.WatchOptions[rig.Pod]{AfterRevision: 1}))()
	require.ErrorIs(t, err, store.ErrCompacted)
	v.Close()
	_, _, err = live()
	require.ErrorIs(t, err, mirror.ErrClosed)
}

func TestAThousandWatchersOfAViewCostOneWatchAndOneDecoding(t *testing.T) {
	c, writer := rig.Start(t)
	seen, cfg := rig.CountTraffic(c.Config())
	s, codec, ctx := rig.Open(t, cfg), &countingCodec{}, rig.Within(t, rig.Patience)
	v := rig.ViewOfPods(t, s, rig.OpenMirror(t, s, ""), codec)
	// A new watch soon moves to a second watch in etcd, and until then both bring its events. It has moved
	// after the first of these writes, and the second comes after any duplicate.
	rig.Eventually(t, "etcd has made the second watch", func() bool { return seen.Count("open watches") == 2 })
	var after int64
	for range 2 {
		after = rig.Must(v.Read(ctx, mirror.ReadOptions{MinRevision: rig.Set(t, writer, "/m/other", "")})).Revision
	}
	const watchers, changes = 1000, 40
	before := seen.Count("events")
	var watching sync.WaitGroup
	for i := range watchers {
		node := fmt.Sprint(i % changes)
		watching.Go(func() {
			for got, err := range v.Watch(ctx, mirror.WatchOptions[rig.Pod]{AfterRevision: after, Filter: func(p resource.Object[rig.Pod]) bool { return p.Value.Image == node }}) {
				if assert.NoError(t, err) {
					assert.Equal(t, node, got.Events[0].Object.Name)
				}
				return
			}
		})
	}
	for i := range changes {
		rig.Set(t, writer, fmt.Sprint("/m/pods/", i), fmt.Sprintf(`{"image":"%d"}`, i))
	}
	watching.Wait()
	t.Log(seen.Count("bytes"), "bytes from etcd")
	assert.EqualValues(t, changes, codec.decoded.Load())
	assert.Equal(t, changes, seen.Count("events")-before)
}

func TestStalledWatcherOfAViewDelaysNoOtherAndEndsCompacted(t *testing.T) {
	rig.Slow(t)
	_, s := rig.Start(t)
	v, ctx := rig.ViewOfPods(t, s, rig.OpenMirror(t, s, ""), nil), rig.Within(t, rig.Patience)
	stalled, quick := pull(t, v.Watch(ctx, mirror.WatchOptions[rig.Pod]{})), pull(t, v.Watch(ctx, mirror.WatchOptions[rig.Pod]{}))
	for _, next := range []func() (string, int64, error){stalled, quick} {
		_, _, err := next()
		require.NoError(t, err)
	}
	for range 20 { // with the old values, more than the View remembers
		written := rig.Set(t, s, "/m/pods/a", fmt.Sprintf(`{"image":%q}`, strings.Repeat("x", 1<<20)))
		_, revision, err := quick()
		require.NoError(t, err)
		require.Equal(t, written, revision)
	}
	_, _, err := stalled()
	require.ErrorIs(t, err, store.ErrCompacted)
}
