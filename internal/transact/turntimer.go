package transact

import (
	"errors"
	"sync/atomic"
	"time"
)

// A function that keeps a turn or a claim for long holds up everyone behind it. So it loses
// that, and goes on as a writer in another process would. Where that has just happened,
// the next ones get less time, or else a crowd of slow functions would add up.
const (
	turnLasts, shortTurnLasts = 250 * time.Millisecond, 20 * time.Millisecond
	// longestTurn is for a function that has lost its turn, and then lost to another write.
	longestTurn = 2 * time.Second
)

// errOvertaken says that a caller has lost its turn, has written nothing, and must queue again.
var errOvertaken = errors.New("the turn was lost")

// pace says how long a function may keep its turn. It is safe for concurrent use.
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

// needsAfter returns what to allow the next run of a function that began then, and was overtaken.
func needsAfter(began time.Time) time.Duration { return min(2*time.Since(began), longestTurn) }

// start calls pass if a function that is about to run takes too long. The function's caller
// then calls end, which reports whether that happened, and raises needs if so.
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
