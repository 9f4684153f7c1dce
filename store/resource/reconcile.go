package resource

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// An Update has three versions of an object: stored, which is in etcd; seen, which
// is what the Go type makes of that; and next, which is the caller's. A type drops
// the fields that it does not declare, invents zeros for those that are absent, and
// has its own way to write a quantity or a time. None of that is the caller's doing,
// so this file carries only the difference between seen and next over to stored.

// maxDoubtedFields bounds how many unknown fields are tried one by one, each at
// the cost of a decoding.
const maxDoubtedFields = 64

// leastChange returns an object that the type reads as it does next, and that
// differs from stored only where next differs from seen.
func (c *Collection[T]) leastChange(stored, seen, next document) (document, error) {
	least := reconciler{unknown: map[member]bool{}}
	result, err := least.object(c.shape, "", stored, seen, next)
	if err != nil || c.readsAlike(result, next) {
		return result, err
	}
	// The type has code of its own for decoding. It may read a field under an old name
	// that it no longer writes, which would then undo the caller's change. So start
	// from next, and put back each unknown field that makes no difference to the type.
	if len(least.unknown) > maxDoubtedFields {
		return nil, invalid("the type is not read field by field, and the object has over %d fields that it does not write", maxDoubtedFields)
	}
	result, careful := next, reconciler{only: map[member]bool{}}
	for _, m := range slices.SortedFunc(maps.Keys(least.unknown), func(a, b member) int { return strings.Compare(a.name, b.name) }) {
		careful.only[m] = true
		if tried, err := careful.object(c.shape, "", stored, seen, next); err == nil && c.readsAlike(tried, next) {
			result = tried
		} else {
			delete(careful.only, m)
		}
	}
	return result, nil
}

// readsAlike reports whether the type makes the same value of two objects.
func (c *Collection[T]) readsAlike(a, b document) bool {
	if equal(a, b) {
		return true
	}
	valueA, againA, errA := c.readBack(a)
	valueB, againB, errB := c.readBack(b)
	// Either may differ for equal values: one as nil does from empty, the other by a nonce.
	return errA == nil && errB == nil && (equal(againA, againB) || reflect.DeepEqual(valueA, valueB))
}

// member is a name in any of the objects that one Go type stands for.
type member struct {
	of   *shape
	name string
}

// reconciler makes one pass over the three versions. One of its fields is nil.
type reconciler struct {
	// unknown collects the fields that were kept although the type did not write them.
	unknown map[member]bool
	// only names the unknown fields to keep. Everything else is then taken from next.
	only map[member]bool
}

func (r reconciler) value(s *shape, path string, stored, seen, next any) (any, error) {
	if r.only == nil && equal(seen, next) {
		return stored, nil
	}
	switch next := next.(type) {
	case document:
		storedObject, _ := stored.(document)
		if seenObject, ok := seen.(document); ok {
			return r.object(s, path, storedObject, seenObject, next)
		}
	case []any:
		storedList, _ := stored.([]any)
		if seenList, _ := seen.([]any); len(next) > 0 {
			return r.list(s.inside(""), path, storedList, seenList, next)
		}
	}
	return next, nil
}

func (r reconciler) object(s *shape, path string, stored, seen, next document) (_ document, err error) {
	result, spelling := maps.Clone(stored), s.spellings(stored)
	if result == nil {
		result = document{}
	}
	written := map[string]bool{}
	for name, value := range next {
		spelt := spelling(name)
		written[spelt] = true
		was, wasStored := stored[spelt]
		saw, wasSeen := seen[name]
		if !wasSeen {
			saw = document{} // a struct is omitted as empty even if it has unknown fields
		} else if !wasStored && r.only == nil && equal(saw, value) {
			continue // the type has invented it
		}
		if !wasSeen && (!wasStored || isZero(value)) {
			result[spelt] = value
		} else if result[spelt], err = r.value(s.inside(name), path+"."+name, was, saw, value); err != nil {
			return nil, err
		}
	}
	for name, saw := range seen {
		if spelt := spelling(name); !written[spelt] {
			written[spelt] = true
			delete(result, spelt)
			// A struct that is no pointer cannot be removed, only emptied.
			was, _ := stored[spelt].(document)
			if sawObject, ok := saw.(document); ok && s.field(name).isStruct() {
				if rest, _ := r.object(s.inside(name), "", was, sawObject, nil); len(rest) > 0 {
					result[spelt] = rest
				}
			}
		}
	}
	for name, value := range stored {
		if !written[name] && !r.keeps(s, name, value) {
			delete(result, name)
		}
	}
	return result, nil
}

// keeps reports whether a stored field stays that the type has not written.
func (r reconciler) keeps(s *shape, name string, value any) bool {
	if _, isObject := value.(document); s.field(name) != nil && !isObject && !isZero(value) {
		return false // the type has it, and stores it in another form, perhaps encrypted
	}
	if r.only != nil {
		return r.only[member{s, name}]
	}
	r.unknown[member{s, name}] = true
	return true
}

func (r reconciler) list(s *shape, path string, stored, seen, next []any) (_ []any, err error) {
	if len(stored) != len(seen) { // as with an array, or a type that drops items
		if len(stored) > len(seen) && slices.ContainsFunc(stored, isContainer) {
			return nil, lostItem(path)
		}
		return next, nil
	}
	partners, doubtful := pairItems(stored, seen, next)
	for _, i := range doubtful {
		if hasUnknown(s, stored[i], seen[i]) {
			return nil, lostItem(fmt.Sprintf("%s[%d]", path, i))
		}
	}
	result := slices.Clone(next)
	for j, i := range partners {
		if i == none {
			continue
		}
		if result[j], err = r.value(s, fmt.Sprintf("%s[%d]", path, i), stored[i], seen[i], next[j]); err != nil {
			return nil, err
		}
	}
	return result, nil
}

func lostItem(path string) error {
	return invalid("%.256q has fields that the type lacks, and it cannot be told which item of the new list it is; "+
		"remove, add and change items in separate writes, or use a patch", strings.TrimPrefix(path, "."))
}

func isContainer(value any) bool {
	_, isObject := value.(document)
	_, isList := value.([]any)
	return isObject || isList
}

// hasUnknown reports whether stored has a field, at any depth, that the type has dropped.
func hasUnknown(s *shape, stored, seen any) bool {
	switch stored := stored.(type) {
	case document:
		view, _ := seen.(document)
		spelling := s.spellings(view)
		for name, value := range stored {
			saw, wasSeen := view[spelling(name)]
			if !wasSeen && s.field(name) == nil || hasUnknown(s.inside(name), value, saw) {
				return true
			}
		}
	case []any:
		view, _ := seen.([]any)
		for i, item := range stored {
			if i >= len(view) || hasUnknown(s.inside(""), item, view[i]) {
				return true
			}
		}
	}
	return false
}
