package transact

import (
	"errors"
	"sync/atomic"
	"time"
)

// A slow function holds up everyone behind it for as long as it keeps its turn or its claim. So after
// turnLasts the others overtake it, and it goes on as a writer in another process would. If that has just
// happened, the next functions get only shortTurnLasts, so that the delays of many slow functions do not
// add up.
const (
	turnLasts, shortTurnLasts = 250 * time.Millisecond, 20 * time.Millisecond
	// longestTurn is the most that a function gets when it runs again after being overtaken.
	longestTurn = 2 * time.Second
)

// errOvertaken says that a caller has lost its turn, has written nothing, and must queue again.
var errOvertaken = errors.New("the turn was lost")

// turnTimer decides how long a function may keep its turn. It is safe for concurrent use.
type turnTimer struct{ lastOvertaken atomic.Pointer[time.Time] }

// allows returns how long a function may keep its turn. needs, which is 0 unless the function has
// been overtaken before, is the least that it gets.
func (p *turnTimer) allows(needs time.Duration) time.Duration {
	if last := p.lastOvertaken.Load(); last != nil && time.Since(*last) < contentionLasts {
		return max(shortTurnLasts, needs)
	}
	return max(turnLasts, needs)
}

// overtake records that a function has just lost its turn for taking too long.
func (p *turnTimer) overtake() { p.lastOvertaken.Store(new(time.Now())) }

// needsAfter returns the time to allow the next run of a function that started at began and was overtaken.
func needsAfter(began time.Time) time.Duration { return min(2*time.Since(began), longestTurn) }

// start times a function that is about to run, and calls pass if it takes too long. When the function has
// returned, the caller must call end. That reports whether pass was called, and if so raises *needs for the
// next run.
func (p *turnTimer) start(needs *time.Duration, pass func()) (end func() (overtaken bool)) {
	began := time.Now()
	expiry := time.AfterFunc(p.allows(*needs), func() {
		p.overtake()
		pass()
	})
	return func() bool {
		overtaken := !expiry.Stop()
		if overtaken {
			*needs = needsAfter(began)
		}
		return overtaken
	}
}
