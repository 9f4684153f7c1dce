package read

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// maxTokenLength leaves room for the longest key that etcd takes by default.
	maxTokenLength = 4 << 20
	// maxTextKey bounds what JSON's escapes can make of a key.
	maxTextKey = 64 << 10

	tokenVersion = "meta.k8s.io/v1"
	newest       = -1
)

// Position is where a list goes on.
type Position struct {
	Start    string // the least key still to be listed; always under the prefix
	Revision int64  // 0: the newest
}

// tokenBody has kube-apiserver's three fields, and two that it ignores.
type tokenBody struct {
	Version  string `json:"v"`
	Revision int64  `json:"rv"`
	Start    string `json:"start"`
	Raw      []byte `json:"raw,omitempty"` // in place of Start, where JSON cannot hold that
	Sum      []byte `json:"sum,omitempty"` // absent from kube-apiserver's tokens
}

// EncodeToken returns the token for p in a list of prefix.
func EncodeToken(prefix string, p Position) string {
	rest := p.Start[len(prefix):]
	b := tokenBody{Version: tokenVersion, Revision: p.Revision, Start: rest}
	if p.Revision == 0 {
		b.Revision = newest
	}
	if len(rest) > maxTextKey || !utf8.ValidString(rest) {
		b.Start, b.Raw = "", []byte(rest)
	}
	b.Sum = checksum(prefix, rest, b.Revision)
	text, _ := json.Marshal(b) // these types always encode
	return base64.RawURLEncoding.EncodeToString(text)
}

// DecodeToken reads an untrusted token for a list of prefix.
func DecodeToken(prefix, token string) (Position, error) {
	if len(token) > maxTokenLength {
		return Position{}, fault.Invalid("the continue token has %d bytes; the limit is %d", len(token), maxTokenLength)
	}
	text, err := base64.RawURLEncoding.DecodeString(token)
	if err != nil {
		return Position{}, fault.Invalid("the continue token is not unpadded base64url")
	}
	var b tokenBody
	if json.Unmarshal(text, &b) != nil {
		return Position{}, fault.Invalid("the continue token is damaged: it does not hold the expected JSON")
	}
	rest := b.Start + string(b.Raw)
	fromKubernetes := b.Sum == nil && b.Raw == nil && strings.HasSuffix(prefix, "/")
	if fromKubernetes {
		rest = strings.TrimPrefix(rest, "/") // its watch cache adds one
	}
	switch {
	case b.Version != tokenVersion:
		return Position{}, fault.Invalid("the continue token's version is not %s", tokenVersion)
	case b.Revision == 0 || b.Revision < newest:
		return Position{}, fault.Invalid("the continue token has the revision %d", b.Revision)
	case rest == "":
		return Position{}, fault.Invalid("the continue token has no start key")
	case !fromKubernetes && !bytes.Equal(b.Sum, checksum(prefix, rest, b.Revision)):
		return Position{}, fault.Invalid("the continue token is for another prefix, or is damaged")
	}
	return Position{Start: prefix + rest, Revision: max(b.Revision, 0)}, nil
}

// checksum catches mistakes. It is no signature: anyone can compute it.
func checksum(prefix, rest string, revision int64) []byte {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d:%d:%s%s", revision, len(prefix), prefix, rest))
	return sum[:6]
}
