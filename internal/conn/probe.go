package conn

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// Nobody has asked for a probe, so it must be harmless whatever state the member is in. MemberList and
// a linearizable Range are. Status is not: on a member that has been removed or stopped, and still
// serves gRPC, it panics, which ends a program that embeds etcd. But only Status tells the version and
// the leader. So it is asked only where one of those is needed, and only of a member that has just
// proved its quorum and is in its own member list.

// A probe that hangs may do so because its member has lost the leader, or because of its token. These say
// how long it may take before each of the two causes is tested for.
const testLeaderAfter, testTokenAfter = 500 * time.Millisecond, time.Second

var (
	errRemoved    = errors.New("it has been removed from the cluster")
	errTokenHangs = errors.New("it answers only without the auth token; was it restored from a backup?")
)

// probe makes the member at the other end of conn prove that it has a quorum and is applying entries, and
// reports the result to the core. speaksForMember is true for a Main or a Spare connection, whose result
// stands for the whole member.
//
// A probe has no timeout that would fail it. The core judges an open probe by how many others pass in the
// meantime. After NoReplyTimeout its requests are merely sent again.
func (c *Cluster) probe(conn *conn, speaksForMember bool) {
	defer conn.markProbed()
	p := c.newProber(conn)
	epoch := c.history.Epoch()
	atLeast := epoch.Newest()
	var result core.Probe
	for again := true; again; {
		result, again = p.attempt(speaksForMember)
	}
	c.update(func(now time.Time) {
		m := conn.member
		// Only a member of the chosen cluster can expire the token. Any other would refuse it anyway.
		refused := blamesToken(p.refusal) && c.core.ClusterID() != 0 && !m.state.Refuses(now)
		if (refused || errors.Is(result.Cause, errTokenHangs)) && !c.core.Foreign(m.state) && c.session.isCurrent(p.token) && c.session.drop(p.token) {
			m.state.Refused(errTokenRefused, now)
		}
		// A server that rejects our certificate may close before its alert is
		// read, so the next error can say less than the last.
		if last := m.state.Failure(); isTLSFailure(last) && result.Cause != nil && !isTLSFailure(result.Cause) && !result.Leaderless {
			result.Cause = last
		}
		if result.Cause == nil && p.peer.Since.IsZero() {
			p.peer.Since = now
		}
		conn.peer.Store(&p.peer)
		m.version = cmp.Or(p.peer.Version, m.version)
		result.NoProgress, result.Behind = p.peer.Proxy || result.Cause == nil && !p.peer.TellsProgress(), p.revision != 0 && p.revision < atLeast && epoch.Err() == nil
		c.core.ProbeEnded(conn.state, result, now)
		if result.ClusterID == c.core.ClusterID() {
			epoch.Saw(p.revision)
		}
	})
}

// prober holds the state of one probe.
type prober struct {
	cluster *Cluster
	conn    *conn
	token   *string

	peer     Peer
	refusal  error // why etcd would not show this user the result of its read, or nil
	members  int   // the size of the cluster; 0 if the member did not tell
	revision int64 // the member's revision after a linearizable read; 0 if it did not tell
}

func (c *Cluster) newProber(conn *conn) *prober {
	return &prober{cluster: c, conn: conn, peer: *conn.peer.Load(), token: c.session.token.Load()}
}

// attempt runs the probe, and reports whether it has to be made again.
func (p *prober) attempt(speaksForMember bool) (_ core.Probe, again bool) {
	limited, stop := context.WithTimeout(p.cluster.ctx, NoReplyTimeout)
	defer stop()
	ctx, cancel := context.WithCancelCause(limited)
	defer cancel(nil)
	if p.hasToken() {
		defer time.AfterFunc(testTokenAfter, func() { p.testToken(ctx, cancel) }).Stop()
	}
	if speaksForMember {
		defer time.AfterFunc(testLeaderAfter, func() { p.testLeader(ctx, cancel) }).Stop()
	}
	result := p.run(withToken(ctx, p.token, false), speaksForMember)
	if errors.Is(context.Cause(ctx), errTokenHangs) {
		return core.Probe{Failure: core.Failure{Cause: errTokenHangs}}, false
	}
	return result, result.Cause != nil && errors.Is(fault.ContextErr(ctx), context.DeadlineExceeded) || errors.Is(context.Cause(ctx), rpctypes.ErrNoLeader)
}

