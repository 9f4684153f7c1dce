// Package batch lets concurrent calls share a request.
//
// A caller sends its own request at once, unless etcd is busy enough for a wait to cost nothing. Then it
// joins a batch, which leaves as one request when an earlier request ends, or when that free time is up. No
// fixed timer forms a batch: one would delay a lone caller, while a batch that fills as etcd works grows
// with the load by itself. Nor is the number of requests in flight fixed: far from etcd, callers would then
// wait for a round trip while etcd sat idle. A call never joins a request that has already left, which is
// what keeps batched reads linearizable.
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

// Queues batches requests of type Q that are answered by an R. It has a separate queue for each
// conn.Scope. It keeps a batch only for as long as some caller is blocked on it.
type Queues[Q, R any] struct {
	// Plan is called for each new batch. It returns a function that is offered requests as they
	// arrive, and says whether each goes into that batch.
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
}

// queue has the calls of one scope. It is dropped when the last of them returns, unless the
// scope has no metadata, as is so for most calls: what that queue has learnt of etcd's pace is worth keeping.
type queue[Q, R any] struct {
	*Queues[Q, R]
	scope    conn.Scope
	callers  int // that are in Do; not counted down for a scope without metadata
	screen   screen
	pace     pace
	waiting  []*batch[Q, R] // that have not left, oldest first
	queued   int            // calls in them
	lastSize int            // of the last batch that left, which is the best guess at the size of the next
	timer    *time.Timer
	timerAt  time.Time // when the timer fires; zero if it is not set
}

// Placement says what becomes of a queued request.
type Placement int

// The placements.
const (
	InBatch   Placement = iota
	NextBatch           // this batch has no room for it; for its first request, the same as Alone
	Alone               // its caller sends it, now
)

// batch is a shared request. Queues.mu guards it until it leaves.
type batch[Q, R any] struct {
	place   func(Q) Placement // from Plan; nil once a withdrawal has made it out of date
	began   time.Time
	calls   []call[Q, R]
	callers int                // that still wait for it
	cancel  context.CancelFunc // nil until it leaves

	// done is closed once err and the replies are set. Closing one channel is cheaper than sending
	// on one for each caller.
	done chan struct{}
	err  error
}

// call is one caller's part of a batch. It is cleared if the caller withdraws before the batch leaves.
type call[Q, R any] struct {
	ctx     context.Context
	request Q
	reply   R
}

