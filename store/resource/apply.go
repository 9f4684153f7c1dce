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

// Apply makes configuration, a JSON object, the whole of what opts.Manager
// wants of an object, as Kubernetes' server-side apply does without a schema:
// objects merge field by field, and a list is one field.
//
// It creates an absent object, and removes the fields that the manager has
// dropped and nobody else owns. It fails with an *ApplyConflictError rather
// than change another manager's field. If it changes nothing and has no TTL,
// it writes nothing. Owners are stored in the object's metadata.managedFields.
// The limits are those of MergePatch.
func (c *Collection[T]) Apply(ctx context.Context, ref Ref, configuration []byte, opts ApplyOptions) (Object[T], error) {
	refusal := checkInput("configuration", configuration)
	if opts.Manager == "" || !utf8.ValidString(opts.Manager) {
		refusal = cmp.Or(refusal, invalid("Apply needs a manager, in UTF-8"))
	}
	writeOpts := WriteOptions{Guards: opts.Guards, TTL: opts.TTL, LeaseID: opts.LeaseID, DryRun: opts.DryRun}
	return c.write(c.direct(ctx), "apply", ref, writeOpts, func(old *record) ([]byte, error) {
		if refusal != nil {
			return nil, refusal
		}
		if old == nil {
			old = &record{data: []byte("{}")}
		}
		if old.err != nil {
			return nil, old.err
		}
		return apply(old.data, configuration, opts.Manager, opts.Force)
	})
}
