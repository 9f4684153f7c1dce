package resource

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

// WriteOptions are the options of Create, Update and the patches.
type WriteOptions struct {
	Guards []txn.Guard
	TTL    time.Duration // as in store.PutOptions; 0 keeps any expiry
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
	return c.write(ctx, "create", ref, opts, func(current *mvccpb.KeyValue) ([]byte, error) {
		if current != nil {
			return nil, ErrAlreadyExists
		}
		return c.encode(value)
	})
}

// Update replaces an object that is still at object.Revision, or fails with a
// *ConflictError or ErrNotFound. Fields that T does not declare are lost.
func (c *Collection[T]) Update(ctx context.Context, object Object[T], opts WriteOptions) (Object[T], error) {
	return c.write(ctx, "update", object.Ref, opts, func(current *mvccpb.KeyValue) ([]byte, error) {
		if object.Revision <= 0 {
			return nil, invalid("the object has no revision")
		}
		if err := c.require(current, object.Revision); err != nil {
			return nil, err
		}
		data, err := c.encode(object.Value)
		if err != nil {
			return nil, err
		}
		return trackUpdate(current.Value, data, opts.Manager)
	})
}

// Delete removes an object, or fails with ErrNotFound or a *ConflictError.
func (c *Collection[T]) Delete(ctx context.Context, ref Ref, opts DeleteOptions) error {
	ref, key, err := c.locate(ref)
	if err == nil {
		_, err = c.edit(ctx, key, opts.Guards, opts.DryRun, func(current *mvccpb.KeyValue) (*store.Edit, error) {
			return &store.Edit{Delete: true}, c.require(current, opts.Revision)
		})
	}
	return c.annotate("delete", ref, err)
}

// require checks that an object exists, at revision unless that is 0.
func (c *Collection[T]) require(current *mvccpb.KeyValue, revision int64) error {
	switch {
	case revision < 0:
		return invalid("negative revision %d", revision)
	case current == nil:
		return ErrNotFound
	case revision == 0 || revision == current.ModRevision:
		return nil
	}
	object, _ := c.decode(current) // the conflict matters more
	return &ConflictError[T]{Current: object}
}

func (c *Collection[T]) encode(value T) ([]byte, error) {
	data, err := c.cfg.Codec.Encode(value)
	if err != nil {
		return nil, invalid("cannot encode the value: %w", redacted{err})
	}
	return data, nil
}

// write stores what next makes of the current object, unless that is the same
// bytes. It stores nothing that the Collection could not read back.
func (c *Collection[T]) write(ctx context.Context, verb string, ref Ref, opts WriteOptions, next func(current *mvccpb.KeyValue) ([]byte, error)) (Object[T], error) {
	ref, key, err := c.locate(ref)
	if err == nil && opts.TTL < 0 {
		err = invalid("negative TTL")
	}
	if err != nil {
		return Object[T]{}, c.annotate(verb, ref, err)
	}
	object := Object[T]{Ref: ref}
	object.Revision, err = c.edit(ctx, key, opts.Guards, opts.DryRun, func(current *mvccpb.KeyValue) (*store.Edit, error) {
		data, err := next(current)
		if err != nil {
			return nil, err
		}
		object.Value, err = c.cfg.Codec.Decode(data)
		if err != nil {
			return nil, invalid("the result could not be read back: %w", redacted{err})
		}
		if current != nil && opts.TTL == 0 && bytes.Equal(data, current.Value) {
			return nil, nil
		}
		return &store.Edit{Value: data, TTL: opts.TTL}, nil
	})
	if err != nil {
		return Object[T]{}, c.annotate(verb, ref, err)
	}
	return object, nil
}

// edit returns the key's mod revision afterwards. Guards count even where
// nothing is written.
func (c *Collection[T]) edit(ctx context.Context, key string, guards []txn.Guard, dryRun bool, change func(*mvccpb.KeyValue) (*store.Edit, error)) (int64, error) {
	response, err := c.store.Update(ctx, key, func(current *mvccpb.KeyValue) (*store.Edit, error) {
		edit, err := change(current)
		if dryRun {
			return nil, err
		}
		return edit, err
	}, store.UpdateOptions{Guards: guards})
	if err == nil && !response.Changed && len(guards) > 0 {
		err = c.checkGuards(ctx, guards)
	}
	return response.KV.GetModRevision(), err
}

func (c *Collection[T]) checkGuards(ctx context.Context, guards []txn.Guard) error {
	keys := make([]string, len(guards))
	for i, g := range guards {
		keys[i] = g.Key
	}
	response, err := c.store.GetMany(ctx, keys, store.GetOptions{})
	for i, kv := range response.Kvs {
		if kv.GetModRevision() != guards[i].ModRevision {
			return fmt.Errorf("%w: %q", store.ErrGuardFailed, keys[i])
		}
	}
	return err
}
