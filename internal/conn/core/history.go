package core

import (
	"errors"
	"slices"
	"time"
)

// A member can show a lower revision than the cluster has already reached for two
// reasons: the cluster was restored from a backup, or that member has lost writes. The
// other members tell which. Until they have, the member gets no calls.

// behindLasts is how long a member must keep up before it is believed again. One that
// has lost a few revisions can pass for current while others are being written.
const behindLasts = 3 * time.Second

var errBehind = errors.New("it has lost revisions")

// Behind takes note that a linearizable answer on conn had too low a revision.
func (c *Core) Behind(conn *Conn, now time.Time) {
	if c.behindSeen = now; conn.use != Main {
		c.Failed(conn, Failure{Cause: errBehind}, now)
		return
	}
	if !conn.behind() {
		c.ProbeAll(now)
	}
	conn.behindAt = now
}

func (c *Conn) behind() bool { return !c.behindAt.IsZero() }

func (c *Core) anyBehind() bool {
	return slices.ContainsFunc(c.members, func(m *Member) bool { return m.main().behind() })
}

// noteRestore starts a new history if every member that answers is behind.
func (c *Core) noteRestore(now time.Time, plan *Plan) {
	confirmed := false
	for _, m := range c.members {
		switch main := m.main(); {
		case c.Foreign(m), main.silence(now) == silent:
		case main.failure != nil && !main.probing && !main.probeSent.Before(c.probeAllAt):
		case main.behind():
			confirmed = confirmed || !main.behindAt.Before(c.probeAllAt)
		default:
			return // it is not behind, or has yet to say
		}
	}
	if confirmed {
		c.startHistory("the cluster's revision went back; was it restored from a backup?", plan)
	}
}

// startHistory tells package conn to begin a new Epoch. The old revisions then no longer count, so
// no member is behind.
func (c *Core) startHistory(why string, plan *Plan) {
	plan.NewHistory = why
	for _, m := range c.members {
		m.main().behindAt = time.Time{}
	}
}
