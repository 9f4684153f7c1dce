package resources

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// These tests are about who owns which field. Those that need Kubernetes itself
// are in integration/controlplane.

// fromKubernetes has a finalizer by each of two managers, and a reference that is one field.
const fromKubernetes = `{"apiVersion":"example.com/v1","kind":"Thing","spec":{"size":1},"metadata":{
	"name":"web","namespace":"default","uid":"u","finalizers":["a","b"],"ownerReferences":[{"uid":"p","name":"parent"}],"managedFields":[
	{"manager":"first","operation":"Apply","apiVersion":"example.com/v1","time":"2026-01-01T00:00:00Z","fieldsType":"FieldsV1",
		"fieldsV1":{"f:metadata":{"f:finalizers":{"v:\"a\"":{}},"f:ownerReferences":{"k:{\"uid\":\"p\"}":{}}},"f:spec":{"f:size":{}}}},
	{"manager":"second","operation":"Update","apiVersion":"example.com/v1","fieldsType":"FieldsV1",
		"fieldsV1":{"f:metadata":{"f:finalizers":{"v:\"b\"":{}}}}}]}}`

type thing struct {
	APIVersion string `json:"apiVersion"`
	Metadata   struct {
		Name, Namespace, UID string
		Finalizers           []string
		Labels               map[string]string
		ManagedFields        []struct{ Manager, APIVersion string }
	}
}

func TestApplyKeepsWhatKubernetesWrote(t *testing.T) {
	_, s := rig.Start(t)
	things := rig.Collection[thing](t, s, "things")
	for _, stored := range []string{fromKubernetes, `{"apiVersion":"v1","kind":"Thing","metadata":{"name":"web","namespace":"default","uid":"u"}}`} {
		rig.Set(t, s, thingKey, stored)
		require.NoError(t, rig.Second(applyAs(t, things, "third", `{"metadata":{"name":"web","labels":{"a":"b"}}}`)))
		got, err := applyAs(t, things, "third", `{}`)
		require.NoError(t, err)
		m := got.Value.Metadata
		assert.Equal(t, []string{"web", "default", "u", ""}, []string{m.Name, m.Namespace, m.UID, m.Labels["a"]})
	}

	rig.Set(t, s, thingKey, fromKubernetes)
	for _, step := range [][3]string{{"third", `["c"]`, "a b c"}, {"first", `[]`, "b c"}} {
		got, err := applyAs(t, things, step[0], `{"metadata":{"finalizers":`+step[1]+`}}`)
		require.NoError(t, err)
		assert.Equal(t, strings.Fields(step[2]), got.Value.Metadata.Finalizers)
	}
	rig.Set(t, s, thingKey, fromKubernetes)
	require.ErrorIs(t, rig.Second(applyAs(t, things, "third", `{"metadata":{"ownerReferences":[{"uid":"p","name":"other"}]}}`)), resource.ErrConflict)
	raw := rig.Collection[json.RawMessage](t, s, "things")
	require.ErrorContains(t, rig.Second(applyAs(t, raw, "third", `{"metadata":{"finalizers":"c"}}`)), `".metadata.finalizers" has the wrong type`)
	for _, nothing := range []string{`null`, `[]`} {
		got, err := applyAs(t, things, "third", `{"metadata":{"finalizers":`+nothing+`}}`)
		require.NoError(t, err)
		assert.Len(t, got.Value.Metadata.Finalizers, 2)
	}
}

func TestPatchesOfAnObjectOfKubernetes(t *testing.T) {
	_, s := rig.Start(t)
	things, ctx := rig.Collection[thing](t, s, "things"), t.Context()
	stale := rig.Set(t, s, thingKey, fromKubernetes)
	patched, err := things.MergePatch(ctx, rig.Web, fmt.Appendf(nil, `{"spec":{"by":"hand"},"metadata":{"resourceVersion":"%d"}}`, stale), rig.Plainly)
	require.NoError(t, err)
	assert.Equal(t, "[{first example.com/v1} {second example.com/v1} {unknown example.com/v1}]", fmt.Sprint(patched.Value.Metadata.ManagedFields))
	assert.NotContains(t, string(rig.Get(t, s, thingKey).Value), "resourceVersion")
	for patch, class := range map[string]error{
		fmt.Sprintf(`{"metadata":{"resourceVersion":"%d"}}`, stale): resource.ErrConflict,
		`{"metadata":{"name":"other"}}`:                             store.ErrInvalid,
		`{"metadata":{"namespace":"other"}}`:                        store.ErrInvalid,
		`{"metadata":{"uid":"other"}}`:                              store.ErrInvalid,
		`{"metadata":{"managedFields":[{"manager":"m"}]}}`:          store.ErrInvalid,
	} {
		require.ErrorIs(t, rig.Second(things.MergePatch(ctx, rig.Web, []byte(patch), rig.Plainly)), class, patch)
		require.ErrorIs(t, rig.Second(applyAs(t, things, "m", patch)), class, patch)
	}

	for left := 2; left >= 0; left-- {
		patch := fmt.Appendf(nil, `[{"op":"test","path":"/metadata/resourceVersion","value":"%d"},{"op":"remove","path":"/metadata/managedFields/0"}]`, patched.Revision)
		patched, err = things.JSONPatch(ctx, rig.Web, patch, rig.Plainly)
		require.NoError(t, err)
		assert.Len(t, patched.Value.Metadata.ManagedFields, left)
	}
}

