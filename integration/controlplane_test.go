package integration

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

// pull returns a function that describes the next item of a watch.
func pull(t *testing.T, items iter.Seq2[resource.Changes[pod], error]) func() (string, int64, error) {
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
	_, s := start(t)
	set(t, s, "/m/pods/a", `{"image":"mine"}`)
	set(t, s, "/m/pods/b", `{"image":"other"}`)
	v, ctx := viewOfPods(t, s, openMirror(t, s, ""), nil), within(t, patience)
	opts := mirror.WatchOptions[pod]{Filter: func(p resource.Object[pod]) bool { return p.Value.Image == "mine" }}
	snapshot, live := must(v.Read(ctx, consistently)), pull(t, v.Watch(ctx, opts))
	events, _, err := live()
	require.NoError(t, err)
	assert.Equal(t, "ADDED a", events)

	set(t, s, "/m/pods/b", `{"image":"mine"}`)
	set(t, s, "/m/pods/c", `{"image":"other"}`)
	set(t, s, "/m/pods/a", `{"image":"other"}`)
	set(t, s, "/m/pods/a", `{"image":"mine"}`)
	set(t, s, "/m/pods/a", `{"image":"mine","replicas":1}`)
	require.NoError(t, second(s.DeletePrefix(ctx, "/m/pods/", store.DeletePrefixOptions{})))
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
	_, _, err = pull(t, v.Watch(ctx, mirror.WatchOptions[pod]{AfterRevision: 1}))()
	require.ErrorIs(t, err, store.ErrCompacted)
	v.Close()
	_, _, err = live()
	require.ErrorIs(t, err, mirror.ErrClosed)
}

func TestAThousandWatchersOfAViewCostOneWatchAndOneDecoding(t *testing.T) {
	c, writer := start(t)
	seen, cfg := countTraffic(c.Config())
	s, codec, ctx := open(t, cfg), &countingCodec{}, within(t, patience)
	v := viewOfPods(t, s, openMirror(t, s, ""), codec)
	const watchers, changes = 1000, 40
	after := must(v.Read(ctx, mirror.ReadOptions{MinRevision: set(t, writer, "/elsewhere", "")})).Revision
	var watching sync.WaitGroup
	for i := range watchers {
		node := fmt.Sprint(i % changes)
		watching.Go(func() {
			for got, err := range v.Watch(ctx, mirror.WatchOptions[pod]{AfterRevision: after, Filter: func(p resource.Object[pod]) bool { return p.Value.Image == node }}) {
				if assert.NoError(t, err) {
					assert.Equal(t, node, got.Events[0].Object.Name)
				}
				return
			}
		})
	}
	for i := range changes {
		set(t, writer, fmt.Sprint("/m/pods/", i), fmt.Sprintf(`{"image":"%d"}`, i))
	}
	watching.Wait()
	t.Log(seen.count("bytes"), "bytes from etcd")
	assert.EqualValues(t, changes, codec.decoded.Load())
	assert.Equal(t, changes, seen.count("events"))
}

func TestStalledWatcherOfAViewDelaysNoOtherAndEndsCompacted(t *testing.T) {
	_, s := start(t)
	v, ctx := viewOfPods(t, s, openMirror(t, s, ""), nil), within(t, patience)
	stalled, quick := pull(t, v.Watch(ctx, mirror.WatchOptions[pod]{})), pull(t, v.Watch(ctx, mirror.WatchOptions[pod]{}))
	for _, next := range []func() (string, int64, error){stalled, quick} {
		_, _, err := next()
		require.NoError(t, err)
	}
	for range 20 { // with the old values, more than the View remembers
		written := set(t, s, "/m/pods/a", fmt.Sprintf(`{"image":%q}`, strings.Repeat("x", 1<<20)))
		_, revision, err := quick()
		require.NoError(t, err)
		require.Equal(t, written, revision)
	}
	_, _, err := stalled()
	require.ErrorIs(t, err, store.ErrCompacted)
}

