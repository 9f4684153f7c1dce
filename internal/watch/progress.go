package watch

import "time"

const (
	// progressInterval is how often a stream sends a progress request without being asked to. Each answer
	// moves the resume point of a quiet watch forward, so that a compaction does not overtake it. If an
	// answer is missing, package conn probes the member.
	progressInterval = 4 * time.Second
	// etcd ignores a progress request while any watch on the stream lags. So if somebody is waiting for the
	// answer, the request is repeated, after a pause that starts at firstProgressPause and doubles.
	firstProgressPause = 10 * time.Millisecond
	// catchUpInterval is how often etcd serves the watches that lag.
	catchUpInterval = 100 * time.Millisecond
)

// progress decides when a stream sends a progress request, and to which of its feeds an answer applies. It
// does no I/O.
type progress struct {
	next  time.Time     // when the next request is due
	pause time.Duration // the time between that request and the one after it

	asked, answered int64     // how many requests were sent, and how many of them can no longer be answered
	openSince       time.Time // when the first request since the last answer left; zero if none
	reached, wanted int64     // the revision that all feeds are known to have reached, and the one that is waited for
	wantedMore      bool      // wanted has been set since the last request left
	owed            bool      // a program has called RequestProgress, and that request has yet to be sent
	forwarded       bool      // the last request was sent for such a call
}

// barrier records when a feed with a backlog was created. etcd can send a feed's confirmation ahead of a
// progress answer that it made before the feed existed. If we applied that answer to the feed, its
// subscribers would skip the backlog. The barrier tells such an answer from a later one.
type barrier struct {
	asked    int64 // how many progress requests were sent before the feed's create request
	revision int64 // the revision in etcd's confirmation
}

// rest makes the next request wait for the usual interval.
func (p *progress) rest(now time.Time) { p.next, p.pause = now.Add(progressInterval), progressInterval }

// due reports whether to send a progress request now, and if so records it as sent. useful says whether an
// answer could be trusted and read. If it is false, only a request that a program has made is sent.
func (p *progress) due(now time.Time, useful bool) bool {
	if now.Before(p.next) && !p.owed {
		return false
	}
	if !useful && !p.owed {
		p.openSince = time.Time{}
		p.rest(now)
		return false
	}
	p.asked++
	p.forwarded, p.wantedMore, p.owed = p.owed, false, false
	if p.openSince.IsZero() {
		p.openSince = now
	}
	p.next, p.pause = now.Add(p.pause), min(2*p.pause, progressInterval)
	return true
}

// hurry makes the next request leave within d.
func (p *progress) hurry(d time.Duration, now time.Time) {
	if soon := now.Add(d); soon.Before(p.next) {
		p.next = soon
	}
	p.pause = min(p.pause, max(d, firstProgressPause))
}

// starved reports whether requests have gone unanswered for longer than one watch takes to catch up.
func (p *progress) starved(now time.Time) bool {
	return !p.openSince.IsZero() && now.Sub(p.openSince) > 2*catchUpInterval
}

// isNews reports whether it takes a new request to get a progress mark of revision. It does not if such a
// mark has come, or is already being asked for. newest is the highest revision that is known to exist. A
// request for a revision beyond it does not count, since it may never be satisfied.
func (p *progress) isNews(revision, newest int64) bool {
	asking := p.pause < time.Second && (revision == p.wanted || revision < p.wanted && p.wanted <= newest)
	return revision > p.reached && !asking
}

// want asks for a mark of at least revision.
func (p *progress) want(revision int64) {
	p.wanted, p.wantedMore = revision, true
	if !p.openSince.IsZero() {
		p.hurry(firstProgressPause, time.Now()) // the answer to the open request may be enough
	} else {
		p.hurry(0, time.Now())
	}
}

// covers reports whether an answer with this revision was made after the feed with barrier b was created.
func (p *progress) covers(b barrier, revision int64) bool {
	if revision > b.revision {
		p.answered = max(p.answered, b.asked) // earlier ones have come, or were ignored
		return true
	}
	return p.answered >= b.asked
}

// settle records an answer, and decides when to ask next. complete says that the answer applied to every
// feed on the stream.
func (p *progress) settle(revision int64, complete bool, now time.Time) {
	p.answered++
	p.openSince = time.Time{}
	if complete {
		p.reached = max(p.reached, revision)
	}
	switch {
	case p.reached >= p.wanted && complete:
		p.rest(now)
	case p.wantedMore || !complete:
		p.hurry(0, now)
	}
}
