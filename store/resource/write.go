package resource

import (
	"bytes"
	"cmp"
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

// WriteOptions are the options of Create, Update, Modify and the patches.
type WriteOptions struct {
	Guards []txn.Guard
	// With neither TTL nor LeaseID, the object keeps any expiry that it has.
	TTL     time.Duration    // as in store.PutOptions
	LeaseID clientv3.LeaseID // such as a Session's; excludes TTL
	// DryRun checks the write, guards included, and returns what it would
	// store, at the object's present revision. It writes nothing, so it does
	// not meet etcd's limits or write permissions.
	DryRun bool
	// Manager becomes the owner of the fields that this write changes, if the
	// object has ever been applied. It is "unknown" if empty.
	Manager string
}

// DeleteOptions are the options of Delete.
type DeleteOptions struct {
	Revision int64 // that the object must be at; 0: any
	Guards   []txn.Guard
	DryRun   bool
}

// Create stores a new object, or fails with ErrAlreadyExists.
func (c *Collection[T]) Create(ctx context.Context, ref Ref, value T, opts WriteOptions) (Object[T], error) {
	if opts.DryRun {
		return c.create(c.direct(ctx), ref, value, opts)
	}
	return c.create(c.creating(ctx), ref, value, opts)
}

func (c *Collection[T]) create(edit editor, ref Ref, value T, opts WriteOptions) (Object[T], error) {
	return c.write(edit, "create", ref, opts, func(old record) ([]byte, error) {
		if old.kv != nil {
			return nil, ErrAlreadyExists
		}
		return c.of.Create(value)
	})
}

// Update changes an object that is still at object.Revision to object.Value, or fails
// with a *ConflictError or ErrNotFound. Stored fields that T does not declare stay. If
// a list item has some, and it cannot be told what became of it, the write is ErrInvalid.
func (c *Collection[T]) Update(ctx context.Context, object Object[T], opts WriteOptions) (Object[T], error) {
	return c.update(c.direct(ctx), object, opts)
}

func (c *Collection[T]) update(edit editor, object Object[T], opts WriteOptions) (Object[T], error) {
	return c.write(edit, "update", object.Ref, opts, func(old record) ([]byte, error) {
		if object.Revision == 0 {
			return nil, fault.Invalid("the object has no revision")
		}
		if err := old.Require(object.Revision); err != nil {
			return nil, err
		}
		var seen []byte
		if stored, err := c.of.Decode(bytes.Clone(old.Data)); err == nil { // or else the caller is mending it
			seen, _ = c.of.Encode(stored)
		}
		return c.of.Update(old.Stored, seen, object.Value, opts.Manager)
	})
}

// Modify reads an object, lets change alter its value, and stores that as Update
// would. It fails with ErrNotFound, or with change's error. change is called as
// the function of store.Store.Update is: again after a conflict, with a value of
// its own each time, and never after an unknown outcome.
func (c *Collection[T]) Modify(ctx context.Context, ref Ref, change func(value *T) error, opts WriteOptions) (Object[T], error) {
	if change == nil {
		return Object[T]{}, c.annotate("modify", ref, fault.Invalid("nil change function"))
	}
	return c.write(c.direct(ctx), "modify", ref, opts, func(old record) ([]byte, error) {
		if err := old.Require(0); err != nil {
			return nil, err
		}
		value, err := c.of.Decode(bytes.Clone(old.Data)) // the value may share it
		if err != nil {
			return nil, &DecodeError{Key: string(old.kv.Key), Err: err}
		}
		seen, _ := c.of.Encode(value) // if that fails, change must mend the value
		seen = bytes.Clone(seen)      // the value may share this too
		if err := change(&value); err != nil {
			return nil, err
		}
		return c.of.Update(old.Stored, seen, value, opts.Manager)
	})
}

// Delete removes an object, or fails with ErrNotFound or a *ConflictError.
func (c *Collection[T]) Delete(ctx context.Context, ref Ref, opts DeleteOptions) error {
	return c.delete(c.direct(ctx), ref, opts)
}

func (c *Collection[T]) delete(edit editor, ref Ref, opts DeleteOptions) error {
	ref, key, err := c.locate(ref)
	if err == nil {
		_, err = edit(key, opts.Guards, func(current *mvccpb.KeyValue) (*store.Edit, error) {
			if err := c.require(current, opts.Revision); err != nil {
				return nil, err
			}
			if err := c.consult(current, nil); err != nil || opts.DryRun {
				return nil, err
			}
			return &store.Edit{Delete: true}, nil
		})
	}
	return c.annotate("delete", ref, err)
}

// DeleteNamespace is the Store's DeletePrefix for the Collection's objects in one
// namespace. That must be named: the empty one is not taken for the default.
// With Config.Admit it lists them first, and deletes none unless that admits all.
func (c *Collection[T]) DeleteNamespace(ctx context.Context, namespace string, opts store.DeletePrefixOptions) (store.DeletePrefixResponse, error) {
	prefix, err := c.scope(namespace, false)
	if err := cmp.Or(err, checkSegment("namespace", namespace)); err != nil {
		return store.DeletePrefixResponse{}, c.annotateScope("delete", err)
	}
	remove := c.store.DeletePrefix
	if c.cfg.Admit != nil {
		remove = c.deleteAdmitted
	}
	response, err := remove(ctx, prefix, opts)
	return response, c.annotateScope("delete", err)
}
