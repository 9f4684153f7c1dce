package object

import (
	"cmp"
	"context"
	"maps"
	"slices"
)

// ParseMergePatch reads a JSON merge patch (RFC 7386).
func (t *Type[T]) ParseMergePatch(patch []byte) (Patch, error) {
	parsed, err := parseInputDocument("patch", patch)
	names := func(field string) bool { return hasMetadata(parsed, field) }
	return Patch{names, func(_ context.Context, target document) (document, error) {
		changes := cloneDocument(parsed)
		if err := t.shape.respell(changes, target); err != nil {
			return nil, err
		}
		merged := withChanges(target, changes)
		return merged, t.checkRemovals(target, merged, changes)
	}}, err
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

// ParseJSONPatch reads a JSON Patch (RFC 6902).
func (t *Type[T]) ParseJSONPatch(patch []byte) (Patch, error) {
	operations, err := parseJSONPatch(patch)
	names := func(field string) bool {
		return slices.ContainsFunc(operations, func(o operation) bool { return o.names(field) })
	}
	return Patch{names, func(ctx context.Context, target document) (document, error) {
		return applyJSONPatch(ctx, target, t.shape, operations)
	}}, err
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

// Patch is a patch of either kind.
type Patch struct {
	names  func(metadataField string) bool
	change func(ctx context.Context, target document) (document, error)
}

// Patch returns what p makes of old, with manager as the owner of what changes.
func (t *Type[T]) Patch(ctx context.Context, old Stored, p Patch, manager string) ([]byte, error) {
	namesOwners := p.names(managedFieldsName)
	u, err := t.parseStored(old.Data)
	if err != nil {
		return nil, err
	}
	// Beside a type's own "Metadata", the owners' "metadata" would catch its changes.
	target := u.stored
	if u.storedOwners != nil && (namesOwners || t.shape.spellings(target)("metadata") == "metadata") {
		target, _ = putManagedFields(target, u.storedOwners) // they came from there
	}
	if u.next, err = withResourceVersion(ctx, cloneDocument(target), old, p); err != nil || equal(target, u.next) {
		return old.Data, err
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
	if u.next, err = t.finish(ctx, old, u.stored, u.next, u.apiVersion); err != nil {
		return nil, err
	}
	if u.editedOwners == nil && equal(u.stored, u.next) {
		return old.Data, nil
	}
	return u.track(ctx, t.schema, old.Data, manager)
}

// finish returns what to store for the result of a patch or an Apply. It refuses one
// that the type would not see as it was meant. Neither object has its managedFields.
func (t *Type[T]) finish(ctx context.Context, old Stored, before, after document, apiVersion string) (document, error) {
	if !nestsWithin(after, maxDepth) {
		return nil, tooDeep("result")
	}
	if apiVersion != "" {
		if err := checkIdentity(old, before, after); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(ctx.Err(), t.shape.checkSpellings(after)); err != nil {
		return nil, err
	}
	if err := t.checkCodecKeeps(before, after); err != nil {
		return nil, err
	}
	return t.asTypeWrites(before, after)
}
