package batch

import "sync/atomic"

// Limit is a server's limit on the size of a request, learnt from its
// refusals. The zero value has seen none.
type Limit struct{ learnt atomic.Int64 }

// DefaultOps is etcd's default --max-txn-ops.
const DefaultOps = 128

// Get returns the limit, which is initial until a request has been refused.
func (l *Limit) Get(initial int) int {
	if learnt := int(l.learnt.Load()); learnt > 0 {
		return min(learnt, initial)
	}
	return initial
}

// Refused lowers the limit to half of a size that was refused, and at least 1.
func (l *Limit) Refused(size int) {
	l.learnt.Store(int64(l.Get(max(size/2, 1))))
}
