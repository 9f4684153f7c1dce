package object

import (
	"maps"
	"slices"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
	"sigs.k8s.io/structured-merge-diff/v6/schema"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Without a schema, an object's owners still show which of its lists merge.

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

// checkKeys refuses to merge a list in which an item lacks a key field. Its owners
// know the item by that field's default, which only the real schema has, so it
// would pass for another item.
func (t objectType) checkKeys(wanted, stored document) (err error) {
	merged := map[*schema.List]bool{}
	t.walk(t.TypeRef, wanted, func(_ any, list *schema.List) { merged[list] = list != nil })
	check := func(value any, list *schema.List) {
		if !merged[list] {
			return
		}
		for _, item := range value.([]any) {
			members, _ := item.(document)
			if slices.ContainsFunc(list.Keys, func(key string) bool { return members[key] == nil }) {
				err = fault.Invalid("a list merges by %.256q, and a given or stored item lacks one of them; set it, or Config.Schema", list.Keys)
			}
		}
	}
	t.walk(t.TypeRef, wanted, check)
	t.walk(t.TypeRef, stored, check)
	return err
}
