package object

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/modrev-kv/modrev/internal/fault"
)

// An Update has three versions of an object: stored, which is in etcd; seen, which
// is what the Go type makes of that; and next, which is the caller's. A type drops
// the fields that it does not declare, invents zeros for those that are absent, and
// has its own way to write a quantity or a time. None of that is the caller's doing,
// so this file carries only the difference between seen and next over to stored.

// maxDoubtedFields bounds how many unknown fields are tried one by one, each at
// the cost of a decoding.
const maxDoubtedFields = 64

// leastChange returns a value that the type reads as it does next, and that differs
// from stored only where next differs from seen.
func (t *Type[T]) leastChange(stored, seen, next any) (any, error) {
	if t.marshals && t.plainJSON() {
		next = withoutNonces(t.shape, seen, next)
	}
	root := position{shape: t.shape, opaque: !t.plainJSON()}
	result, err := reconciler{}.value(root, stored, seen, next)
	if err != nil || t.readsAlike(result, next) {
		return result, err
	}
	// The type has code of its own for decoding. It may read a field under an old name
	// that it no longer writes, which would then undo the caller's change. So start
	// from next, and put back each unknown field that makes no difference to the type.
	careful := reconciler{only: map[string]bool{}}
	if result, err = careful.value(root, stored, seen, next); err != nil {
		return nil, err
	}
	if len(careful.only) > maxDoubtedFields {
		return nil, fault.Invalid("the type is not read field by field, and the object has over %d fields that it does not write", maxDoubtedFields)
	}
	for _, route := range slices.Sorted(maps.Keys(careful.only)) {
		careful.only[route] = true
		tried, _ := careful.value(root, stored, seen, next) // it has not failed with fewer fields
		if careful.only[route] = t.readsAlike(tried, next); careful.only[route] {
			result = tried
		}
	}
	return result, nil
}

// readsAlike reports whether the type makes the same value of a and b.
func (t *Type[T]) readsAlike(a, b any) bool {
	if equal(a, b) {
		return true
	}
	valueA, againA, errA := t.readBack(a)
	valueB, againB, errB := t.readBack(b)
	// Either may differ for equal values: one as nil does from empty, the other by a nonce.
	return errA == nil && errB == nil && (reflect.DeepEqual(valueA, valueB) || againA != nil && equal(againA, withoutNonces(t.shape, againA, againB)))
}

// withoutNonces returns next with the text of seen wherever that means the same value.
func withoutNonces(s *shape, seen, next any) any {
	if s == nil || equal(seen, next) {
		return next
	}
	if s.readsAlike(seen, next) {
		return seen
	}
	switch next := next.(type) {
	case document:
		was, _ := seen.(document)
		for name, value := range next {
			next[name] = withoutNonces(s.inside(name), was[name], value)
		}
	case []any:
		was, _ := seen.([]any)
		for i := range min(len(was), len(next)) {
			next[i] = withoutNonces(s.elem, was[i], next[i])
		}
	}
	return next
}

// position is a place in an object.
type position struct {
	*shape
	path   string
	route  string // the path without list indexes and map keys
	opaque bool   // a codec or a type has code of its own for what is here
}

func (p position) member(name string) position {
	step := "." + name
	inner := position{p.inside(name), p.path + step, p.route + step, p.opaque || p.marshals()}
	if p.shape != nil && p.elem != nil {
		inner.route = p.route + ".*"
	}
	return inner
}

func (p position) item(i int) position {
	return position{p.inside(""), fmt.Sprintf("%s[%d]", p.path, i), p.route, p.opaque || p.marshals()}
}

// reconciler makes one pass over the three versions.
type reconciler struct {
	// only, if not nil, says by route which unknown fields to keep, and gains those that it
	// lacks. Everything else is then taken from next.
	only map[string]bool
}

