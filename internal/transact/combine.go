package transact

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/txn"
)

// These bound the number of callers in a combination and the time that their functions take, so that the
// first caller does not wait for ever more others.
const (
	maxCombined = 1024
	maxFoldTime = 50 * time.Millisecond
)

// combination makes the updates of several callers with one write. Its change method runs their functions
// in order, each on the result of the one before. To the rest of the package it thus looks like a single
// update, and is retried and confirmed as one is. No caller gets a result until that update has ended.
//
// Each function runs on its own caller's goroutine, so that a panic reaches that caller.
type combination struct {
	updater *Updater
	queue   *queue
	callers []*caller
	guards  []txn.Guard
	ctx     context.Context // ends when all callers have left
	cancel  context.CancelFunc
	present int // callers that have not left; guarded by Updater.mu

	// These describe the last run of change. ran says that there has been one.
	ran   bool
	base  *mvccpb.KeyValue // what the first caller was given
	steps []step           // one for each of the first callers; any others must wait for another turn
}

// step is what one caller did.
type step struct {
	answer
	after   *mvccpb.KeyValue // the key as the caller left it
	changed bool
	edited  bool // it, or a caller before it, returned an edit
}

type answer struct {
	edit *Edit
	err  error
}

type outcome struct {
	response Response
	err      error
}

var errGone = errors.New("the caller has left")

// takeCombination removes from q its first caller and all who can be combined with it. It returns nil, and
// leaves q alone, if there is nobody to combine with. The caller holds mu.
func (u *Updater) takeCombination(q *queue) *combination {
	first := q.waiting[0]
	fits := func(c *caller) bool {
		// A caller without a deadline would make the combination give up before the others' deadlines.
		return !c.alone && c.scope == first.scope && c.hasDeadline == first.hasDeadline && slices.Equal(c.Guards, first.Guards)
	}
	if first.alone || !slices.ContainsFunc(q.waiting[1:], fits) {
		return nil
	}
	b := &combination{updater: u, queue: q, guards: slices.Clone(first.Guards)} // first may leave, and reuse its own
	b.ctx, b.cancel = context.WithCancel(context.Background())
	q.waiting = slices.DeleteFunc(q.waiting, func(c *caller) bool {
		if len(b.callers) == maxCombined || !fits(c) {
			return false
		}
		c.combination = b
		b.callers = append(b.callers, c)
		return true
	})
	// Callers whose deadline is near go last. If one of them then leaves, few other functions have built on
	// its edit.
	soon := time.Now().Add(4 * maxFoldTime)
	slices.SortStableFunc(b.callers, func(x, y *caller) int { return y.deadlineOr(soon).Compare(x.deadlineOr(soon)) })
	b.present = len(b.callers)
	return b
}

// deadlineOr returns c's deadline, or limit if that is earlier.
func (c *caller) deadlineOr(limit time.Time) time.Time {
	if deadline, ok := c.ctx.Deadline(); ok && deadline.Before(limit) {
		return deadline
	}
	return limit
}

func (b *combination) callerLeft() {
	b.present--
	if b.present == 0 {
		b.cancel()
	}
}

// run makes the combined update, and then passes the turn on.
func (b *combination) run() {
	defer b.updater.pass(b.queue)
	defer b.cancel()
	// The first caller's values include the metadata, which all have in common.
	first := b.callers[0]
	ctx, cancel := batch.WithLatestDeadline(context.WithoutCancel(first.ctx), b.callers, func(c *caller) context.Context { return c.ctx })
	defer cancel()
	defer context.AfterFunc(b.ctx, cancel)()
	request := &Request{Key: first.Key, Change: b.change, Guards: b.guards, scope: first.scope, veto: b.veto}
	b.finish((&turn{Updater: b.updater, queue: b.queue, request: request}).use(ctx))
}

// forgiving reports whether the edit of a caller who leaves can still be taken out of the combination.
// That makes the later callers' functions run again, so it is done at most once in contentionLasts.
// At other times an edit counts as sent once its function has returned, and a caller who then
// leaves gets an unknown outcome.
func (b *combination) forgiving() bool { return time.Since(b.queue.lastDeparture) >= contentionLasts }

