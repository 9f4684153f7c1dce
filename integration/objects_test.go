package integration

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// These tests are about patches and Apply on objects as users have them. Those
// that need Kubernetes itself are in integration/controlplane.

const thingKey = "/registry/things/default/web"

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

func applyAs[T any](t *testing.T, c *resource.Collection[T], manager, configuration string) (resource.Object[T], error) {
	return c.Apply(t.Context(), web, []byte(configuration), resource.ApplyOptions{Manager: manager})
}

func TestApplyKeepsWhatKubernetesWrote(t *testing.T) {
	_, s := start(t)
	things := collection[thing](t, s, "things")
	for _, stored := range []string{fromKubernetes, `{"apiVersion":"v1","kind":"Thing","metadata":{"name":"web","namespace":"default","uid":"u"}}`} {
		set(t, s, thingKey, stored)
		require.NoError(t, second(applyAs(t, things, "third", `{"metadata":{"name":"web","labels":{"a":"b"}}}`)))
		got, err := applyAs(t, things, "third", `{}`)
		require.NoError(t, err)
		m := got.Value.Metadata
		assert.Equal(t, []string{"web", "default", "u", ""}, []string{m.Name, m.Namespace, m.UID, m.Labels["a"]})
	}

	set(t, s, thingKey, fromKubernetes)
	for _, step := range [][3]string{{"third", `["c"]`, "a b c"}, {"first", `[]`, "b c"}} {
		got, err := applyAs(t, things, step[0], `{"metadata":{"finalizers":`+step[1]+`}}`)
		require.NoError(t, err)
		assert.Equal(t, strings.Fields(step[2]), got.Value.Metadata.Finalizers)
	}
	set(t, s, thingKey, fromKubernetes)
	require.ErrorIs(t, second(applyAs(t, things, "third", `{"metadata":{"ownerReferences":[{"uid":"p","name":"other"}]}}`)), resource.ErrConflict)
	raw := collection[json.RawMessage](t, s, "things")
	require.ErrorContains(t, second(applyAs(t, raw, "third", `{"metadata":{"finalizers":"c"}}`)), `".metadata.finalizers" has the wrong type`)
	for _, nothing := range []string{`null`, `[]`} {
		got, err := applyAs(t, things, "third", `{"metadata":{"finalizers":`+nothing+`}}`)
		require.NoError(t, err)
		assert.Len(t, got.Value.Metadata.Finalizers, 2)
	}
}

