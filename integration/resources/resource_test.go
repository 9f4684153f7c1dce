package resources

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"iter"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
	"github.com/modrev-kv/modrev/txn"
)

func TestResourceLifeCycle(t *testing.T) {
	c, s := rig.Start(t)
	pods, ctx := rig.Collection[rig.Pod](t, s, "pods"), t.Context()
	_, err := pods.Get(ctx, rig.Web)
	require.ErrorIs(t, err, resource.ErrNotFound)
	require.ErrorContains(t, err, `pods "default/web"`)
	_, found, err := pods.Lookup(ctx, rig.Web)
	require.NoError(t, err)
	assert.False(t, found)

	created, err := pods.Create(ctx, rig.Web, rig.Pod{Image: "v1"}, resource.WriteOptions{TTL: time.Hour})
	require.NoError(t, err)
	stored := rig.Get(t, s, "/registry/pods/default/web")
	assert.Equal(t, resource.Object[rig.Pod]{Ref: resource.Ref{Namespace: "default", Name: "web"}, Value: rig.Pod{Image: "v1"}, Revision: stored.ModRevision}, created)
	require.ErrorIs(t, rig.Second(pods.Create(ctx, rig.Web, rig.Pod{}, rig.Plainly)), resource.ErrAlreadyExists)

	created.Value.Image = "v2"
	updated, err := pods.Update(ctx, created, rig.Plainly)
	require.NoError(t, err)
	assert.Equal(t, stored.Lease, rig.Get(t, s, string(stored.Key)).Lease)
	var conflict *resource.ConflictError[rig.Pod]
	require.ErrorAs(t, rig.Second(pods.Update(ctx, created, rig.Plainly)), &conflict)
	assert.Equal(t, updated, conflict.Current)
	require.ErrorIs(t, pods.Delete(ctx, rig.Web, resource.DeleteOptions{Revision: created.Revision}), resource.ErrConflict)

	c.Members()[0].Link().DropReply()
	require.ErrorIs(t, pods.Delete(ctx, rig.Web, resource.DeleteOptions{Revision: updated.Revision}), store.ErrOutcomeUnknown)
	require.ErrorIs(t, pods.Delete(ctx, rig.Web, resource.DeleteOptions{}), resource.ErrNotFound)
	require.ErrorIs(t, rig.Second(pods.Update(ctx, updated, rig.Plainly)), resource.ErrNotFound)

	for _, ref := range []resource.Ref{{}, {Name: "."}, {Name: ".."}, {Name: "a/b"}, {Namespace: "..", Name: "a"}} {
		require.ErrorIs(t, rig.Second(pods.Create(ctx, ref, rig.Pod{}, rig.Plainly)), store.ErrInvalid)
	}
	nodes, err := resource.New(s, resource.Config[rig.Pod]{Root: "/registry/", Resource: "nodes", ClusterWide: true})
	require.NoError(t, err)
	key, err := nodes.Key(rig.Web)
	require.NoError(t, err)
	assert.Equal(t, "/registry/nodes/web", key)
	require.ErrorIs(t, rig.Second(nodes.Get(ctx, created.Ref)), store.ErrInvalid)
}

