package core

import (
	"fmt"
	"log/slog"
	"slices"
	"time"
)

const (
	// unhealthyAfter is how long a probe may go unanswered before the member is reported as unhealthy. That
	// affects only logs, metrics and Status. No call is moved because of it.
	unhealthyAfter = 2 * time.Second
	// redialAfter is how long a Main connection may go without passing a probe before a Spare is dialled
	// beside it. It is also the time between two such dials.
	redialAfter = 5 * time.Second
	// spareLasts is how long a Spare is kept, which bounds the number that are open at once.
	spareLasts = 4 * redialAfter
	// warnEvery is the least time between two warnings about one member.
	warnEvery = 5 * time.Second
	// resolveEvery is how often the name of a member that is set aside is looked up again.
	resolveEvery = 2 * time.Second
	// closeIdleAfter is how long a connection other than Main stays open without calls.
	closeIdleAfter = 5 * time.Minute
)

// rank orders members from best to worst. New calls go to the members of the best rank that any
// has, provided that it is silent or better.
type rank int

const (
	well    rank = iota // its Main connection answers as promptly as the others do
	slow                // it has missed slowAfterRounds, and has not caught up with a fresh probe; or it refuses calls
	silent              // it has missed silentAfterRounds, or excusedRounds
	unknown             // it has not yet shown that it is of the cluster
	down                // it has failed, has no leader, has lost revisions, or is of another cluster
)

// Member is what is known of one address.
type Member struct {
	name       string
	configured bool
	conns      []*Conn // the first is Main

	// What its Main connections have told.
	clusterID     uint64
	id            uint64
	leader, term  uint64
	formerCluster uint64    // the clusterID that it reported before this one
	moved         time.Time // when it reported another than formerCluster
	clusterSize   int
	strayDials    int // Main connections in a row that led to another cluster

	confirmed int // the value of leaderDoubt.count when the member last showed that it has a leader
	refusal   refusal

	rank               rank   // as of the last Step
	problem            string // why it was not healthy at the last Step; empty if it was
	aside              bool   // it has been set aside for that problem
	reported           bool   // a warning about that problem has been logged
	warned             time.Time
	redialed, resolved time.Time
}

// AddConn adds a connection to m. A Main one replaces the old Main, which is retired. It inherits
// any failure of the old one, so the member stays down until the new one has passed a probe.
func (m *Member) AddConn(use Use, now time.Time) *Conn {
	conn := &Conn{member: m, use: use, added: now, used: now}
	m.conns = append(m.conns, conn)
	if old := m.main(); use == Main && old != conn {
		if conn.failure = old.failure; old.failure != nil {
			conn.quietSince, conn.missed, conn.lastRound = old.quietSince, old.missed, old.lastRound
			conn.probeSent, conn.callsThen, conn.failingSince = old.probeSent, old.callsThen, old.failingSince
		}
		m.conns[0], m.conns[len(m.conns)-1] = conn, old
		old.use, old.retired = Overflow, true
	}
	return conn
}

// Configured reports whether the user has named m. If not, it came from the cluster's member list.
func (m *Member) Configured() bool { return m.configured }

// Configure takes note that the user has named m.
func (m *Member) Configure() { m.configured = true }

// NeedsMain reports whether m's Main connection is dead, so that another must be added. One that was lost
// without a failure hands no backoff to the next, so it is replaced at most once in a Tick.
func (m *Member) NeedsMain(now time.Time) bool {
	main := m.main()
	return main.dead && (main.failure != nil || now.Sub(main.added) >= Tick)
}

// Problem says why m is not healthy, as of the last Step, or is empty.
func (m *Member) Problem() string { return m.problem }

// Pending reports whether m has yet to prove healthy, but has not been set aside either.
func (m *Member) Pending() bool { return m.problem != "" && !m.aside }

// Failure returns why m's last probe or call failed, unless a probe has passed since.
func (m *Member) Failure() error { return m.main().failure }

func (m *Member) main() *Conn { return m.conns[0] }

// rankMembers sets each member's rank from its Main connection, and c.best.
func (c *Core) rankMembers(now time.Time) {
	c.best = down
	for _, m := range c.members {
		main := m.main()
		switch {
		case main.failure != nil || main.behind() || c.Foreign(m):
			m.rank = down
		case !c.belongs(m):
			m.rank = unknown
		case main.lateAt.After(main.provedAt):
			m.rank = max(slow, main.silence(now))
		default:
			m.rank = main.silence(now)
		}
		c.best = min(c.best, m.rank)
	}
	if c.AnyAccepts(now) {
		for _, m := range c.members {
			if m.Refuses(now) {
				m.rank = max(m.rank, slow)
			}
		}
	}
}

