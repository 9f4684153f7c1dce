package client

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// This file makes a call begin and end as it would on a gRPC connection.

var errClosed = status.Error(codes.Canceled, "grpc: the client connection is closing")

// options are what a call's gRPC options ask for.
type options struct {
	waitForReady bool
	// own says that the call needs a request of its own, for example to get its trailer.
	own bool
}

func (b *bridge) readOptions(opts []grpc.CallOption) (o options) {
	sendLimit, receiveLimit := conn.MessageLimits(b.Config)
	send, receive := sendLimit, receiveLimit
	for _, opt := range opts {
		switch opt := opt.(type) {
		case grpc.FailFastCallOption:
			o.waitForReady = !opt.FailFast
		case grpc.MaxSendMsgSizeCallOption:
			send = opt.MaxSendMsgSize
		case grpc.MaxRecvMsgSizeCallOption:
			receive = opt.MaxRecvMsgSize
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.PerRPCCredsCallOption, grpc.OnFinishCallOption:
			o.own = true
		}
	}
	o.own = o.own || send != sendLimit || receive != receiveLimit
	return o
}

// forStore returns opts without WaitForReady: the Store replaces a lost connection, so
// waiting for that one would be in vain.
func forStore(opts []grpc.CallOption) []grpc.CallOption {
	return append(slices.Clip(opts), grpc.WaitForReady(false))
}

// admit refuses a call that gRPC would not start.
func (b *bridge) admit(o options) error {
	if b.open.Err() != nil {
		return errClosed
	}
	if state, _ := b.Cluster.State(); state == connectivity.TransientFailure && !o.waitForReady {
		return status.Error(codes.Unavailable, "no etcd member can be reached")
	}
	return nil
}

// distant has a deadline that never comes. The Store gives up on a call without a deadline
// after 30 seconds, and etcd's client does not.
type distant struct{ context.Context }

var distantDeadline = time.Now().Add(math.MaxInt64 / 4)

func (distant) Deadline() (time.Time, bool) { return distantDeadline, true }

// WithoutGivingUp returns ctx with a deadline, if need be one that never comes.
func WithoutGivingUp(ctx context.Context) context.Context {
	if _, ok := ctx.Deadline(); ok {
		return ctx
	}
	return distant{ctx}
}

// whileOpen returns a context that also ends when the client is closed.
func (b *bridge) whileOpen(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	unhook := context.AfterFunc(b.open, cancel)
	return ctx, func() {
		unhook()
		cancel()
	}
}

type markUnknownKey struct{}

// MarkUnknownOutcomes makes writes under the context report ErrOutcomeUnknown.
// They do not by default, because users of etcd's client compare errors with ==.
func MarkUnknownOutcomes(ctx context.Context) context.Context {
	return context.WithValue(ctx, markUnknownKey{}, true)
}

// asGRPC returns what gRPC would have told a caller under ctx in place of the Store's err.
func asGRPC(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	original := fault.Original(err)
	ended := errors.Is(original, context.Canceled) || errors.Is(original, context.DeadlineExceeded)
	if errors.Is(err, fault.ErrOutcomeUnknown) && ctx.Value(markUnknownKey{}) != nil {
		// clientv3 would put the context's error in place of one that has these codes.
		if code := status.Code(original); code == codes.Canceled || code == codes.DeadlineExceeded {
			original = errors.New(original.Error())
		}
		return fault.Unknown(rpctypes.Error(original))
	}
	switch {
	case ended && fault.ContextErr(ctx) != nil:
		<-ctx.Done() // clientv3 asks ctx.Err, which can be a moment behind the deadline
		return status.FromContextError(ctx.Err()).Err()
	case errors.Is(original, context.Canceled), errors.Is(err, fault.ErrClosed):
		return errClosed
	default:
		return original
	}
}

func (b *bridge) invokeDirect(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	bound, cancel := b.whileOpen(ctx)
	defer cancel()
	return asGRPC(ctx, b.Cluster.Direct(bound, func(ctx context.Context) error { return next(ctx, method, request, reply, cc, opts...) }))
}

func (b *bridge) newDirectStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (stream grpc.ClientStream, err error) {
	err = b.Cluster.Direct(ctx, func(ctx context.Context) error {
		stream, err = next(ctx, desc, cc, method, opts...)
		return err
	})
	return stream, asGRPC(ctx, err)
}
