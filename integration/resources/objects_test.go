package resources

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// These tests are about what a type sees of a patch or an Apply, and what those cost.

const thingKey = "/registry/things/default/web"

func applyAs[T any](t *testing.T, c *resource.Collection[T], manager, configuration string) (resource.Object[T], error) {
	return c.Apply(t.Context(), rig.Web, []byte(configuration), resource.ApplyOptions{Manager: manager})
}

func TestPatchesReachAFieldHoweverItIsSpelt(t *testing.T) {
	type embedded struct{ Image string }
	type spec struct {
		embedded
		Inner []*spec
	}
	_, s := rig.Start(t)
	specs, ctx := rig.Collection[spec](t, s, "things"), t.Context()
	rig.Set(t, s, thingKey, `{"Inner":[{"IMAGE":""}],"undeclared":1}`)
	for i, name := range []string{"image", "Image", "IMAGE", "image"} {
		got, err := specs.MergePatch(ctx, rig.Web, fmt.Appendf(nil, `{%q:"m%d"}`, name, i), rig.Plainly)
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprint("m", i), got.Value.Image)
		got, err = specs.JSONPatch(ctx, rig.Web, fmt.Appendf(nil, `[{"op":"add","path":"/inner/0/%s","value":"j%d"}]`, name, i), rig.Plainly)
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprint("j", i), got.Value.Inner[0].Image)
	}
	for _, patch := range []string{`{"image":"a","Image":"b"}`, `{"inner":[{"image":"a","Image":"b"}]}`} {
		require.ErrorContains(t, rig.Second(specs.MergePatch(ctx, rig.Web, []byte(patch), rig.Plainly)), `both "Image" and "image"`)
	}
	require.NoError(t, rig.Second(specs.MergePatch(ctx, rig.Web, []byte(`{"Image":null,"inner":null}`), rig.Plainly)))
	assert.JSONEq(t, `{"undeclared":1}`, string(rig.Get(t, s, thingKey).Value))
}

func TestAFieldThatIsStoredTwiceKeepsTheValueThatWasRead(t *testing.T) {
	type spec struct{ Image, Note string }
	_, s := rig.Start(t)
	specs := rig.Collection[spec](t, s, "things")
	for _, stored := range []string{`{"Image":"v1","image":"v2"}`, `{"image":"v1","Image":"v2"}`} {
		for patch, want := range map[string]spec{`{"note":"n"}`: {"v2", "n"}, `{"Image":"v3"}`: {"v3", ""}, `{"image":"v1"}`: {"v1", ""}} {
			rig.Set(t, s, thingKey, stored)
			got, err := specs.MergePatch(t.Context(), rig.Web, []byte(patch), rig.Plainly)
			require.NoError(t, err)
			assert.Equal(t, want, got.Value)
		}
	}
}

// defaulted has the usual pair of methods, which add to what encoding/json does.
type defaulted struct {
	Image  string   `json:",omitempty"`
	Amount *big.Int `json:",omitempty"`
}

type plainDefaulted defaulted

func (d defaulted) MarshalJSON() ([]byte, error) {
	return json.Marshal(struct {
		plainDefaulted
		Type string
	}{plainDefaulted(d), "job"})
}

func (d *defaulted) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, (*plainDefaulted)(d))
}

func TestATypeWithItsOwnJSONMethodsIsPatchedAsAnyOther(t *testing.T) {
	_, s := rig.Start(t)
	things := rig.Collection[defaulted](t, s, "things")
	rig.Set(t, s, thingKey, `{"Image":"v1","Amount":1000000000000000000000}`)
	for _, step := range [][2]string{
		{`{"image":"v2"}`, "v2"}, {`{"Image":"v3","amount":null}`, "v3"}, {`{"image":""}`, ""}, {`{"undeclared":1,"amount":null}`, ""},
	} {
		got, err := things.MergePatch(t.Context(), rig.Web, []byte(step[0]), rig.Plainly)
		require.NoError(t, err)
		assert.Equal(t, step[1], got.Value.Image)
	}
}

func TestAnUntaggedMetadataFieldLivesBesideTheOwners(t *testing.T) {
	type untagged struct{ Metadata json.RawMessage }
	_, s := rig.Start(t)
	things := rig.Collection[untagged](t, s, "things")
	rig.Set(t, s, thingKey, `{"Metadata":{"a":1}}`)
	require.NoError(t, rig.Second(applyAs(t, things, "ci", `{"other":1}`)))
	object, err := things.MergePatch(t.Context(), rig.Web, []byte(`{"metadata":{"a":2}}`), rig.Plainly)
	require.NoError(t, err)
	assert.JSONEq(t, `{"a":2}`, string(object.Value.Metadata))
	object.Value.Metadata = []byte(`{"a":2,"b":3}`)
	require.NoError(t, rig.Second(things.Update(t.Context(), object, rig.Plainly)))
	assert.Contains(t, string(rig.Get(t, s, thingKey).Value), `"Metadata":{"a":2,"b":3}`)
}

func TestMetadataOfStringsCanBeApplied(t *testing.T) {
	type tagged struct {
		Metadata map[string]string `json:"metadata"`
	}
	_, s := rig.Start(t)
	things := rig.Collection[tagged](t, s, "things")
	object, err := applyAs(t, things, "ci", `{"metadata":{"name":"a"}}`)
	require.NoError(t, err)
	object.Value.Metadata["b"] = "c"
	require.NoError(t, rig.Second(things.Update(t.Context(), object, rig.Plainly)))
	object, err = things.Get(t.Context(), rig.Web)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"name": "a", "b": "c"}, object.Value.Metadata)
	require.ErrorIs(t, rig.Second(applyAs(t, things, "other", `{"metadata":{"name":"z"}}`)), resource.ErrConflict)
}

