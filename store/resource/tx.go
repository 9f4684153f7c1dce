package resource

import (
	"cmp"
	"errors"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/transact"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

// Tx is a Collection inside a transaction, which any number of Collections on
// the same Store can share. Its calls mean what the Collection's do, but their
// writes wait for the transaction's end. An object that was written has a
// placeholder for its Revision, which is good for the rest of the transaction and
// ErrInvalid anywhere else. A call's guards see the transaction's earlier writes too.
//
// ErrNotFound, ErrAlreadyExists and ErrConflict are answers that the function may act
// on. After a write has failed in any other way, the transaction writes nothing.
type Tx[T any] struct {
	c  *Collection[T]
	tx *transact.Tx
}

// In returns the Collection inside tx, which is from the Transact of its own Store.
func (c *Collection[T]) In(tx *store.Tx) Tx[T] {
	if tx == nil {
		return Tx[T]{c: c}
	}
	return Tx[T]{c, *hidden.Of(tx)}
}

// Get returns an object, or ErrNotFound.
func (t Tx[T]) Get(ref Ref) (Object[T], error) {
	ref, key, err := t.c.locate(ref)
	if err != nil {
		return Object[T]{}, t.c.annotate("get", ref, err)
	}
	kv, err := t.get(key)
	if err != nil {
		return Object[T]{}, t.c.annotate("get", ref, err)
	}
	object, err := t.c.Decode(kv)
	return object, t.c.annotate("get", ref, err)
}

func (t Tx[T]) get(key string) (*mvccpb.KeyValue, error) {
	if err := t.tx.RequireStore(hidden.Of(t.c.store).Transactor); err != nil {
		return nil, err
	}
	return t.tx.Get(key)
}

// Lookup is Get for an object that may be absent, which is then no error.
func (t Tx[T]) Lookup(ref Ref) (object Object[T], found bool, err error) { return ifFound(t.Get(ref)) }

// List returns the objects of a namespace or of all, as store.Tx.List does the keys. Limit,
// Continue and Revision are ErrInvalid. If some cannot be decoded, it returns the others,
// and an error that is a *DecodeError for each.
func (t Tx[T]) List(opts ListOptions) ([]Object[T], error) {
	prefix, err := t.c.scope(opts.Namespace, opts.AllNamespaces)
	if opts.untyped() != (store.ListOptions{}) {
		err = fault.Invalid("a transaction lists whole ranges, at its own revision")
	}
	if err := cmp.Or(err, t.tx.RequireStore(hidden.Of(t.c.store).Transactor)); err != nil {
		return nil, t.c.annotateScope("list", err)
	}
	var page Page[T]
	kvs, err := t.tx.List(prefix)
	for _, kv := range kvs {
		t.c.addToPage(&page, kv, func(Object[T]) bool { return true })
	}
	return page.Objects, t.c.annotateScope("list", cmp.Or(err, fault.LeftOut(page.Undecodable)))
}

// Create adds an object, or fails with ErrAlreadyExists.
func (t Tx[T]) Create(ref Ref, value T, opts WriteOptions) (Object[T], error) {
	object, err := t.c.create(t.edit, ref, value, opts)
	return object, t.wrote(err)
}

// Update changes an object that is at object.Revision, or fails with a
// *ConflictError or ErrNotFound. The object keeps its expiry and its owners.
func (t Tx[T]) Update(object Object[T], opts WriteOptions) (Object[T], error) {
	object, err := t.c.update(t.edit, object, opts)
	return object, t.wrote(err)
}

// Delete removes an object, or fails with ErrNotFound or a *ConflictError.
func (t Tx[T]) Delete(ref Ref, opts DeleteOptions) error {
	return t.wrote(t.c.delete(t.edit, ref, opts))
}

// wrote returns the error of a write, and fails the transaction unless that is an answer.
func (t Tx[T]) wrote(err error) error {
	// Only the direct cause counts. Further down the chain, a Transformer's error could pass for an answer.
	cause := errors.Unwrap(err)
	if _, conflict := cause.(*ConflictError[T]); err != nil && !conflict && cause != ErrNotFound && cause != ErrAlreadyExists { //nolint:errorlint // as above
		_ = t.tx.Fail(err)
	}
	return err
}

// edit is an editor. It reads the guards' keys, so they still hold at the commit.
func (t Tx[T]) edit(key string, guards []txn.Guard, change func(*mvccpb.KeyValue) (*store.Edit, error)) (int64, error) {
	for _, g := range guards {
		kv, err := t.get(g.Key)
		if err == nil && g.ModRevision != kv.GetModRevision() { // Check would refuse a placeholder that matches
			err = g.Check(kv)
		}
		if err != nil {
			return 0, err
		}
	}
	kv, err := t.get(key)
	if err != nil {
		return 0, err
	}
	edit, err := change(kv)
	if err != nil || edit == nil {
		return kv.GetModRevision(), err
	}
	if err := t.tx.Write(key, transact.Edit(*edit)); err != nil {
		return 0, err
	}
	kv, err = t.get(key)
	return kv.GetModRevision(), err
}