func TestEveryWriteHasADryRunAndGuards(t *testing.T) {
	_, s := rig.Start(t)
	pods, ctx := rig.Collection[rig.Pod](t, s, "pods"), t.Context()
	existing, err := pods.Create(ctx, rig.Web, rig.Pod{Image: "v1"}, rig.Plainly)
	require.NoError(t, err)
	want := rig.Pod{Image: "v2"}
	existing.Value = want
	broken := []txn.Guard{{Key: "g", ModRevision: 1}}
	for _, opts := range []resource.WriteOptions{{DryRun: true}, {DryRun: true, Guards: broken}, {Guards: broken}} {
		check := func(object resource.Object[rig.Pod], err error) {
			t.Helper()
			if opts.Guards != nil {
				require.ErrorIs(t, err, store.ErrGuardFailed)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, want, object.Value)
		}
		check(pods.Create(ctx, resource.Ref{Name: "new"}, want, opts))
		check(pods.Update(ctx, existing, opts))
		check(pods.MergePatch(ctx, rig.Web, []byte(`{"image":"v2"}`), opts))
		check(pods.JSONPatch(ctx, rig.Web, []byte(`[{"op":"add","path":"/image","value":"v2"}]`), opts))
		check(pods.Apply(ctx, rig.Web, []byte(`{"image":"v2"}`), resource.ApplyOptions{Manager: "m", Force: true, DryRun: opts.DryRun, Guards: opts.Guards}))
		check(existing, pods.Delete(ctx, rig.Web, resource.DeleteOptions{DryRun: opts.DryRun, Guards: opts.Guards}))
	}
	revision, err := s.Revision(ctx)
	require.NoError(t, err)
	assert.Equal(t, existing.Revision, revision)
}

func TestListsKeepToTheirScopeAndReportBadObjects(t *testing.T) {
	_, s := rig.Start(t)
	for _, key := range []string{"pods/team/a", "pods/team/c", "pods/team/d", "pods/team-a/x", "podtemplates/team/y"} {
		rig.Set(t, s, "/registry/"+key, "{}")
	}
	rig.Set(t, s, "/registry/pods/team/b", `{"replicas":"hunter2"}`)
	pods := rig.Collection[rig.Pod](t, s, "pods")
	all := func(opts resource.ListOptions) (names []string) {
		for object, err := range pods.All(t.Context(), opts) {
			if err != nil {
				require.EqualError(t, err, `cannot decode "/registry/pods/team/b": field "replicas" is not of type int`)
				continue
			}
			names = append(names, object.String())
		}
		return names
	}
	assert.Equal(t, []string{"team/a", "team/c", "team/d"}, all(resource.ListOptions{Namespace: "team", Limit: 1}))
	assert.Equal(t, []string{"team-a/x", "team/a", "team/c", "team/d"}, all(resource.ListOptions{AllNamespaces: true}))
	assert.Empty(t, all(resource.ListOptions{}))

	page, err := pods.List(t.Context(), resource.ListOptions{Namespace: "team", Limit: 3})
	require.ErrorContains(t, err, `cannot decode "/registry/pods/team/b"`)
	assert.Len(t, page.Objects, 2)
	assert.Equal(t, "/registry/pods/team/b", page.Undecodable[0].Key)
	assert.Equal(t, []string{"team/d"}, all(resource.ListOptions{Namespace: "team", Continue: page.Continue}))

	var refs []resource.Ref
	for i := range 200 {
		refs = append(refs, resource.Ref{Namespace: "team", Name: []string{"a", "absent", "b", "c"}[i%4]})
	}
	for i, result := range pods.GetMany(t.Context(), refs) {
		if i%4 == 1 || i%4 == 2 {
			require.ErrorContains(t, result.Err, refs[i].String())
		} else {
			assert.Equal(t, refs[i], result.Object.Ref)
		}
	}
}

func TestTypedWatchAndWait(t *testing.T) {
	_, s := rig.Start(t)
	pods, ctx := rig.Collection[rig.Pod](t, s, "pods"), rig.Within(t, rig.Patience)
	next, stop := iter.Pull2(pods.Watch(ctx, resource.WatchOptions{AfterRevision: 1}))
	defer stop()
	waiting := rig.Background(func() error {
		return rig.Second(pods.WaitFor(ctx, rig.Web, func(o *resource.Object[rig.Pod]) (bool, error) { return o != nil && o.Value.Replicas == 2, nil }))
	})
	const key = "/registry/pods/default/web"
	rig.Set(t, s, "/registry/pods/default-2/web", "{}")
	rig.Set(t, s, key, `{"replicas":1}`)
	rig.Set(t, s, key, `{"replicas":2}`)
	require.NoError(t, rig.Receive(t, waiting))
	rig.Set(t, s, key, "junk")
	rig.Remove(t, s, key)

	var seen []string
	for len(seen) < 4 {
		changes, err, _ := next()
		require.NoError(t, err)
		for _, e := range changes.Events {
			seen = append(seen, fmt.Sprint(e.Type, " ", e.Object.Ref, " ", e.Object.Value.Replicas, " ", e.Err != nil))
		}
	}
	assert.Equal(t, []string{"ADDED default/web 1 false", "MODIFIED default/web 2 false", "MODIFIED default/web 0 true", "DELETED default/web 0 false"}, seen)
}