// veto is called before each attempt while the write has certainly not been applied. It stops the write if
// that contains the edit of a caller who has left.
func (b *combination) veto() error {
	for i, s := range b.steps {
		if s.edit != nil && b.callers[i].hasLeft() && b.forgiving() {
			b.queue.lastDeparture = time.Now()
			return errGone
		}
	}
	return nil
}

// change runs the callers' functions and returns their edits as one. If a caller that made an edit has left
// meanwhile, it runs them again, because the later ones may have built on that edit.
func (b *combination) change(current *mvccpb.KeyValue) (*Edit, error) {
	b.ran, b.base = true, current
	for {
		b.markWritten(0)
		forgiving := b.forgiving()
		if edit := b.fold(forgiving); !forgiving || b.markWritten(len(b.steps)) {
			return edit, nil
		}
		b.queue.lastDeparture = time.Now()
	}
}

// fold runs the callers' functions in order, each on the last one's result, records each in
// b.steps, and returns the one edit that has their combined effect. It stops early when time is up
// or an edit cannot be combined. The remaining callers then wait for another turn.
func (b *combination) fold(forgiving bool) (combined *Edit) {
	b.steps = b.steps[:0]
	var first *Edit
	current, stop := b.base, time.Now().Add(maxFoldTime)
	for _, c := range b.callers {
		if first != nil && time.Now().After(stop) {
			break
		}
		s := step{answer: b.ask(c, current), after: current, edited: first != nil}
		if s.edit != nil {
			if first != nil && (s.edit.TTL != first.TTL || s.edit.ClearTTL != first.ClearTTL || s.edit.LeaseID != first.LeaseID) {
				break // it wants another lease
			}
			if s.edit.Delete && b.base == nil && current != nil {
				break // the two edits would cancel out, and have no revision
			}
			if !b.admit(c, !forgiving) {
				b.steps = append(b.steps, step{answer: answer{err: errGone}, after: current, edited: first != nil})
				continue
			}
			// Stop combining when half of this caller's remaining time is used up, so that the other half is
			// left for the write.
			first, stop = cmp.Or(first, s.edit), minTime(stop, time.Now().Add(time.Until(c.deadlineOr(stop.Add(maxFoldTime)))/2))
			s.after = s.edit.applied(c.Key, b.base, s.edit.leaseAfter(current), fault.Placeholder())
			s.changed, s.edited = current != nil || !s.edit.Delete, true
			// A key that was deleted on the way has lost its lease.
			combined = &Edit{Value: s.after.GetValue(), Delete: s.edit.Delete, TTL: s.edit.TTL, LeaseID: s.edit.LeaseID}
			combined.ClearTTL = !s.edit.Delete && s.edit.TTL == 0 && s.after.Lease == 0
		}
		b.steps, current = append(b.steps, s), s.after
	}
	return combined
}

