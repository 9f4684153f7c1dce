package object

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
	"sigs.k8s.io/structured-merge-diff/v6/merge"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/modrev-kv/modrev/internal/fault"
)

// This file works out who owns what after a write, with the library that
// Kubernetes uses for it.

// noConversion is a merge.Converter. The updater calls it between its passes over
// an object, so it is also where the end of a context can stop that.
type noConversion struct{ ctx context.Context }

func (c noConversion) Convert(v *typed.TypedValue, _ fieldpath.APIVersion) (*typed.TypedValue, error) {
	return v, c.ctx.Err()
}

func (noConversion) IsMissingVersionError(error) bool { return false }

func newUpdater(ctx context.Context) *merge.Updater {
	return (&merge.UpdaterBuilder{Converter: noConversion{ctx}, ReturnInputOnNoop: true}).BuildUpdater()
}

// update returns m as manager has changed it to next.
func (m *managed) update(ctx context.Context, schema *objectSchema, next document, manager string) (*managed, error) {
	after := m.with(next)
	t, live, err := after.prepare(schema, m.doc)
	if errors.Is(err, fault.ErrInvalid) && schema != nil { // or else no write could make it fit
		return m.update(ctx, nil, next, manager)
	} else if err != nil {
		return nil, err
	}
	value, err := t.parse("new object", next, typed.AllowDuplicates)
	if err != nil {
		return nil, err
	}
	id := after.enlist(manager, updateOperation)
	_, sets, err := newUpdater(ctx).Update(live, value, anyVersion, after.sets, id)
	if err != nil {
		return nil, cmp.Or(ctx.Err(), fault.Invalid("the new object: %w", redacted{err}))
	}
	after.adopt(sets, id)
	return after, nil
}

// adopt takes the sets that the updater returned for a write by id.
func (m *managed) adopt(sets fieldpath.ManagedFields, id string) {
	if m.sets = sets; sets[id] != nil {
		m.own(id, sets[id].Set())
	}
}

// apply returns m after manager has applied wanted, which it may change.
func (m *managed) apply(ctx context.Context, schema *objectSchema, wanted document, manager string, force bool) (after *managed, err error) {
	after = m.with(m.doc)
	if len(m.sets) == 0 { // what is there already belongs to someone
		if after, err = m.with(document{}).update(ctx, schema, m.doc, "before-first-apply"); err != nil {
			return nil, err
		}
	}
	if m.apiVersion != "" && wanted["metadata"] == nil && m.doc["metadata"] != nil {
		wanted["metadata"] = document{} // or else it could go with the manager's last label
	}
	t, live, err := after.prepare(schema, m.doc)
	if err != nil {
		return nil, err
	}
	configuration, err := t.parse("configuration", wanted)
	if err != nil {
		return nil, err
	}
	id := after.enlist(manager, applyOperation)
	if schema == nil {
		if err := t.checkKeys(wanted, m.doc); err != nil {
			return nil, err
		}
		after.disownSharedParents(id)
	}
	owned := maps.Clone(after.sets)
	merged, sets, err := newUpdater(ctx).Apply(live, configuration, anyVersion, after.sets, id, force)
	if conflicts, ok := errors.AsType[merge.Conflicts](err); ok {
		return nil, after.conflictError(conflicts)
	} else if err != nil {
		return nil, cmp.Or(ctx.Err(), fault.Invalid("the configuration does not merge: %w", redacted{err}))
	}
	if schema == nil && !force {
		if conflicts := overwritten(owned, sets, id, configuration); len(conflicts) > 0 {
			return nil, after.conflictError(conflicts)
		}
	}
	after.adopt(sets, id)
	doc, _ := merged.AsValue().Unstructured().(document)
	after.doc = cloneDocument(doc) // it shares parts with m's
	refill(after.doc, m.doc, wanted)
	return after, nil
}

// overwritten returns the fields that others have lost because id has put a list
// or a scalar in the place of the object that held them. A schema would refuse that.
func overwritten(before, after fieldpath.ManagedFields, id string, configuration *typed.TypedValue) merge.Conflicts {
	lost := before.Difference(after)
	if delete(lost, id); len(lost) == 0 {
		return nil
	}
	given, _ := configuration.ToFieldSet() // the updater has just done so
	leaves := given.Leaves()
	for other, set := range lost {
		lost[other] = fieldpath.NewVersionedSet(set.Set().Difference(set.Set().RecursiveDifference(leaves)), anyVersion, false)
	}
	return merge.ConflictsFromManagers(lost)
}

// disownSharedParents takes from a manager the objects that hold other
// managers' fields. Were it to drop one, those fields would go with it.
func (m *managed) disownSharedParents(id string) {
	if m.sets[id] == nil {
		return
	}
	others, shared := m.union(id), fieldpath.NewSet()
	for path := range m.sets[id].Set().All() {
		if path[len(path)-1].FieldName != nil && !below(others, path).Empty() {
			shared.Insert(path.Copy())
		}
	}
	m.own(id, m.sets[id].Set().Difference(shared))
}

// union returns what anyone owns, but for one owner if that is not empty.
func (m *managed) union(except string) *fieldpath.Set {
	queue := []*fieldpath.Set{fieldpath.NewSet()}
	for id, set := range m.sets {
		if id != except {
			queue = append(queue, set.Set())
		}
	}
	for len(queue) > 1 { // in pairs, since a Union copies both sets
		queue = append(queue[2:], queue[0].Union(queue[1]))
	}
	return queue[0]
}

// below returns what set has inside path.
func below(set *fieldpath.Set, path fieldpath.Path) *fieldpath.Set {
	for _, step := range path {
		set = set.WithPrefix(step)
	}
	return set
}

// refill puts {} or [] where pruning has turned an emptied one into null.
func refill(after, before, wanted document) {
	for name, value := range after {
		was, wasObject := before[name].(document)
		_, wasList := before[name].([]any)
		wish, wished := wanted[name]
		switch inner, isObject := value.(document); {
		case isObject:
			innerWish, _ := wish.(document)
			refill(inner, was, innerWish)
		case value != nil || wished && wish == nil:
		case wasObject:
			after[name] = document{}
		case wasList:
			after[name] = []any{}
		}
	}
}

func (m *managed) conflictError(conflicts merge.Conflicts) error {
	var e Conflicts
	bytes := 0
	for _, c := range conflicts {
		path := c.Path.String()
		e = append(e, OwnedField{Path: path, Manager: m.owners[c.Manager].Manager})
		if bytes += len(path); bytes > maxConflictBytes {
			break
		}
	}
	slices.SortFunc(e, func(a, b OwnedField) int {
		return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.Manager, b.Manager))
	})
	return e
}
