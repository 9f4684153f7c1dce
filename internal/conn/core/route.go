package core

import (
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"time"
)

// avoidLeaderFor is how long the leader stops being preferred once it was much slower than another
// member. Calls that leave a congested leader make it quick again, and without this delay they
// would all return at once.
const avoidLeaderFor = 3 * time.Second

// Route says where new calls go.
type Route struct {
	// Usable holds the members of the best rank. If it is empty, Problem says
	// what is wrong with each member.
	Usable  []Choice
	Problem string
	// Leaderless holds the members that answer, but have no leader. They can
	// serve the calls that take no quorum.
	Leaderless   []Choice
	OnlyLearners bool // every endpoint is one
	// Leader is one of Usable, or nil. It saves small reads and writes a hop.
	Leader *Member
	// Settled says that Leader is answering promptly.
	Settled bool
	// Cluster and Term are what a reply is expected to show; 0 if unknown.
	Cluster, Term uint64
	// LeaderID is that of Term's leader, which may be none of the endpoints; 0 if unknown.
	LeaderID uint64
	// ComparesRevisions says that probes must ask for each member's revision, to tell a restore
	// from a member that has lost writes.
	ComparesRevisions bool
}

// Choice is a member that can take calls.
type Choice struct {
	Member  *Member
	Latency time.Duration
	// Writable is false while the leader is in doubt, until the member has shown that it has one.
	Writable bool
}

// Cost estimates what one more call would wait on a member that has open calls
// already. Choosing the least spreads calls evenly over equal members, and
// keeps them from one that is far or congested.
func Cost(latency time.Duration, open int) time.Duration {
	const noise = 5 * time.Millisecond
	return max(latency, noise) * time.Duration(open+1)
}

func muchSlower(latency, than time.Duration) bool { return latency > 2*than+10*time.Millisecond }

// route returns where new calls go, given the members' ranks.
func (c *Core) route(now time.Time) Route {
	r := Route{Cluster: c.identity.id, Term: c.election.term, LeaderID: c.election.leader}
	r.ComparesRevisions = c.anyBehind() || now.Sub(c.behindSeen) < behindLasts
	for _, m := range c.members {
		choice := Choice{m, m.main().latency(), c.isConfirmed(m)}
		switch {
		case m.rank == c.best && m.rank <= silent:
			r.Usable = append(r.Usable, choice)
			if m.id != 0 && m.id == c.election.leader {
				r.Leader = m
			}
		case m.main().leaderless && !c.Foreign(m) && c.Admits(m.main()):
			r.Leaderless = append(r.Leaderless, choice)
		}
	}
	if len(r.Usable) == 0 {
		r.Problem = c.Problems()
		r.OnlyLearners = !slices.ContainsFunc(c.members, func(m *Member) bool { return !m.main().learner })
	}
	if r.Leader == nil {
		return r
	}
	for _, other := range r.Usable {
		if other.Member != r.Leader && muchSlower(r.Leader.worstLatency(now), other.Member.worstLatency(now)) {
			c.avoidLeaderUntil = now.Add(avoidLeaderFor)
		}
	}
	if now.Before(c.avoidLeaderUntil) {
		r.Leader = nil
	} else {
		r.Settled = r.Leader.rank == well && !r.Leader.main().overdue(now)
	}
	return r
}

// worstLatency includes the Bulk connections in use, where congestion shows first.
func (m *Member) worstLatency(now time.Time) time.Duration {
	worst := m.main().latency()
	for _, conn := range m.conns {
		if conn.use == Bulk && len(conn.latencies) == 2 && now.Sub(conn.used) < time.Second {
			worst = max(worst, conn.latency())
		}
	}
	return worst
}

// Problems says what is wrong with each member that is not healthy.
func (c *Core) Problems() string {
	var lines []string
	for _, m := range c.members {
		if m.problem != "" {
			lines = append(lines, m.name+": "+m.problem)
		}
	}
	return strings.Join(lines, "; ")
}

// election is the newest leadership that a member has reported.
type election struct {
	leader, term uint64
	learnt       time.Time // when this term was first seen
	noticed      time.Time // when the leader changed: learnt, or zero for the first term seen
}

// noteElection updates c.election from the newest term that a responsive member has reported. It
// reports whether the term has changed.
func (c *Core) noteElection(now time.Time) bool {
	var newest *Member
	for _, m := range c.members {
		if m.rank <= slow && m.term != 0 && (newest == nil || m.term > newest.term || m.term == newest.term && newest.leader == 0) {
			newest = m
		}
	}
	old := c.election
	switch {
	case newest == nil:
		return false
	case old.term == 0:
		c.election = election{leader: newest.leader, term: newest.term, learnt: now}
		return false
	case newest.term == old.term:
		c.election.leader = newest.leader
		return false
	case newest.term < old.term && !newest.main().provedAt.After(old.learnt):
		// Only a fresh probe shows that terms began again, as after a restore.
		return false
	}
	c.election = election{leader: newest.leader, term: newest.term, learnt: now, noticed: now}
	c.log(slog.LevelInfo, "etcd leader changed",
		slog.String("leader", strconv.FormatUint(newest.leader, 16)), slog.Uint64("term", newest.term))
	c.blameDeposed(old.leader, now)
	return true
}

// blameDeposed marks the overdue connections to a deposed leader as slow at once, without waiting
// for them to miss more rounds. By electing another leader, its peers have confirmed that the fault
// is the member's and not our link's.
func (c *Core) blameDeposed(id uint64, now time.Time) {
	for _, m := range c.members {
		if m.id != id || id == c.election.leader {
			continue
		}
		for _, conn := range m.conns {
			if conn.overdue(now) && now.Sub(conn.quietSince) > slowAfterRounds*Tick {
				conn.missed = max(conn.missed, slowAfterRounds)
			}
		}
	}
}
