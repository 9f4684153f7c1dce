package update

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	sharing "github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/txn"
)

// These two bound a batch, so that its first members do not wait for ever more others.
const (
	maxCombined = 1024
	maxFoldTime = 50 * time.Millisecond
)

// batch is several callers' updates as one. Its change function runs theirs in
// order, each on what the last one returned, so it is retried and confirmed
// exactly as a single update is. Nobody is told anything until that has ended.
//
// A caller's function runs on the caller's goroutine, where a panic belongs.
type batch struct {
	updater *Updater
	queue   *queue
	members []*caller
	guards  []txn.Guard
	ctx     context.Context // ends when all members have left
	cancel  context.CancelFunc
	present int // members that have not left; guarded by Updater.mu

	// As of the last run of change:
	ran   bool
	base  *mvccpb.KeyValue // what the first member was given
	steps []step           // for the first members; the others must wait for another turn
}

// step is what one member did.
type step struct {
	answer
	after   *mvccpb.KeyValue // the key as the member left it
	changed bool
	edited  bool // it, or a member before it, returned an edit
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

// takeBatch takes from q those who can be combined with its first, or returns
// nil if that is nobody. The caller holds mu.
func (u *Updater) takeBatch(q *queue) *batch {
	first := q.waiting[0]
	fits := func(c *caller) bool {
		// A member without a deadline would make the batch give up before the others' deadlines.
		return !c.alone && c.metadata == first.metadata && c.hasDeadline == first.hasDeadline && slices.Equal(c.Guards, first.Guards)
	}
	if first.alone || !slices.ContainsFunc(q.waiting[1:], fits) {
		return nil
	}
	b := &batch{updater: u, queue: q, guards: slices.Clone(first.Guards)} // first may leave, and reuse its own
	b.ctx, b.cancel = context.WithCancel(context.Background())
	q.waiting = slices.DeleteFunc(q.waiting, func(c *caller) bool {
		if len(b.members) == maxCombined || !fits(c) {
			return false
		}
		c.batch = b
		b.members = append(b.members, c)
		return true
	})
	b.present = len(b.members)
	return b
}

func (b *batch) memberLeft() {
	b.present--
	if b.present == 0 {
		b.cancel()
	}
}

// run uses the turn, and passes it on.
func (b *batch) run() {
	defer b.updater.pass(b.queue)
	defer b.cancel()
	// The first member's values include the metadata, which all have in common.
	first := b.members[0]
	ctx, cancel := sharing.WithLatestDeadline(context.WithoutCancel(first.ctx), b.members, func(c *caller) context.Context { return c.ctx })
	defer cancel()
	defer context.AfterFunc(b.ctx, cancel)()
	request := Request{Key: first.Key, Change: b.change, Guards: b.guards, metadata: first.metadata}
	b.finish(b.updater.run(rpc.WithVeto(ctx, b.veto), b.queue, request))
}

// veto stops a write that has not reached etcd if it holds the edit of a member
// who has left.
func (b *batch) veto() error {
	for i, s := range b.steps {
		if s.edit != nil && b.members[i].hasLeft() {
			return errGone
		}
	}
	return nil
}

// change returns the members' edits as one. It starts again if a member with an
// edit has left meanwhile, since later ones may have built on that.
func (b *batch) change(current *mvccpb.KeyValue) (*Edit, error) {
	b.markWritten(nil)
	b.ran, b.base = true, current
	for {
		edit := b.fold()
		if b.markWritten(b.steps) {
			return edit, nil
		}
	}
}

func (b *batch) fold() (combined *Edit) {
	b.steps = b.steps[:0]
	var first *Edit
	current, began := b.base, time.Now()
	for _, c := range b.members {
		if first != nil && time.Since(began) > maxFoldTime {
			break
		}
		s := step{answer: c.ask(current), after: current, edited: first != nil}
		if s.edit != nil {
			if first == nil {
				first = s.edit
			}
			if s.edit.TTL != first.TTL || s.edit.ClearTTL != first.ClearTTL || s.edit.LeaseID != first.LeaseID {
				break // it wants another lease
			}
			if s.edit.Delete && b.base == nil && current != nil {
				break // the two edits would cancel out, and have no revision
			}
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

// ask has c run its Change.
func (c *caller) ask(current *mvccpb.KeyValue) answer {
	if c.ctx.Err() != nil {
		<-c.gone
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
		return answer{err: errGone}
	}
}

// answer runs c's Change for its batch. If that panics, c leaves.
func (u *Updater) answer(q *queue, c *caller, current *mvccpb.KeyValue) {
	returned := false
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
	if err != nil || edit == nil {
		c.answers <- answer{err: err}
		return
	}
	own := *edit // the caller may leave, and reuse its memory
	own.Value = slices.Clone(edit.Value)
	c.answers <- answer{edit: &own}
}

// markWritten notes that the edits of steps, and no others, may now reach etcd.
// It reports false, and notes nothing, if one of them is of a member who has left.
func (b *batch) markWritten(steps []step) bool {
	cancelled := make([]bool, len(steps))
	for i := range steps {
		cancelled[i] = b.members[i].ctx.Err() != nil
	}
	b.updater.mu.Lock()
	defer b.updater.mu.Unlock()
	for i, s := range steps {
		if s.edit != nil && (cancelled[i] || b.members[i].hasLeft()) {
			return false
		}
	}
	for i, c := range b.members {
		c.written = i < len(steps) && steps[i].edit != nil
	}
	return true
}

func (c *caller) hasLeft() bool {
	select {
	case <-c.gone:
		return true
	default:
		return false
	}
}

// finish tells each member its outcome, or puts it back at the head of the queue.
func (b *batch) finish(shared Response, err error) {
	b.updater.mu.Lock()
	defer b.updater.mu.Unlock()
	var again []*caller
	tooLarge := errors.Is(err, fault.ErrTooLarge) && !errors.Is(err, fault.ErrOutcomeUnknown)
	for i, c := range b.members {
		c.batch = nil
		switch {
		case c.hasLeft():
		case errors.Is(err, errGone) || tooLarge:
			c.written, c.alone = false, tooLarge // alone, each learns whether it was at fault
			again = append(again, c)
		case !b.ran, err != nil && i < len(b.steps) && b.steps[i].edit != nil:
			c.outcome <- outcome{err: err}
		case i >= len(b.steps) || err != nil:
			again = append(again, c) // what it saw, if anything, may never have been
		case b.steps[i].err != nil:
			c.outcome <- outcome{err: b.steps[i].err}
		default:
			c.outcome <- outcome{response: b.steps[i].response(shared, b.steps[i].after == b.steps[len(b.steps)-1].after)}
		}
	}
	b.queue.waiting = append(again, b.queue.waiting...)
}

// response returns the member's own value, with the revision that all share. Unless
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