// wrapping is a codec that stores a pod in an envelope, or with a field of its own.
type wrapping struct{ sealed bool }

func (w wrapping) Encode(p rig.Pod) ([]byte, error) {
	data, err := json.Marshal(p)
	if w.sealed {
		return fmt.Appendf(nil, `{"kid":1,"data":"%x"}`, data), err
	}
	return json.Marshal(struct {
		rig.Pod
		Format int
	}{p, 1})
}

func (w wrapping) Decode(data []byte) (p rig.Pod, err error) {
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

// sealedPod needs no codec to be stored in an envelope.
type sealedPod rig.Pod

func (p sealedPod) MarshalJSON() ([]byte, error) { return wrapping{true}.Encode(rig.Pod(p)) }

func (p *sealedPod) UnmarshalJSON(data []byte) error {
	opened, err := wrapping{true}.Decode(data)
	*p = sealedPod(opened)
	return err
}

// changeImage creates an object, and then changes its image in each way.
func changeImage[T any](t *testing.T, s *store.Store, cfg resource.Config[T], value T) []error {
	pods, err := resource.New(s, cfg)
	require.NoError(t, err)
	require.NoError(t, rig.Second(pods.Create(t.Context(), rig.Web, value, rig.Plainly)))
	return []error{
		rig.Second(pods.MergePatch(t.Context(), rig.Web, []byte(`{"image":"hunter2"}`), rig.Plainly)),
		rig.Second(pods.MergePatch(t.Context(), rig.Web, []byte(`{"image":""}`), rig.Plainly)),
		rig.Second(pods.JSONPatch(t.Context(), rig.Web, []byte(`[{"op":"add","path":"/image","value":"hunter2"}]`), rig.Plainly)),
		rig.Second(pods.MergePatch(t.Context(), rig.Web, []byte(`{"image":null}`), rig.Plainly)),
		rig.Second(applyAs(t, pods, "m", `{"image":"hunter2"}`)),
	}
}

func TestAPatchDoesNotGoPastAnEncryptingCodec(t *testing.T) {
	_, s := rig.Start(t)
	old := rig.Pod{Image: "old"}
	require.NoError(t, errors.Join(changeImage(t, s, resource.Config[rig.Pod]{Resource: "open", Codec: wrapping{}}, old)...))
	for _, err := range slices.Concat(
		changeImage(t, s, resource.Config[rig.Pod]{Resource: "codec", Codec: wrapping{true}}, old),
		changeImage(t, s, resource.Config[sealedPod]{Resource: "type"}, sealedPod(old)),
	) {
		require.ErrorContains(t, err, `does not store "image"`)
	}
	assert.Equal(t, []int64{1, 1}, []int64{rig.Get(t, s, "/codec/default/web").Version, rig.Get(t, s, "/type/default/web").Version})
}

// It counts this process's allocations, so it runs beside no other test.
func TestSmallPatchesCostLittle(t *testing.T) {
	rig.Slow(t)
	s := rig.Open(t, etcdtest.New(t).Config())
	raw := rig.Collection[json.RawMessage](t, s, "things")
	wide := make([]string, 90_000)
	for i := range wide {
		wide[i] = fmt.Sprintf(`"%d":0`, i)
	}
	for stored, write := range map[string]func() error{
		strings.Repeat(`{"a":`, 9000) + `"` + strings.Repeat("x", 1<<20) + `"` + strings.Repeat("}", 9000): func() error {
			return rig.Second(raw.JSONPatch(t.Context(), rig.Web, []byte(`[{"op":"add","path":"`+strings.Repeat("/a", 90)+`/b","value":1}]`), rig.Plainly))
		},
		`{"a":[0` + strings.Repeat(",0", 600_000) + `]}`: func() error {
			const insert = `{"op":"add","path":"/a/0","value":1}`
			return rig.Second(raw.JSONPatch(t.Context(), rig.Web, []byte("["+strings.Repeat(insert+",", 999)+insert+"]"), rig.Plainly))
		},
		"{" + strings.Join(wide, ",") + "}": func() error { return rig.Second(applyAs(t, raw, "m", `{"a":1}`)) },
	} {
		rig.Set(t, s, thingKey, stored)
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
	_, s := rig.Start(t)
	rig.Set(t, s, thingKey, `{"image":"v1"}`)
	dry := resource.WriteOptions{DryRun: true} // so that no write can notice in their place
	for _, write := range []func(context.Context, *resource.Collection[rig.Pod]) error{
		func(ctx context.Context, c *resource.Collection[rig.Pod]) error {
			return rig.Second(c.MergePatch(ctx, rig.Web, []byte(`{"a":1}`), dry))
		},
		func(ctx context.Context, c *resource.Collection[rig.Pod]) error {
			return rig.Second(c.JSONPatch(ctx, rig.Web, []byte(`[{"op":"test","path":"/image","value":"v1"}]`), dry))
		},
		func(ctx context.Context, c *resource.Collection[rig.Pod]) error {
			return rig.Second(c.Apply(ctx, rig.Web, []byte(`{"a":1}`), resource.ApplyOptions{Manager: "m", DryRun: true}))
		},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		c, err := resource.New(s, resource.Config[rig.Pod]{Root: "/registry", Resource: "things", Transformer: cancelling(cancel)})
		require.NoError(t, err)
		require.ErrorIs(t, write(ctx, c), context.Canceled)
	}
}