func TestAnUpdateOwnsOnlyWhatItChanged(t *testing.T) {
	type container struct {
		Name      string
		Resources struct{ CPU int }
	}
	type workload struct {
		Replicas   int `json:",omitempty"`
		Paused     bool
		Containers []container
		Status     struct{ Phase, Reason string }
	}
	_, s := rig.Start(t)
	workloads := rig.Collection[workload](t, s, "things")
	const configuration = `{"replicas":0,"containers":[{"name":"app"}]}`
	object, err := applyAs(t, workloads, "ci", configuration)
	require.NoError(t, err)
	same, err := workloads.Update(t.Context(), object, rig.Plainly)
	require.NoError(t, err)
	assert.Equal(t, object, same)

	object.Value.Status.Phase = "Running"
	updated, err := workloads.Update(t.Context(), object, rig.Plainly)
	require.NoError(t, err)
	again, err := applyAs(t, workloads, "ci", configuration)
	require.NoError(t, err)
	assert.Equal(t, updated, again)
	require.NoError(t, rig.Second(applyAs(t, workloads, "other", `{"paused":true,"status":{"reason":"none"}}`)))
	require.ErrorIs(t, rig.Second(applyAs(t, workloads, "other", `{"status":{"phase":"Failed"}}`)), resource.ErrConflict)
}

// ownedBy returns an object whose spec one manager has applied, with a schema.
func ownedBy(spec, fields string) string {
	return `{"apiVersion":"v1","kind":"Thing","spec":` + spec + `,"metadata":{"name":"web","creationTimestamp":"2026-01-01T00:00:00Z","managedFields":[
		{"manager":"first","operation":"Apply","apiVersion":"v1","fieldsType":"FieldsV1","fieldsV1":{"f:spec":` + fields + `}}]}}`
}

func TestApplyWithoutASchemaOverrunsNobody(t *testing.T) {
	_, s := rig.Start(t)
	raw := rig.Collection[json.RawMessage](t, s, "things")
	const ports = `{"f:ports":{"k:{\"port\":80,\"protocol\":\"TCP\"}":{".":{},"f:port":{},"f:target":{}}}}`
	for _, protocols := range [][2]string{{``, ``}, {`,"protocol":"TCP"`, ``}, {``, `,"protocol":"TCP"`}} {
		rig.Set(t, s, thingKey, ownedBy(`{"ports":[{"port":80,"target":1`+protocols[0]+`}]}`, ports))
		require.ErrorContains(t, rig.Second(applyAs(t, raw, "second", `{"spec":{"ports":[{"port":80,"target":2`+protocols[1]+`}]}}`)), "Config.Schema")
		require.NoError(t, rig.Second(applyAs(t, raw, "second", `{"spec":{"other":1}}`)))
	}
	for _, spec := range []string{`[]`, `1`} {
		rig.Set(t, s, thingKey, ownedBy(`{"size":1}`, `{"f:size":{}}`))
		require.ErrorContains(t, rig.Second(applyAs(t, raw, "second", `{"spec":`+spec+`}`)), `".spec.size" is owned by "first"`)
		require.NoError(t, rig.Second(raw.Apply(t.Context(), rig.Web, []byte(`{"spec":`+spec+`}`), resource.ApplyOptions{Manager: "second", Force: true})))
	}
}

func TestApplyErasesNoIdentity(t *testing.T) {
	_, s := rig.Start(t)
	raw := rig.Collection[json.RawMessage](t, s, "things")
	stored := rig.Set(t, s, thingKey, ownedBy(`{"size":1}`, `{"f:size":{}}`))
	got, err := applyAs(t, raw, "second", `{"kind":"","apiVersion":null,"metadata":{"name":"","creationTimestamp":null}}`)
	require.NoError(t, err)
	assert.Equal(t, stored, got.Revision)
	require.ErrorContains(t, rig.Second(applyAs(t, raw, "second", `{"kind":"Other"}`)), "kind cannot")
}

