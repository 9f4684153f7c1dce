package batch

import "time"

const (
	// minInFlight is two so that one request is prepared while another is served.
	minInFlight = 2
	// A queue is stalled once at least minInFlight requests have been sent and none has ended for
	// stallAfter plus four round trips. Calls then wait in the queue for up to stallWait.
	stallAfter = 50 * time.Millisecond
	stallWait  = time.Second
	// roundTripWindow is the least time for which a quick reply is remembered.
	roundTripWindow = time.Second
)

// pace decides, without I/O, how long a call may wait for others to join it.
type pace struct {
	requests, calls int // in flight, and the calls that they carry
	// crowd is a slowly decaying peak of calls. It estimates the number of active callers better
	// than calls does, because those of a batch that has just ended are about to call again.
	crowd int
	// returningUntil is when the callers of the last batch to end should all have called again.
	returningUntil time.Time

	// latency is a moving average, and 0 before the first reply. It leaves out
	// what each batch took for being large, which says nothing of etcd's load.
	latency time.Duration
	// quickest holds the least latency of this window and of the one before,
	// which is the best guess at the round trip of an idle server.
	quickest    [2]time.Duration
	windowBegan time.Time

	unanswered      int // requests sent since one last ended
	unansweredSince time.Time
}

func (p *pace) sent(calls int, now time.Time) {
	p.requests++
	p.calls += calls
	if p.unanswered == 0 {
		p.unansweredSince = now
	}
	p.unanswered++
}

// ended takes note that a request is over. One that was held back says nothing of etcd.
func (p *pace) ended(calls int, held bool) {
	p.requests--
	p.crowd = max(p.calls, p.crowd-p.crowd/16-1)
	if p.calls -= calls; held {
		p.unanswered = max(p.unanswered-1, 0)
	} else {
		p.unanswered = 0
	}
}

// measured records the latency of a request that succeeded, of which etcd spent about ownCost on
// the request's own calls. After a long gap between replies, the old measurements are dropped.
func (p *pace) measured(latency, ownCost time.Duration, now time.Time) {
	latency = max(latency, 1)
	switch age := now.Sub(p.windowBegan); {
	case age > 2*roundTripWindow+latency:
		p.latency, p.quickest, p.windowBegan = latency, [2]time.Duration{latency, latency}, now
	case age > roundTripWindow:
		p.quickest, p.windowBegan = [2]time.Duration{latency, p.quickest[0]}, now
	default:
		p.quickest[0] = min(p.quickest[0], latency)
	}
	p.latency += (max(latency-ownCost, p.roundTrip()) - p.latency) / 8
}

func (p *pace) roundTrip() time.Duration { return min(p.quickest[0], p.quickest[1]) }

// wait returns how long the oldest call may stay in a queue that holds queued calls. callCost is
// about what etcd spends on one call in a batch.
func (p *pace) wait(queued int, callCost time.Duration, now time.Time) time.Duration {
	// While the callers of a batch are coming back, a second request is worth sending only with nearly
	// half of all callers in it. If the first of them took its place, the rest would queue behind a tiny request.
	gathering := p.requests > 0 && now.Before(p.returningUntil) && 9*queued < 4*p.crowd
	if p.requests < minInFlight && !gathering {
		return 0
	}
	roundTrip := p.roundTrip()
	if p.unanswered >= minInFlight && now.Sub(p.unansweredSince) > stallAfter+4*roundTrip {
		// More requests would only pile up. And if the member turns out to be dead, a write that is
		// still queued was certainly not applied, while one that was sent has an unknown outcome.
		return stallWait
	}
	// Waiting is free while etcd is busy with earlier calls. Two estimates bound that time: the
	// cost of all active callers' calls, and the delay of replies beyond an idle round trip.
	callers := time.Duration(max(p.calls+queued, p.crowd))
	delay := max(p.latency-roundTrip, 0)
	wait := min(callers*callCost, roundTrip/32+2*delay)
	// Calls arrive at a rate of about callers/latency. A wait in which fewer than two are expected
	// is not worth it.
	if wait*callers < 2*p.latency {
		return 0
	}
	return wait
}
