package core

import "time"

// A probe costs etcd as much as a call, and a fleet may have thousands of clients that
// make few calls. So the user's own traffic is the evidence that all is well, and this
// file asks for a probe only where its answer could change a decision.

const (
	// busyProbeInterval is the time between probes when calls may be waiting for the result.
	busyProbeInterval = 200 * time.Millisecond
	// While other members serve the calls, a member that is being avoided gets one probe for this many
	// calls.
	callsPerProbe = 10
	// slowProbeInterval is the time between probes of a sick member that holds up no call, and of a
	// connection whose call blocks by design, such as a Lock.
	slowProbeInterval = 5 * time.Second
	// quietProbeInterval is the time between probes of a connection whose watches get no progress marks.
	// That is so on old versions and behind grpc-proxy, and only a probe can then reveal an outage.
	quietProbeInterval = 2 * time.Second
	// After a failure, the next probe waits for a quarter of the time that the member has been failing,
	// up to longestRedialPause. Each costs a dial and a TLS handshake, unless the member only has no
	// leader, in which case the pause is at most half of that.
	longestRedialPause = 2 * time.Second
	// idleProbeInterval keeps a NAT or a load balancer from dropping a connection that
	// carries nothing, which the next call would find out the hard way.
	idleProbeInterval = 40 * time.Second
)

// ProbeAll has every member probed soon. It is called at any sign that the cluster has changed.
func (c *Core) ProbeAll(now time.Time) { c.probeAllAt = now }

// Wanted takes note that a call has found no member to go to.
func (c *Core) Wanted(now time.Time) { c.wanted = now }

// planProbes adds to plan each connection that is due for a probe. A connection has at most one
// probe open.
func (c *Core) planProbes(now time.Time, plan *Plan) {
	suspicious := c.suspicious(now)
	for i, m := range c.members {
		for _, conn := range m.conns {
			// The idle time differs between members, so that they are not all probed at once.
			idle := now.Sub(conn.received) >= idleProbeInterval+time.Duration(i%3)*slowProbeInterval
			if conn.probing || conn.dead || now.Sub(conn.probeSent) < max(c.probeInterval(conn, suspicious, idle, now), conn.backoff()) {
				continue
			}
			if !conn.owesAnswer() {
				conn.quietSince, conn.missed = now, 0
			}
			conn.probing, conn.probeSent, conn.callsThen = true, now, c.calls
			plan.Probe = append(plan.Probe, conn)
		}
	}
}

// backoff returns the least time between c's last probe and the next.
func (c *Conn) backoff() time.Duration {
	switch pause := c.probeSent.Sub(c.failingSince) / 4; {
	case c.failure == nil:
		return 0
	case c.leaderless:
		return min(pause, longestRedialPause/2)
	default:
		return min(pause, longestRedialPause)
	}
}

// suspicious reports whether all members should be probed as often as possible. That is so while a
// connection is overdue but not yet known to be silent, and just after an election.
func (c *Core) suspicious(now time.Time) bool {
	for _, m := range c.members {
		for _, conn := range m.conns {
			// Nothing depends on a connection that has no calls and would get none.
			if (conn.open > 0 || conn.use == Main && conn.failure == nil) && conn.overdue(now) && conn.silence(now) != silent {
				return true
			}
		}
	}
	return now.Sub(c.election.noticed) < time.Second
}

// probeInterval returns how long after its last probe conn is due for the next.
func (c *Core) probeInterval(conn *Conn, suspicious, idle bool, now time.Time) time.Duration {
	const never = time.Duration(1<<63 - 1)
	m, wanted := conn.member, now.Sub(c.wanted) < time.Second
	unwell := conn.use == Main && m.rank != well
	avoided := unwell || conn.use == Main && m.id == c.election.leader && now.Before(c.avoidLeaderUntil)
	switch {
	case conn.probeSent.IsZero(), conn.use == Main && conn.failure == nil && !c.isConfirmed(m):
		return 0
	case conn.use != Main && conn.use != Spare && conn.open == 0: // nothing depends on it
	case conn.failure == nil && (suspicious || conn.probeSent.Before(c.probeAllAt)):
		return roundInterval
	case conn.probeSent.Before(c.probeAllAt), conn.use == Spare, unwell && wanted && (c.best != well || suspicious), avoided && c.calls-conn.callsThen >= callsPerProbe:
		return busyProbeInterval
	case !conn.waiting.IsZero():
		return min(max(now.Sub(conn.waiting)/4, busyProbeInterval), slowProbeInterval)
	case conn.use == Main && c.anyBehind():
		return time.Second // the others' revisions are what it is compared with
	case conn.noProgress && conn.open > 0:
		return quietProbeInterval
	case unwell:
		return slowProbeInterval
	}
	if idle && !conn.retired {
		return idleProbeInterval
	}
	return never
}
