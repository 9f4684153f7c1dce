package conn

import (
	"context"
	"fmt"

	"google.golang.org/grpc/metadata"
)

// Scope says on whose behalf a call is made. It is the call's outgoing gRPC metadata as a string.
// All calls of a Store have the Store's credentials, but metadata may carry further ones, such as a
// token for a gateway. So only calls of equal Scope may share a request, a stream, a lease or a
// cached answer. A call without metadata has the empty Scope.
type Scope string

// ScopeOf returns the Scope of the calls under ctx.
func ScopeOf(ctx context.Context) Scope {
	if md, _ := metadata.FromOutgoingContext(ctx); len(md) > 0 {
		return Scope(fmt.Sprintf("%q", md)) // which sorts the names
	}
	return ""
}

// InScopeOf returns lifetime with the Scope of caller, for work that is done for that
// caller but must not end with it.
func InScopeOf(caller, lifetime context.Context) context.Context {
	if md, ok := metadata.FromOutgoingContext(caller); ok {
		return metadata.NewOutgoingContext(lifetime, md)
	}
	return lifetime
}
