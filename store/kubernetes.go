package store

import (
	"context"

	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/internal/client"
	"github.com/modrev-kv/modrev/internal/write"
)

// Kubernetes returns a new client of etcd's own type, all of whose traffic goes
// through the Store. Closing it leaves the Store open.
//
// Its Kubernetes field behaves as etcd's does, call for call, and so differs
// from the Store: responses carry the header's revision, writes share a revision
// only across groups, and Continue is a key. Errors are etcd's own values, and
// tell an unknown outcome only under [MarkUnknownOutcomes]. After an attempt of
// unknown outcome a write returns success or an error, never a lost comparison.
//
// Call through that field. The methods of the same names on the client itself
// are etcd's: they get the Store's failover, but not its speed or its receipts.
func (s *Store) Kubernetes() (*kubernetes.Client, error) {
	// Its writes share a revision only across groups, which no watcher of one group can tell.
	sharing := write.Options{Share: s.settings.group != nil, Group: s.settings.group}
	c, err := client.NewClient(s.ctx, &client.Backend{Parts: s.parts, Config: s.cfg, Sharing: sharing})
	return c, annotateCall("kubernetes", err)
}

// MarkUnknownOutcomes returns a context for the writes of a client from
// [Store.Kubernetes]. Under it, the error of a write that may have been applied
// is ErrOutcomeUnknown and wraps etcd's, so compare it with errors.Is.
func MarkUnknownOutcomes(ctx context.Context) context.Context {
	return client.MarkUnknownOutcomes(ctx)
}
