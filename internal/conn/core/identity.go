package core

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"time"
)

const (
	// strangerWait is how long the chosen cluster must be gone before endpoints that
	// never were of it take over. They are more likely a mistake than a restore.
	strangerWait = 20 * time.Second
	// strangerDials in a row must lead to another cluster before an address counts as
	// that cluster's. A load balancer may have a stray backend.
	strangerDials = 5
)

// ErrOtherCluster is the failure of a connection that does not lead to the chosen cluster.
var ErrOtherCluster = errors.New("it leads to another cluster")

// identity says which cluster gets the calls.
type identity struct {
	// chosen says that a vote has had a majority, if only for the id 0.
	chosen bool
	// id is 0 while most members refuse to tell theirs, as they do before a sign-in.
	id       uint64
	signedIn time.Time
	voted    time.Time // when id last had a vote
	// redirected is when the user last replaced all endpoints, perhaps by those of another cluster.
	redirected time.Time
}

// Foreign reports whether m is known to be of another cluster than the one that
// gets the calls.
func (c *Core) Foreign(m *Member) bool {
	return c.identity.id != 0 && m.clusterID != 0 && m.clusterID != c.identity.id
}

// ClusterID returns the ID of the cluster that gets the calls, or 0.
func (c *Core) ClusterID() uint64 { return c.identity.id }

// Admits reports whether conn may carry calls, which it may once it has shown the chosen
// cluster's ID. A member that refuses our credentials shows none. It will refuse the
// calls too, and they must reach it to learn that, or to sign in.
func (c *Core) Admits(conn *Conn) bool {
	known := c.identity.id
	if conn.use != Main {
		return conn.proven && !conn.spent && conn.cluster == known && conn.failure == nil
	}
	return conn.proven && !conn.spent && (conn.cluster == known || conn.cluster == 0 || known == 0)
}

// belongs reports whether m has shown that it is of the chosen cluster, and may carry calls.
func (c *Core) belongs(m *Member) bool {
	return c.identity.chosen && m.clusterID == c.identity.id && c.Admits(m.main())
}

// SignedIn takes note of a new token. Connections that would not tell their cluster
// without one are asked again, before they get calls.
func (c *Core) SignedIn(now time.Time) {
	c.identity.signedIn = now
	c.identity.chosen = c.identity.id != 0
	for _, m := range c.members {
		for _, conn := range m.conns {
			if conn.cluster == 0 {
				conn.proven = false
				if !conn.probing {
					conn.probeSent = time.Time{}
				}
			}
		}
	}
}

// Redirected takes note that the user has replaced all endpoints.
func (c *Core) Redirected(now time.Time) { c.identity.redirected = now }

// identify records the cluster, the member ID and the leader that a probe on conn has reported. It
// reports false if conn is a stray: its address is known to lead to the chosen cluster, but conn
// has reached another. Such a connection is failed and replaced. Only after strangerDials stray
// Main connections in a row is the address itself taken to have moved.
func (c *Core) identify(conn *Conn, p Probe, now time.Time) bool {
	m := conn.member
	conn.proxy = p.Proxy
	if p.ClusterID == 0 {
		conn.proven = conn.proven || !conn.probeSent.Before(c.identity.signedIn)
		return true
	}
	conn.proven, conn.cluster = true, p.ClusterID
	stray := m.clusterID == c.identity.id && m.clusterID != 0 && p.ClusterID != m.clusterID
	switch {
	case conn.use == Spare:
		return !stray || c.since(m.main().quietSince, now) > strangerWait
	case conn.use != Main:
		return !stray
	case stray:
		m.strayDials++
		reachesOurs := func(other *Conn) bool { return c.Admits(other) && other.silence(now) != silent }
		if m.strayDials < strangerDials || slices.ContainsFunc(m.conns, reachesOurs) {
			return false
		}
	}
	if p.ClusterID != m.clusterID && m.clusterID != 0 {
		c.Doubt(now)
	}
	if p.ClusterID != m.clusterID {
		m.formerCluster = m.clusterID
	}
	m.strayDials, m.clusterID, m.id, m.leader, m.term = 0, p.ClusterID, p.MemberID, p.Leader, p.Term
	return true
}

// vote chooses the cluster that gets the calls, so that they are never split between two. A cluster
// needs a majority of the configured endpoints that answer now or may be about to. So the quickest
// endpoint does not decide alone, and dead ones do not lock out a cluster that was restored.
// Without a majority, the last choice stands.
func (c *Core) vote(now time.Time, plan *Plan) {
	votes, voters := map[uint64]int{}, 0
	successors := map[uint64]bool{} // clusters at an address of the chosen one
	for _, m := range c.members {
		if !m.hasVote(now) {
			continue
		}
		voters++
		if m.main().proven {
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
		case successors[id] || votes[known] > 0 || now.Sub(c.identity.redirected) < strangerWait || c.since(c.identity.voted, now) > strangerWait:
			c.identity.id, c.election = id, election{}
			c.startHistory(fmt.Sprintf("cluster %x was replaced by %x", known, id), plan)
			c.log(slog.LevelWarn, "etcd cluster replaced", slog.String("cluster", strconv.FormatUint(id, 16)))
		}
	}
}

// hasVote reports whether m counts in the vote. A configured member that is not a learner does if
// it answers, if only to say that it has no leader, or if it has not yet been silent for long.
func (m *Member) hasVote(now time.Time) bool {
	switch main := m.main(); {
	case !m.configured, main.learner, main.failure != nil && !main.leaderless:
		return false
	case main.leaderless && m.clusterID != 0:
		return !main.probing || now.Sub(main.probeSent) < unhealthyAfter
	default:
		return main.silence(now) != silent
	}
}
