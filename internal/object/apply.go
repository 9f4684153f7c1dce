package object

import (
	"cmp"
	"context"
	"unicode/utf8"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Configuration is all that a manager wants of an object.
type Configuration struct {
	wanted  document
	manager string
	force   bool
}

// ParseConfiguration reads one. With force, it takes fields from other managers.
func ParseConfiguration(configuration []byte, manager string, force bool) (Configuration, error) {
	wanted, err := parseInputDocument("configuration", configuration)
	switch {
	case err != nil:
	case manager == "" || !utf8.ValidString(manager):
		err = fault.Invalid("Apply needs a manager, in UTF-8")
	case !isZero(takeManagedFields(wanted)):
		err = fault.Invalid("a configuration must not set metadata.managedFields")
	}
	return Configuration{wanted, manager, force}, err
}

// Apply returns what c makes of old, or Conflicts.
func (t *Type[T]) Apply(ctx context.Context, old Stored, c Configuration) ([]byte, error) {
	data, wanted := old.Data, cloneDocument(c.wanted)
	if old.Revision == 0 {
		data = []byte("{}")
	}
	u, err := t.parseStored(data)
	if err != nil {
		return nil, err
	}
	apiVersion := cmp.Or(apiVersionOf(wanted), u.apiVersion)
	before, err := newManaged(u.stored, u.storedOwners, apiVersion)
	if err != nil {
		return nil, fault.Invalid("the stored object has damaged managedFields: %w", err)
	}
	if err := t.shape.respell(wanted, u.stored); err != nil {
		return nil, err
	}
	if apiVersion != "" {
		if err := takeResourceVersion(wanted, old); err != nil {
			return nil, err
		}
		dropEmptyIdentity(wanted)
	}
	// A quantity of 1000m must not conflict with the 1 that is stored for it.
	if written, err := t.asTypeWrites(before.doc, wanted); err == nil { // or else the type needs the whole object
		wanted = written
	}
	after, err := before.apply(ctx, t.schema, wanted, c.manager, c.force)
	if err == nil {
		after.doc, err = t.finish(ctx, old, before.doc, after.doc, apiVersion)
	}
	if err != nil || after.equal(before) {
		return data, err
	}
	return after.format()
}
