package object

import (
	"bytes"
	"cmp"
	"context"

	"github.com/modrev-kv/modrev/internal/fault"
)

// update is a write, other than an Apply, to an object that may have owners.
type update struct {
	stored, next document // without their managedFields
	storedOwners any
	editedOwners any // nil unless the write sets managedFields itself
	apiVersion   string
}

// parseStored returns the start of an update to data.
func (t *Type[T]) parseStored(data []byte) (u update, err error) {
	if u.stored, err = parseDocument("stored object", data); err != nil {
		return u, err
	}
	u.apiVersion = apiVersionOf(u.stored)
	u.storedOwners = takeManagedFields(u.stored)
	if t.shape.checkSpellings(u.stored) != nil {
		seen, err := t.reencode(data)
		if err != nil {
			return u, err
		}
		view, _ := seen.(document)
		t.shape.takeOwners(view)
		t.shape.settleSpellings(u.stored, seen)
	}
	return u, nil
}

// track returns next with the owners, and manager as the owner of what changed.
// If nothing did, it returns data, which is the stored object.
func (u update) track(ctx context.Context, schema *objectSchema, data []byte, manager string) (_ []byte, err error) {
	stored, damage := newManaged(u.stored, u.storedOwners, u.apiVersion)
	before := stored
	if u.editedOwners != nil {
		if before, err = newManaged(u.stored, u.editedOwners, u.apiVersion); err != nil {
			return nil, fault.Invalid("the new managedFields: %w", err)
		}
	} else if damage != nil {
		return format(u.next) // as Kubernetes does, it starts afresh
	}
	after := before.with(u.next)
	if len(before.sets) > 0 {
		if after, err = before.update(ctx, schema, u.next, cmp.Or(manager, "unknown")); err != nil {
			return nil, err
		}
	}
	if damage == nil && after.equal(stored) {
		return data, nil
	}
	return after.format()
}

// Update returns what to store for a change of old to value. seen is old as the type
// writes it, or nil if the type cannot read it.
func (t *Type[T]) Update(old Stored, seen []byte, value T, manager string) ([]byte, error) {
	return t.update(old, seen, value, func(u update) ([]byte, error) {
		// The limits bound this work, and a transaction's Update has no context of its own.
		return u.track(context.Background(), t.schema, old.Data, manager)
	})
}

// Amend is Update for a change to data, which is about to replace old. Nobody comes to own
// what it changes. If the result says the same as old, it returns old's bytes.
func (t *Type[T]) Amend(old Stored, data, seen []byte, value T) ([]byte, error) {
	draft := old
	draft.Data = data
	amended, err := t.update(draft, seen, value, func(u update) ([]byte, error) {
		doc, _ := putManagedFields(u.next, u.storedOwners) // they came from there
		return format(doc)
	})
	if err != nil || bytes.Equal(amended, data) {
		return amended, err
	}
	was, _ := parseValue("stored object", old.Data)
	if is, _ := parseValue("object", amended); was != nil && equal(was, is) {
		return old.Data, nil
	}
	return amended, nil
}

// update leaves it to withOwners to finish an object that has owners.
func (t *Type[T]) update(old Stored, seen []byte, value T, withOwners func(update) ([]byte, error)) ([]byte, error) {
	encoded, err := t.Encode(value)
	if err != nil {
		return nil, err
	}
	// Most objects have no owners and nothing that the type would lose, and need no parsing.
	if bytes.Equal(seen, old.Data) && !bytes.Contains(seen, []byte(managedFieldsName)) && identityOf(seen) == identityOf(encoded) {
		return encoded, nil
	}
	view, _ := parseValue("codec's output", seen)
	given, _ := parseValue("new object", encoded)
	u, _ := t.parseStored(old.Data) // if it is no object, it has neither owners nor an identity
	var stored, result any
	switch next := clone(given).(type) {
	case document:
		if u.stored == nil {
			return encoded, nil
		}
		err = t.setNext(&u, old, view, next)
		if err == nil && !isZero(u.storedOwners) {
			return withOwners(u)
		}
		if stored, result = u.stored, u.next; err == nil && !isZero(u.editedOwners) {
			result, _ = putManagedFields(u.next, u.editedOwners) // they came from there
		}
	default:
		if !isZero(u.storedOwners) {
			return nil, fault.Invalid("the new object is not a JSON object")
		}
		if !isContainer(next) || view == nil {
			return encoded, nil
		}
		stored, _ = parseValue("stored list", old.Data)
		result, err = t.leastChange(stored, view, next)
	}
	switch unchanged := equal(result, stored); {
	case err != nil:
		return nil, err
	case unchanged && (!t.rawJSON() || !equal(given, stored)):
		return old.Data, nil
	case t.rawJSON() || equal(result, given):
		return encoded, nil // with the type's order of fields
	default:
		return format(result)
	}
}

// setNext completes u from next, which is the caller's value, and the type's view of old.
func (t *Type[T]) setNext(u *update, old Stored, view any, next document) error {
	kubernetes := cmp.Or(u.apiVersion, apiVersionOf(next)) != ""
	owners := t.shape.takeOwners(next)
	seen, readable := view.(document)
	if !readable { // the caller is mending it
		seen = u.stored
	} else if !equal(t.shape.takeOwners(seen), owners) {
		u.editedOwners = owners
	}
	if u.next = next; kubernetes {
		keepIdentity(seen, next)
	}
	if readable {
		least, err := t.leastChange(u.stored, seen, next)
		if err != nil {
			return err
		}
		u.next = least.(document)
	}
	if kubernetes {
		return checkIdentity(old, u.stored, u.next)
	}
	return nil
}

// reencode returns data as it comes back from a value of the type.
func (t *Type[T]) reencode(data []byte) (any, error) {
	value, err := t.Decode(bytes.Clone(data))
	if err != nil {
		return nil, fault.Invalid("the result could not be read back: %w", redacted{err})
	}
	if data, err = t.Encode(value); err != nil {
		return nil, err
	}
	return parseValue("codec's output", data)
}
