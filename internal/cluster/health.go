package cluster

import (
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/retry"
)

// This file decides, without I/O, how well a member is and when to give up on
// a call.
//
// Health is relative: a call is taken from a member only when another is
// better off. A timeout for each attempt would be simpler, but on a cluster
// that is merely slow it would multiply the load, and would turn writes that
// were about to succeed into unknown outcomes.

const (
	slowAfter   = 400 * time.Millisecond
	silentAfter = 2 * time.Second
	// redialAfter is etcd's own default request timeout.
	redialAfter = 7 * time.Second
	// writeGrace lets a member that is shutting down finish what it has.
	writeGrace = time.Second
	// electionGrace lets a new leader commit what it inherited.
	electionGrace = 300 * time.Millisecond
)

// rank orders members from best to worst.
type rank int

const (
	well rank = iota
	slow
	silent
	down
)

// health is what the probes of one member have shown.
type health struct {
	proven  bool      // a probe has passed
	waiting time.Time // when the open probe last made progress; zero if none is open
	late    bool      // the last probe passed, but slowly
	failure error     // why the member is down, or nil

	foreign bool // it is not of the cluster that most endpoints are

	clusterID, id, leader, term uint64
}

// silence is how long the open probe has waited with nothing else answered.
func (h *health) silence(now, lastAnswer time.Time) time.Duration {
	if h.waiting.IsZero() {
		return 0
	}
	return min(now.Sub(h.waiting), now.Sub(lastAnswer))
}

func (h *health) rank(now, lastAnswer time.Time) rank {
	switch silence := h.silence(now, lastAnswer); {
	case h.failure != nil || h.foreign:
		return down
	case silence > silentAfter:
		return silent
	case silence > slowAfter || h.late || !h.proven:
		return slow
	default:
		return well
	}
}

func (h *health) problem() string {
	switch {
	case h.failure != nil:
		return rpctypes.ErrorDesc(h.failure)
	case h.foreign:
		return fmt.Sprintf("it is of cluster %x, and other endpoints are not", h.clusterID)
	case h.late:
		return "answers slowly"
	default:
		return "no answer"
	}
}

// election is the newest leadership that any member has reported.
type election struct {
	leader, term uint64
	noticed      time.Time // zero for the first one seen
}

// reasonToAbandon says why a call on a member of the given rank should end
// now, or returns nil.
func (c *call) reasonToAbandon(now time.Time, member, best rank, elected time.Time) *fault.Error {
	age := now.Sub(c.began)
	if member > best && c.shouldMove(age, member) {
		return fault.Unavailable("the member was set aside")
	}
	// A proposal that went to the old leader is dropped without a reply.
	if c.kind == write && c.began.Before(elected) && now.Sub(elected) > electionGrace {
		return fault.Unavailable("the leader changed")
	}
	if c.kind.unary() && c.deadline.IsZero() && age > retry.Patience {
		return fault.Unavailable("no reply in " + retry.Patience.String())
	}
	return nil
}

func (c *call) shouldMove(age time.Duration, member rank) bool {
	switch c.kind {
	case pointRead:
		return true
	case rangeRead, rangeStream:
		// It may be what slows the member, and would slow the next one too.
		return member >= silent || !c.deadline.IsZero() && age > c.deadline.Sub(c.began)/2
	default:
		return member >= silent && age > writeGrace
	}
}
