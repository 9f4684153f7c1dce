package core

import "time"

// A follower that has not yet missed its leader forwards writes to it, and if the leader is dead they
// are lost without a word. Their callers cannot be told whether they were applied. So while the leader
// is in doubt, writes are held back, and a member gets them again only once it has shown that it has
// a working leader: by passing a probe, or by answering a write.
//
// Doubt begins when the leader's connection breaks, when a member says that it has no leader, or when
// a write is overdue. The last is the only sign that a client of the followers gets.

// minWriteSlack is the least by which a write must be later than usual to be overdue. Each millisecond
// of it lets more writes go to a dead leader, and a false alarm costs only a probe of each member.
const minWriteSlack = 20 * time.Millisecond

// leaderDoubt is the state of that doubt.
type leaderDoubt struct {
	count int // how often doubt has begun; a member is writable while its confirmed field equals this
	// lostAt is when there was last real evidence against the leader, such as a broken connection. The
	// answer to a request that was sent before then proves nothing, since it may already have been on its
	// way.
	lostAt time.Time
}

// WriteOverdue takes note that a WriteTimer has run out.
func (c *Core) WriteOverdue() { c.leaderDoubt.count++ }

// noteLoss takes note that conn, which was working, has failed or is lost.
func (c *Core) noteLoss(conn *Conn, leaderless bool, now time.Time) {
	mayLead := c.election.leader == 0 || conn.member.id == c.election.leader
	if c.belongs(conn.member) && (leaderless || mayLead && conn.use == Main) {
		c.leaderDoubt = leaderDoubt{c.leaderDoubt.count + 1, now}
	}
}

// Confirm records that m has answered a request which needs a leader, and which left at sent. m may then be
// sent writes again.
func (c *Core) Confirm(m *Member, sent time.Time) {
	if !sent.Before(c.leaderDoubt.lostAt) {
		m.confirmed = c.leaderDoubt.count
	}
}

func (c *Core) isConfirmed(m *Member) bool { return m.confirmed == c.leaderDoubt.count }

// WriteTimer notices when a member has left its writes unanswered for longer than usual. It learns
// what is usual as TCP does for its retransmissions, so a cluster that is only slow does not set it
// off. The zero value has seen no write.
type WriteTimer struct {
	since           time.Time // when the first write since the last answer left; zero if none has
	mean, deviation time.Duration
}

// Sent takes note of a write.
func (t *WriteTimer) Sent(now time.Time) {
	if t.since.IsZero() {
		t.since = now
	}
}

// Answered takes note of the answer to a write, which took latency.
func (t *WriteTimer) Answered(latency time.Duration) {
	if t.since = (time.Time{}); t.mean == 0 {
		t.mean = latency
		return
	}
	// One answer after a stall must not hide the next fault, so it counts only as somewhat late.
	late := min(latency, 4*t.timeout(0)) - t.mean
	t.deviation += (late.Abs() - t.deviation) / 4
	t.mean += late / 8
}

func (t *WriteTimer) timeout(roundTrip time.Duration) time.Duration {
	return max(t.mean, roundTrip) + max(4*t.deviation, minWriteSlack)
}

// Expired reports, once, that the member's answer is overdue. roundTrip is its probes' latency.
func (t *WriteTimer) Expired(roundTrip time.Duration, now time.Time) bool {
	expired := !t.since.IsZero() && now.Sub(t.since) > t.timeout(roundTrip)
	if expired {
		t.since = time.Time{}
	}
	return expired
}
