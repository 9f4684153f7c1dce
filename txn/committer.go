package txn

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// Config configures a Committer. The zero value is ready to use.
type Config struct {
	// ReceiptPrefix, if not empty, turns on receipts under that prefix.
	ReceiptPrefix string
	// MeterProvider, if not nil, receives metrics.
	MeterProvider metric.MeterProvider
}

// Committer commits requests. It is safe for concurrent use.
type Committer struct {
	kv      pb.KVClient
	metrics *telemetry.Metrics
	slots   *slotPool // nil without receipts
	// Deletes queue apart from puts, so that a full database does not fail them.
	puts, deletes *sharer
}

// NewCommitter returns a Committer on conn, which must never resend a call.
// clientv3's ActiveConnection does, and will not do.
func NewCommitter(conn grpc.ClientConnInterface, cfg Config) *Committer {
	c := &Committer{kv: pb.NewKVClient(conn), metrics: telemetry.New(cfg.MeterProvider)}
	c.puts, c.deletes = newSharer(c.kv, c.metrics), newSharer(c.kv, c.metrics)
	if cfg.ReceiptPrefix != "" {
		c.slots = newSlotPool(conn, cfg.ReceiptPrefix)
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

// Commit applies r at a revision of its own.
func (c *Committer) Commit(ctx context.Context, r Request) (Result, error) {
	return c.commit(ctx, r, sharing{})
}

// CommitShared is Commit, but concurrent calls may travel in one transaction
// and then share its revision.
func (c *Committer) CommitShared(ctx context.Context, r Request) (Result, error) {
	return c.commit(ctx, r, sharing{on: batch.Shareable(ctx)})
}

// CommitAcross is CommitShared, but two calls that write keys of the same group
// never share a revision. group is called for each key that r writes.
func (c *Committer) CommitAcross(ctx context.Context, r Request, group func(key string) string) (Result, error) {
	if group == nil {
		return Result{}, fault.Invalid("nil group function")
	}
	how := sharing{on: batch.Shareable(ctx), groups: make([]string, len(r.Writes))}
	for i, w := range r.Writes {
		how.groups[i] = group(w.Key)
	}
	return c.commit(ctx, r, how)
}

// sharing says with which others a write may travel.
type sharing struct {
	on     bool
	groups []string // not with those that have one of these too
}

func (c *Committer) commit(ctx context.Context, r Request, how sharing) (Result, error) {
	if err := r.check(); err != nil {
		return Result{}, err
	}
	w := write{
		Committer: c, request: r, sharing: how,
		state: state{atMostOnce: r.appliesAtMostOnce(), onlyDeletes: r.onlyDeletes(), receipt: c.slots != nil},
	}
	result, err := w.run(ctx)
	c.count(ctx, result, err)
	return result, err
}

func (c *Committer) count(ctx context.Context, result Result, err error) {
	if errors.Is(err, ErrOutcomeUnknown) {
		c.metrics.Count(ctx, telemetry.UnknownOutcome)
	} else if err == nil && !result.Succeeded {
		c.metrics.Count(ctx, telemetry.Conflict)
	}
}
