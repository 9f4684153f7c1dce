package read

import (
	"encoding/base64"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/internal/fault"
)

func wrap(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) }

func TestTokensOfVersion1Open(t *testing.T) {
	data, err := os.ReadFile("testdata/tokens-v1.json")
	require.NoError(t, err)
	var fixtures []struct {
		Token, Prefix string
		Start         []byte
		Revision      int64
	}
	require.NoError(t, json.Unmarshal(data, &fixtures))
	require.Len(t, fixtures, 3)
	for _, f := range fixtures {
		got, err := DecodeToken(f.Prefix, f.Token)
		require.NoError(t, err)
		assert.Equal(t, Position{string(f.Start), f.Revision}, got)
	}
}

func TestKubernetesTokens(t *testing.T) {
	for _, start := range []string{`ns/a\u0000`, `/ns/a\u0000`} {
		token := wrap(`{"v":"meta.k8s.io/v1","rv":7,"start":"` + start + `"}`)
		got, err := DecodeToken("/pods/", token)
		require.NoError(t, err)
		assert.Equal(t, Position{"/pods/ns/a\x00", 7}, got)
		_, err = DecodeToken("/pods", token)
		require.ErrorIs(t, err, fault.ErrInvalid)
	}
	for _, bad := range []string{`"rv":0,"start":"a"`, `"rv":-2,"start":"a"`, `"rv":1,"start":""`, `"rv":1,"start":"/"`, `"rv":1,"start":"a","v":"v2"`} {
		_, err := DecodeToken("/pods/", wrap(`{"v":"meta.k8s.io/v1",`+bad+`}`))
		require.ErrorIs(t, err, fault.ErrInvalid, bad)
	}
}

func TestTheLongestKeyFits(t *testing.T) {
	want := Position{strings.Repeat("\x01", 2<<20), 1}
	got, err := DecodeToken("", EncodeToken("", want))
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func FuzzDecode(f *testing.F) {
	f.Add("/p/", `{"v":"meta.k8s.io/v1","rv":-1,"start":"../x"}`)
	f.Add("", `{"v":"meta.k8s.io/v1","rv":1,"start":"a","raw":"/w=="}`)
	f.Fuzz(func(t *testing.T, prefix, text string) {
		for _, token := range []string{text, wrap(text)} {
			got, err := DecodeToken(prefix, token)
			if err != nil {
				require.ErrorIs(t, err, fault.ErrInvalid)
				continue
			}
			require.True(t, strings.HasPrefix(got.Start, prefix))
			again, err := DecodeToken(prefix, EncodeToken(prefix, got))
			require.NoError(t, err)
			require.Equal(t, got, again)
		}
	})
}

func FuzzRoundTrip(f *testing.F) {
	f.Add("/p/", "/\xff<\u2028", uint32(0))
	f.Add("/p/", "/a", uint32(9))
	f.Fuzz(func(t *testing.T, prefix, key string, revision uint32) {
		want := Position{prefix + key + "\x00", int64(revision)}
		token := EncodeToken(prefix, want)
		got, err := DecodeToken(prefix, token)
		require.NoError(t, err)
		require.Equal(t, want, got)
		_, err = DecodeToken(prefix+"/", token)
		require.ErrorIs(t, err, fault.ErrInvalid)
	})
}
