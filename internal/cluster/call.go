package cluster

import (
	"context"
	"errors"
	"io"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/modrev-kv/modrev/internal/cluster/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// call is one attempt on one connection.
type call struct {
	core.Call
	traffic traffic
	conn    *conn
	token   *string
	ctx     context.Context // the caller's, cancellable, with the metadata
	cancel  context.CancelCauseFunc
	peer    peer.Peer // empty if gRPC opened no stream
}

// Invoke makes one attempt at a unary call.
func (c *Cluster) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	token, err := c.signIn(ctx)
	if err != nil {
		return err
	}
	return c.invoke(ctx, token, method, request, reply, opts...)
}

func (c *Cluster) invoke(ctx context.Context, token *string, method string, request, reply any, opts ...grpc.CallOption) error {
	call, failure := c.begin(ctx, unaryTraffic(request, opts), token)
	if failure != nil {
		return failure
	}
	defer call.cancel(nil)
	opts = append(opts[:len(opts):len(opts)], grpc.Peer(&call.peer))
	epoch := c.history.Epoch()
	atLeast := epoch.Newest()
	err := call.conn.Invoke(call.ctx, method, request, reply, opts...)
	call.conn.member.untrack(call, err == nil && call.Kind != core.Local)
	if err == nil {
		if r, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok && linearizable(request) {
			epoch.Saw(r.GetHeader(), atLeast)
		}
		return nil
	}
	failure = c.explain(ctx, call, err)
	if call.peer.Addr == nil && neverConnected(err) {
		if call.ctx.Err() == nil {
			c.noteFailure(call.conn, err)
		}
		return failure.Unsent()
	}
	return failure
}

// neverConnected recognises gRPC's words for a call that found no connection.
// An empty peer alone would not do: an interceptor may drop call options.
func neverConnected(err error) bool {
	message := rpctypes.ErrorDesc(err)
	return strings.HasPrefix(message, "connection error") || strings.Contains(message, "while waiting for")
}

func (c *Cluster) begin(ctx context.Context, t traffic, token *string) (*call, *fault.Error) {
	r := c.route.Load()
	m, failure := c.pick(ctx, r, t)
	if err := ctx.Err(); err != nil && (failure == nil || failure.Transient) {
		failure = fault.Classify(ctx, err).Unsent()
	}
	if failure != nil {
		return nil, failure
	}
	call := &call{Call: core.Call{Kind: t.kind, Unary: t.unary(), Began: time.Now()}, traffic: t, token: token}
	call.Deadline, _ = ctx.Deadline()
	// The header takes a tenth of a call's memory, so it is left out where a
	// leader is sure to be found. Streams go without it too: clientv3 does not
	// reopen one that it has ended.
	requireLeader := t.unary() && t.kind != core.Local && (m != r.leader || !r.settled)
	call.ctx, call.cancel = context.WithCancelCause(withToken(ctx, token, requireLeader))
	if failure := m.track(call); failure != nil {
		call.cancel(nil)
		return nil, failure
	}
	return call, nil
}

// noteFailure takes conn out of use until a probe passes.
func (c *Cluster) noteFailure(conn *conn, err error) {
	c.update(func(now time.Time) {
		if conn.state != nil { // nil if its member has been removed
			conn.state.Failed(describe(err), isLeaderless(err), now)
		}
	})
}

// explain classifies the failure of a call and acts on what it shows.
func (c *Cluster) explain(ctx context.Context, call *call, err error) *fault.Error {
	failure := fault.Classify(ctx, err)
	switch {
	case c.session.expire(call.token, failure):
		failure.Transient = true
	case errors.Is(failure, rpctypes.ErrNoLeader):
		c.noteFailure(call.conn, err)
		if requiresLeader(ctx) && c.route.Load().failure != nil {
			failure.Transient = false // the caller asked not to wait for an election
		}
	case errors.Is(failure, rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner)):
		c.noteFailure(call.conn, err)
	case failure.Refused || !failure.Transient:
	case c.ctx.Err() != nil:
		return fault.Closed()
	default:
		if cause, ok := errors.AsType[*fault.Error](context.Cause(call.ctx)); ok {
			return cause
		}
	}
	return failure
}

// NewStream makes one attempt to open a stream. The stream fails with a
// transient error if its member is set aside or its token has expired.
func (c *Cluster) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	token, err := c.signIn(ctx)
	if err != nil {
		return nil, err
	}
	call, failure := c.begin(ctx, streamTraffic(method), token)
	if failure != nil {
		return nil, failure
	}
	context.AfterFunc(call.ctx, func() { call.conn.member.untrack(call, false) })
	s := &clientStream{cluster: c, ctx: ctx, call: call}
	// Open has checked only the members that it could reach.
	if failure := call.conn.member.checkVersion(Supported); failure != nil && method == pb.Watch_Watch_FullMethodName {
		return nil, s.end(failure)
	}
	s.ClientStream, err = call.conn.NewStream(call.ctx, desc, method, opts...)
	if err != nil {
		if neverConnected(err) && call.ctx.Err() == nil {
			call.conn.member.noteFailedDial()
		}
		return nil, s.end(err)
	}
	return s, nil
}

type clientStream struct {
	grpc.ClientStream
	cluster *Cluster
	ctx     context.Context
	call    *call
}

func (s *clientStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return s.end(err)
	}
	// etcd refuses a watch in band, and a stream keeps the token that it was
	// opened with, so only a new stream helps.
	if r, ok := message.(*pb.WatchResponse); ok && r.Canceled && r.Created {
		if s.cluster.session.expire(s.call.token, fault.WatchRefusal(r.CancelReason)) {
			return s.end(fault.Unavailable("the auth token expired"))
		}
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
