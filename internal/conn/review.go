package conn

import (
	"slices"
	"time"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// reviewLoop runs a review at every core.Tick, and whenever reviewSoon asks for one.
func (c *Cluster) reviewLoop() {
	for ticks := time.Tick(core.Tick); ; c.update(func(time.Time) {}) {
		select {
		case <-ticks:
		case <-c.wake:
		case <-c.ctx.Done():
			return
		}
	}
}

func (c *Cluster) reviewSoon() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// update runs one review. It tells the core what has happened on each connection, calls observe,
// which may tell it more, and has the core take a Step. It then carries out the plan and publishes
// the new route. It does nothing once the Cluster is closed.
func (c *Cluster) update(observe func(now time.Time)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return
	}
	now := time.Now()
	for _, m := range c.members {
		m.observe(now)
	}
	if c.wanted.Swap(false) {
		c.core.Wanted(now)
	}
	if c.route.Load().anyWriteOverdue(now) {
		c.core.WriteOverdue()
	}
	observe(now)
	for _, m := range c.members {
		m.renewMain(now)
	}
	plan := c.core.Step(now)
	if plan.NewHistory != "" {
		c.history.Restart(plan.NewHistory)
	}
	for _, m := range c.members {
		c.carryOut(plan, m)
	}
	c.publish(c.newRoute(plan.Route))
	for _, line := range plan.Logs {
		c.log.write(line)
	}
	close(c.reviewed)
	c.reviewed = make(chan struct{})
}

// observe tells the core of m's new connections, and what has happened on each.
// The caller holds the Cluster's lock.
func (m *member) observe(now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, conn := range m.conns {
		if conn.state == nil {
			conn.state = m.state.AddConn(conn.use, now)
		}
		m.cluster.core.Observe(conn.state, conn.takeActivity(), now)
		for call := range conn.calls {
			if call.Kind != core.Stream {
				m.cluster.core.Awaits(conn.state, call.Began, now)
			} else if sent := call.unanswered.Load(); sent != nil && m.cluster.core.Awaits(conn.state, *sent, now) && !call.traffic.renewal {
				call.unanswered.Store(nil) // etcd ignores some requests of a watch, so probe once and stop waiting
			}
		}
	}
}

// renewMain replaces m's main connection if that is dead. The caller holds the Cluster's lock.
func (m *member) renewMain(now time.Time) {
	if !m.state.NeedsMain(now) {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if conn, err := m.addConn(core.Main); err == nil { // the same options have dialled before
		conn.state = m.state.AddConn(core.Main, now)
	}
}

// carryOut does the part of plan that concerns m, and cancels each of m's calls that the core says
// to abandon. The caller holds the Cluster's lock.
func (c *Cluster) carryOut(plan core.Plan, m *member) {
	if slices.Contains(plan.Resolve, m.state) && m.address.IsValid() {
		c.startResolving(m.endpoint)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if slices.Contains(plan.Redial, m.state) {
		_, _ = m.addConn(core.Spare) // the same options have dialled before
	}
	m.conns = slices.DeleteFunc(m.conns, func(conn *conn) bool {
		closing := slices.Contains(plan.Close, conn.state)
		if closing {
			c.workers.Go(conn.close)
		}
		return closing
	})
	for _, conn := range m.conns {
		if conn.state == nil {
			continue // a call has just dialled it
		}
		conn.use, conn.retired, conn.admitted = conn.state.Use(), conn.state.Retired(), c.core.Admits(conn.state)
		if conn.use == core.Main {
			m.main = conn
		}
		if slices.Contains(plan.Probe, conn.state) {
			speaksForMember := conn.use == core.Main || conn.use == core.Spare
			c.workers.Go(func() { c.probe(conn, speaksForMember) })
		}
		for call := range conn.calls {
			if reason := c.core.ReasonToAbandon(conn.state, call.current()); reason != "" && !call.pinned.Load() {
				call.cancel(fault.Unavailable(reason))
			}
		}
	}
}
