// Package core decides where calls go and when to give up on one. It does no I/O and reads no
// clock: observations go in, and a Plan comes out of Step. A Core is not safe for concurrent use.
//
// It acts only on positive evidence. A timeout for each attempt would be simpler, but it cannot
// tell a dead member from a thin link, a stall of the whole network or a pause of this process. It
// would then restart reads that were about to finish, and turn writes that were about to succeed
// into unknown outcomes. So silence is not measured in seconds, but in rounds: the probes that
// other connections have passed meanwhile. A probe is a linearizable read, which only a member with
// a quorum can answer.
//
// A failover from a member that has frozen goes like this:
//
//   - A call's answer is overdue, so its connection is probed (probe.go).
//   - That probe is overdue too, so the other members are probed at every Tick.
//   - Each probe that they pass is a round that the frozen connection has missed. After
//     slowAfterRounds it is slow, and after silentAfterRounds it is silent (conn.go).
//   - A member is ranked by its Main connection (member.go), and new calls go only to the members
//     of the best rank (route.go). The others are said to be set aside.
//   - Calls in flight are abandoned according to what that costs: small reads once the connection
//     is slow, and most others only once it is silent (call.go).
//
// If that member was the leader, new writes are meanwhile held back (leader.go).
package core

import (
	"log/slog"
	"slices"
	"time"
)

const (
	// Tick is how often Step must be called, at least.
	Tick = 100 * time.Millisecond
	// pauseAfter is the gap between two Steps which shows that this process was
	// not running.
	pauseAfter = time.Second
)

// Core knows the members of one cluster and the connections to them. The zero
// value has none.
type Core struct {
	members     []*Member
	identity    identity
	election    election
	leaderDoubt leaderDoubt
	best        rank // the best rank of any member, as of the last Step

	calls            int       // how many calls have begun, in all
	wanted           time.Time // when a call last began, was overdue, or failed to find a member
	probeAllAt       time.Time // when ProbeAll was last called; earlier probes are out of date
	behindSeen       time.Time // when a member last showed too low a revision
	avoidLeaderUntil time.Time // until then, the leader is not preferred; see avoidLeaderFor
	stepped          time.Time // the time of the last Step
	awake            time.Time // when this process started, or last resumed after a pause
	logs             []Log     // the lines that the next Plan will carry
}

// Plan is what one Step decided.
type Plan struct {
	Route   Route
	Probe   []*Conn   // probe each, and call ProbeEnded with the result
	Close   []*Conn   // close each; they carry no calls, and the Core has forgotten them
	Redial  []*Member // dial a Spare connection to each
	Resolve []*Member // look up the name of each again
	Logs    []Log
	// NewHistory, if not empty, says why revisions no longer mean what they did.
	NewHistory string
}

// Log is a line for the user's logger.
type Log struct {
	Level   slog.Level
	Message string
	Attrs   []slog.Attr
}

// AddMember adds an address that may lead to a member. configured is false for one that came from
// the cluster's member list. Its first connection must be a Main one.
func (c *Core) AddMember(name string, configured bool) *Member {
	m := &Member{name: name, configured: configured, rank: unknown}
	c.members = append(c.members, m)
	return m
}

// RemoveMember forgets m and its connections.
func (c *Core) RemoveMember(m *Member) {
	c.members = slices.DeleteFunc(c.members, func(other *Member) bool { return other == m })
}

// Step draws the conclusions from all that has been observed.
func (c *Core) Step(now time.Time) Plan {
	if now.Sub(c.stepped) > pauseAfter {
		c.awake = now
	}
	c.stepped = now

	var plan Plan
	for _, m := range c.members {
		if m.replaceMain(now) {
			c.ProbeAll(now)
		}
	}
	c.vote(now, &plan)
	c.noteRestore(now, &plan)
	c.rankMembers(now)
	if c.noteElection(now) {
		c.rankMembers(now)
	}
	for _, m := range c.members {
		c.report(m, now)
		c.planConns(m, now, &plan)
	}
	c.planProbes(now, &plan)
	plan.Route = c.route(now)
	plan.Logs, c.logs = c.logs, nil
	return plan
}

// since returns the time from t to now, or less if the process was paused.
func (c *Core) since(t, now time.Time) time.Duration {
	return min(now.Sub(t), now.Sub(c.awake))
}

func (c *Core) log(level slog.Level, message string, attrs ...slog.Attr) {
	c.logs = append(c.logs, Log{level, message, attrs})
}
