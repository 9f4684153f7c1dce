package core

import (
	"errors"
	"slices"
	"time"
)

// Use says what a connection carries.
type Use uint8

// The uses.
const (
	Main     Use = iota // small calls, and the probes by which the member is ranked
	Overflow            // small calls beyond the stream limit of Main
	Bulk                // calls with a large request or reply
	Scans               // streams that end by themselves: lists and snapshots
	Streams             // streams that wait for events
	Backlogs            // such streams, if they are not always read
	Spare               // nothing yet; it replaces Main if that stays silent
)

// roundInterval is the least time between two probes that both count as rounds against a silent connection.
// It is a little under a Tick, so that each Tick can add one round.
const roundInterval = Tick * 4 / 5

// A connection that owes an answer misses a round each time that another passes
// a probe which was sent after the silence began. Nearby, a round takes a Tick.
const (
	slowAfterRounds   = 3
	silentAfterRounds = 18
	// excusedRounds replaces silentAfterRounds while the member shows life on another connection,
	// since this one may only be waiting for its share of a thin link.
	excusedRounds = 65
	// excuseLasts is how long a sign of life excuses the other connections.
	excuseLasts = time.Second
)

// Conn is what is known of one connection. Each is probed and judged by itself,
// because a load balancer may lead each to another member, or another cluster. For the
// same reason a connection that is lost is never dialled again, but replaced.
type Conn struct {
	member  *Member
	use     Use
	retired bool // it takes no new calls, and is closed when its last call ends
	dead    bool // it is lost or has failed for good, and must be replaced
	added   time.Time

	proven     bool   // a probe has been answered on it, which has set the next two fields
	cluster    uint64 // the ID of the cluster that it leads to; 0 if the member would not say
	noProgress bool   // see Probe

	// behindAt is when the member last showed a lower revision than the cluster is known to have reached. It
	// is zero once the member has caught up.
	behindAt time.Time

	open, uploading int       // as in the last Activity
	used            time.Time // when it last carried a call
	received        time.Time // when any bytes last arrived
	waiting         time.Time // when the newest of its overdue calls began; zero if none is
	alive           time.Time // its last sign of life

	probing      bool            // a probe has been sent and has not ended
	probeSent    time.Time       // when the last probe was sent
	callsThen    int             // the value of Core.calls at that time
	provedAt     time.Time       // when the last probe that passed was sent
	latencies    []time.Duration // how long the last two probes that passed took
	failure      error           // why the last probe or call failed; nil once a probe has passed
	leaderless   bool            // that failure was the member's own answer: it has no leader, or is a learner
	learner      bool
	failingSince time.Time // when it began to fail in this way; zero if failure is nil

	// The next three fields are meaningful only while the connection owes an answer. quietSince is when it
	// began to owe one, or the time of its last sign of life if that is later.
	quietSince time.Time
	missed     int       // how many rounds it has missed since quietSince
	lastRound  time.Time // when the probe of the last such round was sent

	// lateAt is when it last missed a round while it was already slow. It stays set aside until it passes a
	// probe that was sent after that time.
	lateAt time.Time
}

// Use returns what c carries. A Spare can become Main.
func (c *Conn) Use() Use { return c.use }

// Retired reports whether c must get no new calls.
func (c *Conn) Retired() bool { return c.retired }

// Activity is what happened on a connection since its last Activity.
type Activity struct {
	Open      int  // calls and streams that are on it now
	Uploading int  // bytes in its open requests that are large
	Calls     int  // how many calls began on it
	Lost      bool // it has closed, or the server has asked for that
	Answered  bool // a call, or a step of a probe, got an answer that takes a quorum
	Served    bool // a call other than a sign-in got such an answer
	Received  bool // any bytes arrived, if only the acknowledgement of an upload
	Streaming bool // more arrived at once than an acknowledgement takes
}

// Observe takes note of what happened on conn. The caller then calls Awaits for each request that
// is open on it.
func (c *Core) Observe(conn *Conn, a Activity, now time.Time) {
	if a.Calls > 0 {
		c.calls, c.wanted = c.calls+a.Calls, now
	}
	if a.Lost && !conn.dead {
		c.noteLoss(conn, false, now)
		conn.dead = true
		c.ProbeAll(now)
	}
	if a.Served && !conn.member.Refuses(now) {
		conn.member.refusal = refusal{}
	}
	conn.observe(a, now)
}

// Awaits records that a request on conn, which left at sent, is still unanswered. It reports whether the
// answer is overdue.
func (c *Core) Awaits(conn *Conn, sent, now time.Time) bool {
	if !conn.late(sent, now) {
		return false
	}
	c.wanted = now // the call may need another member, so those that have no leader must go on being probed
	if sent.After(conn.waiting) {
		conn.waiting = sent
	}
	return true
}

func (c *Conn) observe(a Activity, now time.Time) {
	c.open, c.uploading = a.Open, a.Uploading
	if c.waiting.Before(c.probeSent) {
		c.waiting = time.Time{}
	}
	if a.Calls > 0 || a.Open > 0 {
		c.used = now
	}
	if a.Received || a.Answered {
		c.received = now
	}
	// A member that is stalled or cut off still acknowledges bytes, and still reports a watch's
	// progress. So a few bytes are a sign of life only where a large transfer may be under way.
	transferring := a.Uploading > 0 || c.use == Bulk || c.use == Scans
	acknowledged := a.Received && transferring && c.failure == nil
	if a.Answered || a.Streaming || acknowledged {
		c.alive, c.quietSince, c.missed = now, now, 0
	}
}

