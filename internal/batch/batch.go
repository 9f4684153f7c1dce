// Package batch lets concurrent calls share a request.
//
// A caller sends its own request at once, unless etcd is busy enough for a wait
// to cost nothing. Then it queues, and the queue leaves as one request when an
// earlier one ends, or when that free time is up. No fixed
// timer forms a batch: one would delay a lone caller, while a queue that fills
// as etcd works grows with the load by itself. Nor is the number of requests in
// flight fixed: far from etcd, callers would then queue for a round trip while
// etcd sat idle. A call never joins a request that has already left, which is
// what keeps shared reads linearizable.
package batch

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// ErrSendAlone says that a shared request was refused, perhaps for one caller's part of
// it, so that each caller should send its own.
var ErrSendAlone = errors.New("the request cannot be shared")

// errApart tells a queued caller that Plan has left its request out, so it must send it alone.
var errApart = errors.New("the request goes apart")

// Queues batches requests of type Q that are answered by an R. It has a separate queue for each
// conn.Scope. It holds one entry for each blocked caller, and no more.
type Queues[Q, R any] struct {
	// Plan returns a function that is shown the queued requests in order, and
	// says what becomes of each.
	Plan func() func(Q) Placement
	// Send makes one attempt. It returns one reply for each request, or an
	// error for all, which may be ErrSendAlone.
	Send func(context.Context, []Q) ([]R, error)
	// SendAlone makes one attempt at a single request, on its caller's goroutine.
	SendAlone func(context.Context, Q) (R, error)
	// Queued, if not nil, is called before a request is queued. It must make the request
	// independent of its caller's memory, since a batch may use the request after Do has returned
	// an error.
	Queued func(Q)
	// Touches names the keys and leases for which etcd could refuse a request; see screen. It may
	// be nil only if Send never returns ErrSendAlone.
	Touches func(Q) []string
	// CallCost is about what etcd spends on one request in a batch.
	CallCost time.Duration

	mu      sync.Mutex // guards all queues
	byScope map[conn.Scope]*queue[Q, R]
	spare   sync.Pool // of calls that have been answered
}

// queue has the calls of one scope. It is dropped when the last of them returns, unless the
// scope has no metadata, as is so for most calls: what that queue has learnt of etcd's pace is worth keeping.
type queue[Q, R any] struct {
	*Queues[Q, R]
	scope   conn.Scope
	callers int // that are in Do; not counted down for a scope without metadata
	screen  screen
	pace    pace
	waiting []*call[Q, R] // oldest first
	timer   *time.Timer
	timerAt time.Time // when the timer fires; zero if it is not set
}

// Placement says what becomes of a queued request.
type Placement int

// The placements.
const (
	InBatch   Placement = iota
	NextBatch           // this batch has no room for it; for its first request, the same as Alone
	Alone               // its caller sends it, now
)

type call[Q, R any] struct {
	ctx     context.Context
	request Q
	queued  time.Time
	flight  *flight // nil until sent; guarded by Queues.mu

	done  chan struct{} // gets a value once reply or err is set
	reply R
	err   error
}

// flight is a shared request, which lasts while anyone waits for it.
type flight struct {
	callers int // guarded by Queues.mu
	cancel  context.CancelFunc
}

// Do makes one attempt at request, in a batch or alone.
func (qs *Queues[Q, R]) Do(ctx context.Context, request Q) (reply R, err error) {
	q, now := qs.lockQueue(conn.ScopeOf(ctx)), time.Now()
	if q.scope.HasMetadata() {
		defer q.leave()
	}
	// There are three ways to go: alone because etcd might refuse the request, alone because
	// waiting would gain nothing, or into the queue. A queued request may yet be handed back.
	screened := q.screen.active(now)
	switch {
	case screened && !q.screen.passes(qs.Touches(request)):
		qs.mu.Unlock()
	case len(q.waiting) == 0 && q.pace.wait(1, qs.CallCost, now) == 0:
		q.pace.sent(1, now)
		qs.mu.Unlock()
		defer func() { q.end(1, now, err) }()
	default:
		qs.mu.Unlock()
		reply, err = q.join(ctx, request)
		if screened = errors.Is(err, ErrSendAlone); !screened && !errors.Is(err, errApart) {
			return reply, err
		}
	}
	if !screened {
		return qs.SendAlone(ctx, request)
	}
	// The screen learns from this request whether etcd accepts its keys and leases.
	touched := qs.Touches(request)
	reply, err = qs.SendAlone(ctx, request)
	qs.mu.Lock()
	defer qs.mu.Unlock()
	q.screen.note(touched, err, time.Now())
	return reply, err
}

// lockQueue returns the queue of a scope, with mu held.
func (qs *Queues[Q, R]) lockQueue(scope conn.Scope) *queue[Q, R] {
	qs.mu.Lock()
	q := qs.byScope[scope]
	if q == nil {
		if qs.byScope == nil {
			qs.byScope = map[conn.Scope]*queue[Q, R]{}
		}
		q = &queue[Q, R]{Queues: qs, scope: scope}
		qs.byScope[scope] = q
	}
	q.callers++
	return q
}

func (q *queue[Q, R]) leave() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.callers--; q.callers == 0 {
		delete(q.byScope, q.scope)
	}
}

// end records that a request with this many calls has ended, which may let the next batch leave.
func (q *queue[Q, R]) end(calls int, sent time.Time, err error) {
	now := time.Now()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pace.ended(calls, fault.WasHeld(err))
	if err == nil {
		q.pace.measured(now.Sub(sent), time.Duration(calls)*q.CallCost, now)
	}
	q.dispatch(now)
}

