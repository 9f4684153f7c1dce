package transact

import (
	"container/list"
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// If n transactions raced on one key, each would run about n times. So before a transaction commits, it
// claims the keys that it has read and written, and waits for the earlier claims that conflict with its
// own. If it had to wait, it runs again on what the others have written. It cannot claim anything before
// its first run, since its keys are not known until then.
//
// A claim waits only for earlier claims, so there can be no deadlock. And claims only save work. It is
// etcd's comparisons that make a transaction serializable, so a claim can be given up at any time.

// claims holds the claims of one Store's transactions, in the order in which they were made.
type claims struct {
	mu        sync.Mutex
	queue     list.List
	finished  atomic.Int64 // transactions that have got an answer from etcd
	turnTimer turnTimer
}

// footprint is what one run of a function has touched. It never changes.
type footprint struct {
	read    map[string]bool
	scanned map[span]bool
	edits   map[string]Edit
}

// disturbs reports whether f writes anything that other has read.
func (f footprint) disturbs(other footprint) bool {
	for key := range f.edits {
		if other.read[key] {
			return true
		}
		for r := range other.scanned {
			if strings.HasPrefix(key, r.prefix) {
				return true
			}
		}
	}
	return false
}

type claim struct {
	footprint // guarded by the lock of claims
	place     *list.Element
	released  chan struct{}
}

// add claims f, and returns once no earlier claim conflicts with it. It also returns if no transaction has
// got an answer from etcd for a while. During an outage, each transaction then fails or waits by itself,
// and not one after the other.
func (cs *claims) add(ctx context.Context, f footprint) (c *claim, waited bool, _ error) {
	c = &claim{footprint: f, released: make(chan struct{})}
	cs.mu.Lock()
	c.place = cs.queue.PushBack(c)
	cs.mu.Unlock()
	for earlier := cs.rival(c); earlier != nil; earlier = cs.rival(c) {
		waited = true
		finished := cs.finished.Load()
		select {
		case <-earlier.released:
		case <-ctx.Done():
			return c, waited, ctx.Err()
		case <-time.After(2 * longestTurn):
			if cs.finished.Load() == finished {
				return c, waited, nil
			}
		}
	}
	return c, waited, nil
}

// rival returns the nearest earlier claim that conflicts with c, or nil.
func (cs *claims) rival(c *claim) *claim {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for place := c.place.Prev(); place != nil; place = place.Prev() {
		if earlier := place.Value.(*claim); earlier.disturbs(c.footprint) || c.disturbs(earlier.footprint) {
			return earlier
		}
	}
	return nil
}

// update replaces the footprint of c, whose function has run again.
func (cs *claims) update(c *claim, f footprint) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	c.footprint = f
}

// release gives up c, which may be nil.
func (cs *claims) release(c *claim) {
	if c == nil {
		return
	}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.queue.Remove(c.place)
	close(c.released)
}
