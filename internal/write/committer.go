// Package write commits requests, alone or several to a transaction, and tells the
// truth about their outcome.
package write

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/txn"
)

// Committer commits requests. It is safe for concurrent use.
type Committer struct {
	kv      pb.KVClient
	metrics *telemetry.Metrics
	slots   *slotPool // nil without receipts
	// Deletes queue apart from puts, so that a full database does not fail them.
	puts, deletes *sharer
}

// NewCommitter returns a Committer on cc, which must never resend a call. It keeps
// receipts under receiptPrefix, unless that is empty.
func NewCommitter(cc grpc.ClientConnInterface, leases *leasing.Leases, receiptPrefix string, metrics *telemetry.Metrics) *Committer {
	c := &Committer{kv: pb.NewKVClient(cc), metrics: metrics}
	c.puts, c.deletes = newSharer(c.kv, c.metrics), newSharer(c.kv, c.metrics)
	if receiptPrefix != "" {
		c.slots = newSlotPool(cc, leases, receiptPrefix)
	}
	return c
}

// Close removes the Committer's receipts, if it keeps any. It leaves the
// connection open.
func (c *Committer) Close() {
	if c.slots != nil {
		c.slots.close()
	}
}

// Options say how a request travels. With the zero value it has a revision of its own.
type Options struct {
	// Share lets concurrent requests travel in one transaction, and share its revision.
	Share bool
	// Group, if not nil, keeps apart the requests that write keys of the same group.
	Group func(key string) string
	// Veto, if not nil, can end the write between two attempts, while it is certainly not
	// applied. Cancelling would also end an attempt in flight, and leave its outcome unknown.
	Veto func() error
}

// Commit applies r.
func (c *Committer) Commit(ctx context.Context, r txn.Request, opts Options) (txn.Result, error) {
	result, err := c.commit(ctx, r, opts, c.slots != nil)
	c.count(ctx, result, err)
	return result, err
}

// CommitBare is Commit for the library's own keys: alone, without a receipt, and uncounted.
func (c *Committer) CommitBare(ctx context.Context, r txn.Request) (txn.Result, error) {
	return c.commit(ctx, r, Options{}, false)
}

func (c *Committer) commit(ctx context.Context, r txn.Request, opts Options, receipt bool) (txn.Result, error) {
	if err := check(r); err != nil {
		return txn.Result{}, err
	}
	w := write{Committer: c, Options: opts, request: r, state: state{atMostOnce: appliesAtMostOnce(r), onlyDeletes: onlyDeletes(r), receipt: receipt}}
	for i := 0; opts.Group != nil && i < len(r.Writes); i++ {
		w.groups = append(w.groups, opts.Group(r.Writes[i].Key))
	}
	return w.run(ctx)
}

func (c *Committer) count(ctx context.Context, result txn.Result, err error) {
	if errors.Is(err, fault.ErrOutcomeUnknown) {
		c.metrics.Count(ctx, telemetry.UnknownOutcome)
	} else if err == nil && !result.Succeeded {
		c.metrics.Count(ctx, telemetry.Conflict)
	}
}