func (r reconciler) value(at position, stored, seen, next any) (any, error) {
	if r.only == nil && equal(seen, next) {
		return stored, nil
	}
	switch next := next.(type) {
	case document:
		storedObject, _ := stored.(document)
		if seenObject, ok := seen.(document); ok {
			return r.object(at, storedObject, seenObject, next)
		}
	case []any:
		storedList, _ := stored.([]any)
		if seenList, _ := seen.([]any); len(next) > 0 {
			return r.list(at, storedList, seenList, next)
		}
	}
	return next, nil
}

func (r reconciler) object(at position, stored, seen, next document) (_ document, err error) {
	result, spelling, known := document{}, at.spellings(stored), map[string]bool{}
	for name, value := range next {
		spelt := spelling(name)
		known[spelt] = true
		was, wasStored := stored[spelt]
		switch saw, wasSeen := seen[name]; {
		case !wasStored && wasSeen && r.only == nil && equal(saw, value): // the type has invented it
		case !wasSeen && !isContainer(was):
			result[spelt] = value
		case !wasSeen: // a struct is omitted as empty even if it has unknown fields
			result[spelt], err = r.value(at.member(name), was, document{}, value)
		default:
			result[spelt], err = r.value(at.member(name), was, saw, value)
		}
		if err != nil {
			return nil, err
		}
	}
	for name, saw := range seen {
		if spelt := spelling(name); !known[spelt] {
			known[spelt] = true
			// A struct that is no pointer cannot be removed, only emptied.
			was, _ := stored[spelt].(document)
			if sawObject, ok := saw.(document); ok && at.field(name).isStruct() {
				if rest, _ := r.object(at.member(name), was, sawObject, nil); len(rest) > 0 {
					result[spelt] = rest
				}
			}
		}
	}
	for name, value := range stored {
		if !known[name] && r.keeps(at, name, value) {
			result[name] = value
		}
	}
	return result, nil
}

// keeps reports whether a stored field stays that the type has not written.
func (r reconciler) keeps(at position, name string, value any) bool {
	if _, isObject := value.(document); (at.opaque || at.marshals()) && at.has(name) && !isObject && !isZero(value) {
		return false // the type has it, and stores it in another form, perhaps encrypted
	}
	if r.only == nil {
		return true
	}
	route := at.member(name).route
	keep := r.only[route]
	r.only[route] = keep
	return keep
}

func (r reconciler) list(at position, stored, seen, next []any) (_ []any, err error) {
	var beyond []any // what an array has no room for
	if at.shape != nil && at.fixed && len(stored) > len(seen) {
		stored, beyond = stored[:len(seen)], stored[len(seen):]
	}
	if len(stored) > len(seen) && slices.ContainsFunc(stored, isContainer) {
		return nil, lostItem(at.path) // the type drops items
	} else if len(stored) != len(seen) {
		return next, nil
	}
	if at.opaque || at.marshals() {
		stored = inOrderOf(seen, stored)
	}
	partners, doubtful := pairItems(stored, seen, next)
	for _, i := range doubtful {
		if hasUnknown(at.inside(""), stored[i], seen[i]) {
			return nil, lostItem(at.item(i).path)
		}
	}
	result := slices.Concat(next, beyond)
	for j, i := range partners {
		if i == none {
			continue
		}
		if result[j], err = r.value(at.item(i), stored[i], seen[i], next[j]); err != nil {
			return nil, err
		}
	}
	return result, nil
}

// inOrderOf returns the items of stored in the order of seen, for a type that sorts them.
func inOrderOf(seen, stored []any) []any {
	partners, _ := pairItems(seen, seen, stored)
	if slices.Contains(partners, none) {
		return stored
	}
	sorted := make([]any, len(stored))
	for j, i := range partners {
		sorted[i] = stored[j]
	}
	return sorted
}

func lostItem(path string) error {
	return fault.Invalid("%.256q has fields that the type lacks, and it cannot be told which item of the new list it is; "+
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