// join queues request, and waits for its reply.
func (q *queue[Q, R]) join(ctx context.Context, request Q) (reply R, err error) {
	if err := ctx.Err(); err != nil {
		return reply, fault.Classify(ctx, err).Unsent()
	}
	if q.Queued != nil {
		q.Queued(request)
	}
	c, reused := q.spare.Get().(*call[Q, R])
	if !reused {
		c = &call[Q, R]{done: make(chan struct{}, 1)}
	}
	c.ctx, c.request, c.queued = ctx, request, time.Now()
	q.mu.Lock()
	q.waiting = append(q.waiting, c)
	q.dispatch(c.queued)
	q.mu.Unlock()

	select {
	case <-c.done:
		reply, err = c.reply, c.err
		*c = call[Q, R]{done: c.done}
		q.spare.Put(c)
		return reply, err
	case <-ctx.Done():
		return reply, q.withdraw(c)
	}
}

// withdraw returns the error for a call whose context has ended. A call that is still queued is
// removed, and was certainly not sent. One that has left may yet be applied, and its batch is
// cancelled only when no caller waits for it any more.
func (q *queue[Q, R]) withdraw(c *call[Q, R]) error {
	failure := fault.Classify(c.ctx, c.ctx.Err())
	q.mu.Lock()
	defer q.mu.Unlock()
	if c.flight == nil {
		if i := slices.Index(q.waiting, c); i >= 0 {
			q.waiting = slices.Delete(q.waiting, i, i+1)
		}
		return failure.Unsent()
	}
	c.flight.callers--
	if c.flight.callers == 0 {
		c.flight.cancel()
	}
	return failure
}

// dispatch sends what should leave now, and sets the timer for the rest. The
// caller holds mu.
func (q *queue[Q, R]) dispatch(now time.Time) {
	for len(q.waiting) > 0 {
		due := q.waiting[0].queued.Add(q.pace.wait(len(q.waiting), q.CallCost, now))
		if due.After(now) {
			q.setTimer(due, now)
			return
		}
		q.sendBatch(now)
	}
}

func (q *queue[Q, R]) setTimer(due, now time.Time) {
	switch {
	case q.timer == nil:
		q.timer = time.AfterFunc(due.Sub(now), q.onTimer)
	case q.timerAt.IsZero() || due.Before(q.timerAt):
		q.timer.Reset(due.Sub(now))
	default:
		return // it fires earlier, and is then set again
	}
	q.timerAt = due
}

func (q *queue[Q, R]) onTimer() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.timerAt = time.Time{}
	q.dispatch(time.Now())
}

// sendBatch starts one batch of the waiting calls, as Plan places them. It always takes at least
// one call from the queue, so dispatch's loop ends. The caller holds mu.
func (q *queue[Q, R]) sendBatch(now time.Time) {
	calls := make([]*call[Q, R], 0, min(len(q.waiting), DefaultOps))
	place, left := q.Plan(), q.waiting[:0]
	for i, c := range q.waiting {
		if len(calls) == DefaultOps {
			left = append(left, q.waiting[i:]...)
			break
		}
		switch placement := place(c.request); {
		case placement == InBatch:
			calls = append(calls, c)
		case placement == NextBatch && len(calls) > 0:
			left = append(left, c)
		default:
			c.err = errApart
			c.done <- struct{}{}
		}
	}
	clear(q.waiting[len(left):])
	q.waiting = left
	if len(calls) == 0 {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	f := &flight{callers: len(calls), cancel: cancel}
	for _, c := range calls {
		c.flight = f
	}
	q.pace.sent(len(calls), now)
	go func() {
		defer cancel()
		q.send(ctx, calls, now)
	}()
}

func (q *queue[Q, R]) send(ctx context.Context, calls []*call[Q, R], sent time.Time) {
	ctx, cancel := WithLatestDeadline(ctx, calls, func(c *call[Q, R]) context.Context { return c.ctx })
	defer cancel()
	requests := make([]Q, len(calls))
	for i, c := range calls {
		requests[i] = c.request
	}
	replies, err := q.Send(withFirstSampledSpan(conn.InScopeOf(calls[0].ctx, ctx), calls), requests)
	q.end(len(calls), sent, err)
	for i, c := range calls {
		if err == nil {
			c.reply = replies[i]
		}
		c.err = err
		c.done <- struct{}{}
	}
}

// WithLatestDeadline returns a context for work that callers share. It has the
// latest of their deadlines, unless one of them has none.
func WithLatestDeadline[C any](ctx context.Context, callers []C, contextOf func(C) context.Context) (context.Context, context.CancelFunc) {
	var latest time.Time
	for _, c := range callers {
		deadline, ok := contextOf(c).Deadline()
		if !ok {
			return context.WithCancel(ctx)
		}
		if deadline.After(latest) {
			latest = deadline
		}
	}
	return context.WithDeadline(ctx, latest)
}

// withFirstSampledSpan makes the batch part of the first caller's trace that is being recorded,
// since a request can have only one parent span.
func withFirstSampledSpan[Q, R any](ctx context.Context, calls []*call[Q, R]) context.Context {
	for _, c := range calls {
		if span := trace.SpanContextFromContext(c.ctx); span.IsSampled() {
			return trace.ContextWithSpanContext(ctx, span)
		}
	}
	return ctx
}
