// Package write commits transactions, alone or several to a request, and tells the
// truth about their outcome.
//
// A write goes down through four files. This one sends it again as outcome.go says.
// share.go puts an attempt into a batch. receipt.go sends a batch or a lone attempt, and
// finds out what became of one whose reply is lost; rebuild.go then works out that reply.
package write

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// Committer is safe for concurrent use.
type Committer struct {
	kv      pb.KVClient // makes one attempt
	metrics *telemetry.Metrics
	slots   *slotPool // nil without receipts
	// Deletes without a receipt queue apart, so that a full database does not fail them.
	puts, deletes *sharer
}

// NewCommitter returns a Committer on cc, which must never resend a call. It keeps
// receipts under receiptPrefix, unless that is empty.
func NewCommitter(cc grpc.ClientConnInterface, leases *leasing.Leases, receiptPrefix string, metrics *telemetry.Metrics) *Committer {
	c := &Committer{kv: pb.NewKVClient(cc), metrics: metrics}
	c.puts, c.deletes = newSharer(c, receiptPrefix != ""), newSharer(c, false)
	if receiptPrefix != "" {
		c.slots = newSlotPool(cc, leases, receiptPrefix)
	}
	return c
}

// KeepsReceipts reports whether it does.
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
	// Group, if not nil, keeps apart those that write keys of the same group.
	Group func(key string) string
	// Bare is for the library's own keys, which get no receipt and are not counted.
	Bare bool
	// OwnsValues says that the caller will not change the values even after an error.
	OwnsValues bool
	// Patient is conn.Patient.
	Patient bool
	// Veto, if not nil, can end the write between two attempts, while it is certainly not
	// applied. Cancelling would also end an attempt in flight, and leave its outcome unknown.
	Veto func() error

	verdictOnly bool // the responses to a success are not needed
}

// Do commits body, and returns etcd's reply or one that is the same. It may go on reading
// body after it has returned an error, but not the values of its puts. Unless opts.OwnsValues,
// it may replace those, so body cannot be sent again.
func (c *Committer) Do(ctx context.Context, body *pb.TxnRequest, opts Options) (*pb.TxnResponse, error) {
	w := &write{Options: opts, body: body}
	for key := range writtenKeys(body) {
		if opts.Group != nil {
			w.groups = append(w.groups, opts.Group(string(key)))
		}
	}
	s := state{body: body, receipt: c.slots != nil && !opts.Bare}
	w.Patient = w.Patient && !s.receipt // a receipt tells sooner
	reply, err := c.run(ctx, w, s)
	if w.values != nil && err == nil { // or else a batch may still be reading them
		valueBuffers.Put(w.values)
	}
	return reply, err
}

// DoFitting is Do for a transaction that was made without regard to receipts. It goes
// without one if it would touch the receipts, or if it fits etcd's limits only that way.
func (c *Committer) DoFitting(ctx context.Context, body *pb.TxnRequest, opts Options) (*pb.TxnResponse, error) {
	if c.slots == nil {
		return c.Do(ctx, body, opts)
	}
	start, end := rpc.PrefixRange(c.slots.prefix)
	receipts := &pb.RangeRequest{Key: []byte(start), RangeEnd: []byte(end)}
	if rpc.EachOp(body, func(op *pb.RequestOp) bool {
		return op.GetRequestDeleteRange() == nil || !overlap(spanOf(op), receipts)
	}) {
		reply, err := c.Do(ctx, body, opts)
		if !errors.Is(err, fault.ErrTooLarge) || errors.Is(err, fault.ErrOutcomeUnknown) {
			return reply, err
		}
	}
	opts.Bare = true
	return c.Do(ctx, body, opts)
}

// write is one call to Do.
type write struct {
	Options
	body   *pb.TxnRequest
	groups []string // of the keys that it writes
	values *[]byte  // holds the copies of its values, if it has had to queue
	bytes  int      // at least what body takes on the wire; set if it may share
}

// run does the I/O that decide asks for.
func (c *Committer) run(ctx context.Context, w *write, s state) (reply *pb.TxnResponse, err error) {
	attempts, again := 0, false
	err = conn.Bounded.Repeat(ctx, func() (bool, error) {
		if w.Veto != nil && !s.doubt.MayHaveApplied() {
			if err, again = w.Veto(), false; err != nil {
				return false, err
			}
		}
		if attempts++; attempts > 1 {
			c.metrics.Count(ctx, telemetry.Resend)
		}
		reply, err = c.attempt(ctx, w, s)
		s, again, err = decide(s, reply, err)
		return again, err
	})
	if again {
		err = s.doubt.Qualify(err)
	}
	switch {
	case w.Bare:
	case errors.Is(err, fault.ErrOutcomeUnknown):
		c.metrics.Count(ctx, telemetry.UnknownOutcome)
	case err == nil && !reply.Succeeded:
		c.metrics.Count(ctx, telemetry.Conflict)
	}
	return reply, err
}

// attempt sends the write once, with a receipt if the state says so.
func (c *Committer) attempt(ctx context.Context, w *write, s state) (*pb.TxnResponse, error) {
	var a answer
	var err error
	switch {
	case w.Share && !s.receipt && onlyDeletes(w.body):
		a, err = c.deletes.commit(ctx, w)
	case w.Share && s.receipt == c.puts.receipts:
		a, err = c.puts.commit(ctx, w)
	default:
		a, err = c.send(ctx, w.body, s.receipt, w.callOptions()...)
	}
	if err != nil || a.reply != nil {
		return a.reply, err
	}
	if a.succeeded && w.verdictOnly {
		return &pb.TxnResponse{Header: a.header, Succeeded: true}, nil
	}
	return rebuild(ctx, c.kv, w.body, a)
}

var patiently = []grpc.CallOption{conn.Patient{}}

func (w *write) callOptions() []grpc.CallOption {
	if w.Patient {
		return patiently
	}
	return nil
}