func TestPatchesOfAnObjectOfKubernetes(t *testing.T) {
	_, s := start(t)
	things, ctx := collection[thing](t, s, "things"), t.Context()
	stale := set(t, s, thingKey, fromKubernetes)
	patched, err := things.MergePatch(ctx, web, fmt.Appendf(nil, `{"spec":{"by":"hand"},"metadata":{"resourceVersion":"%d"}}`, stale), plainly)
	require.NoError(t, err)
	assert.Equal(t, "[{first example.com/v1} {second example.com/v1} {unknown example.com/v1}]", fmt.Sprint(patched.Value.Metadata.ManagedFields))
	assert.NotContains(t, string(get(t, s, thingKey).Value), "resourceVersion")
	for patch, class := range map[string]error{
		fmt.Sprintf(`{"metadata":{"resourceVersion":"%d"}}`, stale): resource.ErrConflict,
		`{"metadata":{"name":"other"}}`:                             store.ErrInvalid,
		`{"metadata":{"namespace":"other"}}`:                        store.ErrInvalid,
		`{"metadata":{"uid":"other"}}`:                              store.ErrInvalid,
		`{"metadata":{"managedFields":[{"manager":"m"}]}}`:          store.ErrInvalid,
	} {
		require.ErrorIs(t, second(things.MergePatch(ctx, web, []byte(patch), plainly)), class, patch)
		require.ErrorIs(t, second(applyAs(t, things, "m", patch)), class, patch)
	}

	for left := 2; left >= 0; left-- {
		patch := fmt.Appendf(nil, `[{"op":"test","path":"/metadata/resourceVersion","value":"%d"},{"op":"remove","path":"/metadata/managedFields/0"}]`, patched.Revision)
		patched, err = things.JSONPatch(ctx, web, patch, plainly)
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
	_, s := start(t)
	workloads := collection[workload](t, s, "things")
	const configuration = `{"replicas":0,"containers":[{"name":"app"}]}`
	object, err := applyAs(t, workloads, "ci", configuration)
	require.NoError(t, err)
	same, err := workloads.Update(t.Context(), object, plainly)
	require.NoError(t, err)
	assert.Equal(t, object, same)

	object.Value.Status.Phase = "Running"
	updated, err := workloads.Update(t.Context(), object, plainly)
	require.NoError(t, err)
	again, err := applyAs(t, workloads, "ci", configuration)
	require.NoError(t, err)
	assert.Equal(t, updated, again)
	require.NoError(t, second(applyAs(t, workloads, "other", `{"paused":true,"status":{"reason":"none"}}`)))
	require.ErrorIs(t, second(applyAs(t, workloads, "other", `{"status":{"phase":"Failed"}}`)), resource.ErrConflict)
}

func TestPatchesReachAFieldHoweverItIsSpelt(t *testing.T) {
	type embedded struct{ Image string }
	type spec struct {
		embedded
		Inner []*spec
	}
	_, s := start(t)
	specs, ctx := collection[spec](t, s, "things"), t.Context()
	set(t, s, thingKey, `{"Inner":[{"IMAGE":""}],"undeclared":1}`)
	for i, name := range []string{"image", "Image", "IMAGE", "image"} {
		got, err := specs.MergePatch(ctx, web, fmt.Appendf(nil, `{%q:"m%d"}`, name, i), plainly)
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprint("m", i), got.Value.Image)
		got, err = specs.JSONPatch(ctx, web, fmt.Appendf(nil, `[{"op":"add","path":"/inner/0/%s","value":"j%d"}]`, name, i), plainly)
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprint("j", i), got.Value.Inner[0].Image)
	}
	for _, patch := range []string{`{"image":"a","Image":"b"}`, `{"inner":[{"image":"a","Image":"b"}]}`} {
		require.ErrorContains(t, second(specs.MergePatch(ctx, web, []byte(patch), plainly)), `both "Image" and "image"`)
	}
	require.NoError(t, second(specs.MergePatch(ctx, web, []byte(`{"Image":null,"inner":null}`), plainly)))
	assert.JSONEq(t, `{"undeclared":1}`, string(get(t, s, thingKey).Value))
}

func TestMetadataOfStringsCanBeApplied(t *testing.T) {
	type tagged struct {
		Metadata map[string]string `json:"metadata"`
	}
	_, s := start(t)
	things := collection[tagged](t, s, "things")
	object, err := applyAs(t, things, "ci", `{"metadata":{"name":"a"}}`)
	require.NoError(t, err)
	object.Value.Metadata["b"] = "c"
	require.NoError(t, second(things.Update(t.Context(), object, plainly)))
	object, err = things.Get(t.Context(), web)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"name": "a", "b": "c"}, object.Value.Metadata)
	require.ErrorIs(t, second(applyAs(t, things, "other", `{"metadata":{"name":"z"}}`)), resource.ErrConflict)
}

// wrapping is a codec that stores a pod in an envelope, or with a field of its own.
type wrapping struct{ sealed bool }

func (w wrapping) Encode(p pod) ([]byte, error) {
	data, err := json.Marshal(p)
	if w.sealed {
		return fmt.Appendf(nil, `{"kid":1,"data":"%x"}`, data), err
	}
	return json.Marshal(struct {
		pod
		Format int
	}{p, 1})
}

func (w wrapping) Decode(data []byte) (p pod, err error) {
	if envelope := (struct{ Data string }{}); w.sealed {
		if err = json.Unmarshal(data, &envelope); err == nil {
			data, err = hex.DecodeString(envelope.Data)
		}
	}
	if err == nil {
		err = json.Unmarshal(data, &p)
	}
	return p, err
}

