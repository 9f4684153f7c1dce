package resource

import (
	"cmp"
	"context"
	"time"
	"unicode/utf8"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/txn"
)

// ApplyOptions are the options of Apply. Those that WriteOptions has too mean
// the same.
type ApplyOptions struct {
	Manager string // required
	Force   bool   // takes fields from other managers
	Guards  []txn.Guard
	TTL     time.Duration
	LeaseID clientv3.LeaseID
	DryRun  bool
}

// Apply makes configuration, a JSON object, the whole of what opts.Manager wants
// of an object, as Kubernetes' server-side apply does. Objects merge field by
// field, and lists as Config.Schema says.
//
// It creates an absent object, and removes the fields that the manager has
// dropped and nobody else owns. It fails with an *ApplyConflictError rather
// than change another manager's field. If it changes nothing and has no TTL,
// it writes nothing. Owners are stored in the object's metadata.managedFields.
// The limits are those of MergePatch.
func (c *Collection[T]) Apply(ctx context.Context, ref Ref, configuration []byte, opts ApplyOptions) (Object[T], error) {
	ref, _, _ = c.locate(ref) // write reports a bad one
	wanted, err := parseInputDocument("configuration", configuration)
	switch {
	case err != nil:
	case opts.Manager == "" || !utf8.ValidString(opts.Manager):
		err = invalid("Apply needs a manager, in UTF-8")
	case !isZero(takeManagedFields(wanted)):
		err = invalid("a configuration must not set metadata.managedFields")
	}
	if err != nil {
		return Object[T]{}, c.annotate("apply", ref, err)
	}
	writeOpts := WriteOptions{Guards: opts.Guards, TTL: opts.TTL, LeaseID: opts.LeaseID, DryRun: opts.DryRun}
	return c.write(c.direct(ctx), "apply", ref, writeOpts, func(old *record) ([]byte, error) {
		return c.apply(ctx, ref, old, cloneDocument(wanted), opts)
	})
}

func (c *Collection[T]) apply(ctx context.Context, ref Ref, old *record, wanted document, opts ApplyOptions) ([]byte, error) {
	data := []byte("{}")
	if old != nil {
		if data = old.data; old.err != nil {
			return nil, old.err
		}
	}
	u, err := c.parseStored(data)
	if err != nil {
		return nil, err
	}
	apiVersion := cmp.Or(apiVersionOf(wanted), u.apiVersion)
	before, err := newManaged(u.stored, u.storedOwners, apiVersion)
	if err != nil {
		return nil, invalid("the stored object has damaged managedFields: %w", err)
	}
	if err := c.shape.respell(wanted, u.stored); err != nil {
		return nil, err
	}
	if apiVersion != "" {
		if err := c.takeResourceVersion(wanted, old); err != nil {
			return nil, err
		}
		dropEmptyIdentity(wanted)
	}
	// A quantity of 1000m must not conflict with the 1 that is stored for it.
	if written, err := c.asTypeWrites(before.doc, wanted); err == nil { // or else the type needs the whole object
		wanted = written
	}
	after, err := before.apply(ctx, c.schema, wanted, opts.Manager, opts.Force)
	if err == nil {
		after.doc, err = c.finish(ctx, ref, before.doc, after.doc, apiVersion)
	}
	if err != nil || after.equal(before) {
		return data, err
	}
	return after.format()
}
