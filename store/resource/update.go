package resource

import (
	"bytes"
	"cmp"
	"context"

	"sigs.k8s.io/structured-merge-diff/v6/typed"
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
func (u update) track(ctx context.Context, schema *typed.ParseableType, data []byte, manager string) (_ []byte, err error) {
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

// replace returns what to store for an Update of data to value.
func (c *Collection[T]) replace(data []byte, value T, manager string) ([]byte, error) {
	encoded, err := c.encode(value)
	if err != nil || !bytes.Contains(data, []byte(managedFieldsName)) {
		return encoded, err
	}
	u, _ := c.parseStored(data) // if it is no object, it has no owners
	if isZero(u.storedOwners) {
		return encoded, nil
	}
	if u.next, err = parseDocument("new object", encoded); err != nil {
		return nil, err
	}
	nextOwners := c.shape.takeOwners(u.next)
	if seen, err := c.reencode(data); err == nil {
		if !equal(c.shape.takeOwners(seen), nextOwners) {
			u.editedOwners = nextOwners
		}
		u.next = c.leastChange(u.stored, seen, u.next)
	}
	// The limits bound this work, and a transaction's Update has no context of its own.
	return u.track(context.Background(), c.cfg.Schema, data, manager)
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
