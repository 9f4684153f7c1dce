package integration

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
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// These tests are about what a type sees of a patch or an Apply, and what those cost.

const thingKey = "/registry/things/default/web"

func applyAs[T any](t *testing.T, c *resource.Collection[T], manager, configuration string) (resource.Object[T], error) {
	return c.Apply(t.Context(), web, []byte(configuration), resource.ApplyOptions{Manager: manager})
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

func TestAFieldThatIsStoredTwiceKeepsTheValueThatWasRead(t *testing.T) {
	type spec struct{ Image, Note string }
	_, s := start(t)
	specs := collection[spec](t, s, "things")
	for _, stored := range []string{`{"Image":"v1","image":"v2"}`, `{"image":"v1","Image":"v2"}`} {
		for patch, want := range map[string]spec{`{"note":"n"}`: {"v2", "n"}, `{"Image":"v3"}`: {"v3", ""}, `{"image":"v1"}`: {"v1", ""}} {
			set(t, s, thingKey, stored)
			got, err := specs.MergePatch(t.Context(), web, []byte(patch), plainly)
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
	_, s := start(t)
	things := collection[defaulted](t, s, "things")
	set(t, s, thingKey, `{"Image":"v1","Amount":1000000000000000000000}`)
	for _, step := range [][2]string{
		{`{"image":"v2"}`, "v2"}, {`{"Image":"v3","amount":null}`, "v3"}, {`{"image":""}`, ""}, {`{"undeclared":1,"amount":null}`, ""},
	} {
		got, err := things.MergePatch(t.Context(), web, []byte(step[0]), plainly)
		require.NoError(t, err)
		assert.Equal(t, step[1], got.Value.Image)
	}
}

func TestAnUntaggedMetadataFieldLivesBesideTheOwners(t *testing.T) {
	type untagged struct{ Metadata json.RawMessage }
	_, s := start(t)
	things := collection[untagged](t, s, "things")
	set(t, s, thingKey, `{"Metadata":{"a":1}}`)
	require.NoError(t, second(applyAs(t, things, "ci", `{"other":1}`)))
	object, err := things.MergePatch(t.Context(), web, []byte(`{"metadata":{"a":2}}`), plainly)
	require.NoError(t, err)
	assert.JSONEq(t, `{"a":2}`, string(object.Value.Metadata))
	object.Value.Metadata = []byte(`{"a":2,"b":3}`)
	require.NoError(t, second(things.Update(t.Context(), object, plainly)))
	assert.Contains(t, string(get(t, s, thingKey).Value), `"Metadata":{"a":2,"b":3}`)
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

// sealedPod needs no codec to be stored in an envelope.
type sealedPod pod

func (p sealedPod) MarshalJSON() ([]byte, error) { return wrapping{true}.Encode(pod(p)) }

func (p *sealedPod) UnmarshalJSON(data []byte) error {
	opened, err := wrapping{true}.Decode(data)
	*p = sealedPod(opened)
	return err
}

// changeImage creates an object, and then changes its image in each way.
func changeImage[T any](t *testing.T, s *store.Store, cfg resource.Config[T], value T) []error {
	pods, err := resource.New(s, cfg)
	require.NoError(t, err)
	require.NoError(t, second(pods.Create(t.Context(), web, value, plainly)))
	return []error{
		second(pods.MergePatch(t.Context(), web, []byte(`{"image":"hunter2"}`), plainly)),
		second(pods.MergePatch(t.Context(), web, []byte(`{"image":""}`), plainly)),
		second(pods.JSONPatch(t.Context(), web, []byte(`[{"op":"add","path":"/image","value":"hunter2"}]`), plainly)),
		second(pods.MergePatch(t.Context(), web, []byte(`{"image":null}`), plainly)),
		second(applyAs(t, pods, "m", `{"image":"hunter2"}`)),
	}
}

func TestAPatchDoesNotGoPastAnEncryptingCodec(t *testing.T) {
	_, s := start(t)
	old := pod{Image: "old"}
	require.NoError(t, errors.Join(changeImage(t, s, resource.Config[pod]{Resource: "open", Codec: wrapping{}}, old)...))
	for _, err := range slices.Concat(
		changeImage(t, s, resource.Config[pod]{Resource: "codec", Codec: wrapping{true}}, old),
		changeImage(t, s, resource.Config[sealedPod]{Resource: "type"}, sealedPod(old)),
	) {
		require.ErrorContains(t, err, `does not store "image"`)
	}
	assert.Equal(t, []int64{1, 1}, []int64{get(t, s, "/codec/default/web").Version, get(t, s, "/type/default/web").Version})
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
