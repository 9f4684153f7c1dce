package object

import (
	"cmp"
	"encoding"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/modrev-kv/modrev/internal/fault"
)

// shape says which names encoding/json reads as the same field of a Go type. It
// ignores case, so "image" and "Image" may be one field, and an object that has
// both reads as whichever comes last. A nil *shape knows of no such names.
// A type with its own UnmarshalJSON is taken to do the same, as most of them do.
type shape struct {
	exact, folded map[string]*field // of a struct
	elem          *shape            // of a map, a slice or an array

	fixed     bool            // it is an array
	marshaler reflect.Type    // the type, if that has a MarshalJSON or a MarshalText of its own
	hidden    map[string]bool // the folded names of the fields that only such a method can write
}

// field is one of a struct's. Its address is its identity.
type field struct {
	shape *shape
	kind  reflect.Kind
}

func (f *field) isStruct() bool { return f != nil && f.kind == reflect.Struct }

func fold(name string) string { return strings.ToLower(strings.ToUpper(name)) }

func withoutPointer(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}

func shapeOf(t reflect.Type, known map[reflect.Type]*shape) *shape {
	t = withoutPointer(t)
	if s := known[t]; s != nil {
		return s
	}
	methods := reflect.PointerTo(t)
	s := &shape{fixed: t.Kind() == reflect.Array}
	if methods.Implements(reflect.TypeFor[json.Marshaler]()) || methods.Implements(reflect.TypeFor[encoding.TextMarshaler]()) {
		s.marshaler = t
	}
	known[t] = s
	switch t.Kind() {
	case reflect.Map, reflect.Slice, reflect.Array:
		s.elem = shapeOf(t.Elem(), known)
	case reflect.Struct:
		s.addFields(t, known)
	default:
		if !s.marshals() {
			delete(known, t)
			return nil
		}
	}
	return s
}

// addFields takes t's own fields before those of the structs that it embeds.
func (s *shape) addFields(t reflect.Type, known map[reflect.Type]*shape) {
	s.exact, s.folded, s.hidden = map[string]*field{}, map[string]*field{}, map[string]bool{}
	queued := map[reflect.Type]bool{t: true}
	for queue := []reflect.Type{t}; len(queue) > 0; queue = queue[1:] {
		for f := range queue[0].Fields() {
			name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
			if inner := withoutPointer(f.Type); f.Anonymous && name == "" && inner.Kind() == reflect.Struct {
				if !queued[inner] {
					queued[inner], queue = true, append(queue, inner)
				}
			} else if !f.IsExported() || f.Tag.Get("json") == "-" {
				s.hidden[fold(f.Name)] = true
			} else if name = cmp.Or(name, f.Name); s.exact[name] == nil {
				s.exact[name] = &field{shapeOf(f.Type, known), f.Type.Kind()}
				s.folded[fold(name)] = cmp.Or(s.folded[fold(name)], s.exact[name])
			}
		}
	}
}

func (s *shape) marshals() bool { return s != nil && s.marshaler != nil }

// readsAlike reports whether a type that writes itself makes the same value of a and b. One
// that encrypts with a nonce writes each value differently every time.
func (s *shape) readsAlike(a, b any) bool {
	if !s.marshals() || a == nil || b == nil {
		return false
	}
	read := func(value any) (any, bool) {
		target := reflect.New(s.marshaler).Interface()
		data, _ := format(value) // it was JSON a moment ago
		return target, json.Unmarshal(data, target) == nil
	}
	x, readX := read(a)
	y, readY := read(b)
	return readX && readY && reflect.DeepEqual(x, y)
}

// anyMarshals reports whether any of the shapes is of a type that writes itself.
func anyMarshals(known map[reflect.Type]*shape) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(known)), (*shape).marshals)
}

// field returns nil for a name that the type does not declare.
func (s *shape) field(name string) *field {
	if s == nil || s.exact == nil {
		return nil
	}
	if f := s.exact[name]; f != nil {
		return f
	}
	return s.folded[fold(name)]
}

