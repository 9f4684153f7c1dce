package conn

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/modrev-kv/modrev/internal/fault"
)

// History knows the cluster's current Epoch. Package core decides when an Epoch ends. A History is safe for
// concurrent use, and its zero value is ready.
type History struct{ current atomic.Pointer[Epoch] }

// Epoch is a stretch of time in which the cluster was neither restored nor replaced,
// as far as its answers show. A revision means something only within one.
type Epoch struct {
	newest atomic.Int64
	heard  atomic.Int64 // when an answer last showed a revision, as a time.Duration since began
	began  time.Time
	ctx    context.Context // ends with the Epoch, and its cause says why
	cancel context.CancelCauseFunc
}

// Epoch returns the current Epoch.
func (h *History) Epoch() *Epoch {
	if h.current.Load() == nil {
		h.current.CompareAndSwap(nil, newEpoch())
	}
	return h.current.Load()
}

func newEpoch() *Epoch {
	e := &Epoch{began: time.Now()}
	e.ctx, e.cancel = context.WithCancelCause(context.Background())
	return e
}

// Restart ends the current Epoch, and begins another.
func (h *History) Restart(why string) {
	old := h.Epoch()
	h.current.Store(newEpoch())
	old.cancel(fmt.Errorf("%w: %s", fault.ErrFutureRevision, why))
}

// Newest returns the highest revision that any answer has shown, or 0.
func (e *Epoch) Newest() int64 { return e.newest.Load() }

// IsFresh reports whether an answer has shown a revision so recently that Newest cannot be far behind.
func (e *Epoch) IsFresh() bool {
	const freshFor = 250 * time.Millisecond
	return time.Since(e.began)-time.Duration(e.heard.Load()) < freshFor
}

// AfterEnd is context.AfterFunc for the end of the Epoch.
func (e *Epoch) AfterEnd(f func()) (stop func() bool) { return context.AfterFunc(e.ctx, f) }

// Err says why the Epoch is over, or returns nil.
func (e *Epoch) Err() error {
	if e.ctx.Err() == nil { // which, unlike Cause, takes no lock
		return nil
	}
	return context.Cause(e.ctx)
}

// Saw raises Newest to revision, which must be from the answer to a request sent during e.
func (e *Epoch) Saw(revision int64) {
	if revision > 0 {
		e.heard.Store(int64(time.Since(e.began)))
	}
	for newest := e.Newest(); revision > newest && !e.newest.CompareAndSwap(newest, revision); {
		newest = e.Newest()
	}
}
