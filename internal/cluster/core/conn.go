package core

import (
	"slices"
	"time"
)

// Use says what a connection carries.
type Use uint8

// The uses.
const (
	Main     Use = iota // small calls, and the probes that speak for the member
	Overflow            // small calls beyond the stream limit of Main
	Bulk                // calls with a large request or reply
	Scans               // streams that end by themselves: lists and snapshots
	Streams             // streams that wait for events
	Spare               // nothing yet; it replaces Main if that stays silent
)

const (
	busyProbeInterval = 200 * time.Millisecond
	idleProbeInterval = time.Second
	// unusedProbeInterval keeps a NAT or a load balancer from dropping a connection
	// that carries nothing, which the next call would find out the hard way.
	unusedProbeInterval = 20 * time.Second
	// roundInterval is the least time between two probes that both count against
	// a silent connection. It is under a Tick, so that each Tick can add one.
	roundInterval = Tick * 4 / 5
)

// A connection that owes an answer misses a round each time that another passes
// a probe which was sent after the silence began. Nearby, a round takes a Tick.
const (
	slowAfterRounds   = 3
	silentAfterRounds = 18
	// While the member shows life on another connection, this one may only be
	// waiting for its share of a thin link.
	excusedRounds = 65
	// excuseLasts is how long a sign of life excuses the other connections.
	excuseLasts = time.Second
)

// Conn is what is known of one connection. Each is probed and judged by itself,
// because a load balancer may lead each to another member.
type Conn struct {
	member  *Member
	use     Use
	retired bool // it takes no new calls, and closes after its last one
	added   time.Time

	open, uploading int       // as in the last Activity
	used            time.Time // when it last carried a call that awaits an answer
	alive           time.Time // its last sign of life

	probing    bool
	probeSent  time.Time // of the last probe, open or not
	provedAt   time.Time // when the last probe that passed was sent
	latencies  []time.Duration
	failure    error // of the last probe or call, until a probe passes
	leaderless bool  // failure is a member's word that it has no leader

	// These three mean something only while it owes an answer.
	quietSince time.Time
	missed     int       // rounds since quietSince
	lastRound  time.Time // when the probe of the last such round was sent

	// lateAt is when it last missed a round while slow. It stays set aside until
	// it passes a probe that was sent after that.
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
	Used      bool // it carried a call that awaits an answer, which a watch does not
	Answered  bool // a call, or a step of a probe, got an answer that takes a quorum
	Received  bool // any bytes arrived, if only the acknowledgement of an upload
	Streaming bool // more arrived at once than an acknowledgement takes
}

// Observe takes note of what happened on c.
func (c *Conn) Observe(a Activity, now time.Time) {
	c.open, c.uploading = a.Open, a.Uploading
	if a.Used || a.Open > 0 && c.use == Streams {
		c.used = now
	}
	// A member that is stalled or cut off still acknowledges bytes, and still
	// reports a watch's progress. So a few bytes count only towards a transfer.
	transferring := a.Uploading > 0 || c.use == Bulk || c.use == Scans
	acknowledged := a.Received && transferring && c.failure == nil
	if a.Answered || a.Streaming || acknowledged {
		c.alive, c.quietSince, c.missed = now, now, 0
	}
}

// Failed takes note of a call or a probe that found no connection, no leader or
// no etcd. The connection is out of use until a probe passes.
func (c *Conn) Failed(cause error, leaderless bool, now time.Time) {
	if !c.owesAnswer() {
		c.quietSince, c.missed = now, 0
	}
	c.failure, c.leaderless = cause, leaderless
}

// Probe is the result of asking a member to prove that it has a quorum.
type Probe struct {
	Failure    error // nil if it passed
	Leaderless bool  // Failure is the member's word that it has no leader
	Latency    time.Duration

	ClusterID, MemberID, Leader, Term uint64 // each is 0 if the member did not tell it
}

// ProbeEnded takes note of the result of a probe that a Plan asked for.
func (c *Core) ProbeEnded(conn *Conn, p Probe, now time.Time) {
	if p.Failure != nil {
		conn.Failed(p.Failure, p.Leaderless, now)
		conn.probing = false
		return
	}
	conn.probing, conn.failure, conn.leaderless = false, nil, false
	conn.alive, conn.provedAt, conn.missed = now, conn.probeSent, 0
	conn.latencies = append(conn.latencies[max(0, len(conn.latencies)-1):], p.Latency)
	if conn.use == Main {
		c.identify(conn.member, p)
	}
	for _, m := range c.members {
		for _, other := range m.conns {
			other.countRound(conn.probeSent)
		}
	}
}

// countRound notes that another connection passed a probe, which left at sent.
func (c *Conn) countRound(sent time.Time) {
	if c.owesAnswer() && sent.Sub(c.quietSince) > c.latency() && sent.Sub(c.lastRound) >= roundInterval {
		c.missed++
		c.lastRound = sent
		if c.missed >= slowAfterRounds && c.failure == nil {
			c.lateAt = sent
		}
	}
}

func (c *Conn) owesAnswer() bool { return c.probing || c.failure != nil }

// overdue reports whether an answer should have come by now.
func (c *Conn) overdue(now time.Time) bool {
	return c.owesAnswer() && now.Sub(c.quietSince) >= max(roundInterval, 2*c.latency())
}

// latency is the lesser of the last two, so that one slow probe changes nothing.
func (c *Conn) latency() time.Duration {
	if len(c.latencies) == 0 {
		return 0
	}
	return slices.Min(c.latencies)
}

// silence returns well, slow or silent.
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

// suspicious reports whether a judgement is waiting for evidence, which probes
// of all members then gather as fast as they may.
func (c *Core) suspicious(now time.Time) bool {
	for _, m := range c.members {
		for _, conn := range m.conns {
			if conn.use != Spare && conn.overdue(now) && conn.silence(now) != silent {
				return true
			}
		}
	}
	return now.Sub(c.election.noticed) < time.Second
}

func (c *Conn) probeDue(now time.Time, suspicious bool) bool {
	if c.probing {
		return false
	}
	if c.use != Main && c.use != Spare && c.open == 0 {
		return !c.retired && min(now.Sub(c.probeSent), now.Sub(c.used)) >= unusedProbeInterval
	}
	slowedDown := len(c.latencies) == 2 && muchSlower(c.latencies[1], c.latencies[0])
	interval := idleProbeInterval
	switch {
	case c.failure != nil:
		interval = busyProbeInterval
	case suspicious || slowedDown:
		interval = roundInterval
	case c.use != Streams && !c.used.Before(c.probeSent), c.use == Main && c.member.rank != well:
		interval = busyProbeInterval
	}
	return now.Sub(c.probeSent) >= interval
}

func (c *Conn) beginProbe(now time.Time) {
	if !c.owesAnswer() {
		c.quietSince, c.missed = now, 0
	}
	c.probing, c.probeSent = true, now
}
