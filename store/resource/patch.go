package resource

import (
	"cmp"
	"context"
	"maps"
	"slices"
)

// MergePatch applies a JSON merge patch (RFC 7386) to the stored JSON,
// atomically, so fields that T does not declare survive. The patch may have
// 2 MiB, and it and the result 100 levels.
func (c *Collection[T]) MergePatch(ctx context.Context, ref Ref, patch []byte, opts WriteOptions) (Object[T], error) {
	parsed, err := parseInputDocument("patch", patch)
	if err != nil {
		return Object[T]{}, c.annotate("patch", ref, err)
	}
	names := func(field string) bool {
		return hasMetadata(parsed, field)
	}
	return c.patch(ctx, ref, opts, parsedPatch{names, func(target document) (document, error) {
		changes := cloneDocument(parsed)
		if err := c.shape.respell(changes, target); err != nil {
			return nil, err
		}
		merged := withChanges(target, changes)
		return merged, c.checkRemovals(target, merged, changes)
	}})
}

// withChanges leaves original as it is, and shares with it what has not changed.
func withChanges(original, changes document) document {
	target := document{}
	maps.Copy(target, original)
	for name, change := range changes {
		switch change := change.(type) {
		case nil:
			delete(target, name)
		case document:
			inner, _ := target[name].(document)
			target[name] = withChanges(inner, change)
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
	names := func(field string) bool {
		return slices.ContainsFunc(operations, func(o operation) bool { return o.names(field) })
	}
	return c.patch(ctx, ref, opts, parsedPatch{names, func(target document) (document, error) {
		return applyJSONPatch(ctx, target, c.shape, operations)
	}})
}

// hasMetadata reports whether doc's metadata has field, in any spelling.
func hasMetadata(doc document, field string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(metadataOf(doc))), func(name string) bool { return fold(name) == fold(field) })
}

// names reports whether o points at a field of the metadata, or writes it along with more.
func (o operation) names(field string) bool {
	written, _ := o.value.(document)
	if slices.Equal(o.path, pointer{"metadata"}) {
		written = document{"metadata": o.value}
	} else if len(o.path) > 0 {
		written = nil
	}
	return o.path.isIn("metadata", field) || o.from.isIn("metadata", field) || o.op != "test" && hasMetadata(written, field)
}

// parsedPatch is a patch of either kind.
type parsedPatch struct {
	names  func(metadataField string) bool
	change func(target document) (document, error)
}

// patch stores what p makes of the object.
func (c *Collection[T]) patch(ctx context.Context, ref Ref, opts WriteOptions, p parsedPatch) (Object[T], error) {
	ref, _, _ = c.locate(ref) // write reports a bad one
	namesOwners := p.names(managedFieldsName)
	return c.write(c.direct(ctx), "patch", ref, opts, func(old *record) ([]byte, error) {
		if err := c.requireData(old, 0); err != nil {
			return nil, err
		}
		u, err := c.parseStored(old.data)
		if err != nil {
			return nil, err
		}
		// Beside a type's own "Metadata", the owners' "metadata" would catch its changes.
		target := u.stored
		if u.storedOwners != nil && (namesOwners || c.shape.spellings(target)("metadata") == "metadata") {
			target, _ = putManagedFields(target, u.storedOwners) // they came from there
		}
		if u.next, err = c.withResourceVersion(cloneDocument(target), old, p); err != nil || equal(target, u.next) {
			return old.data, err
		}
		u.apiVersion = cmp.Or(apiVersionOf(u.next), u.apiVersion)
		switch owners := takeManagedFields(u.next); {
		case !nestsWithin(owners, maxPointerDepth):
			return nil, tooDeep("result")
		case owners == nil && namesOwners:
			u.editedOwners = []any{}
		case !equal(u.storedOwners, owners):
			u.editedOwners = owners
		}
		if u.next, err = c.finish(ctx, ref, u.stored, u.next, u.apiVersion); err != nil {
			return nil, err
		}
		if u.editedOwners == nil && equal(u.stored, u.next) {
			return old.data, nil
		}
		return u.track(ctx, c.schema, old.data, opts.Manager)
	})
}

// finish returns what to store for the result of a patch or an Apply. It refuses one
// that the type would not see as it was meant. Neither object has its managedFields.
func (c *Collection[T]) finish(ctx context.Context, ref Ref, before, after document, apiVersion string) (document, error) {
	if !nestsWithin(after, maxDepth) {
		return nil, tooDeep("result")
	}
	if apiVersion != "" {
		if err := checkIdentity(ref, before, after); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(ctx.Err(), c.shape.checkSpellings(after)); err != nil {
		return nil, err
	}
	if err := c.checkCodecKeeps(before, after); err != nil {
		return nil, err
	}
	return c.asTypeWrites(before, after)
}
