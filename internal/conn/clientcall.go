package conn

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/modrev-kv/modrev/internal/fault"
)

// ClientCall describes a call that was made through etcd's client types. It differs from a Store's
// own call in two ways. It has already passed the user's interceptors, so the requests that are
// sent for it do not pass them again. And it gives up when etcd's client would, and not after
// NoReplyTimeout.
type ClientCall struct {
	// FailFast says that the call was made without grpc.WaitForReady, so it fails when no member
	// can be reached.
	FailFast bool
	// MaxAttempts is how many attempts may reach a member and fail there.
	MaxAttempts uint
	// Pause is the time between two such attempts, give or take the fraction Jitter.
	Pause  time.Duration
	Jitter float64
}

// counts reports whether an attempt that ended with err counts against c.MaxAttempts. It does if etcd's
// client would have seen the same failure. It returns false if c is nil.
func (c *ClientCall) counts(ctx context.Context, err error) bool {
	failure, ok := errors.AsType[*fault.Error](err)
	return c != nil && ok && !failure.ByLibrary && (!failure.NotApplied || errors.Is(failure, rpctypes.ErrNoLeader) && RequiresLeader(ctx))
}

func (c *ClientCall) pause() time.Duration {
	return time.Duration(float64(c.Pause) * (1 + c.Jitter*(2*rand.Float64()-1)))
}

type clientCallKey struct{}

// Mark returns a context under which all calls are made as c says.
func (c *ClientCall) Mark(ctx context.Context) context.Context {
	return context.WithValue(ctx, clientCallKey{}, c)
}

// clientCallOf returns nil for a Store's own call.
func clientCallOf(ctx context.Context) *ClientCall {
	c, _ := ctx.Value(clientCallKey{}).(*ClientCall)
	return c
}

// belowInterceptors returns the two functions with which gRPC makes a call on a connection once
// that call has passed all interceptors. gRPC does not export them, but hands them to the innermost
// interceptor, and they take the connection as an argument. So they are taken once from a
// connection that is never dialled.
var belowInterceptors = sync.OnceValues(func() (invoke grpc.UnaryInvoker, newStream grpc.Streamer) {
	cc, err := grpc.NewClient("passthrough:///unused", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(func(_ context.Context, _ string, _, _ any, _ *grpc.ClientConn, next grpc.UnaryInvoker, _ ...grpc.CallOption) error {
			invoke = next
			return nil
		}),
		grpc.WithStreamInterceptor(func(_ context.Context, _ *grpc.StreamDesc, _ *grpc.ClientConn, _ string, next grpc.Streamer, _ ...grpc.CallOption) (grpc.ClientStream, error) {
			newStream = next
			return nil, nil
		}))
	if err != nil {
		panic(err) // the arguments are constants
	}
	_ = cc.Invoke(context.Background(), "", nil, nil)
	_, _ = cc.NewStream(context.Background(), nil, "")
	_ = cc.Close()
	return invoke, newStream
})

// invoke sends the request of a unary call.
func (call *call) invoke(method string, request, reply any, opts []grpc.CallOption) error {
	if call.client == nil && call.traffic.signIn {
		return ownRequests{call.conn}.Invoke(call.ctx, method, request, reply, append(slices.Clip(opts), grpc.Peer(&call.peer))...)
	} else if call.client == nil {
		return call.conn.Invoke(call.ctx, method, request, reply, append(slices.Clip(opts), grpc.Peer(&call.peer))...)
	}
	invoke, _ := belowInterceptors()
	return invoke(call.ctx, method, request, reply, call.conn.ClientConn, call.withDefaults(opts)...)
}

// newStream opens the stream of a streaming call.
func (call *call) newStream(desc *grpc.StreamDesc, method string, opts []grpc.CallOption) (grpc.ClientStream, error) {
	if call.client == nil {
		return call.conn.NewStream(call.ctx, desc, method, opts...)
	}
	_, newStream := belowInterceptors()
	return newStream(call.ctx, desc, call.conn.ClientConn, method, call.withDefaults(opts)...)
}

// withDefaults adds the call options that dial has given the connection, since gRPC applies those
// above the interceptors.
func (call *call) withDefaults(opts []grpc.CallOption) []grpc.CallOption {
	all := make([]grpc.CallOption, 0, len(opts)+5)
	all = append(append(all, call.conn.member.cluster.options...), opts...)
	if all = append(all, neverWait); call.Unary {
		all = append(all, grpc.Peer(&call.peer))
	}
	return all
}
