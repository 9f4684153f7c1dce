// Package history notices from etcd's answers that a cluster was restored or
// replaced, after which revisions no longer mean what they did.
package history

import (
	"context"
	"fmt"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Tracker follows one cluster through its Epochs. It is safe for concurrent use,
// and the zero value has seen nothing.
type Tracker struct{ current atomic.Pointer[Epoch] }

// Epoch is a stretch of time in which the revision only grew.
type Epoch struct {
	tracker *Tracker
	newest  atomic.Int64
	cluster atomic.Uint64

	ctx    context.Context // ends with the Epoch, and its cause says why
	cancel context.CancelCauseFunc
}

// Epoch returns the current one.
func (t *Tracker) Epoch() *Epoch {
	if t.current.Load() == nil {
		t.current.CompareAndSwap(nil, t.newEpoch())
	}
	return t.current.Load()
}

func (t *Tracker) newEpoch() *Epoch {
	e := &Epoch{tracker: t}
	e.ctx, e.cancel = context.WithCancelCause(context.Background())
	return e
}

// Newest returns the highest revision that any answer has shown, or 0.
func (e *Epoch) Newest() int64 { return e.newest.Load() }

// AfterEnd is context.AfterFunc for the end of the Epoch.
func (e *Epoch) AfterEnd(f func()) (stop func() bool) { return context.AfterFunc(e.ctx, f) }

// Err says why the Epoch is over, or returns nil.
func (e *Epoch) Err() error {
	if e.ctx.Err() == nil { // which, unlike Cause, takes no lock
		return nil
	}
	return context.Cause(e.ctx)
}

// Saw takes note of the answer to a request that was sent during e. For a
// linearizable request, atLeast is what Newest returned before it was sent.
// For any other it is 0, since a member may lag.
func (e *Epoch) Saw(header *pb.ResponseHeader, atLeast int64) {
	id, revision := header.GetClusterId(), header.GetRevision()
	if id == 0 || revision == 0 {
		return // a proxy made it up
	}
	if e.cluster.Load() == 0 {
		e.cluster.CompareAndSwap(0, id)
	}
	switch known := e.cluster.Load(); {
	case id != known:
		e.end(header, fmt.Errorf("%w: cluster %x was replaced by %x", fault.ErrFutureRevision, known, id))
	case revision < atLeast:
		e.end(header, fmt.Errorf("%w: the cluster went back from revision %d to %d; was it restored from a backup?", fault.ErrFutureRevision, atLeast, revision))
	default:
		for newest := e.Newest(); revision > newest && !e.newest.CompareAndSwap(newest, revision); {
			newest = e.Newest()
		}
	}
}

func (e *Epoch) end(header *pb.ResponseHeader, err error) {
	next := e.tracker.newEpoch()
	next.Saw(header, 0)
	if e.tracker.current.CompareAndSwap(e, next) {
		e.cancel(err)
	}
}