func TestTypedEventsCarryThePreviousValue(t *testing.T) {
	_, s := rig.Start(t)
	const key = "/registry/pods/default/web"
	rig.Set(t, s, key, `{"replicas":1}`)
	rig.Set(t, s, key, `{"replicas":2}`)
	rig.Remove(t, s, key)
	var seen []string
	for changes, err := range rig.Collection[rig.Pod](t, s, "pods").Watch(rig.Within(t, rig.Patience), resource.WatchOptions{AfterRevision: 1, Previous: true}) {
		require.NoError(t, err)
		for _, e := range changes.Events {
			if seen = append(seen, string(e.Type)); e.Previous != nil {
				seen = append(seen, fmt.Sprint(e.Previous.Value.Replicas, "@", e.Previous.Revision))
			}
		}
		if changes.Revision == 4 {
			break
		}
	}
	assert.Equal(t, []string{"ADDED", "MODIFIED", "1@2", "DELETED", "2@3"}, seen)
}

func TestFilteredListsPageAtOneRevision(t *testing.T) {
	_, s := rig.Start(t)
	pods, ctx := rig.Collection[rig.Pod](t, s, "pods"), t.Context()
	var want []string
	var revision int64
	for i, name := range rig.Numbered("p", 100) {
		created, err := pods.Create(ctx, resource.Ref{Name: name}, rig.Pod{Replicas: i}, rig.Plainly)
		require.NoError(t, err)
		if revision = created.Revision; i%7 == 0 {
			want = append(want, name)
		}
	}
	require.NoError(t, pods.Delete(ctx, resource.Ref{Name: want[0]}, resource.DeleteOptions{}))
	keep := func(o resource.Object[rig.Pod]) bool { return o.Value.Replicas%7 == 0 }
	for _, limit := range []int64{0, 1, 2, 5, 15, 200} {
		var got []string
		for opts := (resource.ListOptions{Limit: limit, Revision: revision}); opts.Revision != 0 || opts.Continue != ""; {
			page, err := pods.ListFunc(ctx, opts, keep)
			require.NoError(t, err)
			assert.True(t, page.Continue == "" || len(page.Objects) == int(limit), "a page is full")
			for _, object := range page.Objects {
				got = append(got, object.Name)
			}
			opts.Revision, opts.Continue = 0, page.Continue
		}
		assert.Equal(t, want, got, limit)
	}

	// A compaction in the middle of a page must not cost what that has found.
	page, err := pods.ListFunc(ctx, resource.ListOptions{Limit: 10}, func(o resource.Object[rig.Pod]) bool {
		if o.Name == want[1] {
			rig.CompactAll(t, s)
		}
		return keep(o)
	})
	require.NoError(t, err)
	require.Len(t, page.Objects, 1)
	var expired *store.ExpiredTokenError
	require.ErrorAs(t, rig.Second(pods.ListFunc(ctx, resource.ListOptions{Limit: 10, Continue: page.Continue}, keep)), &expired)
	page, err = pods.ListFunc(ctx, resource.ListOptions{Limit: 1, Continue: expired.Resume}, keep)
	require.NoError(t, err)
	assert.Equal(t, want[2], page.Objects[0].Name)
}

