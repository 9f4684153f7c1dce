package txn

import (
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/retry"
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
	kv       pb.KVClient
	metrics  *telemetry.Metrics
	receipts *receipts // nil when off
	// Deletes queue apart from puts, so that a full database does not fail them.
	puts, deletes *sharer
}

// NewCommitter returns a Committer on conn, which must never resend a call.
// clientv3's ActiveConnection does, and will not do.
func NewCommitter(conn grpc.ClientConnInterface, cfg Config) *Committer {
	c := &Committer{kv: pb.NewKVClient(conn), metrics: telemetry.New(cfg.MeterProvider)}
	c.puts, c.deletes = newSharer(c.kv, c.metrics), newSharer(c.kv, c.metrics)
	if cfg.ReceiptPrefix != "" {
		c.receipts = newReceipts(conn, cfg.ReceiptPrefix)
	}
	return c
}

// Close removes the Committer's receipts, if it keeps any. It leaves the
// connection open.
func (c *Committer) Close() {
	if c.receipts != nil {
		c.receipts.close()
	}
}

// Commit applies r at a revision of its own.
func (c *Committer) Commit(ctx context.Context, r Request) (Result, error) {
	return c.commit(ctx, r, false)
}

// CommitShared is Commit, but concurrent calls may travel in one transaction
// and then share its revision.
func (c *Committer) CommitShared(ctx context.Context, r Request) (Result, error) {
	return c.commit(ctx, r, batch.Shareable(ctx))
}

func (c *Committer) commit(ctx context.Context, r Request, share bool) (result Result, err error) {
	if err := r.check(); err != nil {
		return Result{}, err
	}
	w := write{Committer: c, request: r, share: share, backoff: retry.Start()}
	if c.receipts != nil {
		result, err = w.withReceipt(ctx)
	} else {
		result, err = w.withoutReceipt(ctx)
	}
	if errors.Is(err, ErrOutcomeUnknown) {
		c.metrics.Count(ctx, telemetry.UnknownOutcome)
	} else if err == nil && !result.Succeeded {
		c.metrics.Count(ctx, telemetry.Conflict)
	}
	return result, err
}

// write is one call to commit, over all of its attempts.
type write struct {
	*Committer
	request  Request
	share    bool
	backoff  retry.Backoff
	attempts int
}

var errLostAfterResend = errors.New("the comparison was lost, perhaps to the first attempt")

// withoutReceipt resends after a refusal, and after an attempt of unknown
// outcome if the request applies at most once. From then on only success is
// an answer: whatever else happens may be the first attempt's doing.
func (w *write) withoutReceipt(ctx context.Context) (Result, error) {
	var unsettled *fault.Error // the first attempt of unknown outcome
	fail := func(err error) (Result, error) {
		switch {
		case unsettled == nil:
			return Result{}, err
		case errors.Is(err, unsettled):
			return Result{}, fault.Unknown(err)
		default:
			return Result{}, fault.Unknown(fmt.Errorf("%w; then %w", unsettled, err))
		}
	}
	for {
		reply, failure := w.attempt(ctx, nil)
		if failure == nil {
			if unsettled != nil && !reply.Succeeded {
				return fail(errLostAfterResend)
			}
			return decode(w.request, nil, reply)
		}
		if !failure.Refused && unsettled == nil {
			unsettled = failure
		}
		if !failure.Transient || unsettled != nil && !w.request.appliesAtMostOnce() {
			return fail(failure)
		}
		if err := w.backoff.Wait(ctx, failure); err != nil {
			return fail(err)
		}
	}
}

// withReceipt settles each attempt before it makes the next, so that any
// request may be sent again.
func (w *write) withReceipt(ctx context.Context) (Result, error) {
	for {
		result, err := w.settledAttempt(ctx)
		if err == nil || errors.Is(err, ErrOutcomeUnknown) {
			return result, err
		}
		if errors.Is(err, ErrNoSpace) && w.request.onlyDeletes() {
			return w.withoutReceipt(ctx) // the receipt is what needs space
		}
		if !fault.IsTransient(err) {
			return Result{}, err
		}
		if err := w.backoff.Wait(ctx, err); err != nil {
			return Result{}, err
		}
	}
}

func (w *write) settledAttempt(ctx context.Context) (Result, error) {
	s, err := w.receipts.take(ctx)
	if err != nil {
		return Result{}, fmt.Errorf("preparing a receipt: %w", err)
	}
	reply, failure := w.attempt(ctx, s)
	if failure == nil {
		result, err := decode(w.request, s, reply)
		if errors.Is(err, errSlotGone) {
			w.receipts.lose(s)
			return Result{}, fault.Unavailable(err.Error()).Unsent()
		}
		if result.Succeeded {
			s.revision = result.Revision
		}
		w.receipts.release(s)
		return result, err
	}
	if failure.Refused {
		w.receipts.release(s)
		return Result{}, failure
	}
	appliedAt, err := w.receipts.settle(ctx, s)
	switch {
	case err != nil:
		return Result{}, fault.Unknown(fmt.Errorf("%w; settling it: %w", failure, err))
	case appliedAt == 0:
		return Result{}, failure
	default:
		return Result{Succeeded: true, Revision: appliedAt}, nil
	}
}

const (
	// minServerReceiveLimit is the least that etcd's gRPC server accepts.
	minServerReceiveLimit = 512 << 10
	// The reply to a write that succeeded has a header, and a revision for each key.
	maxHeaderBytes, maxBytesPerWrite = 64, 18
)

// attempt sends the request once.
func (w *write) attempt(ctx context.Context, s *slot) (*pb.TxnResponse, *fault.Error) {
	if w.attempts++; w.attempts > 1 {
		w.metrics.Count(ctx, telemetry.Resend)
	}
	var reply *pb.TxnResponse
	var err error
	switch e := encode(w.request, s); {
	case !w.share:
		reply, err = e.send(ctx, w.kv)
	case s == nil && w.request.onlyDeletes():
		reply, err = w.deletes.commit(ctx, e)
	default:
		reply, err = w.puts.commit(ctx, e)
	}
	if err == nil {
		return reply, nil
	}
	failure := fault.Classify(ctx, err)
	largestSuccess := max(minServerReceiveLimit, maxHeaderBytes+maxBytesPerWrite*(len(w.request.Writes)+1))
	if size, _ := failure.OversizedMessage(); size > largestSuccess {
		// Either the request was refused, or the reply carried the values
		// that only a lost comparison reads.
		return nil, failure.Unsent()
	}
	return nil, failure
}
