package resource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	jsonpatch "github.com/evanphx/json-patch/v5"

	"github.com/modrev-kv/modrev/store"
)

const (
	maxPatchOperations = 1000
	maxCopiedBytes     = 2 << 20
)

// MergePatch applies a JSON merge patch (RFC 7386) to the stored JSON,
// atomically, so fields that T does not declare survive. The patch may have
// 2 MiB, and it and the result 100 levels.
func (c *Collection[T]) MergePatch(ctx context.Context, ref Ref, patch []byte, opts WriteOptions) (Object[T], error) {
	return c.patch(ctx, ref, patch, opts, func(stored []byte) ([]byte, error) {
		changes, err := parseDocument("patch", patch)
		if err != nil {
			return nil, err
		}
		target, err := parseDocument("stored object", stored)
		if err != nil {
			return nil, err
		}
		return formatDocument(mergeInto(target, changes))
	})
}

// mergeInto is not json-patch's merge, which drops nulls inside arrays and is
// quadratic in the size of an object.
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
	return c.patch(ctx, ref, patch, opts, func(stored []byte) ([]byte, error) {
		operations, err := jsonpatch.DecodePatch(patch)
		if err != nil {
			return nil, invalid("the patch is not a list of JSON Patch operations: %w", redacted{err})
		}
		if len(operations) > maxPatchOperations {
			return nil, fmt.Errorf("%w: the patch has %d operations; the limit is %d", store.ErrTooLarge, len(operations), maxPatchOperations)
		}
		if slices.ContainsFunc(operations, hasBadPointer) {
			return nil, invalid("a path in the patch does not start with a slash, or has an empty segment")
		}
		if slices.ContainsFunc(operations, replacesRootWithNonObject) {
			return nil, invalid("the patch replaces the object with something that is not one")
		}
		patched, err := operations.ApplyWithOptions(stored, &jsonpatch.ApplyOptions{AccumulatedCopySizeLimit: maxCopiedBytes})
		class := store.ErrInvalid
		if _, grew := errors.AsType[*jsonpatch.AccumulatedCopySizeError](err); grew {
			class = store.ErrTooLarge
		} else if errors.Is(err, jsonpatch.ErrTestFailed) {
			class = ErrConflict
		} else if err == nil {
			return patched, nil
		}
		return nil, fmt.Errorf("%w: the patch does not apply: %w", class, err)
	})
}

// hasBadPointer finds the pointers that json-patch would misread.
func hasBadPointer(operation jsonpatch.Operation) bool {
	isBad := func(pointer string, err error) bool {
		return err == nil && pointer != "" && (pointer[0] != '/' || strings.Contains(pointer+"/", "//"))
	}
	return isBad(operation.Path()) || isBad(operation.From())
}

func replacesRootWithNonObject(operation jsonpatch.Operation) bool {
	if path, _ := operation.Path(); path != "" || operation.Kind() != "add" && operation.Kind() != "replace" {
		return false
	}
	value, _ := operation.ValueInterface()
	_, isObject := value.(document)
	return !isObject
}

func (c *Collection[T]) patch(ctx context.Context, ref Ref, patch []byte, opts WriteOptions, apply func(stored []byte) ([]byte, error)) (Object[T], error) {
	refusal := checkInput("patch", patch)
	return c.write(c.direct(ctx), "patch", ref, opts, func(old *record) ([]byte, error) {
		if err := cmp.Or(refusal, c.requireData(old, 0)); err != nil {
			return nil, err
		}
		before, err := parseDocument("stored object", old.data)
		if err != nil {
			return nil, err
		}
		patched, err := withoutPanic(apply, old.data)
		if err != nil {
			return nil, err
		}
		after, err := parseDocument("result", patched)
		if err != nil {
			return nil, err
		}
		if reflect.DeepEqual(before, after) {
			return old.data, nil
		}
		takeManagedFields(after) // they are as deep as the object, and then some
		if err := checkDepth("result", after); err != nil {
			return nil, err
		}
		return trackUpdate(old.data, patched, opts.Manager)
	})
}

// withoutPanic contains json-patch, which panics on some patches that involve null.
func withoutPanic(apply func([]byte) ([]byte, error), stored []byte) (patched []byte, err error) {
	defer func() {
		if recover() != nil {
			patched, err = nil, invalid("the patch does not apply")
		}
	}()
	return apply(stored)
}
