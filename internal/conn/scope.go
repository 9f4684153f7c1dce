package conn

import (
	"context"
	"slices"
	"strconv"

	"google.golang.org/grpc/metadata"
)

// Scope says on whose behalf a call is made, and how. All calls of a Store have the Store's
// credentials, but a call's gRPC metadata may carry further ones, such as a token for a gateway.
// And a [ClientCall] has already passed the user's interceptors, which a Store's own call has not.
// So only calls of equal Scope may share a request, a stream, a lease or a cached answer.
//
// A Store's call without metadata has the empty Scope.
type Scope string

// The Scopes of a ClientCall without metadata. Any metadata is appended to them.
const clientScope, failFastScope Scope = "c", "f"

// ScopeOf returns the Scope of the calls under ctx.
func ScopeOf(ctx context.Context) (scope Scope) {
	if client := clientCallOf(ctx); client != nil && client.FailFast {
		scope = failFastScope
	} else if client != nil {
		scope = clientScope
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	if len(md) == 0 {
		return scope
	}
	// This runs for each Get, where fmt would take a tenth of the time.
	names := make([]string, 0, 8)
	for name := range md {
		names = append(names, name)
	}
	slices.Sort(names)
	text := append(make([]byte, 0, 256), scope...)
	for _, name := range names {
		for _, value := range md[name] {
			for _, part := range [...]string{name, value} {
				text = append(append(strconv.AppendInt(text, int64(len(part)), 10), ':'), part...)
			}
		}
	}
	return Scope(text)
}

// HasMetadata reports whether the calls of s carry metadata. There are only three Scopes that do not.
func (s Scope) HasMetadata() bool { return len(s) > len(clientScope) }

// InScopeOf returns lifetime with the Scope of caller, for work that is done for that
// caller but must not end with it.
func InScopeOf(caller, lifetime context.Context) context.Context {
	if client := clientCallOf(caller); client != nil {
		lifetime = client.Mark(lifetime)
	}
	if md, ok := metadata.FromOutgoingContext(caller); ok {
		return metadata.NewOutgoingContext(lifetime, md)
	}
	return lifetime
}
