package client

import (
	"context"
	"errors"
	"io"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// newStream is the shell's innermost stream interceptor.
func (b *bridge) newStream(caller context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if cc != b.shell.ActiveConnection() {
		return b.newDirectStream(caller, desc, cc, method, next, opts)
	}
	if b.open.Err() != nil {
		return nil, errClosed
	}
	if err := caller.Err(); err != nil {
		return nil, asGRPC(caller, err)
	}
	life := streamContext{caller: caller}
	life.ctx, life.end = context.WithCancelCause(b.readOptions(opts).call.Mark(caller))
	unhook := context.AfterFunc(b.open, func() { life.end(errClosed) })
	context.AfterFunc(life.ctx, func() { unhook() })
	if method == pb.Watch_Watch_FullMethodName {
		return watchStream{life, b.Watches.Relay(life.ctx, &b.handovers, opts)}, nil
	}
	s := &forwardedStream{streamContext: life, harmless: harmlessToRepeat[method], policy: conn.Bounded}
	if method == pb.Maintenance_Snapshot_FullMethodName {
		s.policy = conn.Unbounded // as on etcd's client
	}
	s.open = func() error {
		return conn.Unbounded.Do(s.ctx, func() error {
			stream, err := b.Cluster.NewStream(s.ctx, desc, method, opts...)
			if err == nil {
				s.stream = stream
			}
			return err
		})
	}
	if err := s.open(); err != nil {
		return nil, s.fail(err)
	}
	return s, nil
}

var harmlessToRepeat = map[string]bool{
	pb.KV_RangeStream_FullMethodName: true, pb.Maintenance_Snapshot_FullMethodName: true, pb.Lease_LeaseKeepAlive_FullMethodName: true,
}

// streamContext is the lifetime of a stream.
type streamContext struct {
	caller context.Context
	ctx    context.Context // also ends when the stream does, or the client is closed
	end    context.CancelCauseFunc
}

// Context implements grpc.ClientStream.
func (s streamContext) Context() context.Context { return s.ctx }

// fail ends the stream for err, unless it has ended, and returns the error for its caller.
func (s streamContext) fail(err error) error {
	s.end(err)
	if err = context.Cause(s.ctx); errors.Is(err, io.EOF) {
		return io.EOF
	} else if ended := s.caller.Err(); ended != nil {
		err = ended // and not the cause that the caller gave it
	}
	return asGRPC(s.caller, err)
}

// forwardedStream passes messages to and from etcd unchanged. Until the first answer has come, it is
// much like a unary call: if its member fails or its token has expired, it is opened again and its
// request is sent once more. After that, a failure reaches the caller as on etcd's client.
type forwardedStream struct {
	streamContext
	harmless bool // its request may be repeated even if etcd has not refused it
	policy   conn.Policy
	open     func() error // sets stream

	mu         sync.Mutex
	stream     grpc.ClientStream
	request    proto.Message // a copy of the first message that was sent
	committed  bool          // there has been an answer or a second request, so it cannot start again
	sendClosed bool
}

func (s *forwardedStream) SendMsg(message any) error {
	s.mu.Lock()
	request, isProto := message.(proto.Message)
	if s.committed = s.committed || s.request != nil || !isProto; !s.committed {
		s.request = proto.Clone(request)
	}
	stream, committed := s.stream, s.committed
	s.mu.Unlock()
	err := stream.SendMsg(message)
	if errors.Is(err, io.EOF) && !committed {
		return nil // RecvMsg sends it again, or tells why not
	}
	return err
}

func (s *forwardedStream) CloseSend() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sendClosed = true
	return s.stream.CloseSend()
}

func (s *forwardedStream) RecvMsg(message any) error {
	again := false
	err := s.policy.Retry(s.ctx, func() (_ bool, err error) {
		if again {
			if err := s.restart(); err != nil {
				return false, err
			}
		}
		err = s.current().RecvMsg(message)
		failure, _ := errors.AsType[*fault.Error](err)
		s.mu.Lock()
		defer s.mu.Unlock()
		again = !s.committed && failure != nil && failure.Transient && (failure.NotApplied || s.harmless)
		s.committed = !again
		return again, err
	})
	if err != nil {
		return s.fail(err)
	}
	return nil
}

// restart opens another stream, and repeats on it what has been sent.
func (s *forwardedStream) restart() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.committed {
		return fault.Unavailable("the stream broke") // and a second request was sent on it meanwhile
	}
	if err := s.open(); err != nil {
		return err
	}
	// A failure of either shows in RecvMsg.
	if s.request != nil {
		_ = s.stream.SendMsg(s.request)
	}
	if s.sendClosed {
		_ = s.stream.CloseSend()
	}
	return nil
}

func (s *forwardedStream) current() grpc.ClientStream {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stream
}

func (s *forwardedStream) Header() (metadata.MD, error) { return s.current().Header() }
func (s *forwardedStream) Trailer() metadata.MD         { return s.current().Trailer() }
