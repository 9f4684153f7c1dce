package core

import (
	"log/slog"
	"strconv"
	"time"
)

// strangerMemory is how long an endpoint that answered for another cluster,
// while ours was alive, is kept from taking over when ours falls silent.
const strangerMemory = 10 * time.Second

// identity says which cluster gets the calls.
type identity struct {
	chosen bool
	// id is 0 while most members refuse to tell theirs, as they do before a sign-in.
	id       uint64
	signedIn time.Time
}

// Foreign reports whether m is known to be of another cluster than the one that
// gets the calls.
func (c *Core) Foreign(m *Member) bool {
	return c.identity.id != 0 && m.clusterID != 0 && m.clusterID != c.identity.id
}

// ClusterID returns the ID of the cluster that gets the calls, or 0.
func (c *Core) ClusterID() uint64 { return c.identity.id }

func (c *Core) belongs(m *Member) bool {
	return c.identity.chosen && m.proven && m.clusterID == c.identity.id
}

// SignedIn takes note of a new token. Members that would not tell their cluster
// without one are asked again, before they get calls.
func (c *Core) SignedIn(now time.Time) {
	c.identity.signedIn = now
	c.identity.chosen = c.identity.id != 0
	for _, m := range c.members {
		if main := m.main(); m.clusterID == 0 {
			m.proven = false
			if !main.probing {
				main.probeSent = time.Time{}
			}
		}
	}
}

// identify takes note of what m said in a probe that it passed.
func (c *Core) identify(m *Member, p Probe, now time.Time) {
	sent := m.main().probeSent
	if p.ClusterID == 0 {
		m.proven = m.proven || !sent.Before(c.identity.signedIn)
		return
	}
	if p.ClusterID != m.clusterID {
		m.identified, m.outvoted = now, time.Time{}
	}
	m.proven, m.clusterID, m.id, m.leader, m.term = true, p.ClusterID, p.MemberID, p.Leader, p.Term
	for _, other := range c.members {
		if c.belongs(m) && c.Foreign(other) && sent.After(other.identified) {
			other.outvoted = now
		}
	}
}

// vote keeps calls from being split between clusters. A cluster is chosen by
// most of the configured endpoints that answer now or may be about to. So the
// quickest does not decide alone, and the dead do not lock out a cluster that
// was restored. Without a majority, the last choice stands.
func (c *Core) vote(now time.Time) {
	votes, voters := map[uint64]int{}, 0
	strangers := map[uint64]bool{}
	for _, m := range c.members {
		if !m.hasVote(now) {
			continue
		}
		voters++
		if m.proven {
			votes[m.clusterID]++
		}
		if now.Sub(m.outvoted) < strangerMemory {
			strangers[m.clusterID] = true
		}
	}
	for id, n := range votes {
		switch known := c.identity.id; {
		case 2*n <= voters:
		case known == 0:
			c.identity.chosen, c.identity.id = true, id
		case id == known || id == 0:
		case !strangers[id] || votes[known] > 0:
			c.identity.id, c.election = id, election{}
			c.log(slog.LevelWarn, "etcd cluster replaced", slog.String("cluster", strconv.FormatUint(id, 16)))
		}
	}
}

// hasVote reports whether m answers, if only to say that it has no leader, or
// has not had long to.
func (m *Member) hasVote(now time.Time) bool {
	switch main := m.main(); {
	case !m.configured, main.failure != nil && !main.leaderless:
		return false
	case m.proven && main.leaderless:
		return now.Sub(main.probeSent) < unhealthyAfter
	default:
		return main.silence(now) != silent
	}
}
