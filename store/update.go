package store

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/transact"
	"github.com/modrev-kv/modrev/txn"
)

// Edit is the write that an Update or a Tx should make. It has at most one of
// Delete, ClearTTL, TTL and LeaseID. With none of them, the key keeps its lease.
type Edit struct {
	Value    []byte
	Delete   bool             // excludes Value too
	ClearTTL bool             // detaches the key from its lease
	TTL      time.Duration    // as in PutOptions
	LeaseID  clientv3.LeaseID // likewise
}

// UpdateOptions are the options of Update.
type UpdateOptions struct {
	Guards []txn.Guard // checked with the write, so not for a nil Edit
	// Combine lets Updates of the key that are queued in this Store, and ask for
	// it too, be applied in order in memory and written once. Each caller gets its
	// own value and the revision that they share, and watchers see only the last.
	// They share one outcome. change may then be given a value that is not stored
	// yet, whose revisions are placeholders. So is the response's KV.ModRevision,
	// unless the caller's value was the last. A placeholder is ErrInvalid in any call.
	Combine bool
}

// UpdateResponse is the result of Update.
type UpdateResponse struct {
	KV       *mvccpb.KeyValue // the key as Update left it; nil if absent
	Changed  bool             // whether Update wrote or deleted it
	Revision int64            // at which the key was as KV says, or with Combine a later value
}

// Update reads key, asks change what to write, and writes that if the key has
// not changed meanwhile. change gets a private copy, or nil if the key is
// absent, and returns nil to write nothing. Its error ends the Update and stays
// in the chain.
//
// change is called as often as conflicts require, and never again after an
// unknown outcome. Callers in one process take turns on a key, and a change that
// runs for 250 ms is overtaken. It may be handed what the last caller wrote, which
// is a guess: its error or nil Edit stands only once a read has confirmed that.
func (s *Store) Update(ctx context.Context, key string, change func(current *mvccpb.KeyValue) (*Edit, error), opts UpdateOptions) (UpdateResponse, error) {
	call := s.metrics.Begin("update")
	err := checkKey(key)
	if change == nil {
		err = fault.Invalid("nil change function")
	}
	var response transact.Response
	if err == nil {
		response, err = s.updater.Update(ctx, transact.Request{
			Key: key, Guards: opts.Guards, Combine: opts.Combine,
			Change: func(current *mvccpb.KeyValue) (*transact.Edit, error) {
				edit, err := change(current)
				return (*transact.Edit)(edit), err
			},
		})
	}
	call.End(ctx, err)
	return UpdateResponse(response), annotate("update", key, err)
}
