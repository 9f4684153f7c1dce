package cluster

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Report is what one member said of itself.
type Report struct {
	Endpoint  string
	ClusterID uint64             // 0 if unknown, or foreign
	Status    *pb.StatusResponse // nil if it did not say
	Healthy   bool
	Err       error // why Status is nil or Healthy is false
}

// Reports asks every member for its status, and waits silentAfter at most, or
// half the time to the deadline, so that one silent member does not fail it.
func (c *Cluster) Reports(ctx context.Context) ([]Report, error) {
	if c.ctx.Err() != nil {
		return nil, fault.Closed()
	}
	wait := silentAfter
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)/2)
	}
	limited, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	// Without a quorum nobody can sign in; each member's refusal then says so.
	limited, _ = c.Authorize(limited)

	c.mu.Lock()
	members := slices.Clone(c.members)
	c.mu.Unlock()
	reports := make([]Report, len(members))
	var asking sync.WaitGroup
	for i, m := range members {
		asking.Go(func() { reports[i] = c.report(limited, m) })
	}
	asking.Wait()
	return reports, ctx.Err()
}

func (c *Cluster) report(ctx context.Context, m *member) Report {
	status, err := pb.NewMaintenanceClient(m.conn.Load()).Status(ctx, &pb.StatusRequest{})
	c.mu.Lock()
	defer c.mu.Unlock()
	r := Report{Endpoint: m.name, Status: status, Healthy: m.rank == well || !m.health.proven && m.rank == slow}
	if id := status.GetHeader().GetClusterId(); !m.health.foreign && (id != 0 || r.Healthy) {
		r.ClusterID = cmp.Or(id, m.health.clusterID) // some versions tell only root their status
	}
	if err != nil {
		failure := fault.Classify(context.WithoutCancel(ctx), err)
		r.Healthy, r.Err = r.Healthy && !failure.Transient, failure
	} else if !r.Healthy {
		r.Err = fault.Unavailable(m.health.problem())
	}
	return r
}

// Health says, by endpoint, which members are well.
func (c *Cluster) Health() map[string]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	health := make(map[string]bool, len(c.members))
	for _, m := range c.members {
		health[m.name] = m.rank == well
	}
	return health
}
