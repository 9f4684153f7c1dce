package core

import (
	"slices"
	"time"
)

// A member can pass its probes and still refuse calls that the others accept: it may have another key
// for tokens, be too far behind in applying entries, or stand behind a broken gateway. After two such
// refusals in a row it is set aside for a while, provided that another member is well. It is then
// tried again with real calls, since no probe can show that it has recovered.

const (
	// The time for which it is set aside doubles from the first to the longest of these.
	firstRefusalPause, longestRefusalPause = time.Second, 30 * time.Second
	// refusalsWithin is how soon a refusal must follow the last one, or the end of a pause, to be in a row.
	refusalsWithin = 2 * time.Second
)

type refusal struct {
	cause error
	until time.Time // the end of the pause, or the time of a single refusal
	pause time.Duration
}

// Refused takes note that m has refused a request for a reason that is not the request's.
func (m *Member) Refused(cause error, now time.Time) {
	switch r := &m.refusal; {
	case m.Refuses(now):
	case now.Sub(r.until) > refusalsWithin:
		*r = refusal{cause: cause, until: now}
	default:
		r.pause = min(max(2*r.pause, firstRefusalPause), longestRefusalPause)
		r.cause, r.until = cause, now.Add(r.pause)
	}
}

// Refuses reports whether m is within such a pause.
func (m *Member) Refuses(now time.Time) bool { return now.Before(m.refusal.until) }

// AnyAccepts reports whether some member is well, and not within such a pause.
func (c *Core) AnyAccepts(now time.Time) bool {
	return slices.ContainsFunc(c.members, func(m *Member) bool { return m.rank == well && !m.Refuses(now) })
}
