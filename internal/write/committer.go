// Package write commits transactions, alone or several to a request, and reports which of four
// outcomes each had: it was applied, it lost a comparison, it failed and was certainly not applied,
// or its outcome is unknown.
//
// A write passes through these files:
//
//   - request.go and encode.go check a txn.Request and turn it into an etcd transaction.
//     forward.go takes a transaction that a program has made with etcd's client types.
//   - committer.go makes attempts at the transaction for as long as outcome.go says to.
//   - batcher.go puts an attempt into a batch, if the caller allows that.
//   - receipt.go sends the batch or the lone attempt. If the reply is lost, it uses a receipt (a
//     key from slots.go that is written along with the caller's) to learn whether the attempt was
//     applied.
//   - rebuild.go then reconstructs the lost reply from etcd's history.
package write

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// Committer commits the writes of one Store. It is safe for concurrent use.
type Committer struct {
	kv      pb.KVClient // makes one attempt
	nests   func() bool // see conn.Cluster.Nests
	log     *slog.Logger
	metrics *telemetry.Metrics
	reuse   bool      // as in Config
	slots   *slotPool // nil without receipts
	// Writes that only delete and carry no receipt are batched in deletes, and all others in puts.
	// A full database refuses any transaction that has a put, but must still take deletes.
	puts, deletes *batcher
	// receiptsRefused is when etcd last took a program's write only without its receipt, or nil.
	receiptsRefused atomic.Pointer[time.Time]
}

// Config is what a Committer is made of.
type Config struct {
	Conn          grpc.ClientConnInterface // must never resend a call
	Nests         func() bool              // see conn.Cluster.Nests
	Leases        *leasing.Leases
	ReceiptPrefix string // empty for no receipts
	Reuse         bool   // no interceptor can keep or change a request, so its memory may be used again
	Metrics       *telemetry.Metrics
	Log           *slog.Logger
}

// NewCommitter returns a Committer.
func NewCommitter(cfg Config) *Committer {
	c := &Committer{kv: pb.NewKVClient(cfg.Conn), nests: cfg.Nests, reuse: cfg.Reuse, log: cfg.Log, metrics: cfg.Metrics}
	c.puts, c.deletes = newBatcher(c, cfg.ReceiptPrefix != ""), newBatcher(c, false)
	if cfg.ReceiptPrefix != "" {
		c.slots = newSlotPool(cfg.Conn, cfg.Leases, cfg.ReceiptPrefix)
	}
	return c
}

// KeepsReceipts reports whether the Committer was given a prefix for receipts.
func (c *Committer) KeepsReceipts() bool { return c.slots != nil }

// Close removes the Committer's receipts, if it keeps any. It leaves the
// connection open.
func (c *Committer) Close() {
	if c.slots != nil {
		c.slots.close()
	}
}

// Options say how a write travels. With the zero value it has a revision of its own.
type Options struct {
	// Share lets concurrent writes travel in one transaction, and share its revision.
	Share bool
	// Group, if not nil, maps a key to the name of its group. Two writes to keys of the same group
	// never share a transaction, and so never share a revision.
	Group func(key string) string
	// NoReceipt sends the write without a receipt, and leaves it out of the metrics for conflicts and
	// unknown outcomes. It is mainly for the library's own keys.
	NoReceipt bool
	// AwaitReply makes an attempt wait longer on a member that has stopped answering, where giving up
	// would leave its outcome unknown. See conn.AwaitReply. A write with a receipt ignores it.
	AwaitReply bool
	// CallOptions are those of the request that carries the write. It must not share.
	CallOptions []grpc.CallOption
	// Veto, if not nil, can end the write between two attempts, while it is certainly not
	// applied. Cancelling would also end an attempt in flight, and leave its outcome unknown.
	Veto func() error

	// verdictOnly says that, of a success, the caller needs only the revision. The responses to the
	// operations then need not be rebuilt if the reply is lost.
	verdictOnly bool
	// borrowed says that the transaction is a program's own, which must not be changed, nor read
	// once the call has returned.
	borrowed bool
}

// Do commits body. It returns etcd's reply or, if that was lost, an equal one that it has rebuilt.
//
// The caller must not change body after an error, because a batch may still be reading it. The
// bytes of the put values are free for reuse, though: a write that has to queue points body at
// copies of them. Those copies are recycled when Do returns without an error, so body must not be
// sent again after that.
func (c *Committer) Do(ctx context.Context, body *pb.TxnRequest, opts Options) (*pb.TxnResponse, error) {
	w := &write{Options: opts, body: body}
	s := state{body: body, receipt: c.slots != nil && !opts.NoReceipt}
	w.AwaitReply = w.AwaitReply && !s.receipt // reading the receipt is quicker than waiting
	if w.Share {
		w.child = newChild(body, w.Options)
	}
	reply, err := c.run(ctx, w, s)
	if w.child != nil && err == nil && c.reuse { // after an error, a batch may still be reading it
		w.child.recycle()
	}
	return reply, err
}

// write is one call to Do.
type write struct {
	Options
	body  *pb.TxnRequest
	child *child // nil unless it may share
}

// run makes attempts at w until decide says to stop, w is vetoed or the time is up. It then counts
// the outcome in the metrics.
func (c *Committer) run(ctx context.Context, w *write, s state) (reply *pb.TxnResponse, err error) {
	sent, again := false, false
	err = conn.Bounded.Retry(ctx, func() (bool, error) {
		if w.Veto != nil && !s.attempts.MaybeApplied() {
			if err, again = w.Veto(), false; err != nil {
				return false, err
			}
		}
		reply, err = c.attempt(ctx, w, s)
		if !fault.WasHeld(err) {
			if sent {
				c.metrics.Count(ctx, telemetry.Resend)
			}
			sent = true
		}
		s, again, err = decide(s, reply, err)
		return again, err
	})
	if again {
		err = s.attempts.Qualify(err)
	}
	switch {
	case w.NoReceipt:
	case errors.Is(err, fault.ErrOutcomeUnknown):
		c.metrics.Count(ctx, telemetry.UnknownOutcome)
	case err == nil && !reply.Succeeded:
		c.metrics.Count(ctx, telemetry.Conflict)
	}
	return reply, err
}

// attempt sends the write once, in a batch or alone, and with a receipt if s says so. If only the
// receipt shows that it was applied, attempt rebuilds the reply.
func (c *Committer) attempt(ctx context.Context, w *write, s state) (*pb.TxnResponse, error) {
	var a answer
	var err error
	switch share := w.Share && c.nests(); {
	case share && !s.receipt && onlyDeletes(w.body):
		a, err = c.deletes.commit(ctx, w.child)
	case share && s.receipt == c.puts.receipts:
		a, err = c.puts.commit(ctx, w.child)
	default:
		a, err = c.send(ctx, w.body, s.receipt, append(awaitOption(w.AwaitReply, w.body), w.CallOptions...)...)
	}
	if err != nil || a.reply != nil {
		return a.reply, err
	}
	if a.succeeded && w.verdictOnly {
		return &pb.TxnResponse{Header: a.header, Succeeded: true}, nil
	}
	return rebuild(ctx, c.kv, w.body, a)
}

// awaitOption returns the call option, if any, for a request that carries bodies.
func awaitOption(awaitReply bool, bodies ...*pb.TxnRequest) []grpc.CallOption {
	if !awaitReply {
		return nil
	}
	return []grpc.CallOption{conn.AwaitReply{Retryable: !slices.ContainsFunc(bodies, func(t *pb.TxnRequest) bool { return !conn.AppliesAtMostOnce(t) })}}
}
