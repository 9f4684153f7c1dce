package object

import (
	"encoding/json"
	"errors"
	"hash/crc32"
	"slices"
	"strings"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
	"sigs.k8s.io/structured-merge-diff/v6/schema"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/modrev-kv/modrev/internal/fault"
)

// An object's owners may have been recorded with a schema, or without one. This
// file lets a Collection of either kind carry on from both.

// objectSchema is a Collection's schema, in two forms. A number that neither an int64
// nor a float64 holds is a string in a document, so objects are checked against the
// given schema, and merged by a copy in which any scalar passes for a number.
type objectSchema struct{ given, merging typed.ParseableType }

func newObjectSchema(given *typed.ParseableType) *objectSchema {
	if given == nil {
		return nil
	}
	merging := typed.ParseableType{Schema: &schema.Schema{Types: slices.Clone(given.Schema.Types)}, TypeRef: given.TypeRef}
	loosenNumbers(&merging.TypeRef.Inlined)
	for i := range merging.Schema.Types {
		loosenNumbers(&merging.Schema.Types[i].Atom)
	}
	return &objectSchema{*given, merging}
}

// loosenNumbers makes the numbers in a untyped, in copies of what a refers to.
func loosenNumbers(a *schema.Atom) {
	if a.Scalar != nil && *a.Scalar == schema.Numeric {
		a.Scalar = new(schema.Untyped)
	}
	if a.List != nil {
		a.List = new(*a.List)
		loosenNumbers(&a.List.ElementType.Inlined)
	}
	if m := a.Map; m != nil {
		a.Map = &schema.Map{Fields: slices.Clone(m.Fields), Unions: m.Unions, ElementType: m.ElementType, ElementRelationship: m.ElementRelationship}
		loosenNumbers(&a.Map.ElementType.Inlined)
		for i := range a.Fields {
			loosenNumbers(&a.Fields[i].Type.Inlined)
		}
	}
}

// standIn returns a number for an exact one, and most likely another for each.
func standIn(leaf any) any {
	if number, ok := toJSONNumber(leaf).(json.Number); ok {
		return float64(crc32.ChecksumIEEE([]byte(number))) + 0.5
	}
	return leaf
}

// objectType says how the values of one object merge.
type objectType struct {
	typed.ParseableType
	strict     *typed.ParseableType // what they must fit, if that is narrower
	listsMerge bool                 // some may, by their items
}

// prepare returns the type of m's object and stored as a value of it, and fits
// m's owners to that.
func (m *managed) prepare(s *objectSchema, stored document) (t objectType, live *typed.TypedValue, err error) {
	if s != nil {
		t = objectType{s.merging, &s.given, true}
	} else {
		t.Schema = typed.DeducedParseableType.Schema
		t.TypeRef, t.listsMerge = inferType([]*fieldpath.Set{m.union("")})
	}
	live, err = t.parse("stored object", stored, typed.AllowDuplicates)
	if err == nil && t.listsMerge {
		err = m.ownItemsOfWholeLists(live)
	}
	return t, live, err
}

func (t objectType) parse(what string, doc document, opts ...typed.ValidationOptions) (*typed.TypedValue, error) {
	if err := t.checkTrackable(what, doc); err != nil {
		return nil, err
	}
	value, err := t.FromUnstructured(doc, opts...)
	if err == nil && t.strict != nil {
		_, err = t.strict.FromUnstructured(mapLeaves(doc, standIn), opts...)
	}
	if problems, ok := errors.AsType[typed.ValidationErrors](err); ok {
		problem := "has the wrong type, or an item without a key" // the library's words may quote the value
		switch message := problems[0].ErrorMessage; {
		case strings.HasPrefix(message, "field not declared"):
			problem = "is not in the schema"
		case strings.HasPrefix(message, "duplicate entries"):
			problem = "has two items with one key"
		}
		return nil, fault.Invalid("in the %s, %.256q %s", what, problems[0].Path, problem)
	}
	return value, err
}

// ownItemsOfWholeLists gives the items of a list to those who own it as one field,
// as they do if they wrote it without a schema.
func (m *managed) ownItemsOfWholeLists(live *typed.TypedValue) error {
	all, err := live.ToFieldSet()
	if err != nil {
		return fault.Invalid("the stored object: %w", redacted{err})
	}
	owned := m.union("")
	for id, set := range m.sets {
		items := fieldpath.NewSet()
		for path := range set.Set().Leaves().All() {
			if !below(owned, path).Empty() {
				continue
			}
			for inside := range below(all, path).All() {
				if inside[0].FieldName == nil {
					items.Insert(slices.Concat(path, inside))
				}
			}
		}
		m.own(id, set.Set().Union(items))
	}
	return nil
}

// walk visits the objects and lists in value whose parts have owners of their own.
// list is nil for an object.
func (t objectType) walk(ref schema.TypeRef, value any, visit func(value any, list *schema.List)) {
	switch v := value.(type) {
	case document:
		if atom, _ := t.Schema.Resolve(ref); atom.Map != nil && atom.Map.ElementRelationship != schema.Atomic {
			visit(v, nil)
			for name, member := range v {
				field, declared := atom.FindField(name)
				if !declared {
					field.Type = atom.Map.ElementType
				}
				t.walk(field.Type, member, visit)
			}
		}
	case []any:
		if atom, _ := t.Schema.Resolve(ref); atom.List != nil && atom.List.ElementRelationship == schema.Associative {
			visit(v, atom.List)
			for _, item := range v {
				t.walk(atom.List.ElementType, item, visit)
			}
		}
	}
}