// has reports whether a struct has a field of that name, even one that encoding/json skips.
func (s *shape) has(name string) bool {
	return s.field(name) != nil || s != nil && s.hidden[fold(name)]
}

// spellsOtherwise reports whether the type has the field that name stands for, and
// writes it under another name.
func (s *shape) spellsOtherwise(name string) bool {
	return s.field(name) != nil && s.exact[name] == nil
}

// inside returns the shape of a member, or of any item of a list.
func (s *shape) inside(name string) *shape {
	if f := s.field(name); f != nil {
		return f.shape
	} else if s != nil {
		return s.elem
	}
	return nil
}

// spellings returns a function that gives the name under which object has the
// field that a name stands for, or else that name.
func (s *shape) spellings(object document) func(name string) string {
	var spelt map[*field]string // made when first needed
	return func(name string) string {
		if _, found := object[name]; found || s.field(name) == nil {
			return name
		}
		if spelt == nil {
			spelt = map[*field]string{}
			for other := range object {
				spelt[s.field(other)] = other
			}
		}
		return cmp.Or(spelt[s.field(name)], name)
	}
}

// respell gives the members of input the names that they have in stored.
func (s *shape) respell(input, stored document) error {
	if s == nil {
		return nil
	}
	spelling, renames := s.spellings(stored), map[string]string{}
	for name, value := range input {
		spelt := spelling(name)
		if spelt != name {
			renames[name] = spelt
		}
		innerInput, _ := value.(document)
		innerStored, _ := stored[spelt].(document)
		if err := s.inside(name).respell(innerInput, innerStored); err != nil {
			return err
		}
	}
	for name, spelt := range renames {
		if _, taken := input[spelt]; taken {
			return twoSpellings(name, spelt)
		}
		input[spelt] = input[name]
		delete(input, name)
	}
	return nil
}

// checkSpellings refuses a value in which one field has two names.
func (s *shape) checkSpellings(value any) error {
	if s == nil {
		return nil
	}
	switch v := value.(type) {
	case document:
		spelt := map[*field]string{}
		for name, member := range v {
			if f := s.field(name); f != nil && spelt[f] != "" {
				return twoSpellings(name, spelt[f])
			} else if f != nil {
				spelt[f] = name
			}
			if err := s.inside(name).checkSpellings(member); err != nil {
				return err
			}
		}
	case []any:
		for _, item := range v {
			if err := s.elem.checkSpellings(item); err != nil {
				return err
			}
		}
	}
	return nil
}

// settleSpellings leaves one name for each field in stored. Where there were more,
// their order decided what the type read, so the field gets its value from seen.
func (s *shape) settleSpellings(stored, seen any) {
	if s == nil {
		return
	}
	switch v := stored.(type) {
	case document:
		view, _ := seen.(document)
		inView, spelt := s.spellings(view), map[*field]string{}
		for _, name := range slices.Sorted(maps.Keys(v)) {
			if f := s.field(name); f != nil && spelt[f] != "" {
				delete(v, name)
				v[spelt[f]] = view[inView(name)]
			} else {
				spelt[f] = name
				s.inside(name).settleSpellings(v[name], view[inView(name)])
			}
		}
	case []any:
		if view, _ := seen.([]any); len(view) == len(v) {
			for i := range v {
				s.elem.settleSpellings(v[i], view[i])
			}
		}
	}
}

// takeOwners is takeManagedFields for what the type has written, in its own spelling.
func (s *shape) takeOwners(doc document) any {
	outer := s.spellings(doc)("metadata")
	metadata, _ := doc[outer].(document)
	inner := s.inside(outer).spellings(metadata)(managedFieldsName)
	entries, found := metadata[inner]
	if delete(metadata, inner); found && len(metadata) == 0 || doc[outer] == nil {
		delete(doc, outer)
	}
	return entries
}

func twoSpellings(a, b string) error {
	return fault.Invalid("the object would have both %q and %q, which its type reads as one field", min(a, b), max(a, b))
}
