package write

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// maxBatchBytes bounds a batch. It is below minServerReceiveLimit, so a batch that is too
	// large gets etcd's own error, which is a certain refusal, and not gRPC's ambiguous one.
	maxBatchBytes = 448 << 10
	// batchedWriteCost is about what etcd spends on one write of a batch.
	batchedWriteCost = 40 * time.Microsecond
)

// batcher sends queued transactions nested in one parent transaction, and calls them its children.
// Each child keeps its own comparisons, so each caller gets its own verdict. One flat transaction
// would be cheaper to encode, but a single lost comparison would fail everyone in it.
//
// With receipts, the batch has one receipt for all its children.
type batcher struct {
	*Committer
	receipts   bool
	queue      batch.Queues[*child, answer]
	ops, bytes batch.Limit // etcd's limits on a transaction, as its refusals have shown them
	recent     recentGroups
}

func newBatcher(c *Committer, receipts bool) *batcher {
	s := &batcher{Committer: c, receipts: receipts}
	s.queue.Plan, s.queue.Send, s.queue.SendAlone, s.queue.CallCost = s.plan, s.sendBatch, s.sendAlone, batchedWriteCost
	s.queue.Queued, s.queue.Touches = (*child).ownValues, (*child).touches
	return s
}

// commit makes one attempt at w, in a batch or alone.
func (s *batcher) commit(ctx context.Context, w *child) (answer, error) {
	// A write goes alone if its keys cannot be checked against the others', or if it would fill
	// much of a batch. Sharing saves next to nothing on a large write, and would delay the small
	// ones.
	if !w.simple || w.bytes >= min(conn.LargeBytes, s.bytes.Get(maxBatchBytes)/2) || s.sizeOf(nil).plus(w).ops() >= s.ops.Get(batch.DefaultOps) {
		return s.sendAlone(ctx, w)
	}
	if s.recent.allSame(w.groups) {
		return s.sendAlone(ctx, w) // there is nobody to share with
	}
	return s.queue.Do(ctx, w)
}

func (s *batcher) sendAlone(ctx context.Context, w *child) (answer, error) {
	return s.send(ctx, w.body, s.receipts, awaitOption(w.awaitReply, w.body)...)
}

// plan returns the function that fills one batch, for batch.Queues.Plan.
func (s *batcher) plan() func(*child) batch.Placement {
	maxOps, maxBytes := s.ops.Get(batch.DefaultOps), s.bytes.Get(maxBatchBytes)
	total := s.sizeOf(nil)
	var all footprint
	return func(w *child) batch.Placement {
		grown := total.plus(w)
		if grown.ops() > maxOps || grown.bytes > maxBytes || intersect(w.groups, all.groups) {
			return batch.NextBatch
		}
		if w.clashes(&all) {
			return batch.Alone // waiting would let a hot key through one write at a time
		}
		total = grown
		all = footprint{append(all.touched, w.touched...), append(all.written, w.written...), append(all.groups, w.groups...)}
		return batch.InBatch
	}
}

// sendBatch sends children in one transaction, and splits its answer among them. If etcd refuses
// the whole, each caller is told to send its own write, which shows who was at fault.
func (s *batcher) sendBatch(ctx context.Context, children []*child) ([]answer, error) {
	s.metrics.Batch(ctx, "write", len(children))
	if w := children[0]; len(children) == 1 { // nesting would only cost etcd time
		a, err := s.sendAlone(ctx, w)
		return []answer{a}, err
	}
	parent := &pb.TxnRequest{Success: make([]*pb.RequestOp, len(children))}
	var awaitReply []*pb.TxnRequest
	for i, w := range children {
		w.op.Request, w.nested.RequestTxn, parent.Success[i] = &w.nested, w.body, &w.op
		if w.awaitReply {
			awaitReply = append(awaitReply, w.body)
		}
	}
	// A reply that was too large for the client would cost everyone their verdict.
	opts := append(awaitOption(len(awaitReply) > 0, awaitReply...), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	all, err := s.send(ctx, parent, s.receipts, opts...)
	if err != nil {
		failure := fault.Classify(ctx, err)
		switch {
		case !failure.NotApplied || failure.Transient:
			return nil, err
		case errors.Is(failure, rpctypes.ErrTooManyOps):
			s.ops.Refused(s.sizeOf(children).ops())
		case errors.Is(failure, fault.ErrTooLarge):
			s.bytes.Refused(s.sizeOf(children).bytes)
		}
		return nil, batch.ErrSendAlone // alone, each learns whether it was at fault
	}
	answers := make([]answer, len(children))
	for i := range answers {
		answers[i] = all.part(i)
	}
	return answers, nil
}

// recentGroups notices when the writes are all of one group. Such writes cannot share a
// transaction, so queueing them would only delay them.
type recentGroups struct {
	mu     sync.Mutex
	last   uint64
	streak int
}

// allSame takes note of a write's groups, and reports whether the last few
// writes all began with the same one.
func (r *recentGroups) allSame(groups []uint64) bool {
	const few = 16
	if len(groups) == 0 {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if groups[0] != r.last {
		r.last, r.streak = groups[0], 0
	}
	r.streak++
	return r.streak > few
}

// batchSize is what a batch counts against etcd's limits.
type batchSize struct{ children, widest, bytes int }

// sizeOf returns the size of a batch of children. A receipt counts as one more child.
func (s *batcher) sizeOf(children []*child) (size batchSize) {
	if s.receipts {
		size.children = 1
	}
	for _, w := range children {
		size = size.plus(w)
	}
	return size
}

func (b batchSize) plus(w *child) batchSize {
	return batchSize{b.children + 1, max(b.widest, len(w.body.Compare), len(w.body.Success), len(w.body.Failure)), b.bytes + w.bytes}
}

// ops returns what the batch counts against --max-txn-ops. etcd allows a nested transaction only as
// many operations as its parent has left over, so the longest list in any child is added.
func (b batchSize) ops() int { return b.children + b.widest }
