package conn

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// statusTimeout bounds the wait for a member's status.
const statusTimeout = 2 * time.Second

// Report is what one member said of itself.
type Report struct {
	Endpoint  string
	Address   string             // empty unless the endpoint's name has several
	ClusterID uint64             // 0 if it is unknown, or if the member belongs to another cluster
	Status    *pb.StatusResponse // nil if it did not say
	Healthy   bool
	Err       error // why Status is nil or Healthy is false
}

// Reports asks every member for its status, and waits statusTimeout at most, or
// half the time to the deadline, so that one silent member does not fail it.
func (c *Cluster) Reports(ctx context.Context) ([]Report, error) {
	wait := statusTimeout
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)/2)
	}
	limited, cancel := context.WithTimeout(ctx, wait)
	defer cancel()

	var members []*member
	c.update(func(now time.Time) {
		c.core.ProbeAll(now) // the caller wants to know how they are now
		members = slices.Clone(c.members)
	})
	if members == nil {
		return nil, fault.Closed()
	}
	reports := make([]Report, len(members))
	var asking sync.WaitGroup
	for i, m := range members {
		asking.Go(func() { reports[i] = c.report(limited, m) })
	}
	asking.Wait()
	return reports, ctx.Err()
}

func (c *Cluster) report(ctx context.Context, m *member) Report {
	r, main := m.newReport(), m.mainConn()
	// The core's last word on the member may be old, so it has to prove its quorum now.
	var proof error
	p, proved := c.newProber(main), make(chan struct{})
	go func() {
		defer close(proved)
		_, proof = p.proveQuorum(withToken(ctx, p.token, false))
	}()
	err := c.Direct(ctx, func(ctx context.Context) (err error) {
		// Status panics on a member that has been removed or stopped; see probe.go. Only the answer to the
		// proof shows that it has not stopped. A member without a leader gives that answer at once.
		if _, err := c.newProber(main).listMembers(ctx, false); errors.Is(err, errRemoved) {
			return fault.Unavailable(err.Error())
		}
		if <-proved; rpctypes.ErrorDesc(proof) == rpctypes.ErrStopped.Error() {
			return proof
		}
		r.Status, err = pb.NewMaintenanceClient(main).Status(ctx, &pb.StatusRequest{})
		return err
	})
	<-proved
	if proof == nil && p.peer.Version == "" {
		p.peer.Version = Version(r.Status.GetVersion())
		proof = p.completeProof(withToken(ctx, p.token, false))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	m.version = cmp.Or(Version(r.Status.GetVersion()), m.version)
	r.Healthy = proof == nil && (m.state.Problem() == "" || m.state.Pending())
	if id := r.Status.GetHeader().GetClusterId(); !c.core.Foreign(m.state) && (id != 0 || r.Healthy) {
		r.ClusterID = cmp.Or(c.core.ClusterID(), id) // some versions tell only root their status
	}
	switch {
	case err != nil && (proof == nil || fault.ContextErr(ctx) == nil): // if the proof used up the time, it is the cause
		failure := fault.Classify(context.WithoutCancel(ctx), err)
		r.Healthy, r.Err = r.Healthy && !failure.Transient, failure
	case proof != nil:
		r.Err = fault.Unavailable("it has not proved a quorum: " + rpctypes.ErrorDesc(proof))
	case !r.Healthy:
		r.Err = fault.Unavailable(m.state.Problem())
	}
	return r
}

func (m *member) newReport() Report {
	r := Report{Endpoint: m.name}
	if m.address.IsValid() {
		r.Address = m.address.String()
	}
	return r
}

// Health says which members are healthy, without asking them.
func (c *Cluster) Health() []telemetry.MemberHealth {
	c.mu.Lock()
	defer c.mu.Unlock()
	health := make([]telemetry.MemberHealth, len(c.members))
	for i, m := range c.members {
		r := m.newReport()
		health[i] = telemetry.MemberHealth{Endpoint: r.Endpoint, Address: r.Address, Healthy: m.state.Problem() == ""}
	}
	return health
}
