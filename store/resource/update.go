package resource

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"

	"sigs.k8s.io/structured-merge-diff/v6/typed"
)

// update is a write, other than an Apply, to an object that may have owners.
type update struct {
	stored, next document // without their managedFields
	storedOwners any
	editedOwners any // nil unless the write sets managedFields itself
	apiVersion   string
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
	stored, _ := parseDocument("stored object", data) // if it is none, it has no owners
	u := update{stored: stored, apiVersion: apiVersionOf(stored)}
	if u.storedOwners = takeManagedFields(stored); isZero(u.storedOwners) {
		return encoded, nil
	}
	if u.next, err = parseDocument("new object", encoded); err != nil {
		return nil, err
	}
	nextOwners := takeManagedFields(u.next)
	if seen, err := c.reencode(data); err == nil {
		if !equal(takeManagedFields(seen), nextOwners) {
			u.editedOwners = nextOwners
		}
		u.next = c.leastChange(stored, seen, u.next)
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

// leastChange returns an object that the type reads as it does next, and that
// differs from stored only where next differs from seen, the type's view of stored.
//
// A type invents zero fields, omits others, and has its own way to write a
// quantity or a time. Storing next would count all that as the writer's doing.
func (c *Collection[T]) leastChange(stored, seen, next document) document {
	least := reconcile(c.shape, stored, seen, next).(document)
	if data, err := formatDocument(least); err == nil {
		if back, err := c.reencode(data); err == nil && equal(back, next) {
			return least
		}
	}
	return next // the type is not read field by field
}

func reconcile(s *shape, stored, seen, next any) any {
	switch next := next.(type) {
	case document:
		storedObject, wasObject := stored.(document)
		if seenObject, ok := seen.(document); ok && (wasObject || !equal(seen, next)) {
			return reconcileObject(s, storedObject, seenObject, next)
		}
	case []any:
		storedList, _ := stored.([]any)
		if seenList, _ := seen.([]any); len(seenList) > 0 && len(seenList) == len(storedList) {
			return reconcileList(s.inside(""), storedList, seenList, next)
		}
	}
	if equal(seen, next) {
		return stored
	}
	return next
}

func reconcileObject(s *shape, stored, seen, next document) document {
	result, spelling, declared := document{}, s.spellings(stored), map[string]bool{}
	for name := range seen {
		declared[spelling(name)] = true
	}
	for name, value := range stored {
		if !declared[name] && isZero(value) {
			result[name] = value // the type omits it. Any other field that it lacks is lost
		}
	}
	for name, value := range next {
		spelt := spelling(name)
		was, wasStored := stored[spelt]
		switch saw, wasSeen := seen[name]; {
		case !wasSeen:
			result[spelt] = value
		case wasStored || !equal(saw, value):
			result[spelt] = reconcile(s.inside(name), was, saw, value)
		}
	}
	return result
}

// reconcileList pairs each item with the one that it equals, or else by position.
func reconcileList(s *shape, stored, seen, next []any) []any {
	text := func(item any) string {
		data, _ := json.Marshal(item) // it was JSON a moment ago
		return string(data)
	}
	var positions map[string]int // made when first needed
	result := make([]any, len(next))
	for i, item := range next {
		partner := i
		if i >= len(seen) || !equal(seen[i], item) {
			if positions == nil {
				positions = map[string]int{}
				for j := range seen {
					positions[text(seen[j])] = j
				}
			}
			if j, found := positions[text(item)]; found {
				partner = j
			}
		}
		if result[i] = item; partner < len(seen) {
			result[i] = reconcile(s, stored[partner], seen[partner], item)
		}
	}
	return result
}
