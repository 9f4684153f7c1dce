package object

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"

	"github.com/modrev-kv/modrev/internal/fault"
)

// This file reads and writes metadata.managedFields.

const (
	managedFieldsName = "managedFields"
	fieldsType        = "FieldsV1"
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
	doc        document
	apiVersion string // empty unless it is an object of Kubernetes'
	sets       fieldpath.ManagedFields
	owners     map[string]owner // by id, as sets is
}

// takeManagedFields removes metadata.managedFields from doc, and returns it.
func takeManagedFields(doc document) any {
	metadata := metadataOf(doc)
	entries, found := metadata[managedFieldsName]
	if delete(metadata, managedFieldsName); found && len(metadata) == 0 {
		delete(doc, "metadata")
	}
	return entries
}

// putManagedFields undoes takeManagedFields, on a shallow copy.
func putManagedFields(doc document, entries any) (document, error) {
	if doc["metadata"] != nil && metadataOf(doc) == nil {
		return nil, fault.Invalid("metadata must be an object, to hold managedFields")
	}
	metadata := document{managedFieldsName: entries}
	maps.Copy(metadata, metadataOf(doc))
	doc = maps.Clone(doc)
	doc["metadata"] = metadata
	return doc, nil
}

// newManaged returns doc with the owners in entries, or says what is wrong with those.
func newManaged(doc document, entries any, apiVersion string) (*managed, error) {
	m := &managed{doc: doc, apiVersion: apiVersion, sets: fieldpath.ManagedFields{}, owners: map[string]owner{}}
	if equal(entries, []any{document{}}) { // Kubernetes' way to say none
		return m, nil
	}
	if squaredWidths(entries) > 4*maxTrackedWidth*maxTrackedWidth {
		return nil, errors.New("they are too many")
	}
	var owners []owner
	text, _ := json.Marshal(entries) // it was JSON a moment ago
	if err := json.Unmarshal(text, &owners); err != nil {
		return nil, redacted{err}
	}
	for _, o := range owners {
		set := fieldpath.NewSet()
		switch {
		case o.Operation != applyOperation && o.Operation != updateOperation:
			return nil, errors.New("an operation is neither Apply nor Update")
		case o.FieldsType != fieldsType || o.Fields != nil && set.FromJSON(bytes.NewReader(o.Fields)) != nil:
			return nil, errors.New("an owner's fields are not " + fieldsType)
		}
		o.APIVersion = cmp.Or(o.APIVersion, apiVersion) // without one, Kubernetes refuses them all
		if earlier := m.sets[o.id()]; earlier != nil {
			set = set.Union(earlier.Set())
		}
		m.owners[o.id()] = o
		m.own(o.id(), set)
	}
	return m, nil
}

// own makes set all that an owner has.
func (m *managed) own(id string, set *fieldpath.Set) {
	if m.apiVersion != "" {
		set = set.Difference(identityFields)
	}
	if m.sets[id] = fieldpath.NewVersionedSet(set, anyVersion, m.owners[id].Operation == applyOperation); set.Empty() {
		delete(m.sets, id)
	}
}

// enlist returns the id of a manager.
func (m *managed) enlist(manager, operation string) string {
	o := owner{Manager: manager, Operation: operation, APIVersion: m.apiVersion, FieldsType: fieldsType}
	o.Time = m.owners[o.id()].Time
	m.owners[o.id()] = o
	return o.id()
}

// with returns a copy of m that has another value.
func (m *managed) with(doc document) *managed {
	return &managed{doc, m.apiVersion, maps.Clone(m.sets), maps.Clone(m.owners)}
}

func (m *managed) equal(other *managed) bool {
	return m.sets.Equals(other.sets) && equal(m.doc, other.doc)
}

func (m *managed) format() ([]byte, error) {
	if len(m.sets) == 0 {
		return format(m.doc)
	}
	var owners []owner
	for _, id := range slices.Sorted(maps.Keys(m.sets)) {
		o := m.owners[id]
		var err error
		if o.Fields, err = m.sets[id].Set().ToJSON(); err != nil {
			return nil, err
		}
		owners = append(owners, o)
	}
	doc, err := putManagedFields(m.doc, owners)
	if err != nil {
		return nil, err
	}
	return format(doc)
}
