package conn

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// probe makes the member at the end of conn prove that it has a quorum and is applying entries, and
// gives the core the result. speaksForMember is true for a Main or Spare connection, whose result
// stands for the whole member; such a probe also asks who leads. A probe has no timeout, because
// the core judges an open probe by how many others pass meanwhile.
func (c *Cluster) probe(conn *conn, speaksForMember bool) {
	defer conn.judge()
	p := prober{conn: conn, peer: *conn.peer.Load(), token: c.session.token.Load()}
	p.ctx = withToken(c.ctx, p.token, false)
	epoch := c.history.Epoch()
	atLeast := epoch.Newest()
	result := p.run(speaksForMember)
	c.update(func(now time.Time) {
		// Only a member of the chosen cluster can expire the token. Any other would refuse it
		// anyway.
		if p.refusal != nil && blamesToken(p.refusal) && c.core.ClusterID() != 0 && !c.core.Foreign(conn.member.state) {
			c.session.drop(p.token)
		}
		// A server that rejects our certificate may close before its alert is
		// read, so the next error can say less than the last.
		if last := conn.member.state.Failure(); isTLSFailure(last) && result.Cause != nil && !isTLSFailure(result.Cause) && !result.Leaderless {
			result.Cause = last
		}
		if result.Cause == nil && p.peer.Since.IsZero() {
			p.peer.Since = now
		}
		conn.peer.Store(&p.peer)
		conn.member.version = cmp.Or(p.peer.Version, conn.member.version)
		result.Proxy, result.Behind = p.peer.Proxy, p.revision != 0 && p.revision < atLeast && epoch.Err() == nil
		c.core.ProbeEnded(conn.state, result, now)
		if result.ClusterID == c.core.ClusterID() {
			epoch.Saw(p.revision)
		}
	})
}

// prober holds the state of one probe.
type prober struct {
	ctx      context.Context
	conn     *conn
	token    *string
	peer     Peer
	refusal  *fault.Error // of the token, if etcd refused it
	revision int64        // that the member had after a linearizable read; 0 if it did not tell
}

// run proves the quorum, and asks for Status where the leader or the version is needed.
func (p *prober) run(speaksForMember bool) core.Probe {
	first, began := p.peer.Since.IsZero(), time.Now()
	var status *pb.StatusResponse
	var statusTook time.Duration
	askStatus := func() {
		began := time.Now()
		var err error
		status, err = pb.NewMaintenanceClient(p.conn).Status(p.ctx, &pb.StatusRequest{})
		p.peer.Reticent = fault.FromEtcd(err) && errors.Is(fault.Classify(p.ctx, err), fault.ErrPermission)
		statusTook = time.Since(began)
	}
	var asking sync.WaitGroup
	if first && !speaksForMember {
		asking.Go(askStatus) // only for the version, and in parallel since a stream may be waiting
	}
	header, err := p.proveQuorum()
	result := core.Probe{Latency: time.Since(began), Failure: failureOf(err)}
	p.revision = header.GetRevision()
	if asking.Wait(); speaksForMember && (err == nil || result.Leaderless || result.Learner) {
		if err == nil {
			p.conn.noteAnswer()
		}
		askStatus()
		if first {
			result.Latency = statusTook // the first call's time included the dial
		}
		// A proxy may have passed the second call to a member that lags.
		if header != nil && header.GetMemberId() == status.GetHeader().GetMemberId() {
			p.revision = status.Header.GetRevision()
		}
	}
	header, p.peer.Version = cmp.Or(status.GetHeader(), header), cmp.Or(Version(status.GetVersion()), p.peer.Version)
	result.ClusterID, result.MemberID, result.Term, result.Leader = header.GetClusterId(), header.GetMemberId(), header.GetRaftTerm(), status.GetLeader()
	return result
}

// proveQuorum makes a linearizable read. Pings, the health service and Status
// all succeed on a member that is cut off or stalled. The header is nil if the
// member made the read and then refused to show this user the result.
func (p *prober) proveQuorum() (*pb.ResponseHeader, error) {
	for ctx := clientv3.WithRequireLeader(p.ctx); ; {
		// Any user may list the members. But grpc-proxy answers that by itself, and
		// a gateway may forbid it, so then a key is read.
		list, err := pb.NewClusterClient(p.conn).MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
		header := list.GetHeader()
		if header.GetClusterId() == 0 && !fault.FromEtcd(err) && status.Code(err) != codes.Unavailable {
			var reply *pb.RangeResponse
			reply, err = pb.NewKVClient(p.conn).Range(ctx, &pb.RangeRequest{Key: []byte{0}, CountOnly: true})
			header, p.peer.Proxy = reply.GetHeader(), p.peer.Proxy || err == nil || fault.FromEtcd(err)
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

// failureOf describes err, which may be nil, without gRPC's preamble.
func failureOf(err error) core.Failure {
	if err == nil {
		return core.Failure{}
	}
	text := rpctypes.ErrorDesc(err)
	return core.Failure{
		Cause:      errors.New(text),
		Leaderless: text == rpctypes.ErrNoLeader.Error(), Learner: text == rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner),
	}
}
