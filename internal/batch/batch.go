// Package batch lets concurrent calls share a request.
//
// A few requests may be in flight, each in a lane. A caller that finds a lane
// free sends its own request at once. The others queue, and whoever leaves a
// lane hands it to all that queued meanwhile. No timer forms a batch: one would
// delay a lone caller, while a queue that fills during a round trip grows with
// the load by itself. A call never joins a request that has already left,
// which is what keeps shared reads linearizable.
package batch

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// lanes is two so that one request is prepared while another is served.
	lanes = 2
	// stall is how long the queue waits on stuck lanes before it opens another.
	stall = time.Second
)

// Queue batches requests of type Q that are answered by an *R. It holds one
// entry for each blocked caller, and no more.
type Queue[Q, R any] struct {
	// Plan returns a function that is shown the queued requests in order, and
	// says what becomes of each.
	Plan func() func(Q) Placement
	// Send makes one attempt. It returns one reply for each request, or an
	// error for all, or neither to tell every caller to go alone.
	Send func(context.Context, []Q) ([]*R, error)

	mu      sync.Mutex
	busy    int // lanes; waiting is empty unless all are
	waiting []*call[Q, R]
	stalled *time.Timer // runs while any are waiting
}

// Placement says what becomes of a queued request.
type Placement int

// The placements.
const (
	InBatch   Placement = iota
	NextBatch           // this batch is full; for its first request, the same as Alone
	Alone               // its caller sends it, now
)

type call[Q, R any] struct {
	ctx     context.Context
	request Q
	flight  *flight // nil until sent; guarded by Queue.mu
	done    chan struct{}
	reply   *R
	err     error
}

// flight is a shared request, which lasts while anyone waits for it.
type flight struct {
	callers int // guarded by Queue.mu
	cancel  context.CancelFunc
}

// Shareable reports whether a call under ctx may share a request. gRPC
// metadata, which can carry credentials, belongs to one caller.
func Shareable(ctx context.Context) bool {
	_, hasMetadata := metadata.FromOutgoingContext(ctx)
	return !hasMetadata
}

// Enter takes a lane if one is free. The caller then sends its own request
// and calls Leave.
func (q *Queue[Q, R]) Enter() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.busy >= lanes {
		return false
	}
	q.busy++
	return true
}

// Leave gives up a lane.
func (q *Queue[Q, R]) Leave() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		q.busy--
		return
	}
	go q.drain()
}

// Join queues request, which the Queue may use after Join has returned, and
// waits for its reply. With neither reply nor error, the request was not
// applied and the caller should send it alone.
func (q *Queue[Q, R]) Join(ctx context.Context, request Q) (*R, error) {
	if err := ctx.Err(); err != nil {
		return nil, fault.Classify(ctx, err).Unsent()
	}
	c := &call[Q, R]{ctx: ctx, request: request, done: make(chan struct{})}
	q.mu.Lock()
	q.waiting = append(q.waiting, c)
	if q.busy < lanes {
		q.busy++
		go q.drain()
	} else if len(q.waiting) == 1 {
		q.watchForStall()
	}
	q.mu.Unlock()

	select {
	case <-c.done:
		return c.reply, c.err
	case <-ctx.Done():
		return nil, q.withdraw(c)
	}
}

// watchForStall restarts the timer. The caller holds mu.
func (q *Queue[Q, R]) watchForStall() {
	if q.stalled != nil {
		q.stalled.Reset(stall)
		return
	}
	q.stalled = time.AfterFunc(stall, func() {
		q.mu.Lock()
		q.busy++
		q.mu.Unlock()
		q.drain()
	})
}

func (q *Queue[Q, R]) withdraw(c *call[Q, R]) error {
	failure := fault.Classify(c.ctx, c.ctx.Err())
	q.mu.Lock()
	defer q.mu.Unlock()
	if c.flight == nil {
		if i := slices.Index(q.waiting, c); i >= 0 {
			q.waiting = slices.Delete(q.waiting, i, i+1)
		}
		return failure.Unsent()
	}
	if c.flight.callers--; c.flight.callers == 0 {
		c.flight.cancel()
	}
	return failure
}

// drain holds a lane until nobody waits.
func (q *Queue[Q, R]) drain() {
	for {
		ctx, cancel := context.WithCancel(context.Background())
		calls := q.take(cancel)
		if len(calls) == 0 {
			cancel()
			return
		}
		requests := make([]Q, len(calls))
		for i, c := range calls {
			requests[i] = c.request
		}
		replies, err := q.Send(withFirstSampledSpan(ctx, calls), requests)
		cancel()
		for i, c := range calls {
			if c.err = err; i < len(replies) {
				c.reply = replies[i]
			}
			close(c.done)
		}
	}
}

// take returns the next batch, or gives up the lane.
func (q *Queue[Q, R]) take(cancel context.CancelFunc) []*call[Q, R] {
	q.mu.Lock()
	defer q.mu.Unlock()
	calls := make([]*call[Q, R], 0, min(len(q.waiting), DefaultOps))
	f, place, taken := &flight{cancel: cancel}, q.Plan(), 0
	for _, c := range q.waiting {
		placement := place(c.request)
		if placement == NextBatch && len(calls) > 0 {
			break
		}
		taken++
		if placement == InBatch {
			c.flight, calls = f, append(calls, c)
		} else {
			close(c.done)
		}
	}
	if q.waiting = slices.Delete(q.waiting, 0, taken); len(q.waiting) > 0 {
		q.watchForStall()
	} else if q.stalled != nil {
		q.stalled.Stop()
	}
	if f.callers = len(calls); f.callers == 0 {
		q.busy--
	}
	return calls
}

func withFirstSampledSpan[Q, R any](ctx context.Context, calls []*call[Q, R]) context.Context {
	for _, c := range calls {
		if span := trace.SpanContextFromContext(c.ctx); span.IsSampled() {
			return trace.ContextWithSpanContext(ctx, span)
		}
	}
	return ctx
}