func TestAPatchSeesTheStoredMetadataAndCanClearItsOwners(t *testing.T) {
	_, s := rig.Start(t)
	raw := rig.Collection[json.RawMessage](t, s, "things")
	rig.Set(t, s, thingKey, fromKubernetes)
	require.NoError(t, rig.Second(raw.JSONPatch(t.Context(), rig.Web, []byte(`[{"op":"test","path":"","value":`+fromKubernetes+`}]`), rig.Plainly)))
	got, err := raw.JSONPatch(t.Context(), rig.Web, []byte(`[{"op":"remove","path":"/metadata/managedFields"}]`), rig.Plainly)
	require.NoError(t, err)
	assert.NotContains(t, string(got.Value), "managedFields")
	rig.Set(t, s, thingKey, `{"apiVersion":"v1","kind":"Thing","metadata":{"resourceVersion":"1"}}`)
	stale := `[{"op":"replace","path":"/metadata","value":{"resourceVersion":"1","labels":{}}}]`
	require.ErrorIs(t, rig.Second(raw.JSONPatch(t.Context(), rig.Web, []byte(stale), rig.Plainly)), resource.ErrConflict)
	rig.Set(t, s, thingKey, fromKubernetes)
	got, err = raw.MergePatch(t.Context(), rig.Web, []byte(`{"metadata":{"managedFields":null}}`), rig.Plainly)
	require.NoError(t, err)
	assert.NotContains(t, string(got.Value), "managedFields")
}

func TestAnUpdateFollowsItemsThatMoveAndChange(t *testing.T) {
	type item struct {
		Name, Image string
		Port        int
	}
	_, s := rig.Start(t)
	lists := rig.Collection[struct{ Items []item }](t, s, "things")
	object, err := applyAs(t, lists, "ci", `{"items":[{"name":"a"},{"name":"b","port":0},{"name":"c"}]}`)
	require.NoError(t, err)
	object.Value.Items[1].Image = "new"
	object.Value.Items = slices.Delete(object.Value.Items, 0, 1)
	require.NoError(t, rig.Second(lists.Update(t.Context(), object, rig.Plainly)))
	assert.Contains(t, string(rig.Get(t, s, thingKey).Value), `[{"Image":"new","name":"b","port":0},{"name":"c"}]`)
}

func TestASchemaTakesAnyNumberAndLetsAMisfitBeMended(t *testing.T) {
	parser, err := typed.NewParser(`{types: [{name: t, map: {fields: [
		{name: ratio, type: {scalar: numeric}},
		{name: samples, type: {list: {elementType: {scalar: numeric}, elementRelationship: atomic}}}]}}]}`)
	require.NoError(t, err)
	_, s := rig.Start(t)
	require.NoError(t, rig.Second(applyAs(t, rig.Collection[json.RawMessage](t, s, "things"), "ci", `{"ratio":1,"stray":1}`)))
	strict, err := resource.New(s, resource.Config[json.RawMessage]{Root: "/registry", Resource: "things", Schema: new(parser.Type("t"))})
	require.NoError(t, err)
	configuration := `{"ratio":0.30000000000000004,"samples":[0` + strings.Repeat(",0", 30_000) + `]}`
	require.ErrorContains(t, rig.Second(applyAs(t, strict, "ci", configuration)), `".stray" is not in the schema`)
	require.NoError(t, rig.Second(strict.MergePatch(t.Context(), rig.Web, []byte(`{"stray":null}`), rig.Plainly)))
	got, err := applyAs(t, strict, "ci", configuration)
	require.NoError(t, err)
	assert.Contains(t, string(got.Value), `"ratio":0.30000000000000004`)
}

func TestAConflictIsOfBoundedSize(t *testing.T) {
	_, s := rig.Start(t)
	raw := rig.Collection[json.RawMessage](t, s, "things")
	configuration := `{"` + strings.Repeat("k", 50_000) + `":{"` + strings.Join(rig.Numbered("f", 200), `":VALUE,"`) + `":VALUE}}`
	require.NoError(t, rig.Second(applyAs(t, raw, "first", strings.ReplaceAll(configuration, "VALUE", "1"))))
	var conflict *resource.ApplyConflictError
	require.ErrorAs(t, rig.Second(applyAs(t, raw, "second", strings.ReplaceAll(configuration, "VALUE", "2"))), &conflict)
	assert.Less(t, len(conflict.Fields), 50)
	assert.Less(t, len(conflict.Error()), 4000)
}