func TestCollectionsShareATransactionAndKeepLeasesAndOwners(t *testing.T) {
	_, s := rig.Start(t)
	nodes, jobs, ctx := rig.Collection[rig.Pod](t, s, "nodes"), rig.Collection[rig.Pod](t, s, "jobs"), t.Context()
	session, err := s.NewSession(ctx, time.Minute)
	require.NoError(t, err)
	require.NoError(t, rig.Second(nodes.Apply(ctx, rig.Web, []byte(`{"image":"v1"}`), resource.ApplyOptions{Manager: "ci", LeaseID: session.ID()})))
	old, err := jobs.Create(ctx, resource.Ref{Name: "old"}, rig.Pod{}, rig.Plainly)
	require.NoError(t, err)
	bind := func(tx *store.Tx) error {
		node, err := nodes.In(tx).Get(rig.Web)
		for range 2 { // the second is against the first's placeholder
			require.NoError(t, err)
			node.Value.Replicas++
			node, err = nodes.In(tx).Update(node, rig.Plainly)
		}
		require.NoError(t, err)
		require.NoError(t, rig.Second(jobs.In(tx).Create(resource.Ref{Name: "dry"}, rig.Pod{}, resource.WriteOptions{DryRun: true})))
		guards := []txn.Guard{{Key: "/registry/nodes/default/web", ModRevision: node.Revision}}
		if _, err := jobs.In(tx).Create(rig.Web, rig.Pod{}, resource.WriteOptions{Guards: guards}); err != nil {
			return err
		}
		require.NoError(t, jobs.In(tx).Delete(old.Ref, resource.DeleteOptions{Revision: old.Revision}))
		_, found, err := jobs.In(tx).Lookup(old.Ref)
		assert.False(t, found)
		return err
	}
	response, err := rig.Transact(t, s, bind)
	require.NoError(t, err)
	require.ErrorIs(t, rig.Second(rig.Transact(t, s, bind)), resource.ErrAlreadyExists)
	node, err := nodes.Get(ctx, rig.Web)
	require.NoError(t, err)
	assert.Equal(t, rig.Pod{Image: "v1", Replicas: 2}, node.Value)
	assert.Equal(t, []int64{response.Revision, response.Revision}, []int64{node.Revision, rig.Get(t, s, "/registry/jobs/default/web").ModRevision})
	assert.Equal(t, 1, rig.Count(t, s, "/registry/jobs/"))
	require.ErrorIs(t, rig.Second(nodes.Apply(ctx, rig.Web, []byte(`{"image":"v2"}`), resource.ApplyOptions{Manager: "other"})), resource.ErrConflict)

	rig.Concurrently(10, func(int) {
		assert.NoError(t, rig.Second(nodes.Modify(ctx, rig.Web, func(p *rig.Pod) error { p.Replicas++; return nil }, rig.Plainly)))
	})
	// A write that changes only the lease is still a write.
	require.NoError(t, rig.Second(jobs.Modify(ctx, rig.Web, func(*rig.Pod) error { return nil }, resource.WriteOptions{LeaseID: session.ID()})))
	node, err = nodes.Get(ctx, rig.Web)
	require.NoError(t, err)
	assert.Equal(t, 12, node.Value.Replicas)
	require.NoError(t, session.Close(ctx))
	assert.Zero(t, rig.Count(t, s, "/registry/"))
}

func TestDeleteNamespaceKeepsToIt(t *testing.T) {
	_, s := rig.Start(t)
	for _, key := range []string{"pods/team/a", "pods/team/b", "pods/team-a/x", "pods/default/y", "jobs/team/z"} {
		rig.Set(t, s, "/registry/"+key, "{}")
	}
	pods := rig.Collection[rig.Pod](t, s, "pods")
	for _, namespace := range []string{"", "..", "team/a"} {
		require.ErrorIs(t, rig.Second(pods.DeleteNamespace(t.Context(), namespace, store.DeletePrefixOptions{})), store.ErrInvalid)
	}
	response, err := pods.DeleteNamespace(t.Context(), "team", store.DeletePrefixOptions{})
	require.NoError(t, err)
	assert.EqualValues(t, 2, response.Deleted)
	assert.Equal(t, 3, rig.Count(t, s, "/registry/"))
}

