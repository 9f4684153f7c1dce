// Package transact reads keys, changes them and writes them back: several in a
// transaction, or one for any number of callers at once.
//
// Left to race on one key, n callers would spend about n transactions on each update. So
// the callers in one process take turns on a key, and each is handed what the
// last one wrote, which saves its read too. That value is only a guess, but a
// write that compares its revision is safe all the same. Anything else that was
// concluded from a guess stands only once a read has confirmed it.
//
// A lock in etcd would extend the turns to all processes, but would cost two more
// writes each, and stall everyone when its holder dies. Between processes the
// race therefore remains, and a busy one lets the others in by reading now and then.
package transact

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/txn"
)

// Change gets a copy of the key, or nil, and returns what to write, or nil.
type Change func(current *mvccpb.KeyValue) (*Edit, error)

// Request is one caller's update.
type Request struct {
	Key     string
	Change  Change
	Guards  []txn.Guard
	Combine bool

	scope conn.Scope
	needs time.Duration // for its function, if that has once taken too long
	veto  func() error  // as in write.Options; nil except for a combination
}

// Response is store.UpdateResponse.
type Response struct {
	KV       *mvccpb.KeyValue
	Changed  bool
	Revision int64
}

// Write commits w with GetOnFailure, on a pooled lease if ttl is set, and
// returns the lease that it used.
type Write func(ctx context.Context, w txn.Write, ttl time.Duration, guards []txn.Guard, veto func() error) (txn.Result, clientv3.LeaseID, error)

// state is a key at one revision.
type state struct {
	KV       *mvccpb.KeyValue // nil if it is absent
	Revision int64
}

// turn is the state of one update, or one combination of them, while it has the right to write its key.
type turn struct {
	*Updater
	queue   *queue
	request *Request
	// expires says that the turn passes on if the function takes too long, and lost that it has. A
	// combination's turn does not expire, because the combination times each caller's function itself.
	expires, lost bool
	current       state // never handed out
	guessed       bool  // current is what the last turn left, and may be out of date
}

// run calls the function and writes its edit, again after each lost comparison. It leaves in
// t.current the key as the update left it.
func (t *turn) run(ctx context.Context) (changed bool, _ error) {
	if !t.guessed {
		if err := t.read(ctx); err != nil {
			return false, err
		}
	}
	for {
		before := t.current.KV
		edit, refusal := t.change(proto.CloneOf(before))
		if refusal == nil && edit != nil {
			succeeded, err := t.write(ctx, edit)
			switch {
			case succeeded:
				return before != nil || !edit.Delete, nil
			case err == nil && t.lost:
				return false, errOvertaken
			case err == nil:
				continue // with the winner in hand, and at once: a pause would favour the rival
			case errors.Is(err, fault.ErrOutcomeUnknown), errors.Is(err, fault.ErrUnavailable):
				return false, err
			}
			refusal = err
		}
		// Nothing was written. If that rests on a guess, read, and try again if the
		// key differs.
		if !t.guessed {
			return false, refusal
		}
		if err := t.read(ctx); err != nil {
			return false, err
		}
		if t.current.KV.GetModRevision() == before.GetModRevision() {
			return false, refusal
		}
	}
}

// change calls the user's function. If that takes long, the turn passes on meanwhile.
func (t *turn) change(current *mvccpb.KeyValue) (*Edit, error) {
	if t.expires && !t.lost {
		q := t.queue
		end := q.turnTimer.start(&t.request.needs, func() { t.pass(q) })
		defer func() {
			if t.lost = end(); t.lost {
				t.queue = &queue{} // a dummy, since the real queue now belongs to the next turn
			}
		}()
	}
	return t.request.Change(current)
}

func (t *turn) read(ctx context.Context) error {
	t.queue.noteRequest()
	entry, err := t.getter.Get(ctx, t.request.Key, 0)
	t.queue.noteReply(err)
	t.current, t.guessed = state{entry.KV, entry.Header.GetRevision()}, false
	return err
}

// write leaves in current what it wrote, or else the winner.
func (t *turn) write(ctx context.Context, edit *Edit) (succeeded bool, _ error) {
	if err := edit.check(); err != nil {
		return false, err
	}
	key, old := t.request.Key, t.current.KV
	t.queue.noteRequest()
	result, lease, err := t.commit(ctx, edit.write(key, old), edit.TTL, t.request.Guards, t.request.veto)
	t.queue.noteReply(err)
	if err != nil {
		return false, err
	}
	t.guessed = false
	if result.Succeeded {
		t.current = state{KV: edit.applied(key, old, lease, result.Revision), Revision: result.Revision}
	} else {
		t.current = state{KV: result.Current[0], Revision: result.Revision}
		t.queue.lastConflict = time.Now()
	}
	return result.Succeeded, nil
}
