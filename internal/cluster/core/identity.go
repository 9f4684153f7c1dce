package core

import (
	"log/slog"
	"strconv"
	"time"
)

// strangerWait is how long the chosen cluster must be gone before endpoints that
// never were of it take over. They are more likely a mistake than a restore.
const strangerWait = 20 * time.Second

// identity says which cluster gets the calls.
type identity struct {
	chosen bool
	// id is 0 while most members refuse to tell theirs, as they do before a sign-in.
	id       uint64
	signedIn time.Time
	voted    time.Time // when id last had a vote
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
func (c *Core) identify(m *Member, p Probe) {
	sent := m.main().probeSent
	if p.ClusterID == 0 {
		m.proven = m.proven || !sent.Before(c.identity.signedIn)
		return
	}
	if p.ClusterID != m.clusterID {
		m.formerCluster = m.clusterID
	}
	m.proven, m.clusterID, m.id, m.leader, m.term = true, p.ClusterID, p.MemberID, p.Leader, p.Term
}

// vote keeps calls from being split between clusters. A cluster is chosen by
// most of the configured endpoints that answer now or may be about to. So the
// quickest does not decide alone, and the dead do not lock out a cluster that
// was restored. Without a majority, the last choice stands.
func (c *Core) vote(now time.Time) {
	votes, voters := map[uint64]int{}, 0
	successors := map[uint64]bool{} // clusters at an address of the chosen one
	for _, m := range c.members {
		if !m.hasVote(now) {
			continue
		}
		voters++
		if m.proven {
			votes[m.clusterID]++
		}
		if m.formerCluster == c.identity.id {
			successors[m.clusterID] = true
		}
	}
	if votes[c.identity.id] > 0 {
		c.identity.voted = now
	}
	for id, n := range votes {
		switch known := c.identity.id; {
		case 2*n <= voters:
		case known == 0:
			c.identity.chosen, c.identity.id, c.identity.voted = true, id, now
		case id == known || id == 0:
		case successors[id] || votes[known] > 0 || c.since(c.identity.voted, now) > strangerWait:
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
