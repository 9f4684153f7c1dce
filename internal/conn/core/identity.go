package core

import (
	"cmp"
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
	// vouchedRounds is how long the first vote waits for an endpoint that has never answered, if the
	// cluster that does answer has enough members for it to be one of them. It is then probably a
	// learner that is still starting, and not a sign that the others are a mistake.
	vouchedRounds = 4
)

// ErrOtherCluster is the failure of a connection that does not lead to the chosen cluster.
var ErrOtherCluster = errors.New("it leads to another cluster")

// identity says which cluster gets the calls.
type identity struct {
	// chosen says that a vote has found a majority. The id that it chose may be 0.
	chosen bool
	// id is 0 while most members refuse to tell theirs, as they do before a sign-in.
	id       uint64
	signedIn time.Time // when the last sign-in succeeded
	voted    time.Time // when a member of id last answered
	// former is the ID of the cluster that was chosen before. While id is 0, it lets us notice later that
	// the cluster has been replaced.
	former uint64
	// redirected says that the user has changed the endpoints, perhaps to those of another cluster, and
	// no vote has had a majority since.
	redirected bool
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
		return conn.proven && !conn.dead && conn.cluster == known && conn.failure == nil
	}
	return conn.proven && !conn.dead && (conn.cluster == known || conn.cluster == 0 || known == 0)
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

// Redirected takes note that the user has changed the endpoints.
func (c *Core) Redirected() { c.identity.redirected = true }

// identify records the cluster, the member ID and the leader that a probe on conn has reported. It
// reports false if conn is a stray: its address is known to lead to the chosen cluster, but conn
// has reached another. Such a connection is failed and replaced. Only after strangerDials stray
// Main connections in a row is the address itself taken to have moved.
func (c *Core) identify(conn *Conn, p Probe, now time.Time) bool {
	m := conn.member
	conn.noProgress, m.clusterSize = p.NoProgress, p.Members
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
		c.ProbeAll(now)
	}
	if p.ClusterID != m.clusterID {
		m.formerCluster, m.moved = m.clusterID, now
	}
	m.strayDials, m.clusterID, m.id, m.leader, m.term = 0, p.ClusterID, p.MemberID, p.Leader, p.Term
	return true
}

// vote chooses the cluster that gets the calls, so that they are never split between two. A cluster
// needs a majority of the configured endpoints that answer now or may be about to. So the quickest
// endpoint does not decide alone, and dead ones do not lock out a cluster that was restored.
//
// Once chosen, a cluster is left only if the user names another, or if none of its members answers
// any more, whether configured or discovered.
func (c *Core) vote(now time.Time, plan *Plan) {
	known, answers := c.identity.id, false
	var proved time.Time // by the known cluster
	for _, m := range c.members {
		if known != 0 && m.clusterID == known && m.answers(now) {
			answers, c.identity.voted = true, now
			if m.main().provedAt.After(proved) {
				proved = m.main().provedAt
			}
		}
	}
	id, ok := c.majority(now)
	// A cluster that has appeared at one of the known cluster's addresses, and not beside it, is
	// taken for its restored copy.
	succeeds := false
	for _, m := range c.members {
		if proved.After(m.moved) {
			m.formerCluster = 0
		}
		succeeds = succeeds || m.formerCluster == known && m.clusterID == id
	}
	gone := !answers && (succeeds || c.identity.redirected || c.since(c.identity.voted, now) > strangerWait)
	if ok && (known == 0 || id != known && (gone || c.identity.redirected && id != 0)) {
		c.choose(id, now, plan)
	}
	c.identity.redirected = c.identity.redirected && (!ok || id == 0)
}

// majority returns the ID of the cluster that more than half of the voting members belong to. The ID is 0
// if those members have refused to tell it. ok is false if there is no majority yet.
func (c *Core) majority(now time.Time) (id uint64, ok bool) {
	// size is the largest cluster size that a member has told. It is 0 if the members that answer do not
	// tell, and -1 if none answers.
	configured, size := 0, -1
	for _, m := range c.members {
		if m.configured {
			configured++
		}
		if m.main().proven {
			size = max(size, m.clusterSize)
		}
	}
	// If the cluster is large enough to include every configured endpoint, a silent endpoint is probably one
	// of its members, and the first vote does not wait long for it.
	vouched := !c.identity.chosen && (size == 0 || size >= configured)
	// Discovered members vote only in place of configured ones that are all gone.
	standIn := !c.identity.redirected && !slices.ContainsFunc(c.members, func(m *Member) bool { return m.configured && m.answers(now) })
	votes, voters := map[uint64]int{}, 0
	for _, m := range c.members {
		main := m.main()
		if !m.configured && !standIn || !m.answers(now) || vouched && !main.proven && main.missed >= vouchedRounds {
			continue
		}
		if voters++; main.proven {
			votes[m.clusterID]++
		}
	}
	for id, n := range votes {
		if 2*n > voters {
			return id, true
		}
	}
	return 0, false
}

// choose sends the calls to the cluster with id. With id 0 that is for a sign-in, after which the
// members will tell which cluster they are of.
func (c *Core) choose(id uint64, now time.Time, plan *Plan) {
	last := cmp.Or(c.identity.id, c.identity.former)
	c.identity.chosen, c.identity.id, c.identity.former, c.identity.voted = true, id, last, now
	if last != 0 && id != 0 && id != last {
		c.election = election{}
		c.startHistory(fmt.Sprintf("cluster %x was replaced by %x", last, id), plan)
		c.log(slog.LevelWarn, "etcd cluster replaced", slog.String("cluster", strconv.FormatUint(id, 16)))
	}
}

// answers reports whether m has a vote. It has if it answers, even if only to say that it has no leader, or
// if it has not been silent for long. A learner has none.
func (m *Member) answers(now time.Time) bool {
	switch main := m.main(); {
	case main.learner, main.failure != nil && !main.leaderless:
		return false
	case main.leaderless && m.clusterID != 0:
		return !main.probing || now.Sub(main.probeSent) < unhealthyAfter
	default:
		return main.silence(now) != silent
	}
}
