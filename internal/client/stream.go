package client

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn"
)

// newStream is the shell's stream interceptor.
func (b *bridge) newStream(caller context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	o := b.readOptions(opts)
	if err := b.admit(o); err != nil {
		return nil, err
	}
	if err := caller.Err(); err != nil {
		return nil, asGRPC(caller, err)
	}
	s := streamContext{caller: caller}
	s.ctx, s.end = context.WithCancelCause(caller)
	unhook := context.AfterFunc(b.open, func() { s.end(errClosed) })
	context.AfterFunc(s.ctx, func() { unhook() })
	switch {
	case o.own:
	case method == pb.Watch_Watch_FullMethodName:
		return b.newWatchStream(s), nil
	case method == pb.Lease_LeaseKeepAlive_FullMethodName:
		return b.newRenewalStream(s), nil
	case method == pb.KV_RangeStream_FullMethodName:
		return b.newRangeStream(s), nil
	}
	remote := &remoteStream{streamContext: s}
	err := conn.Unbounded.Do(s.ctx, func() (err error) {
		remote.ClientStream, err = b.Cluster.NewStream(s.ctx, desc, method, forStore(opts)...)
		return err
	})
	if err != nil {
		return nil, s.fail(err)
	}
	return remote, nil
}

// streamContext is the lifetime of a stream.
type streamContext struct {
	caller context.Context
	ctx    context.Context // also ends when the stream does, or the client is closed
	end    context.CancelCauseFunc
}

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

// remoteStream is one to etcd, whose errors are gRPC's.
type remoteStream struct {
	grpc.ClientStream
	streamContext
}

func (s *remoteStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return s.fail(err)
	}
	return nil
}

// localStream is a stream of requests Q and replies R that this process answers.
type localStream[Q, R any] struct {
	streamContext
	replies chan *R

	onRequest   func(*Q) // must not block
	onCloseSend func()
	copyReply   func(to, from *R) // shallowly, which the protobuf package cannot
}

// reply reports false if the stream has ended.
func (s *localStream[Q, R]) reply(r *R) bool {
	select {
	case s.replies <- r:
		return true
	case <-s.ctx.Done():
		return false
	}
}

var errWrongMessage = status.Error(codes.Internal, "the message is not of the stream's type")

func (s *localStream[Q, R]) SendMsg(message any) error {
	request, ok := message.(*Q)
	switch {
	case !ok:
		return s.fail(errWrongMessage)
	case s.ctx.Err() != nil:
		return io.EOF // RecvMsg tells why
	}
	s.onRequest(request)
	return nil
}

func (s *localStream[Q, R]) RecvMsg(message any) error {
	to, ok := message.(*R)
	if !ok {
		return s.fail(errWrongMessage)
	}
	select {
	case from := <-s.replies:
		s.copyReply(to, from)
		return nil
	case <-s.ctx.Done():
		return s.fail(nil)
	}
}

func (s *localStream[Q, R]) CloseSend() error {
	if s.onCloseSend != nil {
		s.onCloseSend()
	}
	return nil
}

func (s *localStream[Q, R]) Context() context.Context     { return s.ctx }
func (s *localStream[Q, R]) Header() (metadata.MD, error) { return nil, nil }
func (s *localStream[Q, R]) Trailer() metadata.MD         { return nil }

// leaderPatience is how long etcd, by default, keeps a stream that requires a leader without one.
const leaderPatience = 3 * time.Second

// mayBeAnElection reports whether err is for a lack of a leader that has not yet lasted so long.
// etcd refuses a new stream at once, and ours may be new where the client's is not.
func (b *bridge) mayBeAnElection(err error) bool {
	return errors.Is(err, rpctypes.ErrNoLeader) && b.Cluster.LeaderlessFor() < leaderPatience
}