// testLeader ends a probe whose member has lost its leader since the probe arrived. etcd would keep
// that probe for its whole timeout, but refuses a new one at once.
func (p *prober) testLeader(ctx context.Context, cancel context.CancelCauseFunc) {
	for local := (prober{conn: p.conn}); ctx.Err() == nil; {
		if _, err := local.listMembers(withToken(ctx, nil, true), false); failureOf(err).Leaderless {
			cancel(rpctypes.ErrNoLeader)
		}
		select {
		case <-time.After(testLeaderAfter):
		case <-ctx.Done():
		}
	}
}

func (p *prober) hasToken() bool { return p.token != nil && *p.token != "" }

// testToken ends a probe that hangs because of its token. A simple token names a raft index, and etcd
// waits for that index before it looks the token up. After a restore, that may take for ever. A member
// that has proved a quorum has applied all there is, so it has no other reason to wait.
func (p *prober) testToken(ctx context.Context, cancel context.CancelCauseFunc) {
	began, without := time.Now(), prober{cluster: p.cluster, conn: p.conn, peer: *p.conn.peer.Load()}
	if _, err := without.proveQuorum(withToken(ctx, nil, false)); err != nil {
		return
	}
	select {
	case <-time.After(testTokenAfter + 4*time.Since(began)):
		cancel(errTokenHangs)
	case <-ctx.Done():
	}
}

// run proves the quorum, and asks for Status if it has to.
func (p *prober) run(ctx context.Context, speaksForMember bool) core.Probe {
	first, began := p.peer.Since.IsZero(), time.Now()
	header, err := p.proveQuorum(ctx)
	result := core.Probe{Latency: time.Since(began), Failure: failureOf(err)}
	route, main := p.cluster.route.Load(), p.conn.member.mainConn().peer.Load()
	if header.GetRaftTerm() == route.term {
		result.Leader = route.leaderID
	}
	switch {
	case result.Leaderless:
		// It must still show its cluster, before it may serve the calls that need no leader.
		if header, err = p.listMembers(ctx, false); errors.Is(err, errRemoved) {
			result.Failure = failureOf(err)
		}
	case err != nil:
	// The main connection has asked for the version only if it has passed a probe.
	case !speaksForMember && first && header != nil && header.MemberId == main.memberID && !main.Since.IsZero():
		p.peer.Version, p.peer.HidesVersion = main.Version, main.HidesVersion
	case first || header == nil || speaksForMember && (result.Leader == 0 || route.comparesRevisions || p.peer.Version == "" && p.peer.HidesVersion):
		p.conn.noteAnswer()
		began := time.Now()
		status := p.askStatus(ctx, header)
		if header, result.Leader = cmp.Or(status.GetHeader(), header), status.GetLeader(); first {
			result.Latency = time.Since(began) // the first call's time included the dial
		}
	}
	if first && result.Cause == nil {
		result.Failure = failureOf(p.completeProof(ctx))
	}
	p.peer.memberID = header.GetMemberId()
	result.ClusterID, result.MemberID, result.Term, result.Members = header.GetClusterId(), header.GetMemberId(), header.GetRaftTerm(), p.members
	return result
}

// askStatus asks the member for its status, and records its version. It returns nil if the member does not
// tell. proof is the header of the read that proved the quorum, or nil.
func (p *prober) askStatus(ctx context.Context, proof *pb.ResponseHeader) *pb.StatusResponse {
	status, err := pb.NewMaintenanceClient(ownRequests{p.conn}).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		p.peer.HidesVersion = isDenial(err)
		return nil
	}
	p.peer.Version = Version(status.Version)
	// A proxy may have passed the second call to a member that lags.
	if proof != nil && proof.MemberId == status.Header.GetMemberId() {
		p.revision = status.Header.GetRevision()
	}
	return status
}