// salted is a Transformer that hides the bytes, ties them to their key, and never
// stores the same twice. What another generation stored is stale.
type salted struct{ generation string }

func (s salted) ToStorage(key string, data []byte) ([]byte, error) {
	return fmt.Appendf(nil, "%s %s %s %x", s.generation, rand.Text(), key, data), nil
}

func (s salted) FromStorage(key string, stored []byte) ([]byte, bool, error) {
	fields := strings.Fields(string(stored))
	if len(fields) != 4 || fields[2] != key {
		return nil, false, fmt.Errorf("not mine: %s", stored)
	}
	data, err := hex.DecodeString(fields[3])
	return data, fields[0] != s.generation, err
}

func TestEveryCallGoesThroughTheTransformer(t *testing.T) {
	c, s := rig.Start(t)
	generation := func(name string) *resource.Collection[rig.Pod] {
		pods, err := resource.New(s, resource.Config[rig.Pod]{Root: "/registry", Resource: "pods", Transformer: salted{name}})
		require.NoError(t, err)
		return pods
	}
	pods, ctx := generation("1"), t.Context()
	created, err := pods.Create(ctx, rig.Web, rig.Pod{Image: "hunter2"}, rig.Plainly)
	require.NoError(t, err)
	same, err := pods.Update(ctx, created, rig.Plainly)
	require.NoError(t, err)
	assert.Equal(t, created, same)
	rotated, err := generation("2").Update(ctx, created, rig.Plainly)
	require.NoError(t, err)
	assert.Greater(t, rotated.Revision, created.Revision)

	require.NoError(t, rig.Second(pods.MergePatch(ctx, rig.Web, []byte(`{"secret":"hunter2"}`), rig.Plainly)))
	require.NoError(t, rig.Second(pods.JSONPatch(ctx, rig.Web, []byte(`[{"op":"move","from":"/secret","path":"/other"}]`), rig.Plainly)))
	require.NoError(t, rig.Second(pods.Apply(ctx, rig.Web, []byte(`{"replicas":2}`), resource.ApplyOptions{Manager: "m"})))
	require.NoError(t, rig.Second(pods.Modify(ctx, rig.Web, func(p *rig.Pod) error { p.Replicas++; return nil }, rig.Plainly)))
	page, err := pods.List(ctx, resource.ListOptions{})
	require.NoError(t, err)
	assert.Equal(t, rig.Pod{Image: "hunter2", Replicas: 3}, page.Objects[0].Value)
	assert.NotContains(t, fmt.Sprint(rig.EtcdEvents(t, c, "/registry/")), "hunter2")

	rig.Set(t, s, "/registry/pods/default/web", `{"image":"hunter2"}`)
	var undecodable *resource.DecodeError
	for _, err := range []error{
		rig.Second(pods.Get(ctx, rig.Web)), rig.Second(pods.MergePatch(ctx, rig.Web, []byte(`{}`), rig.Plainly)),
		rig.Second(pods.Apply(ctx, rig.Web, []byte(`{}`), resource.ApplyOptions{Manager: "m"})),
	} {
		require.ErrorAs(t, err, &undecodable)
		require.ErrorContains(t, err, "transformer")
		assert.NotContains(t, err.Error(), "hunter2")
	}
	require.NoError(t, pods.Delete(ctx, rig.Web, resource.DeleteOptions{}))
}