// Failure is what a call or a probe met in place of a member that can serve it.
type Failure struct {
	Cause error
	// A member that has no leader, or is a learner, can still serve some calls.
	Leaderless, Learner bool
}

// Failed takes conn out of use. If the failure is the member's answer that it has no leader, conn is used
// again once a probe passes. After any other failure it is replaced.
func (c *Core) Failed(conn *Conn, f Failure, now time.Time) {
	if !conn.owesAnswer() {
		conn.quietSince, conn.missed = now, 0
	}
	if conn.failure == nil && !conn.retired {
		c.noteLoss(conn, f.Leaderless, now)
		c.ProbeAll(now)
	}
	// Restart the backoff if the failure is of a new kind. A member that has begun to answer, if only to say
	// that it has no leader, is likely to recover soon.
	if conn.failure == nil || !conn.leaderless && (f.Leaderless || f.Learner) || errors.Is(f.Cause, ErrOtherCluster) && !errors.Is(conn.failure, ErrOtherCluster) {
		conn.failingSince = now
	}
	conn.failure, conn.leaderless, conn.learner = f.Cause, f.Leaderless || f.Learner, f.Learner
	conn.dead = conn.dead || !conn.leaderless
}

// Probe is the result of asking a member to prove that it has a quorum.
type Probe struct {
	Failure // with no Cause if it passed
	Latency time.Duration
	// NoProgress says that its watches get no answers to progress requests, so that only a probe
	// shows whether a quiet one is still served.
	NoProgress bool
	Members    int  // in the cluster; 0 if the member did not tell
	Behind     bool // its revision is lower than one that was known before the probe

	ClusterID, MemberID, Leader, Term uint64 // each is 0 if the member did not tell it
}

// ProbeEnded takes note of the result of a probe that a Plan asked for.
func (c *Core) ProbeEnded(conn *Conn, p Probe, now time.Time) {
	if (p.Cause == nil || p.Leaderless || p.Learner) && !c.identify(conn, p, now) {
		p.Failure = Failure{Cause: ErrOtherCluster}
	}
	if p.Cause != nil {
		c.Failed(conn, p.Failure, now)
		conn.probing = false
		return
	}
	conn.probing, conn.failure, conn.leaderless, conn.learner = false, nil, false, false
	conn.alive, conn.provedAt, conn.missed = now, conn.probeSent, 0
	c.Confirm(conn.member, conn.probeSent)
	conn.latencies = append(conn.latencies[max(0, len(conn.latencies)-1):], p.Latency)
	if p.Behind && p.ClusterID == c.identity.id {
		c.Behind(conn, now)
	} else if conn.probeSent.Sub(conn.behindAt) > behindLasts {
		conn.behindAt = time.Time{}
	}
	for _, m := range c.members {
		for _, other := range m.conns {
			other.countRound(conn.probeSent)
		}
	}
}

// countRound notes that another connection passed a probe, which left at sent. That counts as a
// round missed by c if c's own answer was already due when the probe left.
func (c *Conn) countRound(sent time.Time) {
	if c.owesAnswer() && sent.Sub(c.quietSince) > c.latency() && sent.Sub(c.lastRound) >= roundInterval {
		c.missed++
		c.lastRound = sent
		if c.missed >= slowAfterRounds && c.failure == nil {
			c.lateAt = sent
		}
	}
}

// owesAnswer reports whether c has a probe open, or has failed and not passed one since.
func (c *Conn) owesAnswer() bool { return c.probing || c.failure != nil }

// overdue reports whether the answer to a probe should have come by now.
func (c *Conn) overdue(now time.Time) bool { return c.owesAnswer() && c.late(c.quietSince, now) }

// late reports whether a request that left at sent should have been answered by now.
func (c *Conn) late(sent, now time.Time) bool {
	return now.Sub(sent) >= max(roundInterval, 2*c.latency())
}

// latency returns the lesser of the last two probes' latencies, so that one slow probe changes
// nothing.
func (c *Conn) latency() time.Duration {
	if len(c.latencies) == 0 {
		return 0
	}
	return slices.Min(c.latencies)
}

// silence returns well, slow or silent, by the rounds that c has missed. If another connection to
// the member has just shown life, c is excused: it takes excusedRounds to become silent, and unless
// it is Main it does not become slow.
func (c *Conn) silence(now time.Time) rank {
	excused := !c.retired && slices.ContainsFunc(c.member.conns, func(other *Conn) bool {
		return other != c && other.use != Spare && other.missed < slowAfterRounds && now.Sub(other.alive) < excuseLasts
	})
	switch {
	case c.missed >= excusedRounds, c.missed >= silentAfterRounds && !excused:
		return silent
	case c.missed >= slowAfterRounds && (!excused || c.use == Main):
		return slow
	default:
		return well
	}
}
