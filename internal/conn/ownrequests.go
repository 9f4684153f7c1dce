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

// Probes and sign-ins pass through the user's interceptors, because a gateway may need the headers that
// those add. That can deadlock. A ClientCall that waits for a probe or a sign-in does so inside the same
// interceptors. If one of them limits how many calls may run at once, the probe then waits for the call,
// and the call for the probe. So if the interceptors keep such a request for too long, it bypasses them,
// and takes the headers that they gave to a call that is waiting.

// bypassAfter is how long the interceptors may keep a probe or a sign-in.
const bypassAfter = 250 * time.Millisecond

// ownRequests sends the requests that the library makes for itself on a connection.
type ownRequests struct{ *conn }

// passage makes sure that a request is sent only once: either through the interceptors or round them,
// whichever is first. The request's context holds it, with the zero passage as the key.
type passage struct{ taken *atomic.Int32 }

const throughInterceptors, roundInterceptors = 1, 2

// take claims the request for one of the two ways, and reports whether that way may send it. The same way
// may ask again, as happens if an interceptor retries.
func (p passage) take(way int32) bool { return p.taken.CompareAndSwap(0, way) || p.taken.Load() == way }

// depart is the innermost interceptor. It stops a request that has meanwhile been sent round the
// interceptors.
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

// noteWaiting remembers the metadata of a ClientCall that has to wait, for a request that bypasses the
// interceptors.
func (c *Cluster) noteWaiting(ctx context.Context) {
	if clientCallOf(ctx) != nil && len(c.cfg.DialOptions) > 0 {
		md, _ := metadata.FromOutgoingContext(ctx)
		md.Delete(rpctypes.MetadataRequireLeaderKey)
		md.Delete(rpctypes.TokenFieldNameGRPC)
		c.waiting.Store(&md)
	}
}
