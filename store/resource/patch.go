package resource

import (
	"cmp"
	"context"
)

// MergePatch applies a JSON merge patch (RFC 7386) to the stored JSON,
// atomically, so fields that T does not declare survive. The patch may have
// 2 MiB, and it and the result 100 levels.
func (c *Collection[T]) MergePatch(ctx context.Context, ref Ref, patch []byte, opts WriteOptions) (Object[T], error) {
	parsed, err := parseInputDocument("patch", patch)
	if err != nil {
		return Object[T]{}, c.annotate("patch", ref, err)
	}
	return c.patch(ctx, ref, opts, func(target document) (document, error) {
		changes := cloneDocument(parsed)
		if err := c.shape.respell(changes, target); err != nil {
			return nil, err
		}
		merged := mergeInto(target, changes)
		return merged, c.checkRemovals(merged, changes)
	})
}

func mergeInto(target, changes document) document {
	if target == nil {
		target = document{}
	}
	for name, change := range changes {
		switch change := change.(type) {
		case nil:
			delete(target, name)
		case document:
			inner, _ := target[name].(document)
			target[name] = mergeInto(inner, change)
		default:
			target[name] = change
		}
	}
	return target
}

// JSONPatch is MergePatch for a JSON Patch (RFC 6902). It may have 1,000
// operations, whose copies add 2 MiB at most. A failed test is ErrConflict.
func (c *Collection[T]) JSONPatch(ctx context.Context, ref Ref, patch []byte, opts WriteOptions) (Object[T], error) {
	operations, err := parseJSONPatch(patch)
	if err != nil {
		return Object[T]{}, c.annotate("patch", ref, err)
	}
	return c.patch(ctx, ref, opts, func(target document) (document, error) {
		return applyJSONPatch(ctx, target, c.shape, operations)
	})
}

// patch stores what change makes of a copy of the object.
func (c *Collection[T]) patch(ctx context.Context, ref Ref, opts WriteOptions, change func(target document) (document, error)) (Object[T], error) {
	ref, _, _ = c.locate(ref) // write reports a bad one
	return c.write(c.direct(ctx), "patch", ref, opts, func(old *record) ([]byte, error) {
		if err := c.requireData(old, 0); err != nil {
			return nil, err
		}
		stored, err := parseDocument("stored object", old.data)
		if err != nil {
			return nil, err
		}
		apiVersion := apiVersionOf(stored)
		patched, err := c.withResourceVersion(stored, old, change)
		if err != nil || equal(stored, patched) {
			return old.data, err
		}
		storedOwners, patchedOwners := takeManagedFields(stored), takeManagedFields(patched)
		if !nestsWithin(patchedOwners, maxPointerDepth) {
			return nil, tooDeep("result")
		}
		if err := c.checkResult(ctx, ref, stored, patched, apiVersion); err != nil {
			return nil, err
		}
		u := update{stored: stored, next: patched, storedOwners: storedOwners, apiVersion: cmp.Or(apiVersionOf(patched), apiVersion)}
		if !equal(storedOwners, patchedOwners) {
			u.editedOwners = patchedOwners
		}
		return u.track(ctx, c.cfg.Schema, old.data, opts.Manager)
	})
}

// checkResult refuses what a patch or Apply has made of an object, if the type
// would not see that as it was meant. Neither has its managedFields.
func (c *Collection[T]) checkResult(ctx context.Context, ref Ref, before, after document, apiVersion string) error {
	if !nestsWithin(after, maxDepth) {
		return tooDeep("result")
	}
	if apiVersion != "" {
		if err := checkIdentity(ref, before, after); err != nil {
			return err
		}
	}
	if err := cmp.Or(ctx.Err(), c.shape.checkSpellings(after)); err != nil {
		return err
	}
	return c.checkCodecKeeps(before, after)
}
