package resource

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"reflect"
	"slices"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
	"sigs.k8s.io/structured-merge-diff/v6/merge"
	"sigs.k8s.io/structured-merge-diff/v6/typed"
)

const (
	managedFieldsName = "managedFields"
	// Objects are never converted, so one version stands for all.
	anyVersion fieldpath.APIVersion = "any"

	applyOperation, updateOperation = "Apply", "Update"
)

// owner is an entry of metadata.managedFields, as Kubernetes stores it.
type owner struct {
	Manager     string          `json:"manager"`
	Operation   string          `json:"operation"`
	APIVersion  string          `json:"apiVersion,omitempty"`
	Subresource string          `json:"subresource,omitempty"`
	Time        string          `json:"time,omitempty"` // kept, but never set
	FieldsType  string          `json:"fieldsType"`
	Fields      json.RawMessage `json:"fieldsV1"`
}

func (o owner) id() string {
	version := o.APIVersion
	if o.Operation == applyOperation {
		version = "" // a manager applies one configuration, whatever its version
	}
	return o.Operation + "\x00" + o.Manager + "\x00" + o.Subresource + "\x00" + version
}

// managed is an object, apart from who owns its fields.
type managed struct {
	value  *typed.TypedValue
	sets   fieldpath.ManagedFields
	owners map[string]owner // by id, as sets is
}

type noConversion struct{}

func (noConversion) Convert(v *typed.TypedValue, _ fieldpath.APIVersion) (*typed.TypedValue, error) {
	return v, nil
}

func (noConversion) IsMissingVersionError(error) bool { return false }

var updater = (&merge.UpdaterBuilder{Converter: noConversion{}, ReturnInputOnNoop: true}).BuildUpdater()

// takeManagedFields removes metadata.managedFields from doc, and returns it.
func takeManagedFields(doc document) any {
	metadata, _ := doc["metadata"].(document)
	entries, found := metadata[managedFieldsName]
	if delete(metadata, managedFieldsName); found && len(metadata) == 0 {
		delete(doc, "metadata")
	}
	return entries
}

func parseManaged(what string, data []byte) (*managed, error) {
	doc, err := parseDocument(what, data)
	if err != nil {
		return nil, err
	}
	m := &managed{sets: fieldpath.ManagedFields{}, owners: map[string]owner{}}
	var owners []owner
	entries, _ := json.Marshal(takeManagedFields(doc)) // it was JSON a moment ago
	err = json.Unmarshal(entries, &owners)
	for _, o := range owners {
		set := fieldpath.NewSet()
		err = cmp.Or(err, set.FromJSON(bytes.NewReader(o.Fields)))
		m.owners[o.id()], m.sets[o.id()] = o, fieldpath.NewVersionedSet(set, anyVersion, o.Operation == applyOperation)
	}
	if err != nil {
		return nil, invalid("the %s has damaged managedFields: %w", what, redacted{err})
	}
	m.value, err = typed.DeducedParseableType.FromUnstructured(doc)
	if err != nil {
		return nil, invalid("the %s: %w", what, redacted{err})
	}
	return m, nil
}

func (m *managed) document() document {
	if doc, _ := m.value.AsValue().Unstructured().(document); doc != nil {
		return doc
	}
	return document{}
}

// enlist returns the id of a manager.
func (m *managed) enlist(manager, operation string) string {
	o := owner{Manager: manager, Operation: operation, FieldsType: "FieldsV1"}
	if _, known := m.owners[o.id()]; !known {
		m.owners[o.id()] = o
	}
	return o.id()
}

func (m *managed) update(next *typed.TypedValue, manager string) (err error) {
	m.value, m.sets, err = updater.Update(m.value, next, anyVersion, m.sets, m.enlist(manager, updateOperation))
	return err
}

