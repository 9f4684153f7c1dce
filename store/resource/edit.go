package resource

import (
	"bytes"
	"cmp"
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/object"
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

// creating returns the editor for a write that expects no object, and so need not read first.
func (c *Collection[T]) creating(ctx context.Context) editor {
	return func(key string, guards []txn.Guard, change func(*mvccpb.KeyValue) (*store.Edit, error)) (int64, error) {
		edit, err := change(nil)
		if err != nil {
			return 0, err
		}
		put, err := c.store.OptimisticPut(ctx, key, edit.Value, 0, store.PutOptions{Guards: guards, TTL: edit.TTL, LeaseID: edit.LeaseID})
		if err == nil && !put.Succeeded {
			err = ErrAlreadyExists
		}
		return put.Revision, err
	}
}

// record is the object that a write finds.
type record struct {
	object.Stored
	kv    *mvccpb.KeyValue // nil if there is none
	stale bool             // the Transformer wants it written again
	err   error            // why there is no Data
}

func (c *Collection[T]) record(ref Ref, kv *mvccpb.KeyValue) (r record) {
	r.kv, r.Namespace, r.Name, r.Revision = kv, ref.Namespace, ref.Name, kv.GetModRevision()
	if kv != nil {
		r.Data, r.stale, r.err = c.fromStorage(kv)
	}
	unreadable := r.err
	r.Require = func(revision int64) error { return cmp.Or(c.require(kv, revision), unreadable) }
	return r
}

// write stores what next makes of the present object, unless that changes nothing. It
// stores nothing that the codec could not read back.
func (c *Collection[T]) write(edit editor, verb string, ref Ref, opts WriteOptions, next func(old record) ([]byte, error)) (Object[T], error) {
	ref, key, err := c.locate(ref)
	if err == nil {
		err = opts.checkExpiry()
	}
	if err != nil {
		return Object[T]{}, c.annotate(verb, ref, err)
	}
	written := Object[T]{Ref: ref}
	written.Revision, err = edit(key, opts.Guards, func(current *mvccpb.KeyValue) (*store.Edit, error) {
		old := c.record(ref, current)
		data, err := next(old)
		if err == nil {
			data, err = c.admit(old, data)
		}
		if err == nil {
			written.Value, err = c.readBack(data)
		}
		if err != nil {
			return nil, err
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
	return written, nil
}

func (c *Collection[T]) readBack(data []byte) (T, error) {
	value, err := c.of.Decode(data)
	if err != nil {
		err = fault.Invalid("the result could not be read back: %w", object.Redact(err))
	}
	return value, err
}

// checkExpiry does what the Store would, so that a dry run does it too.
func (o WriteOptions) checkExpiry() error {
	switch {
	case o.TTL == 0:
		return nil
	case o.LeaseID != clientv3.NoLease:
		return fault.Invalid("both TTL and LeaseID are set")
	default:
		return leasing.CheckTTL(o.TTL)
	}
}

// isAlready reports whether writing data would change nothing.
func (r record) isAlready(data []byte, opts WriteOptions) bool {
	if r.kv == nil || r.stale || opts.TTL != 0 {
		return false
	}
	return (opts.LeaseID == clientv3.NoLease || int64(opts.LeaseID) == r.kv.Lease) && bytes.Equal(data, r.Data)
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
	found, _ := c.Decode(current) // the conflict matters more
	return &ConflictError[T]{Current: found}
}
