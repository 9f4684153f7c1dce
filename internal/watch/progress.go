package watch

import "time"

const (
	// progressInterval is how often a stream asks for progress by itself. The answers keep a quiet
	// watch's cursor ahead of compactions, and a missing one makes package conn probe the member.
	progressInterval = 4 * time.Second
	// etcd ignores a request while any watch on the stream lags, so one that is
	// waited for is repeated, after a pause that doubles from firstProgressPause.
	firstProgressPause = 10 * time.Millisecond
	// catchUpInterval is how often etcd serves the watches that lag.
	catchUpInterval = 100 * time.Millisecond
)

// progress decides, without I/O, when a stream asks for progress and to which
// of its feeds an answer applies.
type progress struct {
	next  time.Time     // when to ask
	pause time.Duration // between the next request and the one after it

	asked, answered int64     // requests sent, and those known to be answered or ignored
	openSince       time.Time // when the first request since the last answer left; zero if none
	reached, wanted int64     // the revision that all feeds have reached, and the one asked for
	wantedMore      bool      // wanted has grown since the last request
	owed            bool      // a program has asked, and no earlier request will do
	forwarded       bool      // the last request was a program's
}

// barrier records when a lagging feed was created, to tell the progress answers that etcd made before then
// from the later ones. An earlier answer can arrive after the feed's confirmation. Applied to the
// feed, it would move cursors past events that are still to come.
type barrier struct {
	asked    int64 // requests that were sent before the feed was
	revision int64 // of the server, after it had created the feed
}

// rest makes the next request wait for the usual interval.
func (p *progress) rest(now time.Time) { p.next, p.pause = now.Add(progressInterval), progressInterval }

// due reports whether to send a progress request now. If so, it records the request as sent. Unless
// useful is set, only a program's own request is sent.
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

// isNews reports whether a mark of revision needs a new request, because it has not come and is not
// being asked for. Asking for a later revision counts too, unless that is beyond newest, the
// highest known to exist, and so may never come.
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

// covers reports whether the answer at hand, of the given revision, was made
// after the feed with b existed.
func (p *progress) covers(b barrier, revision int64) bool {
	if revision > b.revision {
		p.answered = max(p.answered, b.asked) // earlier ones have come, or were ignored
		return true
	}
	return p.answered >= b.asked
}

// settle takes note of an answer. complete says that it covered every feed.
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
