package resource

import (
	"bytes"
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

// This file has the steps that all writes share.

// editor makes the edit that change asks for, if any, and returns the key's mod
// revision afterwards. Guards count even where nothing is written.
type editor func(key string, guards []txn.Guard, change func(*mvccpb.KeyValue) (*store.Edit, error)) (int64, error)

// direct returns the editor for a write that stands alone.
func (c *Collection[T]) direct(ctx context.Context) editor {
	return func(key string, guards []txn.Guard, change func(*mvccpb.KeyValue) (*store.Edit, error)) (int64, error) {
		response, err := c.store.Update(ctx, key, change, store.UpdateOptions{Guards: guards})
		if err == nil && !response.Changed && len(guards) > 0 {
			_, err = c.store.Transact(ctx, func(*store.Tx) error { return nil }, store.TransactOptions{Guards: guards})
		}
		return response.KV.GetModRevision(), err
	}
}

// record is the object that a write finds.
type record struct {
	ref   Ref
	kv    *mvccpb.KeyValue
	data  []byte // in the codec's terms
	stale bool   // the Transformer wants it written again
	err   error  // why there is no data
}

// write stores what next makes of the present object, which is nil if absent,
// unless that changes nothing. It stores nothing that the codec could not read back.
func (c *Collection[T]) write(edit editor, verb string, ref Ref, opts WriteOptions, next func(old *record) ([]byte, error)) (Object[T], error) {
	ref, key, err := c.locate(ref)
	if err == nil {
		err = opts.checkExpiry()
	}
	if err != nil {
		return Object[T]{}, c.annotate(verb, ref, err)
	}
	object := Object[T]{Ref: ref}
	object.Revision, err = edit(key, opts.Guards, func(current *mvccpb.KeyValue) (*store.Edit, error) {
		var old *record
		if current != nil {
			old = &record{ref: ref, kv: current}
			old.data, old.stale, old.err = c.fromStorage(current)
		}
		data, err := next(old)
		if err != nil {
			return nil, err
		}
		object.Value, err = c.decode(data)
		if err != nil {
			return nil, invalid("the result could not be read back: %w", redacted{err})
		}
		if opts.DryRun || old.isAlready(data, opts) {
			return nil, nil
		}
		stored, err := c.toStorage(key, data)
		return &store.Edit{Value: stored, TTL: opts.TTL, LeaseID: opts.LeaseID}, err
	})
	if err != nil {
		return Object[T]{}, c.annotate(verb, ref, err)
	}
	return object, nil
}

// checkExpiry does what the Store would, so that a dry run does it too.
func (o WriteOptions) checkExpiry() error {
	switch {
	case o.TTL == 0:
		return nil
	case o.LeaseID != clientv3.NoLease:
		return invalid("both TTL and LeaseID are set")
	default:
		return leasing.CheckTTL(o.TTL)
	}
}

// isAlready reports whether writing data would change nothing.
func (r *record) isAlready(data []byte, opts WriteOptions) bool {
	if r == nil || r.stale || opts.TTL != 0 {
		return false
	}
	return (opts.LeaseID == clientv3.NoLease || int64(opts.LeaseID) == r.kv.Lease) && bytes.Equal(data, r.data)
}

// require checks that an object exists, at revision unless that is 0.
func (c *Collection[T]) require(current *mvccpb.KeyValue, revision int64) error {
	switch {
	case revision < 0 && revision != current.GetModRevision(): // a placeholder is good in its own transaction
		return fault.CheckRevision(revision)
	case current == nil:
		return ErrNotFound
	case revision == 0 || revision == current.ModRevision:
		return nil
	}
	object, _ := c.Decode(current) // the conflict matters more
	return &ConflictError[T]{Current: object}
}

// requireData is require for a write that needs to look into the object.
func (c *Collection[T]) requireData(old *record, revision int64) error {
	if old == nil {
		return c.require(nil, revision)
	}
	if err := c.require(old.kv, revision); err != nil {
		return err
	}
	return old.err
}
