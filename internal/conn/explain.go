package conn

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// noteFailure takes conn out of use.
func (c *Cluster) noteFailure(conn *conn, err error) {
	c.update(func(now time.Time) {
		if conn.state != nil { // nil if its member has been removed
			c.core.Failed(conn.state, failureOf(err), now)
		}
	})
}

// explain classifies the error of a call, and acts on what it shows: it drops an expired token, or
// takes the connection out of use. If a review cancelled the call, it returns the review's reason
// in place of gRPC's error.
func (c *Cluster) explain(ctx context.Context, call *call, err error) *fault.Error {
	failure := fault.Classify(ctx, err)
	switch {
	case blamesToken(failure):
		failure.Transient = c.explainToken(call, failure)
	case errors.Is(failure, rpctypes.ErrStopped):
		c.noteFailure(call.conn, err)
	case errors.Is(failure, rpctypes.ErrTooManyRequests), errors.Is(failure, rpctypes.ErrNotCapable):
		c.noteRefusal(call.conn.member, failureOf(err).Cause)
	case errors.Is(failure, rpctypes.ErrNoLeader):
		c.noteFailure(call.conn, err)
		if RequiresLeader(ctx) && c.route.Load().failure != nil {
			// The caller asked not to wait for an election. etcd's client still repeats what it can for a while.
			failure.Transient = call.client != nil && (call.Kind == core.Local || call.Unary && call.Kind != core.Write || call.traffic.repeatable)
		} else if call.traffic.watch {
			return fault.Unavailable("the member has no leader") // etcd's own error would end a clientv3 watch
		}
	case errors.Is(failure, rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner)):
		c.noteFailure(call.conn, err)
		if none := c.route.Load().failure; none != nil {
			failure.Transient = none.Transient // false if all endpoints are learners
		}
	case failure.NotApplied || !failure.Transient:
	case c.ctx.Err() != nil:
		return fault.Closed()
	default:
		if cause, ok := errors.AsType[*fault.Error](context.Cause(call.ctx)); ok {
			return cause
		}
		if status.Code(err) == codes.Unavailable && !fault.FromEtcd(err) && call.conn.GetState() == connectivity.Ready {
			c.noteRefusal(call.conn.member, failureOf(err).Cause) // it is a gateway's
		}
		c.reviewSoon() // the connection may be lost
		// etcd's client takes these for final. They may be a gateway's rate limit, or a request
		// that cannot be encoded.
		if code := status.Code(err); call.client != nil && (code == codes.Internal || code == codes.ResourceExhausted) {
			failure.Transient = false
		}
	}
	return failure
}

// noteRefusal tells the core that m has refused a call for a reason that is not the call's. It reports
// whether the call can turn to a member that is not known to refuse it too.
func (c *Cluster) noteRefusal(m *member, cause error) (elsewhere bool) {
	c.update(func(now time.Time) {
		m.state.Refused(cause, now)
		elsewhere = len(c.members) > 1 && c.core.AnyAccepts(now)
	})
	return elsewhere
}

// explainToken deals with a call whose credentials etcd has refused, and reports whether another
// attempt may be accepted: with a new token, or by another member.
func (c *Cluster) explainToken(call *call, failure *fault.Error) bool {
	// Only some refusals are evidence against the member. When a token expires, many calls fail at once, and
	// only the first of them counts. A token that predates a change of roles is refused by every member, so
	// that does not count at all.
	certified := c.cfg.TLS != nil && (len(c.cfg.TLS.Certificates) > 0 || c.cfg.TLS.GetClientCertificate != nil)
	isNews := (c.session.isCurrent(call.token) || certified && call.token != nil && *call.token == "") && !errors.Is(failure, rpctypes.ErrAuthOldRevision)
	renewed := c.session.expire(call.token, failure)
	return isNews && c.noteRefusal(call.conn.member, errTokenRefused) || renewed
}
