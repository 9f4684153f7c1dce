package core

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

const ms = time.Millisecond

// world drives a Core as package conn does, against scripted members and on
// a clock of its own.
type world struct {
	core         Core
	now          time.Time
	nodes        []*node
	leader, term uint64
	electing     bool // no probe passes
	route        Route
	logs         []string
	histories    int // that have begun after the first
	probes       int
}

// node is what lies behind one address.
type node struct {
	*Member
	cluster, id        uint64
	latency            time.Duration
	frozen             bool
	failure            error
	leaderless, behind bool
	links              []*link // the first was Main at the start
	lookups            int
	clusterSize        int
}

// link is what happens on one connection.
type link struct {
	*Conn
	blackHoled bool
	leadsTo    uint64   // a cluster, if not the node's
	traffic    Activity // in each Tick
	probedAt   time.Time
	probeOpen  bool
	probes     int
	flights    []*flight
}

type flight struct {
	Call
	abandoned string
}

// newWorld returns n members of one cluster, which the first leads. No time has passed.
func newWorld(n int) *world {
	w := &world{now: time.Unix(1e9, 0), leader: 1, term: 2}
	for range n {
		w.add(true)
	}
	return w
}

// settled returns a world in which all is well.
func settled(n int) *world {
	w := newWorld(n)
	w.run(3 * time.Second)
	return w
}

func (w *world) add(configured bool) {
	id := uint64(len(w.nodes) + 1)
	n := &node{Member: w.core.AddMember(fmt.Sprint("m", id), configured), cluster: 0xc1, id: id, latency: ms, clusterSize: 1}
	w.nodes = append(w.nodes, n)
	w.dial(n, Main)
}

func (w *world) dial(n *node, use Use) *link {
	l := &link{Conn: n.AddConn(use, w.now)}
	n.links = append(n.links, l)
	return l
}

// call starts a call that is never answered.
func (w *world) call(l *link, kind Kind, timeout time.Duration) *flight {
	f := &flight{Call: Call{Kind: kind, Unary: l.use != Streams && l.use != Scans, Began: w.now}}
	if timeout > 0 {
		f.Deadline = w.now.Add(timeout)
	}
	l.flights = append(l.flights, f)
	return f
}

// notice stands for the call, or the broken connection, by which a Store learns of a change.
func (w *world) notice() {
	w.core.ProbeAll(w.now)
	w.step()
}

// busy makes calls begin in each Tick from now on.
func (w *world) busy() { w.nodes[len(w.nodes)-1].links[0].traffic.Calls = callsPerProbe }

func (w *world) freezeAll(frozen bool) {
	for _, n := range w.nodes {
		n.frozen = frozen
	}
}

func (w *world) run(d time.Duration) { w.until(d, func() bool { return false }) }

// until returns how long done took to come true, or limit.
func (w *world) until(limit time.Duration, done func() bool) time.Duration {
	for elapsed := time.Duration(0); elapsed < limit; elapsed += 5 * ms {
		if done() {
			return elapsed
		}
		w.now = w.now.Add(5 * ms)
		if w.now.UnixMilli()%Tick.Milliseconds() == 0 {
			w.step()
		}
		for _, n := range w.nodes {
			for _, l := range slices.Clone(n.links) {
				w.answerProbe(n, l)
			}
		}
	}
	return limit
}

func (w *world) answerProbe(n *node, l *link) {
	if !l.probeOpen || n.frozen || l.blackHoled || w.electing && n.failure == nil || w.now.Sub(l.probedAt) < n.latency {
		return
	}
	l.probeOpen = false
	w.core.ProbeEnded(l.Conn, Probe{
		Failure: Failure{Cause: n.failure, Leaderless: n.leaderless}, Behind: n.behind, Latency: max(n.latency, w.now.Sub(l.probedAt)-5*ms),
		ClusterID: cmp.Or(l.leadsTo, n.cluster), MemberID: n.id, Leader: w.leader, Term: w.term, Members: n.clusterSize,
	}, w.now)
	w.step()
}

func (w *world) step() {
	for _, n := range w.nodes {
		for _, l := range n.links {
			a := l.traffic
			a.Open = len(l.flights)
			w.core.Observe(l.Conn, a, w.now)
			for _, f := range l.flights {
				if f.Kind != Stream {
					w.core.Awaits(l.Conn, f.Began, w.now)
				}
			}
		}
		if n.NeedsMain(w.now) {
			w.dial(n, Main)
		}
	}
	plan := w.core.Step(w.now)
	if w.probes += len(plan.Probe); plan.NewHistory != "" {
		w.histories++
	}
	w.route = plan.Route
	for _, line := range plan.Logs {
		w.logs = append(w.logs, line.Message)
	}
	for _, n := range w.nodes {
		if slices.Contains(plan.Redial, n.Member) {
			w.dial(n, Spare)
		}
		if slices.Contains(plan.Resolve, n.Member) {
			n.lookups++
		}
		n.links = slices.DeleteFunc(n.links, func(l *link) bool { return slices.Contains(plan.Close, l.Conn) })
		for _, l := range n.links {
			if slices.Contains(plan.Probe, l.Conn) {
				l.probeOpen, l.probedAt, l.probes = true, w.now, l.probes+1
			}
			l.flights = slices.DeleteFunc(l.flights, func(f *flight) bool {
				f.abandoned = w.core.ReasonToAbandon(l.Conn, f.Call)
				return f.abandoned != ""
			})
		}
	}
}

// usable names the members that get calls.
func (w *world) usable() (names string) {
	for _, choice := range w.route.Usable {
		names += choice.Member.name
	}
	return names
}

func (w *world) routesTo(names string) func() bool {
	return func() bool { return w.usable() == names }
}

func (f *flight) ended() bool { return f.abandoned != "" }

// writable names the members that get writes.
func (w *world) writable() (names string) {
	for _, choice := range w.route.Usable {
		if choice.Writable {
			names += choice.Member.name
		}
	}
	return names
}