func TestAPatchDoesNotGoPastAnEncryptingCodec(t *testing.T) {
	_, s := start(t)
	for _, sealed := range []bool{true, false} {
		pods, err := resource.New(s, resource.Config[pod]{Resource: fmt.Sprint(sealed), Codec: wrapping{sealed}})
		require.NoError(t, err)
		created, err := pods.Create(t.Context(), web, pod{Image: "old"}, plainly)
		require.NoError(t, err)
		for _, err := range []error{
			second(pods.MergePatch(t.Context(), web, []byte(`{"image":"hunter2"}`), plainly)),
			second(pods.JSONPatch(t.Context(), web, []byte(`[{"op":"add","path":"/image","value":"hunter2"}]`), plainly)),
			second(pods.MergePatch(t.Context(), web, []byte(`{"image":null}`), plainly)),
			second(applyAs(t, pods, "m", `{"image":"hunter2"}`)),
		} {
			if sealed {
				require.ErrorContains(t, err, `does not store "image"`)
			} else {
				require.NoError(t, err)
			}
		}
		now, err := pods.Get(t.Context(), web)
		require.NoError(t, err)
		assert.Equal(t, sealed, now == created)
	}
}

// It counts this process's allocations, so it runs beside no other test.
func TestSmallPatchesCostLittle(t *testing.T) {
	slow(t)
	s := open(t, etcdtest.New(t).Config())
	raw := collection[json.RawMessage](t, s, "things")
	wide := make([]string, 90_000)
	for i := range wide {
		wide[i] = fmt.Sprintf(`"%d":0`, i)
	}
	for stored, write := range map[string]func() error{
		strings.Repeat(`{"a":`, 9000) + `"` + strings.Repeat("x", 1<<20) + `"` + strings.Repeat("}", 9000): func() error {
			return second(raw.JSONPatch(t.Context(), web, []byte(`[{"op":"add","path":"`+strings.Repeat("/a", 90)+`/b","value":1}]`), plainly))
		},
		`{"a":[0` + strings.Repeat(",0", 600_000) + `]}`: func() error {
			const insert = `{"op":"add","path":"/a/0","value":1}`
			return second(raw.JSONPatch(t.Context(), web, []byte("["+strings.Repeat(insert+",", 999)+insert+"]"), plainly))
		},
		"{" + strings.Join(wide, ",") + "}": func() error { return second(applyAs(t, raw, "m", `{"a":1}`)) },
	} {
		set(t, s, thingKey, stored)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		require.ErrorIs(t, write(), store.ErrTooLarge)
		runtime.ReadMemStats(&after)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(256<<20))
	}
}

// cancelling is a Transformer that ends a context once the object has been read.
type cancelling context.CancelFunc

func (c cancelling) ToStorage(_ string, data []byte) ([]byte, error) { return data, nil }

func (c cancelling) FromStorage(_ string, stored []byte) ([]byte, bool, error) {
	c()
	return stored, false, nil
}

func TestPatchesStopWithTheirContext(t *testing.T) {
	_, s := start(t)
	set(t, s, thingKey, `{"image":"v1"}`)
	dry := resource.WriteOptions{DryRun: true} // so that no write can notice in their place
	for _, write := range []func(context.Context, *resource.Collection[pod]) error{
		func(ctx context.Context, c *resource.Collection[pod]) error {
			return second(c.MergePatch(ctx, web, []byte(`{"a":1}`), dry))
		},
		func(ctx context.Context, c *resource.Collection[pod]) error {
			return second(c.JSONPatch(ctx, web, []byte(`[{"op":"test","path":"/image","value":"v1"}]`), dry))
		},
		func(ctx context.Context, c *resource.Collection[pod]) error {
			return second(c.Apply(ctx, web, []byte(`{"a":1}`), resource.ApplyOptions{Manager: "m", DryRun: true}))
		},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		c, err := resource.New(s, resource.Config[pod]{Root: "/registry", Resource: "things", Transformer: cancelling(cancel)})
		require.NoError(t, err)
		require.ErrorIs(t, write(ctx, c), context.Canceled)
	}
}
