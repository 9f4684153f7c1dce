package transact

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
)

// If every turn started from a guess, each write would leave the moment that the previous one was answered,
// and no other process would ever get in between. So after a run of guesses, a turn starts with a read. For
// a while after a conflict with another process, that happens more often.
const (
	// The most turns in a row that start from a guess: usually, and after a recent conflict.
	maxGuesses, maxContendedGuesses = 15, 1
	// contentionLasts is how long a conflict, a lost turn or a departure counts as recent.
	contentionLasts = time.Second
)

// Updater makes the callers in one process take turns at updating a key. It is safe for concurrent
// use, and keeps nothing for a key that nobody is updating.
type Updater struct {
	getter *read.Getter
	commit Write
	closed <-chan struct{}

	mu     sync.Mutex
	queues map[string]*queue
}

// New returns an Updater whose waiting callers fail once closed is closed.
func New(getter *read.Getter, commit Write, closed <-chan struct{}) *Updater {
	return &Updater{getter: getter, commit: commit, closed: closed, queues: map[string]*queue{}}
}

// queue holds the callers that are waiting to update one key. It exists only while some caller has the turn
// on that key.
type queue struct {
	key     string
	waiting []*caller // in order; guarded by Updater.mu
	// unanswered is when the oldest request for this key was sent that etcd has not answered, or
	// nil. Waiting callers use it to tell an outage from a long queue.
	unanswered atomic.Pointer[time.Time]
	turnTimer  turnTimer

	// The rest belongs to whoever has the turn.
	last          *state     // the key as the last turn left it, or nil
	lastScope     conn.Scope // the Scope of that turn's caller
	guessesInARow int
	lastConflict  time.Time
	lastDeparture time.Time // when the edit of a caller who had left was last taken out of a combination
}

func (q *queue) noteRequest() {
	now := time.Now()
	q.unanswered.CompareAndSwap(nil, &now)
}

func (q *queue) noteReply(err error) {
	if !errors.Is(err, fault.ErrUnavailable) && !errors.Is(err, context.DeadlineExceeded) {
		q.unanswered.Store(nil)
	}
}

// caller is a call to Update that had to wait.
type caller struct {
	*Request
	ctx         context.Context
	hasDeadline bool
	turn        chan struct{} // closed when it has the turn to itself

	// A combination sends the current value on asks, to make the caller run its Change, and gets the result
	// on answers. These four channels are nil unless the caller has asked for Combine.
	asks    chan *mvccpb.KeyValue
	answers chan answer
	outcome chan outcome
	gone    chan struct{} // closed when it has left

	// Updater.mu guards these.
	combination *combination // nil unless it is in one
	overtaken   bool         // its function took too long for its combination
	alone       bool         // it must have a turn to itself, and not be combined
	hasTurn     bool
	written     bool // its edit is part of a write that may have reached etcd
}

// Update implements Store.Update.
func (u *Updater) Update(ctx context.Context, r Request) (Response, error) {
	r.scope = conn.ScopeOf(ctx)
	for {
		response, err := u.update(ctx, &r)
		if !errors.Is(err, errOvertaken) {
			return response, err
		}
		r.Combine = false
	}
}

func (u *Updater) update(ctx context.Context, r *Request) (Response, error) {
	_, hasDeadline := ctx.Deadline()
	u.mu.Lock()
	q, busy := u.queues[r.Key]
	if !busy {
		q = &queue{key: r.Key}
		u.queues[r.Key] = q
		u.mu.Unlock()
		return u.runAlone(ctx, q, r)
	}
	c := &caller{Request: r, ctx: ctx, turn: make(chan struct{}), hasDeadline: hasDeadline, alone: !r.Combine}
	if r.Combine {
		c.asks, c.answers = make(chan *mvccpb.KeyValue), make(chan answer, 1)
		c.outcome, c.gone = make(chan outcome, 1), make(chan struct{})
	}
	q.waiting = append(q.waiting, c)
	u.mu.Unlock()
	return u.wait(q, c)
}

