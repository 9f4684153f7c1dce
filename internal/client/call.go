package client

import (
	"context"
	"errors"
	"reflect"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// This file makes a call begin and end as it would on a gRPC connection.

var errClosed = status.Error(codes.Canceled, "grpc: the client connection is closing")

// failFast describes a call that is made on the shell's connection without grpc.WaitForReady.
// clientv3 makes none, and does not retry those that a program makes.
var failFast = &conn.ClientCall{FailFast: true, MaxAttempts: 1}

// options are what a call's gRPC options ask for.
type options struct {
	call *conn.ClientCall
	// own says that the call needs a request of its own, for example to get its trailer.
	ownRequest bool
}

func (b *bridge) readOptions(opts []grpc.CallOption) options {
	o := options{call: failFast, ownRequest: b.credentialed}
	sendLimit, receiveLimit := conn.MessageLimits(b.Config)
	send, receive := sendLimit, receiveLimit
	for _, opt := range opts {
		switch opt := opt.(type) {
		case grpc.FailFastCallOption:
			if o.call = b.waiting; opt.FailFast {
				o.call = failFast
			}
		case grpc.MaxSendMsgSizeCallOption:
			send = opt.MaxSendMsgSize
		case grpc.MaxRecvMsgSizeCallOption:
			receive = opt.MaxRecvMsgSize
		case grpc.StaticMethodCallOption:
		default:
			// Only gRPC's own options change a request. Any other is meant for an interceptor.
			o.ownRequest = o.ownRequest || reflect.TypeOf(opt).PkgPath() == grpcPackage
		}
	}
	o.ownRequest = o.ownRequest || send != sendLimit || receive != receiveLimit
	return o
}

var grpcPackage = reflect.TypeFor[grpc.EmptyCallOption]().PkgPath()

// hasCallCredentials reports whether cc was given grpc.WithPerRPCCredentials. Those are asked below
// the interceptors and may look at the caller's context, so no call may travel with another. gRPC has
// no function that tells.
func hasCallCredentials(cc *grpc.ClientConn) bool {
	field := reflect.ValueOf(cc).Elem()
	for _, name := range []string{"dopts", "copts", "PerRPCCredentials"} {
		if field = field.FieldByName(name); !field.IsValid() {
			return true // a new gRPC keeps them elsewhere, and this is the safe answer
		}
	}
	return !field.IsZero()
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
		// As in gRPC, the message says what the call was waiting for.
		if failure, ok := errors.AsType[*fault.Error](err); ok && failure.ByLibrary {
			return status.Errorf(status.FromContextError(ctx.Err()).Code(), "%v: %s", ctx.Err(), rpctypes.ErrorDesc(failure.Cause))
		}
		return status.FromContextError(ctx.Err()).Err()
	case errors.Is(original, context.Canceled), errors.Is(err, fault.ErrClosed):
		return errClosed
	default:
		return original
	}
}
