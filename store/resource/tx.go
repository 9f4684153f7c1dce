package resource

import (
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

// Tx is a Collection inside a transaction, which any number of Collections on
// the same Store can share. Its calls mean what the Collection's do, but their
// writes wait for the transaction's end. An object that was written has a
// placeholder for its Revision, which is good for the rest of the transaction.
// A call's guards see the transaction's earlier writes too.
type Tx[T any] struct {
	c  *Collection[T]
	tx *store.Tx
}

// In returns the Collection inside tx, from store.Store.Transact.
func (c *Collection[T]) In(tx *store.Tx) Tx[T] { return Tx[T]{c, tx} }

// Get returns an object, or ErrNotFound.
func (t Tx[T]) Get(ref Ref) (Object[T], error) {
	ref, key, err := t.c.locate(ref)
	if err != nil {
		return Object[T]{}, t.c.annotate("get", ref, err)
	}
	kv, err := t.tx.Get(key)
	if err != nil {
		return Object[T]{}, t.c.annotate("get", ref, err)
	}
	object, err := t.c.Decode(kv)
	return object, t.c.annotate("get", ref, err)
}

// Lookup is Get for an object that may be absent, which is then no error.
func (t Tx[T]) Lookup(ref Ref) (object Object[T], found bool, err error) { return ifFound(t.Get(ref)) }

// Create adds an object, or fails with ErrAlreadyExists.
func (t Tx[T]) Create(ref Ref, value T, opts WriteOptions) (Object[T], error) {
	return t.c.create(t.edit, ref, value, opts)
}

// Update replaces an object that is at object.Revision, or fails with a
// *ConflictError or ErrNotFound. The object keeps its expiry and its owners.
func (t Tx[T]) Update(object Object[T], opts WriteOptions) (Object[T], error) {
	return t.c.update(t.edit, object, opts)
}

// Delete removes an object, or fails with ErrNotFound or a *ConflictError.
func (t Tx[T]) Delete(ref Ref, opts DeleteOptions) error { return t.c.delete(t.edit, ref, opts) }

// edit is an editor. It reads the guards' keys, so they still hold at the commit.
func (t Tx[T]) edit(key string, guards []txn.Guard, change func(*mvccpb.KeyValue) (*store.Edit, error)) (int64, error) {
	for _, g := range guards {
		kv, err := t.tx.Get(g.Key)
		if err == nil {
			err = g.Check(kv)
		}
		if err != nil {
			return 0, err
		}
	}
	kv, err := t.tx.Get(key)
	if err != nil {
		return 0, err
	}
	edit, err := change(kv)
	if err != nil || edit == nil {
		return kv.GetModRevision(), err
	}
	if err := t.tx.Write(key, *edit); err != nil {
		return 0, err
	}
	kv, err = t.tx.Get(key)
	return kv.GetModRevision(), err
}
