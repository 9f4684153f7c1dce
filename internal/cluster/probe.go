package cluster

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	busyProbeInterval = 200 * time.Millisecond
	idleProbeInterval = time.Second
)

func (c *Cluster) probeLoop(m *member) {
	lastGood := time.Now()
	for m.ctx.Err() == nil {
		prompt, err := c.probe(m)
		switch {
		case err == nil:
			lastGood = time.Now()
		case m.ctx.Err() == nil && min(time.Since(lastGood), time.Since(m.lastAnswer())) >= redialAfter:
			// The connection may be black-holed, or lead through a load
			// balancer to a sick member.
			if next, err := dial(m.endpoint, c.cfg); err == nil {
				m.disconnect(next, fault.Unavailable("no answer from "+m.name))
			}
			lastGood = time.Now()
		}
		m.awaitNextProbe(prompt)
	}
}

func (m *member) awaitNextProbe(mayIdle bool) {
	for range idleProbeInterval / busyProbeInterval {
		select {
		case <-time.After(busyProbeInterval):
			if used := m.takeUsed(); used || !mayIdle {
				return
			}
		case <-m.probeNow:
			return
		case <-m.ctx.Done():
			return
		}
	}
}

// probe makes the member prove that it has a quorum and is applying, with a
// linearizable member list, and then asks it who leads. Pings, the health
// service and Status alone all succeed on a member that is cut off or stalled.
func (c *Cluster) probe(m *member) (prompt bool, err error) {
	ctx, cancel := context.WithTimeout(m.ctx, redialAfter)
	defer cancel()
	token := c.session.token.Load()
	ctx = withToken(ctx, token, true)

	late, unknownCalls := false, 0
	step := func(call func() error) error {
		c.mu.Lock()
		m.health.waiting = time.Now()
		c.mu.Unlock()
		err := call()
		c.mu.Lock()
		late = late || m.health.silence(time.Now(), m.lastAnswer()) > slowAfter
		c.mu.Unlock()
		if grpcstatus.Code(err) == codes.Unimplemented {
			if unknownCalls++; unknownCalls == 2 {
				return errors.New("it speaks gRPC, but is not etcd")
			}
		}
		return c.probeFailure(ctx, token, err)
	}
	var list *pb.MemberListResponse
	var status *pb.StatusResponse
	err = step(func() (err error) {
		list, err = pb.NewClusterClient(m.conn.Load()).MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
		return err
	})
	if err == nil {
		err = step(func() (err error) {
			status, err = pb.NewMaintenanceClient(m.conn.Load()).Status(ctx, &pb.StatusRequest{})
			return err
		})
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if m.ctx.Err() != nil {
		return false, m.ctx.Err()
	}
	m.health.record(list, status, late, err)
	c.reroute(time.Now())
	close(c.probed)
	c.probed = make(chan struct{})
	return m.rank == well, err
}

// probeFailure returns nil for errors that only a working member gives, such
// as a refusal to tell this user its status.
func (c *Cluster) probeFailure(ctx context.Context, token *string, err error) error {
	if err == nil {
		return nil
	}
	failure := fault.Classify(ctx, err)
	c.session.expire(token, failure)
	switch {
	case errors.Is(failure, context.DeadlineExceeded):
		return errors.New("no answer")
	case failure.Transient && !errors.Is(failure, rpctypes.ErrLeaderChanged):
		return err
	default:
		return nil
	}
}

func (h *health) record(list *pb.MemberListResponse, status *pb.StatusResponse, late bool, err error) {
	h.waiting, h.late = time.Time{}, late
	// A server that rejects our certificate may close before its alert is
	// read, so the next error can say less than the last.
	if err == nil || !isTLSFailure(h.failure) || isTLSFailure(err) {
		h.failure = err
	}
	if err != nil {
		return
	}
	h.proven = true
	header := list.GetHeader()
	if status != nil {
		header, h.leader = status.Header, status.Leader
	}
	if header != nil {
		h.clusterID, h.id, h.term = header.ClusterId, header.MemberId, header.RaftTerm
	}
}