// format returns stored itself if the object and its owners are as in that.
func (m *managed) format(stored []byte) ([]byte, error) {
	if old, err := parseManaged("stored object", stored); err == nil && old.sets.Equals(m.sets) &&
		reflect.DeepEqual(old.document(), m.document()) {
		return stored, nil
	}
	doc := m.document()
	var owners []owner
	for _, id := range slices.Sorted(maps.Keys(m.sets)) {
		o := m.owners[id]
		var err error
		o.Fields, err = m.sets[id].Set().ToJSON()
		if err != nil {
			return nil, err
		}
		owners = append(owners, o)
	}
	if len(owners) > 0 {
		if doc["metadata"] == nil {
			doc["metadata"] = document{}
		}
		metadata, ok := doc["metadata"].(document)
		if !ok {
			return nil, invalid("metadata must be an object, to hold managedFields")
		}
		metadata[managedFieldsName] = owners
	}
	return formatDocument(doc)
}

func apply(stored, configuration []byte, manager string, force bool) ([]byte, error) {
	wanted, err := parseManaged("configuration", configuration)
	if err != nil {
		return nil, err
	}
	if len(wanted.owners) > 0 {
		return nil, invalid("a configuration must not set metadata.managedFields")
	}
	m, err := parseManaged("stored object", stored)
	if err != nil {
		return nil, err
	}
	if len(m.sets) == 0 { // what is there already belongs to someone
		existing := m.value
		m.value, _ = typed.DeducedParseableType.FromUnstructured(document{})
		err = m.update(existing, "before-first-apply")
	}
	before, id := m.document(), m.enlist(manager, applyOperation)
	if err == nil {
		m.disownSharedParents(id)
		m.value, m.sets, err = updater.Apply(m.value, wanted.value, anyVersion, m.sets, id, force)
	}
	if conflicts, ok := errors.AsType[merge.Conflicts](err); ok {
		return nil, m.conflictError(conflicts)
	} else if err != nil {
		return nil, invalid("the configuration does not merge: %w", redacted{err})
	}
	refill(m.document(), before, wanted.document())
	return m.format(stored)
}

// disownSharedParents takes from a manager the objects that hold other
// managers' fields. Were it to drop one, those fields would go with it.
func (m *managed) disownSharedParents(id string) {
	if m.sets[id] == nil {
		return
	}
	others, own := fieldpath.NewSet(), fieldpath.NewSet()
	for other, set := range m.sets {
		if other != id {
			others = others.Union(set.Set())
		}
	}
	for path := range m.sets[id].Set().All() {
		below := others
		for _, step := range path {
			below = below.WithPrefix(step)
		}
		if below.Empty() {
			own.Insert(path.Copy())
		}
	}
	m.sets[id] = fieldpath.NewVersionedSet(own, anyVersion, true)
}

// refill puts {} where pruning has turned an emptied object into null.
func refill(after, before, wanted document) {
	for name, value := range after {
		was, wasObject := before[name].(document)
		wish, wished := wanted[name]
		if inner, ok := value.(document); ok {
			innerWish, _ := wish.(document)
			refill(inner, was, innerWish)
		} else if value == nil && wasObject && (!wished || wish != nil) {
			after[name] = document{}
		}
	}
}

func (m *managed) conflictError(conflicts merge.Conflicts) error {
	e := &ApplyConflictError{}
	for _, c := range conflicts {
		e.Fields = append(e.Fields, OwnedField{Path: c.Path.String(), Manager: m.owners[c.Manager].Manager})
	}
	slices.SortFunc(e.Fields, func(a, b OwnedField) int {
		return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.Manager, b.Manager))
	})
	return e
}

// trackUpdate returns next with stored's owners, and manager as the owner of
// what changed. If stored has no owners, or is not JSON, next is left as it is.
func trackUpdate(stored, next []byte, manager string) ([]byte, error) {
	if !bytes.Contains(stored, []byte(managedFieldsName)) {
		return next, nil
	}
	m, err := parseManaged("stored object", stored)
	if err != nil || len(m.sets) == 0 {
		return next, nil //nolint:nilerr // this write is the way to mend it
	}
	doc, err := parseDocument("new object", next)
	if err != nil {
		return nil, err
	}
	takeManagedFields(doc)
	value, err := typed.DeducedParseableType.FromUnstructured(doc)
	if err == nil {
		err = m.update(value, cmp.Or(manager, "unknown"))
	}
	if err != nil {
		return nil, invalid("the new object: %w", redacted{err})
	}
	return m.format(stored)
}
