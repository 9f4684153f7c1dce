package object

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"strconv"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"

	"github.com/modrev-kv/modrev/internal/fault"
)

// An object of Kubernetes' says in a few fields which object it is. They have no
// owners, so that no Apply removes them. In any other object they are plain data.
var identityFields = func() *fieldpath.Set {
	set := fieldpath.NewSet(fieldpath.MakePathOrDie("apiVersion"), fieldpath.MakePathOrDie("kind"), fieldpath.MakePathOrDie("metadata"))
	for _, name := range []string{"name", "namespace", "uid", "resourceVersion", "generation", "creationTimestamp", "selfLink", "clusterName"} {
		set.Insert(fieldpath.MakePathOrDie("metadata", name))
	}
	return set
}()

func metadataOf(doc document) document {
	metadata, _ := doc["metadata"].(document)
	return metadata
}

// apiVersionOf returns "" unless doc is an object of Kubernetes'. A client's typed
// object may lack its kind, and is then known by its owners.
func apiVersionOf(doc document) string {
	version, _ := doc["apiVersion"].(string)
	if kind, _ := doc["kind"].(string); version != "" && kind != "" {
		return version
	}
	entries, _ := metadataOf(doc)[managedFieldsName].([]any)
	for _, entry := range entries {
		members, _ := entry.(document)
		if version, _ := members["apiVersion"].(string); version != "" {
			return version
		}
	}
	return ""
}

// checkIdentity refuses a change that would make the object claim to be another.
func checkIdentity(old Stored, before, after document) error {
	was, is := metadataOf(before), metadataOf(after)
	for name, right := range map[string]string{"name": old.Name, "namespace": old.Namespace} {
		stored, _ := was[name].(string)
		if given, _ := is[name].(string); given != right && given != stored {
			return fault.Invalid("metadata.%s would not be %q", name, right)
		}
	}
	if !isZero(was["uid"]) && !equal(was["uid"], is["uid"]) {
		return fault.Invalid("metadata.uid cannot be changed")
	}
	version, _ := after["apiVersion"].(string)
	if !isZero(before["kind"]) && !equal(before["kind"], after["kind"]) || !isZero(before["apiVersion"]) && version == "" {
		return fault.Invalid("kind cannot be changed, nor apiVersion removed")
	}
	return nil
}

// dropEmptyIdentity removes from a configuration what a Go type writes for identity
// fields that are not set, such as "creationTimestamp": null. It would erase them.
func dropEmptyIdentity(wanted document) {
	for path := range identityFields.All() {
		parent, name := wanted, *path[len(path)-1].FieldName
		if len(path) > 1 {
			parent = metadataOf(wanted)
		}
		if _, isObject := parent[name].(document); !isObject && isZero(parent[name]) {
			delete(parent, name)
		}
	}
}

const resourceVersionName = "resourceVersion"

// takeResourceVersion removes metadata.resourceVersion from doc. If it was set,
// the object must be at that revision.
func takeResourceVersion(doc document, old Stored) error {
	version := metadataOf(doc)[resourceVersionName]
	delete(metadataOf(doc), resourceVersionName)
	if isZero(version) {
		return nil
	}
	text, _ := version.(string)
	revision, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return fault.Invalid("metadata.resourceVersion is not a revision in quotes")
	}
	return old.Require(revision)
}

// withResourceVersion returns what p makes of target. If p names the resourceVersion,
// it finds the object's revision there, as a client of Kubernetes would expect.
func withResourceVersion(ctx context.Context, target document, old Stored, p Patch) (document, error) {
	if apiVersionOf(target) == "" {
		return p.change(ctx, target)
	}
	stored, had := metadataOf(target)[resourceVersionName]
	named := p.names(resourceVersionName) && metadataOf(target) != nil
	if named {
		metadataOf(target)[resourceVersionName] = strconv.FormatInt(old.Revision, 10)
	}
	patched, err := p.change(ctx, target)
	if err != nil || !named && equal(stored, metadataOf(patched)[resourceVersionName]) {
		return patched, err
	}
	err = takeResourceVersion(patched, old)
	if had && metadataOf(patched) != nil {
		metadataOf(patched)[resourceVersionName] = stored
	}
	return patched, err
}

// identity is what an Update may not change in an object of Kubernetes'.
type identity struct {
	APIVersion, Kind string
	Metadata         struct{ Name, Namespace, UID, ResourceVersion string }
}

// identityOf reads as much of it as data has. It stops once it has all, which in an
// object of Kubernetes' comes first.
func identityOf(data []byte) (id identity) {
	if !bytes.Contains(data, []byte(`"apiVersion"`)) {
		return id
	}
	wanted := map[json.Token]any{"apiVersion": &id.APIVersion, "kind": &id.Kind, "metadata": &id.Metadata}
	decoder := json.NewDecoder(bytes.NewReader(data))
	for _, err := decoder.Token(); err == nil && len(wanted) > 0; {
		var name json.Token
		if name, err = decoder.Token(); err == nil {
			_ = decoder.Decode(cmp.Or[any](wanted[name], new(json.RawMessage))) // a field of another type stays empty
			delete(wanted, name)
		}
	}
	return id
}

// keepIdentity gives next the identity fields that it leaves empty, as a value does
// that was built afresh. It also undoes any change to the resourceVersion, for which
// an Update has Object.Revision.
func keepIdentity(seen, next document) {
	keep := func(from, to document, names ...string) {
		for _, name := range names {
			if was, had := from[name]; had && to != nil && isZero(to[name]) {
				to[name] = was
			}
		}
	}
	if next["metadata"] == nil && metadataOf(seen) != nil {
		next["metadata"] = document{}
	}
	delete(metadataOf(next), resourceVersionName)
	keep(seen, next, "apiVersion", "kind")
	keep(metadataOf(seen), metadataOf(next), "name", "namespace", "uid", resourceVersionName)
	if _, had := seen["metadata"]; !had && metadataOf(next) != nil && len(metadataOf(next)) == 0 {
		delete(next, "metadata")
	}
}

// Create returns what to store for a new object.
func (t *Type[T]) Create(value T) ([]byte, error) {
	data, err := t.Encode(value)
	if err != nil || t.rawJSON() || identityOf(data).Metadata.ResourceVersion == "" {
		return data, err
	}
	if doc, _ := parseDocument("object", data); apiVersionOf(doc) != "" {
		delete(metadataOf(doc), resourceVersionName)
		return format(doc)
	}
	return data, nil
}