func minTime(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

// ask has c run its Change. If that takes long, the combination goes on without c.
func (b *combination) ask(c *caller, current *mvccpb.KeyValue) answer {
	if c.ctx.Err() != nil || c.hasLeft() {
		return answer{err: errGone}
	}
	select {
	case c.asks <- current:
	case <-c.gone:
		return answer{err: errGone}
	}
	select {
	case a := <-c.answers:
		return a
	case <-c.gone:
	case <-time.After(b.queue.turnTimer.allows(c.needs)):
		b.updater.mu.Lock()
		defer b.updater.mu.Unlock()
		select {
		case a := <-c.answers:
			return a
		default:
			b.queue.turnTimer.overtake()
			c.overtaken = true
			c.depart()
		}
	}
	return answer{err: errGone}
}

// answer runs c's Change on c's goroutine, and sends the result to its combination. It reports false if the
// combination has stopped waiting for it. If Change panics, c leaves the combination.
func (u *Updater) answer(q *queue, c *caller, current *mvccpb.KeyValue) (inTime bool) {
	returned, began := false, time.Now()
	defer func() {
		if !returned {
			_, _ = u.leave(q, c, nil)
		}
	}()
	edit, err := c.Change(proto.CloneOf(current))
	returned = true
	if err == nil && edit != nil {
		err = edit.check()
	}
	a := answer{err: err}
	if err == nil && edit != nil {
		a.edit = new(*edit) // the caller may leave, and reuse its memory
		a.edit.Value = slices.Clone(edit.Value)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if c.overtaken {
		c.needs = needsAfter(began)
	}
	c.answers <- a
	return !c.overtaken
}

// admit reports whether c, which has just returned an edit, is still waiting. With final, it also records
// that the edit may reach etcd, so that c gets an unknown outcome if it leaves from now on.
func (b *combination) admit(c *caller, final bool) bool {
	cancelled := c.ctx.Err() != nil
	b.updater.mu.Lock()
	defer b.updater.mu.Unlock()
	present := !cancelled && !c.hasLeft()
	c.written = present && final
	return present
}

// markWritten records that the edits of the first n steps may now reach etcd, and that no others will. If
// one of those edits is from a caller who has left, it records nothing and reports false.
func (b *combination) markWritten(n int) bool {
	cancelled := make([]bool, n)
	for i := range n {
		cancelled[i] = b.callers[i].ctx.Err() != nil
	}
	b.updater.mu.Lock()
	defer b.updater.mu.Unlock()
	for i, s := range b.steps[:n] {
		if s.edit != nil && (cancelled[i] || b.callers[i].hasLeft()) {
			return false
		}
	}
	for i, c := range b.callers {
		c.written = i < n && b.steps[i].edit != nil
	}
	return true
}

// depart takes c out of its combination, if it is in one. The caller holds Updater.mu.
func (c *caller) depart() {
	if c.gone == nil || c.hasLeft() {
		return
	}
	close(c.gone)
	if c.combination != nil {
		c.combination.callerLeft()
	}
}

func (c *caller) hasLeft() bool {
	select {
	case <-c.gone:
		return true
	default:
		return false
	}
}

// finish tells each caller its outcome, or puts it back at the head of the queue.
func (b *combination) finish(shared Response, err error) {
	b.updater.mu.Lock()
	defer b.updater.mu.Unlock()
	var again []*caller
	tooLarge := errors.Is(err, fault.ErrTooLarge) && !errors.Is(err, fault.ErrOutcomeUnknown)
	for i, c := range b.callers {
		c.combination = nil
		switch {
		case c.hasLeft():
		case i < len(b.steps) && errors.Is(b.steps[i].err, errGone): // its context has ended, as it is about to see
		case errors.Is(err, errGone) || tooLarge:
			c.written, c.alone = false, tooLarge // alone, each learns whether it was at fault
			again = append(again, c)
		case !b.ran, err != nil && i < len(b.steps) && b.steps[i].edit != nil:
			c.outcome <- outcome{err: err}
		case i >= len(b.steps) || err != nil:
			again = append(again, c) // the value that its function saw, if it ran, may never have been stored
		case b.steps[i].err != nil:
			c.outcome <- outcome{err: b.steps[i].err}
		default:
			c.outcome <- outcome{response: b.steps[i].response(shared, b.steps[i].after == b.steps[len(b.steps)-1].after)}
		}
	}
	b.queue.waiting = append(again, b.queue.waiting...)
}

// response returns the caller's own value, with the revision that all share. Unless
// that value is the one that was stored, its mod revision stays a placeholder.
func (s step) response(shared Response, stored bool) Response {
	r := Response{KV: proto.CloneOf(s.after), Changed: s.changed, Revision: shared.Revision}
	switch {
	case !s.edited && shared.Changed:
		r.Revision-- // it saw the key as it was just before the write
	case s.edited && r.KV != nil:
		if stored {
			r.KV.ModRevision = shared.Revision
		}
		if r.KV.Version == 1 {
			r.KV.CreateRevision = shared.Revision
		}
		if s.after.Lease == 0 {
			r.KV.Lease = shared.KV.GetLease()
		}
	}
	return r
}
