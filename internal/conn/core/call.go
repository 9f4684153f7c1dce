package core

import (
	"slices"
	"time"
)

const (
	// NoReplyTimeout is how long a call without a deadline waits on a connection that shows no sign of life.
	NoReplyTimeout = 30 * time.Second
	// longestReplyWait is how long a write with AwaitReply stays on a silent member. It is more than the 7 s
	// for which etcd works on a write.
	longestReplyWait = 10 * time.Second
	// retryTakes is how long before its deadline a Retryable write stops waiting, so that there is time for
	// the second attempt.
	retryTakes = time.Second
	// electionGrace is the time that a new leader gets to commit the proposals that it inherited,
	// before a write from before the election counts as lost.
	electionGrace = 200 * time.Millisecond
	// uploadPerRoundTrip is a low estimate of the bytes that are sent in one round trip: half of
	// HTTP/2's smallest window. It tells how long large requests may still be on their way, which
	// extends electionGrace.
	uploadPerRoundTrip = 32 << 10
)

// Kind classifies a call by what it costs to abandon it.
type Kind uint8

// The kinds.
const (
	Write     Kind = iota // abandoning it makes its outcome unknown
	SmallRead             // it costs next to nothing to retry elsewhere
	LargeRead             // abandoning it wastes the work and the bytes so far
	Stream                // it has to be resumed on another connection
	Local                 // it needs no quorum, and the caller may be unable to resume it
)

// Call is an attempt that is in flight.
type Call struct {
	Kind            Kind
	Unary           bool
	ViaLeader       bool      // it is not a write, but like a write it is lost if the leader dies
	AwaitReply      bool      // it is a write whose caller would rather wait than not know
	Retryable       bool      // that write applies at most once, so it can be retried
	Cheap           bool      // it is a Local call that costs next to nothing to retry
	Began, Deadline time.Time // Deadline is zero if there is none
}

// ReasonToAbandon says why call, which is on conn, should end now. It is empty if the call should
// go on. It uses the time and the ranks of the last Step.
func (c *Core) ReasonToAbandon(conn *Conn, call Call) string {
	now := c.stepped
	switch {
	case c.Foreign(conn.member):
		return "the member is of another cluster"
	case call.AwaitReply && conn.silence(now) != well && c.worthWaitingFor(call, now):
		return ""
	case c.shouldMove(conn, call, now), call.Kind == Stream && conn.member.main().behind() && c.best == well:
		return "the member was set aside"
	case (call.Kind == Write || call.ViaLeader) && c.lostInElection(conn, call, now):
		return "the leader changed"
	case call.Unary && call.Deadline.IsZero() && conn.owesAnswer() && min(c.since(conn.quietSince, now), now.Sub(call.Began)) > NoReplyTimeout:
		return "no reply in " + NoReplyTimeout.String()
	default:
		return ""
	}
}

// worthWaitingFor reports whether a write with AwaitReply should stay on a connection that is slow or
// silent. The link may only be stalled, in which case the answer is still to come.
func (c *Core) worthWaitingFor(call Call, now time.Time) bool {
	if !call.Retryable {
		return now.Sub(call.Began) < longestReplyWait
	}
	timeLeft := call.Deadline.IsZero() || call.Deadline.Sub(now) > retryTakes
	return now.Sub(call.Began) < longestReplyWait/2 && timeLeft && !call.Began.Before(c.election.noticed)
}

// shouldMove reports whether call would fare better on another connection. That requires a member
// of better rank than conn. The more it costs to abandon the call, the longer conn must have been
// silent.
func (c *Core) shouldMove(conn *Conn, call Call, now time.Time) bool {
	silence := conn.silence(now)
	if conn.failure != nil && conn.missed > 0 && call.Kind != Write {
		silence = silent // it has failed, and another connection has since passed a probe
	}
	if silence <= c.best {
		return false
	}
	switch call.Kind {
	case SmallRead:
		return true
	case LargeRead:
		// The read itself may be what slows the member, and would slow the next one too. So it
		// leaves a slow member only once half of its time is gone.
		halfGone := !call.Deadline.IsZero() && now.Sub(call.Began) > call.Deadline.Sub(now)
		return silence == silent || halfGone
	case Local:
		return (silence == silent || call.Cheap) && !conn.leaderless
	default:
		return silence == silent
	}
}

// lostInElection reports whether a write went to a leader that was deposed
// before committing it. etcd drops such a proposal, and says nothing for 7 s.
func (c *Core) lostInElection(conn *Conn, call Call, now time.Time) bool {
	settled := c.election.noticed.Add(electionGrace)
	if !call.Began.Before(c.election.noticed) || now.Before(settled) {
		return false
	}
	if conn.silence(now) != well {
		return true
	}
	if !conn.provedAt.After(settled) {
		return false
	}
	// The member has since caught up with the new leader, and still has no answer.
	upload := time.Duration(conn.uploading/uploadPerRoundTrip) * slices.Max(conn.latencies)
	return conn.provedAt.After(call.Began.Add(upload))
}