func TestEditsOfStoredJSONLoseNothing(t *testing.T) {
	_, s := rig.Start(t)
	pods, raw, ctx := rig.Collection[rig.Pod](t, s, "pods"), rig.Collection[json.RawMessage](t, s, "pods"), t.Context()
	const numbers = `[9007199254740993,18446744073709551615,0.1234567890123456789,1e+400,{"b":null}]`
	original := json.RawMessage(`{ "z": "<&>", "numbers": ` + numbers + " }\n")
	require.NoError(t, rig.Second(raw.Create(ctx, rig.Web, original, rig.Plainly)))
	got, err := raw.Get(ctx, rig.Web)
	require.NoError(t, err)
	assert.Equal(t, original, got.Value)

	require.NoError(t, rig.Second(pods.MergePatch(ctx, rig.Web, []byte(`{"z":null,"copy":`+numbers+`}`), rig.Plainly)))
	require.NoError(t, rig.Second(pods.JSONPatch(ctx, rig.Web, []byte(`[{"op":"add","path":"/replicas","value":3}]`), rig.Plainly)))
	applied, err := pods.Apply(ctx, rig.Web, []byte(`{"image":"v1"}`), resource.ApplyOptions{Manager: "m"})
	require.NoError(t, err)
	assert.Equal(t, rig.Pod{Image: "v1", Replicas: 3}, applied.Value)
	got, err = raw.Get(ctx, rig.Web)
	require.NoError(t, err)
	assert.Equal(t, 2, strings.Count(string(got.Value), numbers), string(got.Value))
	assert.NotContains(t, string(got.Value), `"z"`)
}

func TestPatchesAreAtomicAndBounded(t *testing.T) {
	c, s := rig.Start(t)
	type list struct{ Items []int }
	lists := []*resource.Collection[list]{rig.Collection[list](t, s, "lists"), rig.Collection[list](t, rig.Open(t, c.Config()), "lists")}
	require.NoError(t, rig.Second(lists[0].Create(t.Context(), rig.Web, list{Items: []int{}}, rig.Plainly)))
	rig.Concurrently(40, func(i int) {
		assert.NoError(t, rig.Second(lists[i%2].JSONPatch(t.Context(), rig.Web, fmt.Appendf(nil, `[{"op":"add","path":"/Items/-","value":%d}]`, i), rig.Plainly)))
	})
	before, err := lists[0].Get(t.Context(), rig.Web)
	require.NoError(t, err)
	assert.Len(t, before.Value.Items, 40)

	operations := func(n int, op string) string { return "[" + strings.Repeat(op+",", n-1) + op + "]" }
	for patch, class := range map[string]error{
		`[{"op":"test","path":"/Items","value":"hunter2"}]`: resource.ErrConflict,
		`[{"op":"jump","path":"/Items","value":"hunter2"}]`: store.ErrInvalid,
		`[{"op":"add","path":"/Items","value":"hunter2"}]`:  store.ErrInvalid,
		`[{"op":"remove","path":"x/Items"}]`:                store.ErrInvalid,
		`[{"op":"replace","path":"","value":null}]`:         store.ErrInvalid,
		`[{"op":"replace","path":"","value":"hunter2"}]`:    store.ErrInvalid,
		`[{"op":"add","path":"","value":"hunter2"}]`:        store.ErrInvalid,
		`hunter2`: store.ErrInvalid,
		operations(1001, `{"op":"add","path":"/n","value":1}`):            store.ErrTooLarge,
		operations(40, `{"op":"copy","from":"/Items","path":"/Items/-"}`): store.ErrTooLarge,
		strings.Repeat("[", 101) + strings.Repeat("]", 101):               store.ErrTooLarge,
		strings.Repeat(" ", 3<<20):                                        store.ErrTooLarge,
	} {
		_, err := lists[0].JSONPatch(t.Context(), rig.Web, []byte(patch), rig.Plainly)
		require.ErrorIs(t, err, class, "%.60s", patch)
		assert.NotRegexp(t, "hunter2|%!", err.Error())
	}
	require.NoError(t, rig.Second(lists[0].JSONPatch(t.Context(), rig.Web, []byte(`[{"op":"replace","path":"","value":{}}]`), resource.WriteOptions{DryRun: true})))
	after, err := lists[0].MergePatch(t.Context(), rig.Web, []byte(`{"absent":null}`), rig.Plainly)
	require.NoError(t, err)
	assert.Equal(t, before, after)
	require.ErrorIs(t, rig.Second(lists[0].MergePatch(t.Context(), resource.Ref{Name: "absent"}, []byte(`{}`), rig.Plainly)), resource.ErrNotFound)
}

