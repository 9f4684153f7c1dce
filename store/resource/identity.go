package resource

import (
	"strconv"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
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
func checkIdentity(ref Ref, before, after document) error {
	was, is := metadataOf(before), metadataOf(after)
	for name, right := range map[string]string{"name": ref.Name, "namespace": ref.Namespace} {
		old, _ := was[name].(string)
		if given, _ := is[name].(string); given != right && given != old {
			return invalid("metadata.%s would not be %q", name, right)
		}
	}
	if !isZero(was["uid"]) && !equal(was["uid"], is["uid"]) {
		return invalid("metadata.uid cannot be changed")
	}
	return nil
}

const resourceVersionName = "resourceVersion"

// takeResourceVersion removes metadata.resourceVersion from doc. If it was set,
// the object must be at that revision.
func (c *Collection[T]) takeResourceVersion(doc document, old *record) error {
	version := metadataOf(doc)[resourceVersionName]
	delete(metadataOf(doc), resourceVersionName)
	if isZero(version) {
		return nil
	}
	text, _ := version.(string)
	revision, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return invalid("metadata.resourceVersion is not a revision in quotes")
	}
	return c.requireData(old, revision)
}

// withResourceVersion returns what change makes of a copy of stored. That has its
// revision for a resourceVersion, as a client of Kubernetes would expect.
func (c *Collection[T]) withResourceVersion(stored document, old *record, change func(document) (document, error)) (document, error) {
	target := cloneDocument(stored)
	if apiVersionOf(stored) == "" {
		return change(target)
	}
	if metadata := metadataOf(target); metadata != nil {
		metadata[resourceVersionName] = strconv.FormatInt(old.kv.ModRevision, 10)
	}
	patched, err := change(target)
	if err == nil {
		err = c.takeResourceVersion(patched, old)
	}
	if version, had := metadataOf(stored)[resourceVersionName]; had && metadataOf(patched) != nil {
		metadataOf(patched)[resourceVersionName] = version
	}
	return patched, err
}