// needsRead reports whether a probe must also read a key. On old versions, MemberList proves no quorum, or
// does not check the auth token.
func (p *prober) needsRead() bool {
	return p.peer.Version != "" && (!p.peer.Version.has(linearizableList) || p.hasToken() && !p.peer.Version.has(listChecksToken))
}

// completeProof follows a proveQuorum that passed before the member had told its version. If MemberList
// is not proof enough on that version, it makes the read that proveQuorum has left out.
func (p *prober) completeProof(ctx context.Context) error {
	if p.peer.Proxy || !p.needsRead() {
		return nil
	}
	_, err := p.read(ctx)
	return p.forgive(err)
}

// proveQuorum makes a linearizable read. Pings, the health service and Status
// all succeed on a member that is cut off or stalled. The header is nil if the
// member made the read and then refused to show this user the result.
func (p *prober) proveQuorum(ctx context.Context) (*pb.ResponseHeader, error) {
	for backoff := (Backoff{}); ; {
		// Any user may list the members. But grpc-proxy answers that by itself, and
		// a gateway may forbid it, so then a key is read.
		header, err := p.listMembers(clientv3.WithRequireLeader(ctx), true)
		indirect := header.GetClusterId() == 0 && !fault.FromEtcd(err) && status.Code(err) != codes.Unavailable && fault.ContextErr(ctx) == nil
		if indirect {
			header, err = p.read(ctx)
			p.peer.Proxy = p.peer.Proxy || err == nil || fault.FromEtcd(err)
		} else if err == nil {
			if p.peer.Proxy = false; p.needsRead() {
				_, err = p.read(ctx)
			}
		}
		if rpctypes.ErrorDesc(err) != rpctypes.ErrLeaderChanged.Error() {
			return header, p.forgive(err)
		}
		select { // there is a new leader to ask
		case <-time.After(backoff.Next(err)):
		case <-ctx.Done():
		}
	}
}

// listMembers returns the header of the member list, and errRemoved if the member is not in it.
func (p *prober) listMembers(ctx context.Context, linearizable bool) (*pb.ResponseHeader, error) {
	list, err := pb.NewClusterClient(ownRequests{p.conn}).MemberList(ctx, &pb.MemberListRequest{Linearizable: linearizable})
	id := list.GetHeader().GetMemberId()
	if p.members = len(list.GetMembers()); id != 0 && p.members > 0 && !slices.ContainsFunc(list.Members, func(m *pb.Member) bool { return m.ID == id }) {
		err = errRemoved
	}
	return list.GetHeader(), err
}

func (p *prober) read(ctx context.Context) (*pb.ResponseHeader, error) {
	reply, err := pb.NewKVClient(ownRequests{p.conn}).Range(clientv3.WithRequireLeader(ctx), &pb.RangeRequest{Key: []byte{0}, CountOnly: true})
	p.revision = cmp.Or(reply.GetHeader().GetRevision(), p.revision)
	return reply.GetHeader(), err
}

// forgive turns a permission error into nil. etcd checks permissions only after it has proved its quorum,
// so such a probe has passed.
func (p *prober) forgive(err error) error {
	switch {
	case isDenial(err):
		p.refusal = fault.Classify(context.Background(), err)
		return nil
	case status.Code(err) == codes.Unimplemented:
		return errors.New("it is not etcd: " + rpctypes.ErrorDesc(err))
	default:
		return err
	}
}

// isDenial reports whether etcd itself has refused the user or the token.
func isDenial(err error) bool {
	return fault.FromEtcd(err) && errors.Is(fault.Classify(context.Background(), err), fault.ErrPermission)
}

// failureOf describes err, which may be nil, without gRPC's preamble.
func failureOf(err error) core.Failure {
	if err == nil {
		return core.Failure{}
	}
	text := rpctypes.ErrorDesc(err)
	if strings.Contains(text, errConnectionLost.Error()) { // gRPC calls that a failed authentication handshake
		return core.Failure{Cause: errConnectionLost}
	}
	return core.Failure{
		Cause:      errors.New(text),
		Leaderless: text == rpctypes.ErrNoLeader.Error(), Learner: text == rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner),
	}
}
