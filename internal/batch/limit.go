package batch

import (
	"sync/atomic"
	"time"
)

const (
	// DefaultOps is etcd's default --max-txn-ops.
	DefaultOps = 128
	// limitLasts is short, because the refusal may have come from a proxy that
	// was restarting, or from a server that has since been reconfigured.
	limitLasts = 30 * time.Second
)

// Limit is a server's limit on the size of a request, learnt from its
// refusals and then forgotten. The zero value has seen none.
type Limit struct{ learnt atomic.Pointer[learnt] }

type learnt struct {
	limit int
	at    time.Time
}

// Get returns the limit, which is initial unless a request was refused lately.
func (l *Limit) Get(initial int) int {
	if last := l.learnt.Load(); last != nil && time.Since(last.at) < limitLasts {
		return min(last.limit, initial)
	}
	return initial
}

// Refused lowers the limit to half of a size that was refused, and at least 1.
func (l *Limit) Refused(size int) {
	l.learnt.Store(&learnt{l.Get(max(size/2, 1)), time.Now()})
}
