package resource

import (
	"context"
	"errors"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/object"
	"github.com/modrev-kv/modrev/txn"
)

// MergePatch applies a JSON merge patch (RFC 7386) to the stored JSON,
// atomically, so fields that T does not declare survive. The patch may have
// 2 MiB, and it and the result 100 levels.
func (c *Collection[T]) MergePatch(ctx context.Context, ref Ref, patch []byte, opts WriteOptions) (Object[T], error) {
	return c.patch(ctx, ref, c.of.ParseMergePatch, patch, opts)
}

// JSONPatch is MergePatch for a JSON Patch (RFC 6902). It may have 1,000
// operations, whose copies add 2 MiB at most. A failed test is ErrConflict.
func (c *Collection[T]) JSONPatch(ctx context.Context, ref Ref, patch []byte, opts WriteOptions) (Object[T], error) {
	return c.patch(ctx, ref, c.of.ParseJSONPatch, patch, opts)
}

func (c *Collection[T]) patch(ctx context.Context, ref Ref, parse func([]byte) (object.Patch, error), text []byte, opts WriteOptions) (Object[T], error) {
	patch, err := parse(text)
	if err != nil {
		return Object[T]{}, c.annotate("patch", ref, err)
	}
	return c.write(c.direct(ctx), "patch", ref, opts, func(old record) ([]byte, error) {
		if err := old.Require(0); err != nil {
			return nil, err
		}
		return c.of.Patch(ctx, old.Stored, patch, opts.Manager)
	})
}

// ApplyOptions are the options of Apply. Those that WriteOptions has too mean
// the same.
type ApplyOptions struct {
	Manager string // required
	Force   bool   // takes fields from other managers
	Guards  []txn.Guard
	TTL     time.Duration
	LeaseID clientv3.LeaseID
	DryRun  bool
}

// Apply makes configuration, a JSON object, the whole of what opts.Manager wants
// of an object, as Kubernetes' server-side apply does. Objects merge field by
// field, and lists as Config.Schema says.
//
// It creates an absent object, and removes the fields that the manager has
// dropped and nobody else owns. It fails with an *ApplyConflictError rather
// than change another manager's field. If it changes nothing and has no TTL,
// it writes nothing. Owners are stored in the object's metadata.managedFields.
// The limits are those of MergePatch.
func (c *Collection[T]) Apply(ctx context.Context, ref Ref, configuration []byte, opts ApplyOptions) (Object[T], error) {
	wanted, err := object.ParseConfiguration(configuration, opts.Manager, opts.Force)
	if err != nil {
		return Object[T]{}, c.annotate("apply", ref, err)
	}
	writeOpts := WriteOptions{Guards: opts.Guards, TTL: opts.TTL, LeaseID: opts.LeaseID, DryRun: opts.DryRun}
	return c.write(c.direct(ctx), "apply", ref, writeOpts, func(old record) ([]byte, error) {
		if old.err != nil {
			return nil, old.err
		}
		data, err := c.of.Apply(ctx, old.Stored, wanted)
		if conflicts, ok := errors.AsType[object.Conflicts](err); ok {
			conflict := &ApplyConflictError{}
			for _, field := range conflicts {
				conflict.Fields = append(conflict.Fields, OwnedField(field))
			}
			return nil, conflict
		}
		return data, err
	})
}
