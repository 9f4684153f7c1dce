package conn

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/connectivity"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// route is a core.Route in this package's terms. It never changes once published.
type route struct {
	usable, leaderless []choice
	writable           []choice // the usable members that may also be sent writes
	leader             *member
	settled, proxied   bool
	cluster, term      uint64
	leaderID           uint64

	nests, tellsProgress, comparesRevisions bool

	failure *fault.Error // the error for a call if no member is usable; otherwise nil
	held    *fault.Error // the error for a write if some members are usable but none is writable; otherwise nil
	state   connectivity.State
	// changed is closed when a later route has another state, or differs in whether failure or held is set.
	// Calls that are waiting for a member then try again.
	changed chan struct{}
}

type choice struct {
	member  *member
	latency time.Duration
}

// newRoute translates the core's route into one that calls can use without the lock. The caller holds mu.
func (c *Cluster) newRoute(r core.Route) *route {
	find := func(state *core.Member) *member {
		return c.members[slices.IndexFunc(c.members, func(m *member) bool { return m.state == state })]
	}
	next := &route{settled: r.Settled, cluster: r.Cluster, term: r.Term, leaderID: r.LeaderID, comparesRevisions: r.ComparesRevisions}
	for _, one := range r.Usable {
		if next.usable = append(next.usable, choice{find(one.Member), one.Latency}); one.Writable {
			next.writable = append(next.writable, choice{find(one.Member), one.Latency})
		}
	}
	for _, one := range r.Leaderless {
		next.leaderless = append(next.leaderless, choice{find(one.Member), one.Latency})
	}
	next.nests, next.tellsProgress = c.allHave(Nesting), true
	for _, m := range c.members {
		peer := m.mainConn().peer.Load()
		next.proxied = next.proxied || peer.Proxy
		next.tellsProgress = next.tellsProgress && (peer.Since.IsZero() || peer.TellsProgress() || c.core.Foreign(m.state))
	}
	if r.Leader != nil {
		next.leader = find(r.Leader)
	}
	switch {
	case r.OnlyLearners: // waiting would not help
		next.failure = fault.Classify(c.ctx, rpctypes.ErrGRPCNotSupportedForLearner).Final()
	case len(next.usable) == 0:
		next.failure = fault.Unavailable(r.Problem).AsNotApplied()
	case len(next.writable) == 0:
		next.held = fault.Unavailable("the write was held back, because no member has shown that it has a working leader").AsNotApplied()
	}
	switch {
	case len(r.Usable)+len(r.Leaderless) > 0:
		next.state = connectivity.Ready
	case slices.ContainsFunc(c.members, func(m *member) bool { return m.state.Failure() == nil }):
		next.state = connectivity.Connecting
	default:
		next.state = connectivity.TransientFailure
	}
	return next
}

// publish makes next the route of all new calls. The caller holds mu.
func (c *Cluster) publish(next *route) {
	last := c.route.Load()
	if last.state == next.state && (last.failure == nil) == (next.failure == nil) && (last.held == nil) == (next.held == nil) {
		next.changed = last.changed
	} else {
		next.changed = make(chan struct{})
		defer close(last.changed)
	}
	if waiting := cmp.Or(next.failure, next.held); waiting != nil {
		waiting.Ready = next.changed
	}
	c.route.Store(next)
}

func (r *route) isWritable(m *member) bool {
	return slices.ContainsFunc(r.writable, func(c choice) bool { return c.member == m })
}

// anyWriteOverdue reports whether a usable member has left its writes unanswered for too long. It reports
// each such delay only once.
func (r *route) anyWriteOverdue(now time.Time) bool {
	return slices.ContainsFunc(r.usable, func(c choice) bool {
		c.member.mu.Lock()
		defer c.member.mu.Unlock()
		return c.member.writes.Expired(c.latency, now)
	})
}

// dialWait returns how long a stream waits for a new connection to m before it uses the main one.
func (r *route) dialWait(m *member) time.Duration {
	if i := slices.IndexFunc(r.usable, func(c choice) bool { return c.member == m }); i >= 0 {
		return leastDialWait + dialRoundTrips*r.usable[i].latency
	}
	return leastDialWait
}

// pick chooses the member for a call. Writes, small reads, Status and lease renewals
// go to the leader, which saves a hop. The rest are spread over the usable members. If there are
// none, a member without a leader gets the calls that need no quorum, watches, and the calls whose
// callers asked to be told that there is no leader. A write goes only to a writable member.
func (c *Cluster) pick(ctx context.Context, r *route, t traffic) (*member, *fault.Error) {
	switch {
	case t.kind == core.Write && r.held != nil:
		c.wanted.Store(true)
		c.noteWaiting(ctx)
		return nil, r.held
	case t.kind == core.Write && len(r.writable) > 0 && !r.isWritable(r.leader):
		return c.cheapest(r.writable, t), nil
	case r.leader != nil && (t.kind == core.Write || t.toLeader || t.kind == core.SmallRead && t.use == core.Main || t.renewal):
		return r.leader, nil
	case len(r.usable) > 0:
		return c.cheapest(r.usable, t), nil
	case len(r.leaderless) > 0 && (t.kind == core.Local || t.watch || RequiresLeader(ctx)):
		c.wanted.Store(true)
		return c.cheapest(r.leaderless, t), nil
	default:
		c.wanted.Store(true)
		c.noteWaiting(ctx)
		if client := clientCallOf(ctx); client != nil && client.FailFast && r.state == connectivity.TransientFailure {
			return nil, r.failure.Final()
		}
		return nil, r.failure
	}
}

// cheapest returns the member with the lowest core.Cost for t. Equal members take turns.
func (c *Cluster) cheapest(choices []choice, t traffic) (best *member) {
	first, least := c.turn.Add(1), time.Duration(math.MaxInt64)
	for i := range choices {
		one := choices[(first+uint64(i))%uint64(len(choices))]
		if cost := core.Cost(one.latency, int(one.member.load(t).Load())); cost < least {
			best, least = one.member, cost
		}
	}
	return best
}