// applier checks each object, without its metadata, against what is expected.
type applier struct {
	*testing.T
	objects *resource.Collection[map[string]any]
}

func (a applier) try(manager, configuration string, force bool) (resource.Object[map[string]any], error) {
	return a.objects.Apply(a.Context(), rig.Web, []byte(configuration), resource.ApplyOptions{Manager: manager, Force: force})
}

func (a applier) apply(manager, configuration string, force bool, want string) {
	a.Helper()
	first, err := a.try(manager, configuration, force)
	require.NoError(a, err)
	again, err := a.try(manager, configuration, force)
	require.NoError(a, err)
	assert.Equal(a, first, again, "an apply that changes nothing writes nothing")
	delete(first.Value, "metadata")
	got, _ := json.Marshal(first.Value)
	assert.JSONEq(a, want, string(got))
}

func (a applier) conflicts(manager, configuration, path, owner string) {
	a.Helper()
	_, err := a.try(manager, configuration, false)
	require.ErrorIs(a, err, resource.ErrConflict)
	var conflict *resource.ApplyConflictError
	require.ErrorAs(a, err, &conflict)
	assert.Equal(a, []resource.OwnedField{{Path: path, Manager: owner}}, conflict.Fields)
}

func TestApplyTracksWhoOwnsEachField(t *testing.T) {
	_, s := rig.Start(t)
	a := applier{t, rig.Collection[map[string]any](t, s, "things")}
	a.apply("ci", `{"spec":{"image":"v1","replicas":1,"ratio":0.0000001}}`, false, `{"spec":{"image":"v1","replicas":1,"ratio":1e-7}}`)
	a.apply("tuner", `{"spec":{"ratio":1.0e-7}}`, false, `{"spec":{"image":"v1","replicas":1,"ratio":1e-7}}`)
	a.conflicts("scaler", `{"spec":{"replicas":5}}`, ".spec.replicas", "ci")
	a.apply("scaler", `{"spec":{"replicas":5}}`, true, `{"spec":{"image":"v1","replicas":5,"ratio":1e-7}}`)
	a.apply("tuner", `{}`, false, `{"spec":{"image":"v1","replicas":5,"ratio":1e-7}}`)
	a.apply("ci", `{"k":1}`, false, `{"k":1,"spec":{"replicas":5}}`)
	a.apply("scaler", `{"spec":{}}`, false, `{"k":1,"spec":{}}`)

	// Other writes take over what they change, and keep the rest of the owners.
	require.NoError(t, rig.Second(a.objects.MergePatch(t.Context(), rig.Web, []byte(`{"spec":{"by":"hand"}}`), resource.WriteOptions{Manager: "admin"})))
	a.conflicts("ci", `{"spec":{"by":"robot"}}`, ".spec.by", "admin")
	a.apply("scaler", `{}`, false, `{"k":1,"spec":{"by":"hand"}}`)
	object, err := a.objects.Get(t.Context(), rig.Web)
	require.NoError(t, err)
	delete(object.Value, "metadata")
	object.Value["extra"] = true
	require.NoError(t, rig.Second(a.objects.Update(t.Context(), object, rig.Plainly)))
	a.conflicts("scaler", `{"k":2}`, ".k", "ci")

	rig.Set(t, s, "/registry/things/default/web", `{"old":1}`)
	a.conflicts("ci", `{"old":2}`, ".old", "before-first-apply")
	require.ErrorIs(t, rig.Second(a.try("", `{}`, false)), store.ErrInvalid)
	require.ErrorIs(t, rig.Second(a.try("ci", `[]`, false)), store.ErrInvalid)
}

