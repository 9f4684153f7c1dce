package resource

import (
	"errors"
	"slices"
	"strings"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
	"sigs.k8s.io/structured-merge-diff/v6/schema"
	"sigs.k8s.io/structured-merge-diff/v6/typed"
)

// An object's owners may have been recorded with a schema, or without one. This
// file lets a Collection of either kind carry on from both.

// objectType says how the values of one object merge.
type objectType struct {
	typed.ParseableType
	listsMerge bool // some may, by their items
}

// prepare returns the type of m's object and stored as a value of it, and fits
// m's owners to that.
func (m *managed) prepare(given *typed.ParseableType, stored document) (t objectType, live *typed.TypedValue, err error) {
	if given != nil {
		t = objectType{*given, true}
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
	if problems, ok := errors.AsType[typed.ValidationErrors](err); ok {
		problem := "has the wrong type, or an item without a key" // the library's words may quote the value
		switch message := problems[0].ErrorMessage; {
		case strings.HasPrefix(message, "field not declared"):
			problem = "is not in the schema"
		case strings.HasPrefix(message, "duplicate entries"):
			problem = "has two items with one key"
		}
		return nil, invalid("in the %s, %.256q %s", what, problems[0].Path, problem)
	}
	return value, err
}

// ownItemsOfWholeLists gives the items of a list to those who own it as one field,
// as they do if they wrote it without a schema.
func (m *managed) ownItemsOfWholeLists(live *typed.TypedValue) error {
	all, err := live.ToFieldSet()
	if err != nil {
		return invalid("the stored object: %w", redacted{err})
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
