package resource

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"reflect"
)

// update is a write, other than an Apply, to an object that may have owners.
type update struct {
	stored, next document // without their managedFields
	storedOwners any
	editedOwners any // nil unless the write sets managedFields itself
	apiVersion   string
}

// parseStored returns the start of an update to data.
func (c *Collection[T]) parseStored(data []byte) (u update, err error) {
	if u.stored, err = parseDocument("stored object", data); err != nil {
		return u, err
	}
	u.apiVersion = apiVersionOf(u.stored)
	u.storedOwners = takeManagedFields(u.stored)
	if c.shape.checkSpellings(u.stored) != nil {
		seen, err := c.reencode(data)
		if err != nil {
			return u, err
		}
		c.shape.takeOwners(seen)
		c.shape.settleSpellings(u.stored, seen)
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
			return nil, invalid("the new managedFields: %w", err)
		}
	} else if damage != nil {
		return formatDocument(u.next) // as Kubernetes does, it starts afresh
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

// replace returns what to store for an Update of old to value. seen is old as the
// type writes it, or nil if the type cannot read it.
func (c *Collection[T]) replace(old *record, seen []byte, value T, manager string) ([]byte, error) {
	encoded, err := c.encode(value)
	if err != nil {
		return nil, err
	}
	// Most objects have no owners and nothing that the type would lose, and need no parsing.
	if bytes.Equal(seen, old.data) && !bytes.Contains(seen, []byte(managedFieldsName)) && identityOf(seen) == identityOf(encoded) {
		return encoded, nil
	}
	// A field that encrypts itself is written differently each time.
	if c.marshals && c.plainJSON() && seen != nil && c.sameValue(old.data, encoded) {
		return old.data, nil
	}
	u, _ := c.parseStored(old.data) // if it is no object, it has neither owners nor an identity
	given, err := parseDocument("new object", encoded)
	switch {
	case err != nil && !isZero(u.storedOwners):
		return nil, err
	case err != nil || u.stored == nil:
		return c.replaceList(old.data, seen, encoded)
	}
	if err := c.setNext(&u, old.ref, seen, cloneDocument(given)); err != nil {
		return nil, err
	}
	if !isZero(u.storedOwners) {
		// The limits bound this work, and a transaction's Update has no context of its own.
		return u.track(context.Background(), c.schema, old.data, manager)
	}
	if !isZero(u.editedOwners) {
		u.next, _ = putManagedFields(u.next, u.editedOwners) // they came from there
	}
	return c.bytesFor(u.next, u.stored, given, old.data, encoded)
}

// setNext completes u from next, which is the caller's value.
func (c *Collection[T]) setNext(u *update, ref Ref, seenBytes []byte, next document) (err error) {
	kubernetes := cmp.Or(u.apiVersion, apiVersionOf(next)) != ""
	owners := c.shape.takeOwners(next)
	seen, _ := parseDocument("codec's output", seenBytes) // nil if the caller is mending an unreadable object
	if seen != nil && !equal(c.shape.takeOwners(seen), owners) {
		u.editedOwners = owners
	}
	if kubernetes && seen != nil {
		keepIdentity(seen, next)
	} else if kubernetes {
		keepIdentity(u.stored, next)
	}
	if u.next = next; seen != nil {
		u.next, err = c.leastChange(u.stored, seen, next)
	}
	if err == nil && kubernetes {
		return checkIdentity(ref, u.stored, u.next)
	}
	return err
}

// replaceList is replace for a value that is not a JSON object. Only a list can have
// unknown fields to keep.
func (c *Collection[T]) replaceList(data, seen, encoded []byte) ([]byte, error) {
	stored, _ := parseValue("stored value", data)
	view, _ := parseValue("codec's output", seen)
	given, _ := parseValue("new value", encoded)
	if _, isList := given.([]any); !isList || view == nil {
		return encoded, nil
	}
	result, err := reconciler{unknown: map[member]bool{}}.value(c.shape, "", stored, view, given)
	if err != nil {
		return nil, err
	}
	return c.bytesFor(result, stored, given, data, encoded)
}

// bytesFor encodes the result of an Update. It takes the stored bytes if nothing has
// changed, and the caller's, which have the type's order of fields, if they say the same.
func (c *Collection[T]) bytesFor(result, stored, given any, storedBytes, givenBytes []byte) ([]byte, error) {
	switch unchanged := equal(result, stored); {
	case equal(result, given) && (!unchanged || c.rawJSON()):
		return givenBytes, nil
	case unchanged:
		return storedBytes, nil
	default:
		return json.Marshal(mapLeaves(result, toJSONNumber))
	}
}

// sameValue reports whether two encodings decode to the same.
func (c *Collection[T]) sameValue(a, b []byte) bool {
	valueA, errA := c.decode(a)
	valueB, errB := c.decode(b)
	return errA == nil && errB == nil && reflect.DeepEqual(valueA, valueB)
}

// reencode returns data as it comes back from a value of the type.
func (c *Collection[T]) reencode(data []byte) (document, error) {
	value, err := c.decode(bytes.Clone(data))
	if err != nil {
		return nil, invalid("the result could not be read back: %w", redacted{err})
	}
	if data, err = c.encode(value); err != nil {
		return nil, err
	}
	return parseDocument("codec's output", data)
}
