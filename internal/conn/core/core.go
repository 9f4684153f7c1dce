// Package core decides where calls go and when to give up on one. It does no
// I/O and reads no clock: observations go in, and a Plan comes out of Step.
// A Core is not safe for concurrent use.
//
// It acts only on positive evidence. A timeout for each attempt would be
// simpler, but it cannot tell a dead member from a thin link, a stall of the
// whole network or a pause of this process. It would then restart reads that
// were about to finish, and turn writes that were about to succeed into unknown
// outcomes. So silence is not measured in seconds, but in the probes that others
// have passed meanwhile.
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
	members  []*Member
	identity identity
	election election
	best     rank // of any member, as of the last Step

	calls            int       // that have begun
	wanted           time.Time // when the last one did, or tried to
	doubted          time.Time // a member is probed unless it has been since
	avoidLeaderUntil time.Time
	stepped          time.Time // the last Step
	awake            time.Time // since when this process has run without a pause
	logs             []Log     // for the next Plan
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

// AddMember adds an address that may lead to a member. configured is false for
// one that the cluster told of. Its first connection must be a Main one.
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
			c.Doubt(now)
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