func TestAdmitSeesEveryVerb(t *testing.T) {
	_, s := start(t)
	errRefused, refusing, ctx := errors.New("refused"), false, t.Context()
	var saw string
	pods := must(resource.New(s, resource.Config[pod]{Resource: "pods", Admit: func(old, next *resource.Object[pod]) error {
		saw = fmt.Sprint(old != nil, next != nil)
		if refusing {
			return errRefused
		} else if next != nil {
			next.Value.Replicas = 7
		}
		return nil
	}}))
	inTx := func(do func(resource.Tx[pod]) error) error {
		return second(transact(t, s, func(tx *store.Tx) error { return do(pods.In(tx)) }))
	}
	changed := func(image string) resource.Object[pod] {
		return resource.Object[pod]{Ref: web, Revision: must(pods.Get(ctx, web)).Revision, Value: pod{Image: image}}
	}
	const creates, changes, deletes = "false true", "true true", "true false"
	for i, step := range []struct {
		sees  string
		write func() error
	}{
		{creates, func() error { return second(pods.Create(ctx, web, pod{}, plainly)) }},
		{changes, func() error { return second(pods.Update(ctx, changed("update"), plainly)) }},
		{changes, func() error { return second(pods.Update(ctx, changed("dry"), resource.WriteOptions{DryRun: true})) }},
		{changes, func() error {
			return second(pods.Modify(ctx, web, func(p *pod) error { *p = pod{Image: "modify"}; return nil }, plainly))
		}},
		{changes, func() error {
			return second(pods.MergePatch(ctx, web, []byte(`{"image":"merge","replicas":1}`), plainly))
		}},
		{changes, func() error {
			return second(pods.JSONPatch(ctx, web, []byte(`[{"op":"replace","path":"/image","value":"patch"},{"op":"remove","path":"/replicas"}]`), plainly))
		}},
		{changes, func() error {
			return second(pods.Apply(ctx, web, []byte(`{"image":"apply","replicas":1}`), resource.ApplyOptions{Manager: "a", Force: true}))
		}},
		{changes, func() error {
			return inTx(func(tx resource.Tx[pod]) error { return second(tx.Update(changed("tx"), plainly)) })
		}},
		{deletes, func() error {
			return inTx(func(tx resource.Tx[pod]) error { return tx.Delete(web, resource.DeleteOptions{}) })
		}},
		{creates, func() error {
			return inTx(func(tx resource.Tx[pod]) error { return second(tx.Create(web, pod{}, plainly)) })
		}},
		{deletes, func() error { return pods.Delete(ctx, web, resource.DeleteOptions{}) }},
		{creates, func() error {
			return second(pods.Apply(ctx, web, []byte(`{"image":"new"}`), resource.ApplyOptions{Manager: "a"}))
		}},
		{deletes, func() error { return second(pods.DeleteNamespace(ctx, "default", store.DeletePrefixOptions{})) }},
	} {
		before := must(s.Revision(ctx))
		refusing = true
		require.ErrorIs(t, step.write(), errRefused, "step %d", i)
		require.Equal(t, before, must(s.Revision(ctx)), "step %d", i)
		refusing = false
		require.NoError(t, step.write(), "step %d", i)
		assert.Equal(t, step.sees, saw, "step %d", i)
		if stored, err := pods.Get(ctx, web); step.sees == deletes {
			require.ErrorIs(t, err, resource.ErrNotFound)
		} else {
			assert.Equal(t, 7, stored.Value.Replicas, "step %d", i)
		}
	}
}

func TestTypedListInATransaction(t *testing.T) {
	_, s := start(t)
	pods := collection[pod](t, s, "pods")
	must(pods.Create(t.Context(), resource.Ref{Namespace: "other", Name: "a"}, pod{}, plainly))
	require.NoError(t, second(transact(t, s, func(tx *store.Tx) error {
		must(pods.In(tx).Create(web, pod{Image: "new"}, plainly))
		assert.Equal(t, "new", must(pods.In(tx).List(resource.ListOptions{}))[0].Value.Image)
		assert.Len(t, must(pods.In(tx).List(resource.ListOptions{AllNamespaces: true})), 2)
		for _, opts := range []resource.ListOptions{{Limit: 1}, {Continue: "x"}, {Revision: 1}} {
			require.ErrorIs(t, second(pods.In(tx).List(opts)), store.ErrInvalid)
		}
		return nil
	})))
}

func TestSessionIsValidUntilItEnds(t *testing.T) {
	_, s := start(t)
	session := must(s.NewSession(t.Context(), time.Minute))
	assert.True(t, session.Valid())
	require.NoError(t, session.Close(context.Background()))
	assert.False(t, session.Valid())
}
