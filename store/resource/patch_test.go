package resource

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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
		merged, err := formatDocument(mergeInto(target, changes))
		require.NoError(t, err)
		assert.Equal(t, tc[2], string(merged))
	}
}

func TestApplyTracksOwners(t *testing.T) {
	stored := []byte("{}")
	for _, step := range []struct {
		manager, configuration string
		force                  bool
		want                   string // without the owners; empty for a conflict
	}{
		{"a", `{"x":1,"y":1}`, false, `{"x":1,"y":1}`},
		{"b", `{"y":1,"z":2}`, false, `{"x":1,"y":1,"z":2}`},
		{"b", `{"x":2,"y":1}`, false, ``},
		{"a", `{"w":1}`, false, `{"w":1,"y":1,"z":2}`},
		{"a", `{"z":3}`, true, `{"y":1,"z":3}`},
	} {
		next, err := apply(stored, []byte(step.configuration), step.manager, step.force)
		if step.want == "" {
			require.ErrorIs(t, err, ErrConflict)
			continue
		}
		require.NoError(t, err)
		stored = next
		doc, err := parseDocument("result", stored)
		require.NoError(t, err)
		delete(doc, "metadata")
		got, err := formatDocument(doc)
		require.NoError(t, err)
		assert.JSONEq(t, step.want, string(got))
	}
}