// report sets m's problem, and logs when m gets one or is rid of it.
func (c *Core) report(m *Member, now time.Time) {
	main := m.main()
	unanswered := main.probing && c.since(main.quietSince, now) > unhealthyAfter
	switch {
	case main.failure != nil:
		m.problem = main.failure.Error()
	case c.Foreign(m):
		m.problem = fmt.Sprintf("it is of cluster %x, and other endpoints are not", m.clusterID)
	case main.behind():
		m.problem = errBehind.Error()
	case unanswered || !main.proven || m.rank == silent:
		m.problem = "no answer"
	case m.rank == unknown:
		m.problem = fmt.Sprintf("it is of cluster %x, and most endpoints have not said so", m.clusterID)
	case m.rank == slow && m.Refuses(now):
		m.problem = m.refusal.cause.Error()
	case m.rank == slow:
		m.problem = "answers slowly"
	default:
		m.problem = ""
	}
	m.aside = unanswered || m.rank != well && m.rank != unknown || m.aside && m.problem != ""
	// While calls find no member, the warning is repeated, so that the cause stands beside their errors.
	stranded := c.best > silent && c.wanted.After(m.warned)
	switch {
	case m.aside && (!m.reported || stranded) && now.Sub(m.warned) >= warnEvery:
		m.reported, m.warned = true, now
		c.log(slog.LevelWarn, "etcd member set aside", slog.String("endpoint", m.name), slog.String("reason", m.problem))
	case !m.aside && m.reported:
		m.reported = false
		c.log(slog.LevelInfo, "etcd member readmitted", slog.String("endpoint", m.name))
	}
}

// WarnAgain makes the next Step log each member that is set aside.
func (c *Core) WarnAgain() {
	for _, m := range c.members {
		m.reported, m.warned = false, time.Time{}
	}
}

// replaceMain promotes a Spare that has kept proving a quorum while Main has
// not. The old connection may be black-holed, or lead through a load balancer
// to a sick member.
func (m *Member) replaceMain(now time.Time) (replaced bool) {
	i := slices.IndexFunc(m.conns, func(c *Conn) bool {
		return c.use == Spare && !c.retired && c.failure == nil && !c.provedAt.IsZero() && c.missed == 0
	})
	if old := m.main(); i >= 0 && old.silence(now) == silent {
		m.conns[0], m.conns[i] = m.conns[i], old
		m.conns[0].use, old.use = Main, Overflow
		for _, conn := range m.conns[1:] {
			conn.retired = true // it may lead the same way
		}
		return true
	}
	return false
}

// planConns decides which of m's connections to give up, and whether to dial another.
func (c *Core) planConns(m *Member, now time.Time, plan *Plan) {
	main := m.main()
	// Package conn learns of a retirement only after this Step, and may add a call until then. So a
	// connection is closed one Step later at the earliest.
	m.conns = slices.DeleteFunc(m.conns, func(conn *Conn) bool {
		done := conn.retired && conn.open == 0
		if done {
			plan.Close = append(plan.Close, conn)
		}
		return done
	})
	for _, conn := range m.conns[1:] {
		// An idle connection probably shares Main's failure. But one that has just been dialled in spite of
		// that failure stays a while, or else the stream that waits for it would dial the next at once.
		justDialled := !conn.added.Before(main.failingSince) && now.Sub(conn.added) <= redialAfter
		sharesFailure := main.failure != nil && conn.open == 0 && !justDialled
		broken := conn.dead || conn.failure != nil || conn.silence(now) == silent || sharesFailure
		if conn.provedAt.IsZero() {
			// One that never came up stays a while, or else each call would dial another.
			broken = !conn.probing && now.Sub(conn.added) > redialAfter || now.Sub(conn.added) > spareLasts
		}
		if conn.use == Spare {
			broken = conn.failure != nil || main.alive.After(conn.added) || now.Sub(conn.added) > spareLasts
		}
		if broken || now.Sub(conn.used) > closeIdleAfter {
			conn.retired = true
		}
	}
	if (main.probing || main.leaderless && !main.learner) && c.since(main.quietSince, now) >= redialAfter && now.Sub(m.redialed) >= redialAfter {
		m.redialed = now
		plan.Redial = append(plan.Redial, m)
	}
	if m.aside && now.Sub(m.resolved) >= resolveEvery {
		m.resolved = now
		plan.Resolve = append(plan.Resolve, m)
	}
}
