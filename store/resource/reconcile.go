package resource

import (
	"encoding/json"
	"maps"
	"slices"
)

// leastChange returns an object that the type reads as it does next, and that
// differs from stored only where next differs from seen, the type's view of stored.
//
// A type invents zero fields, omits others, and has its own way to write a
// quantity or a time. Storing next would count all that as the writer's doing.
func (c *Collection[T]) leastChange(stored, seen, next document) document {
	least := reconcile(c.shape, stored, seen, next).(document)
	if data, err := formatDocument(least); err == nil {
		back, err := c.reencode(data)
		if c.shape.takeOwners(back); err == nil && equal(back, next) {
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

func reconcileList(s *shape, stored, seen, next []any) []any {
	var finder itemFinder // made when first needed
	result := make([]any, len(next))
	for i, item := range next {
		partner := i
		if i >= len(seen) || !equal(seen[i], item) {
			if finder == nil {
				finder = newItemFinder(seen)
			}
			partner = finder.closest(item, i)
		}
		if result[i] = item; partner < len(seen) {
			result[i] = reconcile(s, stored[partner], seen[partner], item)
		}
	}
	return result
}

// itemFinder finds in a list what an item was before it moved or changed. It has
// the position of each trait that only one item has, and ambiguous for the others.
type itemFinder map[string]int

const ambiguous = -1

// traitsOf returns item as text, and then each of its members.
func traitsOf(item any) []string {
	text := func(value any) string {
		data, _ := json.Marshal(value) // it was JSON a moment ago
		return string(data)
	}
	traits := []string{text(item)}
	members, _ := item.(document)
	for name, member := range members {
		if !isZero(member) {
			traits = append(traits, "."+name+"="+text(member))
		}
	}
	return traits
}

func newItemFinder(list []any) itemFinder {
	f := itemFinder{}
	for i, item := range list {
		for _, trait := range traitsOf(item) {
			if _, taken := f[trait]; taken {
				f[trait] = ambiguous
			} else {
				f[trait] = i
			}
		}
	}
	return f
}

// closest returns the position that shares most traits with item, or else fallback.
func (f itemFinder) closest(item any, fallback int) int {
	shared := map[int]int{}
	for _, trait := range traitsOf(item) {
		if i, found := f[trait]; found && i != ambiguous {
			shared[i]++
		}
	}
	best := fallback
	for _, i := range slices.Sorted(maps.Keys(shared)) {
		if shared[i] > shared[best] {
			best = i
		}
	}
	return best
}