// Do makes one attempt at request, in a batch or alone.
func (qs *Queues[Q, R]) Do(ctx context.Context, request Q) (reply R, err error) {
	q, now := qs.lockQueue(conn.ScopeOf(ctx)), time.Now()
	if q.scope.HasMetadata() {
		defer q.leave()
	}
	// There are three ways to go: alone because etcd might refuse the request, alone because
	// waiting would gain nothing, or into the queue, which may yet hand it back.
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
		var joined bool
		reply, joined, err = q.join(ctx, request, now)
		if screened = errors.Is(err, ErrSendAlone); joined && !screened {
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
	if calls > 1 {
		q.pace.returningUntil = now.Add(time.Duration(calls) * q.CallCost)
	}
	q.dispatch(now)
}

// join puts request into a batch, and waits for its reply. It reports false if Plan has left the
// request out, so that the caller must send it alone.
func (q *queue[Q, R]) join(ctx context.Context, request Q, now time.Time) (reply R, joined bool, _ error) {
	if err := ctx.Err(); err != nil {
		return reply, true, fault.Classify(ctx, err).AsNotApplied()
	}
	if q.Queued != nil {
		q.Queued(request)
	}
	q.mu.Lock()
	b := q.batchFor(request, now)
	if b == nil {
		q.mu.Unlock()
		return reply, false, nil
	}
	i := len(b.calls)
	if b.callers < i { // take the place of a call that was withdrawn
		i = slices.IndexFunc(b.calls, func(c call[Q, R]) bool { return c.ctx == nil })
	}
	b.calls = slices.Replace(b.calls, i, min(i+1, len(b.calls)), call[Q, R]{ctx: ctx, request: request})
	b.callers++
	q.queued++
	q.dispatch(now)
	q.mu.Unlock()

	select {
	case <-b.done:
		return b.calls[i].reply, true, b.err
	case <-ctx.Done():
		return reply, true, q.withdraw(b, i, fault.Classify(ctx, ctx.Err()))
	}
}

// batchFor returns the oldest waiting batch that takes request, or a new one. It returns nil if
// request must go alone. The caller holds mu.
func (q *queue[Q, R]) batchFor(request Q, now time.Time) *batch[Q, R] {
	for _, b := range q.waiting {
		if b.place == nil {
			b.place = q.planAgain(b)
		}
		switch b.place(request) {
		case InBatch:
			return b
		case Alone:
			return nil
		case NextBatch:
		}
	}
	b := &batch[Q, R]{place: q.Plan(), began: now, calls: make([]call[Q, R], 0, q.lastSize), done: make(chan struct{})}
	if b.place(request) != InBatch {
		return nil
	}
	q.waiting = append(q.waiting, b)
	return b
}

// planAgain returns a new function from Plan, which has been offered the calls that are left in b.
func (q *queue[Q, R]) planAgain(b *batch[Q, R]) func(Q) Placement {
	place := q.Plan()
	if slices.ContainsFunc(b.calls, func(c call[Q, R]) bool { return c.ctx != nil && place(c.request) != InBatch }) {
		return func(Q) Placement { return NextBatch } // a limit has been lowered meanwhile
	}
	return place
}

// withdraw returns the error for the ith call of b, whose context has ended with failure. If b has
// not left, the call is taken out, and was certainly not sent. Otherwise it may yet be applied, and b
// is cancelled only when no caller waits for it any more.
func (q *queue[Q, R]) withdraw(b *batch[Q, R], i int, failure *fault.Error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	b.callers--
	if b.cancel != nil {
		if b.callers == 0 {
			b.cancel()
		}
		return failure
	}
	b.calls[i], b.place = call[Q, R]{}, nil
	if q.queued--; b.callers == 0 {
		q.waiting = slices.DeleteFunc(q.waiting, func(other *batch[Q, R]) bool { return other == b })
	}
	return failure.AsNotApplied()
}

// dispatch sends the batches that should leave now, and sets the timer for the rest. The caller holds mu.
func (q *queue[Q, R]) dispatch(now time.Time) {
	for len(q.waiting) > 0 {
		b := q.waiting[0]
		if wait := q.pace.wait(q.queued, q.CallCost, now); wait > 0 && b.began.Add(wait).After(now) {
			q.setTimer(b.began.Add(wait), now)
			return
		}
		q.waiting, q.queued, q.lastSize = slices.Delete(q.waiting, 0, 1), q.queued-b.callers, b.callers
		q.pace.sent(b.callers, now)
		var ctx context.Context
		ctx, b.cancel = context.WithCancel(context.Background())
		go q.send(ctx, b, now)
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

// send makes one attempt at b, and wakes its callers.
func (q *queue[Q, R]) send(ctx context.Context, b *batch[Q, R], sent time.Time) {
	defer b.cancel()
	calls, requests := make([]*call[Q, R], 0, len(b.calls)), make([]Q, 0, len(b.calls))
	for i := range b.calls {
		if c := &b.calls[i]; c.ctx != nil {
			calls, requests = append(calls, c), append(requests, c.request)
		}
	}
	ctx, cancel := WithLatestDeadline(ctx, calls, func(c *call[Q, R]) context.Context { return c.ctx })
	defer cancel()
	replies, err := q.Send(withFirstSampledSpan(conn.InScopeOf(calls[0].ctx, ctx), calls), requests)
	if b.err = err; err == nil {
		for i, c := range calls {
			c.reply = replies[i]
		}
	}
	q.end(len(calls), sent, err)
	close(b.done)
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
