package cluster

import (
	"strconv"
	"time"

	"github.com/modrev-kv/modrev/internal/fault"
)

const reviewInterval = 100 * time.Millisecond

// route says where calls go. It is never changed once published.
type route struct {
	usable  []*member    // all of the best rank, unless that is down
	leader  *member      // one of usable, or nil
	settled bool         // usable are well
	failure *fault.Error // set if usable is empty
}

// pick sends cheap calls to the leader, which saves them a hop, and spreads
// ranges and streams over the members.
func (c *Cluster) pick(r *route, kind kind) (*member, *fault.Error) {
	switch {
	case r.failure != nil:
		return nil, r.failure
	case r.leader != nil && (kind == write || kind == pointRead):
		return r.leader, nil
	default:
		return r.usable[c.turn.Add(1)%uint64(len(r.usable))], nil
	}
}

// reroute publishes a route from the members' health and returns the best
// rank. The caller holds mu.
func (c *Cluster) reroute(now time.Time) rank {
	c.markForeign()
	best := down
	for _, m := range c.members {
		c.setRank(m, m.health.rank(now, m.lastAnswer()))
		best = min(best, m.rank)
	}
	c.noteElection(now, best)
	next := &route{settled: best == well}
	for _, m := range c.members {
		if m.rank == best && best != down {
			next.usable = append(next.usable, m)
			if m.health.id != 0 && m.health.id == c.election.leader {
				next.leader = m
			}
		}
	}
	if best == down {
		next.failure = fault.Unavailable(c.problems()).Unsent()
	}
	if c.ctx.Err() == nil {
		c.route.Store(next)
	}
	return best
}

// markForeign keeps calls from being split between clusters. It goes by the
// majority, and not by the first seen, so that a restored cluster is followed.
func (c *Cluster) markForeign() {
	known, votes := 0, map[uint64]int{}
	for _, m := range c.members {
		if id := m.health.clusterID; id != 0 {
			known++
			votes[id]++
		}
	}
	for _, m := range c.members {
		m.health.foreign = m.health.clusterID != 0 && 2*votes[m.health.clusterID] <= known
	}
}

func (c *Cluster) setRank(m *member, r rank) {
	if !m.health.proven && r < silent {
		m.rank, m.reported = r, false
		return
	}
	if aside := r != well; aside != m.reported {
		m.reported = aside
		if aside {
			c.log.Warn("etcd member set aside", "endpoint", m.name, "reason", m.health.problem())
		} else {
			c.log.Info("etcd member readmitted", "endpoint", m.name)
		}
	}
	m.rank = r
}

func (c *Cluster) noteElection(now time.Time, best rank) {
	var newest election
	for _, m := range c.members {
		if h := &m.health; m.rank == best && (h.term > newest.term || h.term == newest.term && newest.leader == 0) {
			newest = election{leader: h.leader, term: h.term}
		}
	}
	switch {
	case newest.term == 0 || best >= silent:
	case newest.term == c.election.term:
		c.election.leader = newest.leader
	case c.election.term == 0:
		c.election = newest
	case newest.term > c.election.term || best == well: // a restored cluster starts its terms again
		newest.noticed = now
		c.election = newest
		c.log.Info("etcd leader changed", "leader", strconv.FormatUint(newest.leader, 16), "term", newest.term)
	}
}

// reviewLoop notices probes that are overdue and frees the calls that are stuck.
func (c *Cluster) reviewLoop() {
	for c.pause(reviewInterval) {
		c.mu.Lock()
		now := time.Now()
		best := c.reroute(now)
		for _, m := range c.members {
			m.abandon(func(call *call) *fault.Error {
				return call.reasonToAbandon(now, m.rank, best, c.election.noticed)
			})
		}
		c.mu.Unlock()
	}
}

// pause reports whether the Cluster is still open after d.
func (c *Cluster) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-c.ctx.Done():
		return false
	}
}

// markDown takes a member out of the route until a probe passes.
func (c *Cluster) markDown(m *member, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.health.failure == nil {
		m.health.failure = cause
		c.reroute(time.Now())
		select {
		case m.probeNow <- struct{}{}:
		default:
		}
	}
}
