package resource

import (
	"errors"
	"maps"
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
	if err := checkTrackable(what, doc, t.listsMerge); err != nil {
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

// inferType returns a type for values whose fields are owned as sets say. A list
// whose items have owners merges by the keys that those name, and all else is
// deduced. found says whether there is such a list.
func inferType(sets []*fieldpath.Set) (_ schema.TypeRef, found bool) {
	members, keys := map[string][]*fieldpath.Set{}, map[string]bool{}
	var items []*fieldpath.Set
	note := func(step fieldpath.PathElement) {
		found = found || step.Key != nil || step.Value != nil
		for i := 0; step.Key != nil && i < len(*step.Key); i++ {
			keys[(*step.Key)[i].Name] = true
		}
	}
	for _, set := range sets {
		set.Members.Iterate(note)
		set.Children.Iterate(func(step fieldpath.PathElement) {
			if note(step); step.FieldName != nil {
				members[*step.FieldName] = append(members[*step.FieldName], set.WithPrefix(step))
			} else {
				items = append(items, set.WithPrefix(step))
			}
		})
	}
	// Neither type lets a value of another kind take the place of the items.
	deduced := typed.DeducedParseableType
	if found {
		untyped, _ := deduced.Schema.Resolve(deduced.TypeRef)
		item := untyped.List.ElementType // an item that is owned only as a whole is one field
		if len(items) > 0 {
			item, _ = inferType(items)
		}
		list := &schema.List{ElementType: item, ElementRelationship: schema.Associative, Keys: slices.Sorted(maps.Keys(keys))}
		return schema.TypeRef{Inlined: schema.Atom{List: list}}, true
	}
	object := &schema.Map{ElementType: deduced.TypeRef, ElementRelationship: schema.Separable}
	for name, inside := range members {
		if t, hasList := inferType(inside); hasList {
			object.Fields = append(object.Fields, schema.StructField{Name: name, Type: t})
		}
	}
	if len(object.Fields) == 0 {
		return deduced.TypeRef, false
	}
	return schema.TypeRef{Inlined: schema.Atom{Map: object}}, true
}
