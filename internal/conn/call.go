package conn

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// call is one attempt on one connection.
type call struct {
	core.Call
	traffic traffic
	client  *ClientCall // nil for a Store's own call
	conn    *conn
	token   *string
	ctx     context.Context // derived from the caller's; it has the request's metadata, and a review can cancel it
	cancel  context.CancelCauseFunc
	peer    peer.Peer // empty if gRPC opened no stream
	// unanswered is when a stream sent its first request since it last received a message, or nil if it has
	// sent none. If that is too long ago, the connection is probed.
	unanswered atomic.Pointer[time.Time]
	// pinned says that a stream has given its caller a part of the answer, and cannot be resumed elsewhere.
	// It is never abandoned, since that would only turn a delay into an error.
	pinned atomic.Bool
}

// neverEnds stands in for the deadline of a ClientCall that has none. Package core gives up on a call
// without a deadline after NoReplyTimeout, and etcd's client would not.
var neverEnds = time.Now().Add(math.MaxInt64 / 4)

// current describes call to package core. A stream that is waiting for a lease renewal is described as a
// small read that depends on the leader, because it is as cheap to move as one.
func (call *call) current() core.Call {
	if sent := call.unanswered.Load(); sent != nil && call.traffic.renewal {
		return core.Call{Kind: core.SmallRead, ViaLeader: true, Began: *sent}
	}
	return call.Call
}

// Invoke makes one attempt at a unary call.
func (c *Cluster) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	token, err := c.signIn(ctx)
	if err != nil {
		return err
	}
	return c.invoke(ctx, token, method, request, reply, opts...)
}

// invoke is Invoke with a given token, which lets the sign-in itself use it.
func (c *Cluster) invoke(ctx context.Context, token *string, method string, request, reply any, opts ...grpc.CallOption) error {
	call, failure := c.begin(ctx, unaryTraffic(method, request, opts), token)
	if failure != nil {
		return failure
	}
	defer call.cancel(nil)
	tellPeer(call.conn, opts)
	// A linearizable reply must show at least the newest revision that was known before the call.
	epoch, atLeast := c.history.Epoch(), int64(0)
	if linearizable(request) {
		atLeast = epoch.Newest()
	}
	err := call.invoke(method, request, reply, opts)
	if call.conn.member.untrack(call, err); err == nil && call.Kind == core.Write {
		return c.checkWrite(ctx, call, reply, epoch, atLeast)
	} else if err == nil {
		return c.checkReply(call.conn, reply, epoch, atLeast)
	}
	failure = c.explain(ctx, call, err)
	if call.peer.Addr == nil && neverConnected(err) {
		if call.ctx.Err() == nil {
			c.noteFailure(call.conn, err)
		}
		return failure.AsNotApplied()
	}
	return failure
}

// restoreWait is how long a write whose reply shows too low a revision waits to learn why.
const restoreWait = 3 * time.Second

// checkWrite is checkReply for a write. A read whose reply has too low a revision is simply retried, but a
// write cannot be. If the whole cluster has been restored from a backup, its reply is true. So checkWrite
// waits until the other members have shown whether that has happened.
func (c *Cluster) checkWrite(ctx context.Context, call *call, reply any, epoch *Epoch, atLeast int64) error {
	err := c.checkReply(call.conn, reply, epoch, atLeast)
	if m := call.conn.member; err == nil && !c.route.Load().isWritable(m) {
		c.update(func(time.Time) { c.core.Confirm(m.state, call.Began) })
	}
	if !errors.Is(err, errBehind) {
		return err
	}
	select {
	case <-epoch.ctx.Done():
		return c.checkReply(call.conn, reply, c.history.Epoch(), 0)
	case <-time.After(restoreWait):
	case <-ctx.Done():
	}
	return err
}

var errBehind = errors.New("it has lost revisions")

