package store

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/retry"
	"github.com/modrev-kv/modrev/txn"
)

// Edit is the write that an Update should make. With neither TTL nor ClearTTL,
// the key keeps its lease.
type Edit struct {
	Value    []byte
	Delete   bool          // excludes the other fields
	ClearTTL bool          // detaches the key from its lease
	TTL      time.Duration // as in PutOptions
}

// UpdateOptions are the options of Update.
type UpdateOptions struct {
	Guards []txn.Guard // checked with the write, so not for a nil Edit
}

// UpdateResponse is the result of Update.
type UpdateResponse struct {
	KV       *mvccpb.KeyValue // the key as Update left it; nil if absent
	Changed  bool             // whether Update wrote or deleted it
	Revision int64            // at which the key was as KV says
}

var errConflicts = errors.New("other writers keep changing the key")

// Update reads key, asks change what to write, and writes that if the key has
// not changed meanwhile. change gets a private copy, or nil if the key is
// absent, and returns nil to write nothing. Its error ends the Update and stays
// in the chain.
//
// change is called as often as conflicts require, and never again after an
// unknown outcome. Callers in one process take turns on a key, so change must
// not Update the same key. It may be handed what the last caller wrote, which
// is a guess: its error or nil Edit stands only once a read has confirmed that.
func (s *Store) Update(ctx context.Context, key string, change func(current *mvccpb.KeyValue) (*Edit, error), opts UpdateOptions) (UpdateResponse, error) {
	call := s.metrics.Begin("update")
	response, err := s.update(ctx, key, change, opts.Guards)
	call.End(ctx, err)
	return response, annotate("update", key, err)
}

func (s *Store) update(ctx context.Context, key string, change func(*mvccpb.KeyValue) (*Edit, error), guards []txn.Guard) (UpdateResponse, error) {
	if change == nil {
		return UpdateResponse{}, fault.Invalid("nil change function")
	}
	if err := checkKey(key); err != nil {
		return UpdateResponse{}, err
	}
	patience := retry.Start()
	turn, err := s.turns.await(ctx, s.ctx.Done(), key)
	if err != nil {
		return UpdateResponse{}, err
	}
	defer s.turns.pass(key, turn)
	// Otherwise each caller in the queue would spend its own patience in turn.
	if turn.outage && patience.Exhausted(ctx) {
		return UpdateResponse{}, fault.Unavailable("gave up after " + retry.Patience.String() + " behind updates that failed")
	}

	u := updater{store: s, key: key, change: change, guards: guards}
	if turn.last != nil {
		u.current, u.guessed, turn.last = *turn.last, true, nil
	}
	changed, err := u.run(ctx)
	if turn.outage = errors.Is(err, ErrUnavailable); err != nil {
		return UpdateResponse{}, err
	}
	turn.last = &u.current
	return UpdateResponse{KV: proto.CloneOf(u.current.KV), Changed: changed, Revision: u.current.Revision}, nil
}

// updater is one Update that has its turn.
type updater struct {
	store   *Store
	key     string
	change  func(*mvccpb.KeyValue) (*Edit, error)
	guards  []txn.Guard
	current GetResponse // never handed out
	guessed bool        // current predates the call
}

func (u *updater) read(ctx context.Context) error {
	entry, err := u.store.getter.Get(ctx, u.key, 0)
	u.current, u.guessed = GetResponse(entry), false
	return err
}

func (u *updater) run(ctx context.Context) (changed bool, _ error) {
	if !u.guessed {
		if err := u.read(ctx); err != nil {
			return false, err
		}
	}
	var backoff retry.Backoff
	for conflicts := 0; ; {
		before := u.current.KV
		edit, err := u.change(proto.CloneOf(before))
		if err == nil && edit != nil {
			var succeeded bool
			if succeeded, err = u.write(ctx, edit); succeeded {
				return before != nil || !edit.Delete, nil
			}
			if errors.Is(err, ErrOutcomeUnknown) || errors.Is(err, ErrUnavailable) {
				return false, err
			}
			if err == nil {
				// The first retry has the winner in hand. After a pause that is stale.
				if conflicts++; conflicts%2 == 0 {
					if err := backoff.Wait(ctx, errConflicts); err != nil {
						return false, err
					}
					if err := u.read(ctx); err != nil {
						return false, err
					}
				}
				continue
			}
		}
		if !u.guessed {
			return false, err
		}
		if err := u.read(ctx); err != nil {
			return false, err
		}
		if u.current.KV.GetModRevision() == before.GetModRevision() {
			return false, err
		}
	}
}

// write leaves in current what it wrote, or else the winner.
func (u *updater) write(ctx context.Context, edit *Edit) (succeeded bool, err error) {
	old := u.current.KV
	w := txn.Write{Key: u.key, Value: edit.Value, Delete: edit.Delete, ExpectedRevision: old.GetModRevision()}
	switch {
	case edit.Delete && (edit.TTL != 0 || edit.ClearTTL), edit.ClearTTL && edit.TTL != 0:
		return false, fault.Invalid("an Edit has at most one of Delete, ClearTTL and TTL")
	case !edit.Delete && !edit.ClearTTL && edit.TTL == 0:
		w.LeaseID = clientv3.LeaseID(old.GetLease())
	}
	result, lease, err := u.store.writeOne(ctx, w, edit.TTL, u.guards, true)
	if err != nil {
		return false, err
	}
	u.current, u.guessed = GetResponse{KV: winner(result), Revision: result.Revision}, false
	if result.Succeeded && !edit.Delete {
		u.current.KV = &mvccpb.KeyValue{
			Key: []byte(u.key), Value: bytes.Clone(edit.Value), Lease: int64(lease), Version: old.GetVersion() + 1,
			CreateRevision: cmp.Or(old.GetCreateRevision(), result.Revision), ModRevision: result.Revision,
		}
	}
	return result.Succeeded, nil
}