// runAlone makes one caller's update, and then passes the turn on.
func (u *Updater) runAlone(ctx context.Context, q *queue, r *Request) (Response, error) {
	t := &turn{Updater: u, queue: q, request: r, expires: true}
	defer func() {
		if !t.lost {
			u.pass(q)
		}
	}()
	response, err := t.use(ctx)
	response.KV = proto.CloneOf(response.KV)
	return response, err
}

// use makes the update. The response's KV is kept as the next turn's guess, so it must be copied
// before a caller gets it.
func (t *turn) use(ctx context.Context) (Response, error) {
	q, r := t.queue, t.request
	limit := maxGuesses
	if time.Since(q.lastConflict) < contentionLasts {
		limit = maxContendedGuesses
	}
	// A guess is used only within its scope, since another caller may not be allowed to read the
	// key.
	if q.last != nil && q.lastScope == r.scope && q.guessesInARow < limit {
		t.current, t.guessed = *q.last, true
		q.guessesInARow++
	} else {
		q.guessesInARow = 0
	}
	q.last = nil
	changed, err := t.run(ctx)
	if err != nil {
		return Response{}, err
	}
	t.queue.last, t.queue.lastScope = &t.current, r.scope
	return Response{KV: t.current.KV, Changed: changed, Revision: t.current.Revision}, nil
}

// pass gives the turn to the first caller that is waiting, or to a combination that begins with that
// caller.
func (u *Updater) pass(q *queue) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(q.waiting) == 0 {
		delete(u.queues, q.key)
		return
	}
	if b := u.takeCombination(q); b != nil {
		go b.run()
		return
	}
	next := q.waiting[0]
	q.waiting[0] = nil
	q.waiting = q.waiting[1:]
	next.hasTurn = true
	close(next.turn)
}

// wait blocks until c has had its turn, alone or in a combination, and returns its result.
func (u *Updater) wait(q *queue, c *caller) (Response, error) {
	var giveUp <-chan time.Time
	if !c.hasDeadline {
		giveUp = time.After(conn.NoReplyTimeout)
	}
	for {
		select {
		case <-c.turn:
			return u.runAlone(c.ctx, q, c.Request)
		case current := <-c.asks:
			if !u.answer(q, c, current) {
				return Response{}, errOvertaken
			}
		case o := <-c.outcome:
			return o.response, o.err
		case <-c.ctx.Done():
			return u.leave(q, c, c.ctx.Err())
		case <-u.closed:
			return u.leave(q, c, fault.ErrClosed)
		case <-giveUp:
			// A caller without a deadline gives up only if etcd does not answer. Behind callers who are merely
			// slow, it waits for as long as they take.
			var outage time.Duration
			if since := q.unanswered.Load(); since != nil {
				outage = time.Since(*since)
			}
			if outage >= conn.NoReplyTimeout {
				return u.leave(q, c, fault.Unavailable("gave up after "+conn.NoReplyTimeout.String()+" behind an update that gets no answer"))
			}
			giveUp = time.After(conn.NoReplyTimeout - outage)
		}
	}
}

// leave takes c out of the queue, or out of its combination, because of cause. It returns c's result, which
// is an unknown outcome if c's edit may have been sent.
func (u *Updater) leave(q *queue, c *caller, cause error) (Response, error) {
	u.mu.Lock()
	q.waiting = slices.DeleteFunc(q.waiting, func(other *caller) bool { return other == c })
	c.depart()
	hasTurn, written := c.hasTurn, c.written
	u.mu.Unlock()

	if hasTurn {
		u.pass(q)
	}
	select {
	case o := <-c.outcome:
		return o.response, o.err
	default:
	}
	if written {
		return Response{}, fault.Unknown(cause)
	}
	return Response{}, cause
}