func TestStoredResourcesOfVersion1Open(t *testing.T) {
	_, s := rig.Start(t)
	a := applier{t, rig.Collection[map[string]any](t, s, "things")}
	a.apply("ci", `{"spec":{"image":"v1"}}`, false, `{"spec":{"image":"v1"}}`)
	assert.JSONEq(t, rig.Fixture(t, "applied-v1.json"), string(rig.Get(t, s, "/registry/things/default/web").Value))
	rig.Set(t, s, "/registry/things/default/web", rig.Fixture(t, "applied-v1.json"))
	a.conflicts("other", `{"spec":{"image":"v2"}}`, ".spec.image", "ci")

	rig.Set(t, s, "/discovery/widgets.example.com", rig.Fixture(t, "descriptor-v1.json"))
	found, err := resource.NewDiscovery(s, "/discovery").Resolve(t.Context(), "wd")
	require.NoError(t, err)
	assert.Equal(t, resource.Descriptor{Group: "example.com", Plural: "widgets", Singular: "widget", Kind: "Widget", ShortNames: []string{"wd"}, Namespaced: true}, found)
}

func TestDiscoveryResolvesAsKubectlDoes(t *testing.T) {
	c, s := rig.Start(t)
	registry := resource.NewDiscovery(s, "/discovery/")
	for _, d := range []resource.Descriptor{
		{Plural: "pods", Singular: "pod", Kind: "Pod", ShortNames: []string{"po"}},
		{Plural: "events", Kind: "Event"},
		{Group: "events.k8s.io", Plural: "events", Kind: "Event"},
		{Group: "example.com", Plural: "peas", Kind: "Legume", ShortNames: []string{"pod", "pods"}},
	} {
		require.NoError(t, registry.Register(t.Context(), d))
	}
	spy, cfg := rig.SpyOn(c.Config())
	discovery := resource.NewDiscovery(rig.Open(t, cfg), "/discovery/")
	rig.Concurrently(30, func(int) { assert.NoError(t, rig.Second(discovery.Resolve(t.Context(), "pods"))) })
	shared := spy.Count("Range")
	assert.Less(t, shared, 4)
	for name, want := range map[string]string{
		"PODS": "pods.", "pod": "pods.", "po": "pods.", "legume": "peas.example.com", "pod.Example.com": "peas.example.com",
		"events.": "events.", "event.events.k8s.io": "events.events.k8s.io",
	} {
		found, err := discovery.Resolve(t.Context(), name)
		require.NoError(t, err)
		assert.Equal(t, want, found.Plural+"."+found.Group, name)
	}
	assert.Equal(t, shared, spy.Count("Range"))

	_, err := discovery.Resolve(t.Context(), "events")
	require.ErrorIs(t, err, resource.ErrAmbiguous)
	require.ErrorContains(t, err, "events.events.k8s.io")
	for _, unknown := range []string{"", "nodes", "pods.apps"} {
		require.ErrorIs(t, rig.Second(discovery.Resolve(t.Context(), unknown)), resource.ErrNotFound)
	}
	require.NoError(t, registry.Register(t.Context(), resource.Descriptor{Plural: "nodes"}))
	require.NoError(t, rig.Second(discovery.Resolve(t.Context(), "nodes")))
	require.ErrorIs(t, registry.Register(context.Background(), resource.Descriptor{Plural: "a.b"}), store.ErrInvalid)
}

func TestTypedListInATransaction(t *testing.T) {
	_, s := rig.Start(t)
	pods := rig.Collection[rig.Pod](t, s, "pods")
	rig.Must(pods.Create(t.Context(), resource.Ref{Namespace: "other", Name: "a"}, rig.Pod{}, rig.Plainly))
	require.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
		rig.Must(pods.In(tx).Create(rig.Web, rig.Pod{Image: "new"}, rig.Plainly))
		assert.Equal(t, "new", rig.Must(pods.In(tx).List(resource.ListOptions{}))[0].Value.Image)
		assert.Len(t, rig.Must(pods.In(tx).List(resource.ListOptions{AllNamespaces: true})), 2)
		for _, opts := range []resource.ListOptions{{Limit: 1}, {Continue: "x"}, {Revision: 1}} {
			require.ErrorIs(t, rig.Second(pods.In(tx).List(opts)), store.ErrInvalid)
		}
		return nil
	})))
}
