package object

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/internal/fault"
)

func TestMergeFollowsRFC7386(t *testing.T) {
	for _, tc := range [][3]string{
		{`{"a":1,"b":2}`, `{"a":null,"c":3}`, `{"b":2,"c":3}`},
		{`{"a":{"x":1,"y":2}}`, `{"a":{"y":null}}`, `{"a":{"x":1}}`},
		{`{"a":[1,2]}`, `{"a":[null]}`, `{"a":[null]}`},
		{`{"a":"text"}`, `{"a":{"x":null,"y":1}}`, `{"a":{"y":1}}`},
		{`{"n":12345678901234567890}`, `{"m":0.1234567890123456789}`, `{"m":0.1234567890123456789,"n":12345678901234567890}`},
	} {
		target, err := parseDocument("target", []byte(tc[0]))
		require.NoError(t, err)
		changes, err := parseDocument("patch", []byte(tc[1]))
		require.NoError(t, err)
		merged, err := format(withChanges(target, changes))
		require.NoError(t, err)
		assert.Equal(t, tc[2], string(merged))
	}
}

func jsonPatch(target, patch string) (string, error) {
	doc, err := parseDocument("target", []byte(target))
	if err != nil {
		return "", err
	}
	operations, err := parseJSONPatch([]byte(patch))
	if err == nil {
		doc, err = applyJSONPatch(context.Background(), doc, nil, operations)
	}
	if err != nil {
		return "", err
	}
	result, err := format(doc)
	return string(result), err
}

const patchTarget = `{"":0,"a":[{},{}],"b/~":[1,null]}`

var jsonPatches = []struct {
	patch, want string
	class       error
}{
	{patch: `[]`, want: patchTarget},
	{patch: `[{"op":"add","path":"/a/1","value":null},{"op":"add","path":"/a/3","value":3},{"op":"add","path":"/a/-","value":4}]`, want: `{"":0,"a":[{},null,{},3,4],"b/~":[1,null]}`},
	{patch: `[{"op":"remove","path":"/b~1~0/0"},{"op":"replace","path":"/","value":1,"extra":2}]`, want: `{"":1,"a":[{},{}],"b/~":[null]}`},
	{patch: `[{"op":"replace","path":"","value":{}},{"op":"add","path":"/x","value":1},{"op":"copy","from":"","path":"/y"}]`, want: `{"x":1,"y":{"x":1}}`},
	{patch: `[{"op":"copy","from":"/a/0","path":"/a/0"},{"op":"add","path":"/a/0/~01","value":1}]`, want: `{"":0,"a":[{"~1":1},{},{}],"b/~":[1,null]}`},
	{patch: `[{"op":"move","from":"/b~1~0/0","path":"/b~1~0/1"},{"op":"move","from":"","path":""}]`, want: `{"":0,"a":[{},{}],"b/~":[null,1]}`},
	{patch: `[{"op":"move","from":"/a/0","path":""}]`, want: `{}`},
	{patch: "\ufeff" + `[{"op":"test","path":"/b~1~0","value":[1.0,null]}]`, want: patchTarget},
	{patch: `[{"op":"test","path":"/absent","value":null}]`, class: ErrConflict},
	{patch: `[{"op":"test","path":"/","value":"0"}]`, class: ErrConflict},
	{patch: `[{"op":"test","path":"/a"}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"move","from":"/a/0","path":"/a/0/x"}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"remove","path":"/a/01"}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"remove","path":"/a/+1"}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"remove","path":"/a/-1"}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"remove","path":"/a/-"}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"add","path":"/a/3","value":0}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"add","path":"/x/y","value":0}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"add","path":"/~2","value":0}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"replace","path":"/absent","value":0}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"add","path":"/a","value":0,"op":"remove"}]`, class: fault.ErrInvalid},
	{patch: `[{"op":"add","path":"/a","value":"` + "\xff" + `"}]`, class: fault.ErrInvalid},
	{patch: `[{"OP":"remove","path":"/a"}]`, class: fault.ErrInvalid},
	{patch: `null`, class: fault.ErrInvalid},
}

func TestJSONPatchFollowsRFC6902(t *testing.T) {
	for _, tc := range jsonPatches {
		got, err := jsonPatch(patchTarget, tc.patch)
		require.ErrorIs(t, err, tc.class, tc.patch)
		assert.Equal(t, tc.want, got, tc.patch)
	}
}

// A patch is refused with a class, or else does what its operations do one by one.
func FuzzJSONPatch(f *testing.F) {
	for _, tc := range jsonPatches {
		f.Add(patchTarget, tc.patch)
	}
	f.Fuzz(func(t *testing.T, target, patch string) {
		whole, err := jsonPatch(target, patch)
		if err != nil {
			require.True(t, errors.Is(err, fault.ErrInvalid) || errors.Is(err, fault.ErrTooLarge) || errors.Is(err, ErrConflict), err)
			return
		}
		var operations []json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(strings.TrimPrefix(patch, "\ufeff")), &operations))
		for _, operation := range operations {
			if target, err = jsonPatch(target, "["+string(operation)+"]"); err != nil {
				require.ErrorContains(t, err, "not a JSON object", "only the last result has to be one")
				return
			}
		}
		got, _ := parseDocument("result", []byte(whole))
		want, _ := parseDocument("result", []byte(target))
		require.True(t, equal(want, got), "%s\n%s", target, whole)
	})
}

func FuzzScan(f *testing.F) {
	f.Add(`{"a:\"[":[{"b":"\\"},[]]}`)
	f.Fuzz(func(t *testing.T, text string) {
		value, err := parseValue("input", []byte(text))
		if err != nil {
			return
		}
		data, err := json.Marshal(mapLeaves(value, toJSONNumber)) // without repeated names
		require.NoError(t, err)
		depth, members := scan(data)
		require.Equal(t, countMembers(value), members)
		require.True(t, nestsWithin(value, depth) && (depth == 0 || !nestsWithin(value, depth-1)))
	})
}
