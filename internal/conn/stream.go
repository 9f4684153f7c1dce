package conn

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// Stream is what a Cluster's NewStream returns.
type Stream interface {
	grpc.ClientStream
	// Peer returns what is known by now of the other end.
	Peer() Peer
	// TokenOutdated reports whether etcd has refused the token that the stream was opened with, and
	// a new stream would have another. The watches that are open on it go on regardless.
	TokenOutdated() bool
}

// NewStream makes one attempt to open a stream, which is a [Stream]. The stream fails with a
// transient error if its member is set aside, or if etcd ends it because its token has expired.
func (c *Cluster) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	token, err := c.signIn(ctx)
	if err != nil {
		return nil, err
	}
	call, failure := c.begin(ctx, streamTraffic(method, opts), token)
	if failure != nil {
		return nil, failure
	}
	context.AfterFunc(call.ctx, func() { call.conn.member.untrack(call, nil) })
	s := &clientStream{cluster: c, ctx: ctx, call: call, epoch: c.history.Epoch()}
	if s.ClientStream, err = call.newStream(desc, method, opts); err != nil {
		return nil, s.end(err)
	}
	return s, nil
}

// clientStream checks each message of a stream as Invoke checks a reply, and classifies the error
// that ends the stream.
type clientStream struct {
	grpc.ClientStream
	cluster *Cluster
	ctx     context.Context
	call    *call
	epoch   *Epoch
	refused atomic.Bool // etcd has refused a watch for a reason that a new stream would not meet
}

func (s *clientStream) Peer() Peer { return *s.call.conn.peer.Load() }

func (s *clientStream) TokenOutdated() bool {
	return s.refused.Load() || s.cluster.session.token.Load() != s.call.token
}

func (s *clientStream) SendMsg(message any) error {
	if s.call.unanswered.Load() == nil {
		s.call.unanswered.Store(new(time.Now()))
	}
	return s.ClientStream.SendMsg(message)
}

func (s *clientStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err == nil {
		s.call.unanswered.Store(nil)
		s.call.pinned.Store(s.call.client != nil && s.call.traffic.use == core.Scans)
		err = s.cluster.checkReply(s.call.conn, message, s.epoch, 0)
	}
	if err != nil {
		return s.end(err)
	}
	// etcd refuses a watch with a message on the stream, and not with an error.
	if r, ok := message.(*pb.WatchResponse); ok && r.Canceled && r.Created && s.cluster.session.expire(s.call.token, fault.WatchRefusal(r.CancelReason)) {
		s.refused.Store(true)
	}
	return nil
}

func (s *clientStream) end(err error) error {
	defer s.call.cancel(nil)
	if errors.Is(err, io.EOF) {
		return io.EOF
	}
	return s.cluster.explain(s.ctx, s.call, err)
}
