// Package transact implements the calls that read keys, change them and write them back. Transact does that
// for several keys at once, and Update for one key that many callers may want.
//
// If n callers raced to update one key, each update would cost about n transactions, since all but one lose
// each round. So the callers in one process take turns on a key. Each is handed the value that the previous
// one wrote, which saves its read too. That value is only a guess, because another process may have written
// since. A write based on a guess is still safe, since it compares the revision. Any other result, such as
// an error from the caller's function, is returned only after a read has confirmed the guess.
//
// A lock in etcd would extend the turns to all processes. But it would cost two more writes for each
// update, and stall everyone when its holder dies. So different processes still race, and a busy one lets
// the others in by pausing for a read now and then.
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
	needs time.Duration // the time that Change is allowed, if it has been overtaken before; otherwise 0
	veto  func() error  // as in write.Options; nil except for a combination
}

// Response is store.UpdateResponse.
type Response struct {
	KV       *mvccpb.KeyValue
	Changed  bool
	Revision int64
}

// Write commits w, and asks for the current value in case the comparison is lost. If ttl is set, it puts
// the key on a pooled lease, and returns that lease.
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

// write commits edit. Afterwards t.current is the key as it was written or, if the comparison was lost, as
// the other writer left it.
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
