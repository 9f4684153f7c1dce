package conn

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

// Probes and sign-ins pass the user's interceptors, because a gateway may need the headers that those
// add. But a ClientCall that waits for a probe or a sign-in does so inside the same interceptors. If
// one of them limits how many calls may run, each side would wait for the other for ever. So a request
// that is kept too long goes round the interceptors, with the headers that they gave a waiting call.

// bypassAfter is how long the interceptors may keep such a request.
const bypassAfter = 250 * time.Millisecond

// unasked is a connection as the requests use it that no caller has made.
type ownRequests struct{ *conn }

// passage settles which of the two ways sends a request. A context holds it under its own zero value.
type passage struct{ taken *atomic.Int32 }

const throughInterceptors, roundInterceptors = 1, 2

// take reports whether way has the request. The same way may ask again, as an interceptor that retries does.
func (p passage) take(way int32) bool { return p.taken.CompareAndSwap(0, way) || p.taken.Load() == way }

// depart is the innermost interceptor. It stops a request that has already gone round.
func depart(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if p, ok := ctx.Value(passage{}).(passage); ok && !p.take(throughInterceptors) {
		return context.Canceled
	}
	return next(ctx, method, request, reply, cc, opts...)
}

// Invoke sends the request once.
func (u ownRequests) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	c := u.member.cluster
	if len(c.cfg.DialOptions) == 0 {
		return u.conn.Invoke(ctx, method, request, reply, opts...)
	}
	p := passage{new(atomic.Int32)}
	own, done := reply.(proto.Message).ProtoReflect().New().Interface(), make(chan error, 1)
	go func() { done <- u.conn.Invoke(context.WithValue(ctx, passage{}, p), method, request, own, opts...) }()
	for {
		select {
		case err := <-done:
			proto.Merge(reply.(proto.Message), own)
			return err
		case <-time.After(bypassAfter):
		}
		if headers := c.waiting.Load(); headers != nil && p.take(roundInterceptors) {
			md, _ := metadata.FromOutgoingContext(ctx)
			all := headers.Copy()
			maps.Copy(all, md)
			invoke, _ := belowInterceptors()
			return invoke(metadata.NewOutgoingContext(ctx, all), method, request, reply, u.ClientConn, append(slices.Clip(opts), neverWait)...)
		}
	}
}

// noteWaiting keeps the headers of a ClientCall that has to wait.
func (c *Cluster) noteWaiting(ctx context.Context) {
	if clientCallOf(ctx) != nil && len(c.cfg.DialOptions) > 0 {
		md, _ := metadata.FromOutgoingContext(ctx)
		md.Delete(rpctypes.MetadataRequireLeaderKey)
		md.Delete(rpctypes.TokenFieldNameGRPC)
		c.waiting.Store(&md)
	}
}
