package cluster

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/cluster/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// probe makes the member at the end of conn prove that it has a quorum and is
// applying. If conn speaks for the member, it also asks who leads. A probe has
// no timeout: the core knows how long it has been open, and what that means.
func (c *Cluster) probe(conn *conn, speaksForMember bool) {
	p := prober{conn: conn, token: c.session.token.Load()}
	p.ctx = withToken(c.ctx, p.token, true)
	epoch := c.history.Epoch()
	atLeast := epoch.Newest()
	result, err := p.run(speaksForMember)
	c.update(func(now time.Time) {
		// Before the cluster is known, the refusal may be a stranger's.
		if p.refusal != nil && c.core.ClusterID() != 0 && !c.core.Foreign(conn.member.state) {
			c.session.expire(p.token, p.refusal)
		}
		if err != nil {
			result.Failure, result.Leaderless = describe(err), isLeaderless(err)
			// A server that rejects our certificate may close before its alert is
			// read, so the next error can say less than the last.
			if last := conn.member.state.Failure(); isTLSFailure(last) && !isTLSFailure(err) && !result.Leaderless {
				result.Failure = last
			}
		}
		c.core.ProbeEnded(conn.state, result, now)
		if result.ClusterID == c.core.ClusterID() {
			epoch.Saw(p.status, atLeast) // it was asked for after a linearizable read
		}
	})
}

type prober struct {
	ctx     context.Context
	conn    *conn
	token   *string
	refusal *fault.Error       // of the token, if etcd refused it
	status  *pb.ResponseHeader // nil unless the member told its status
}

func (p *prober) run(askStatus bool) (core.Probe, error) {
	connected, began := p.conn.GetState() == connectivity.Ready, time.Now()
	header, err := p.proveQuorum()
	if err != nil {
		return core.Probe{}, err
	}
	result := core.Probe{Latency: time.Since(began)}
	if askStatus {
		p.conn.noteAnswer()
		proven := header.GetMemberId() // a proxy may pass the next call to a member that lags
		began = time.Now()
		reply, err := pb.NewMaintenanceClient(p.conn).Status(p.ctx, &pb.StatusRequest{})
		if err == nil {
			header, result.Leader = reply.Header, reply.Leader
			p.conn.member.version.Store(&reply.Version)
			if proven == header.GetMemberId() {
				p.status = header
			}
		} else if isLeaderless(err) {
			return core.Probe{}, err
		}
		if !connected {
			result.Latency = time.Since(began) // the first call's time included the dial
		}
	}
	result.ClusterID, result.MemberID, result.Term = header.GetClusterId(), header.GetMemberId(), header.GetRaftTerm()
	return result, nil
}

// proveQuorum makes a linearizable read. Pings, the health service and Status
// all succeed on a member that is cut off or stalled. The header is nil if the
// member made the read and then refused to show this user the result.
func (p *prober) proveQuorum() (*pb.ResponseHeader, error) {
	for {
		// Any user may list the members. But grpc-proxy answers that by itself, and
		// a gateway may forbid it, so then a key is read.
		list, err := pb.NewClusterClient(p.conn).MemberList(p.ctx, &pb.MemberListRequest{Linearizable: true})
		header := list.GetHeader()
		if err == nil {
			p.conn.member.proxied.Store(header.GetClusterId() == 0)
		}
		if header.GetClusterId() == 0 && !fault.FromEtcd(err) && status.Code(err) != codes.Unavailable {
			var reply *pb.RangeResponse
			reply, err = pb.NewKVClient(p.conn).Range(p.ctx, &pb.RangeRequest{Key: []byte{0}, CountOnly: true})
			header = reply.GetHeader()
		}
		if err == nil {
			return header, nil
		}
		switch failure := fault.Classify(p.ctx, err); {
		case errors.Is(failure, rpctypes.ErrLeaderChanged):
			// There is a new leader to ask.
		case fault.FromEtcd(err) && errors.Is(failure, fault.ErrPermission):
			p.refusal = failure
			return nil, nil
		case status.Code(err) == codes.Unimplemented:
			return nil, errors.New("it is not etcd: " + rpctypes.ErrorDesc(err))
		default:
			return nil, err
		}
	}
}

func isLeaderless(err error) bool {
	return rpctypes.ErrorDesc(err) == rpctypes.ErrNoLeader.Error()
}

// describe strips gRPC's preamble from an error.
func describe(err error) error { return errors.New(rpctypes.ErrorDesc(err)) }