// checkReply returns an error for a reply that comes from another cluster, or whose revision is below
// atLeast. It reports either case to the core, and likewise a new raft term. The revision of a good reply
// is recorded in epoch. A header field that is zero is not checked, because a proxy may have left it out.
func (c *Cluster) checkReply(conn *conn, reply any, epoch *Epoch, atLeast int64) error {
	headed, ok := reply.(interface{ GetHeader() *pb.ResponseHeader })
	if !ok || headed.GetHeader().GetClusterId() == 0 {
		return nil
	}
	header, r := headed.GetHeader(), c.route.Load()
	switch {
	case r.cluster != 0 && header.ClusterId != r.cluster:
		c.noteFailure(conn, core.ErrOtherCluster)
		return fault.Unavailable("the reply is from another cluster")
	case header.Revision != 0 && header.Revision < atLeast:
		c.update(func(now time.Time) {
			if conn.state != nil && epoch.Err() == nil {
				c.core.Behind(conn.state, now)
			}
		})
		return fmt.Errorf("%w: %w", fault.Unavailable(fmt.Sprintf("the member is at revision %d, and the cluster has been at %d", header.Revision, atLeast)), errBehind)
	case header.RaftTerm > r.term && c.term.Swap(header.RaftTerm) != header.RaftTerm:
		c.update(c.core.ProbeAll) // there has been an election
	}
	epoch.Saw(header.Revision)
	return nil
}

// neverConnected reports whether err is how gRPC says that it found no connection for a call. That the call
// has no peer would not be proof enough, since an interceptor may drop the option that records it.
func neverConnected(err error) bool {
	message := rpctypes.ErrorDesc(err)
	return strings.HasPrefix(message, "connection error") || strings.Contains(message, "while waiting for")
}

// begin picks a member and a connection for a call, and registers the call there so that a review
// can cancel it. After an error, nothing was sent.
func (c *Cluster) begin(ctx context.Context, t traffic, token *string) (*call, *fault.Error) {
	now := time.Now()
	if t.kind == core.Write && c.route.Load().anyWriteOverdue(now) {
		c.update(func(time.Time) { c.core.WriteOverdue() })
	}
	r := c.route.Load()
	m, failure := c.pick(ctx, r, t)
	if err := ctx.Err(); err != nil && (failure == nil || failure.Transient) {
		failure = fault.Classify(ctx, err).AsNotApplied()
	}
	if failure != nil {
		return nil, failure
	}
	call := &call{traffic: t, client: clientCallOf(ctx), token: token}
	call.Call = core.Call{Kind: t.kind, Unary: t.unary(), ViaLeader: t.signIn, AwaitReply: t.awaitReply, Retryable: t.retryable, Cheap: t.cheap, Began: now}
	if call.Deadline, _ = ctx.Deadline(); call.Deadline.IsZero() && call.client != nil {
		call.Deadline = neverEnds
	}
	if failure := c.place(ctx, call, m, r.dialWait(m)); failure != nil {
		return nil, failure
	}
	// With etcd's require-leader header, a member that has no leader refuses a call at once and
	// ends a watch within seconds, so no probe is needed to find that out. A unary call goes
	// without the header if it needs no quorum, or goes to a leader that is answering promptly.
	requireLeader := call.Kind != core.Local && (m != r.leader || !r.settled)
	if !t.unary() {
		requireLeader = t.watch && r.failure == nil && !call.conn.peer.Load().Proxy
	}
	call.ctx = withToken(call.ctx, token, requireLeader)
	return call, nil
}

// place puts call on a connection to m, and may wait for one to come up.
func (c *Cluster) place(ctx context.Context, call *call, m *member, dialWait time.Duration) *fault.Error {
	call.ctx, call.cancel = context.WithCancelCause(ctx)
	for {
		pending, failure := m.track(call, dialWait)
		if pending != nil {
			c.noteWaiting(ctx)
			select {
			case <-pending.probed.Done():
			case <-time.After(time.Until(pending.added.Add(dialWait))):
			case <-ctx.Done():
				failure = fault.Classify(ctx, ctx.Err()).AsNotApplied()
			}
		}
		if failure != nil {
			call.cancel(nil)
		}
		if failure != nil || pending == nil {
			return failure
		}
	}
}
