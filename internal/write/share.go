package write

import (
	"context"
	"errors"
	"hash/maphash"
	"math"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

const (
	// maxSharedBytes bounds a batch. It is below minServerReceiveLimit, so a batch that is too
	// large gets etcd's own error, which is a certain refusal, and not gRPC's ambiguous one.
	maxSharedBytes = 448 << 10
	// sharedWriteCost is about what etcd spends on one write of a batch.
	sharedWriteCost = 40 * time.Microsecond
)

// sharer sends queued transactions nested in one parent transaction, and calls them its children.
// Each child keeps its own comparisons, so each caller gets its own verdict. One flat transaction
// would be cheaper to encode, but a single lost comparison would fail everyone in it.
//
// With receipts, the batch has one receipt for all its children.
type sharer struct {
	*Committer
	receipts   bool
	queue      batch.Queues[*write, answer]
	ops, bytes batch.Limit // etcd's limits on a transaction, as its refusals have shown them
	recent     recentGroups
}

func newSharer(c *Committer, receipts bool) *sharer {
	s := &sharer{Committer: c, receipts: receipts}
	s.queue.Plan, s.queue.Send, s.queue.SendAlone, s.queue.CallCost = s.plan, s.sendBatch, s.sendAlone, sharedWriteCost
	s.queue.Queued, s.queue.Touches = (*write).ownValues, (*write).touches
	return s
}

// commit makes one attempt at w, in a batch or alone.
func (s *sharer) commit(ctx context.Context, w *write) (answer, error) {
	// A write goes alone if its keys cannot be checked against the others', or if it would fill
	// much of a batch. Sharing saves next to nothing on a large write, and would delay the small
	// ones.
	if !w.measure() || w.bytes >= min(conn.LargeBytes, s.bytes.Get(maxSharedBytes)/2) || s.sizeOf(nil).plus(w).ops() >= s.ops.Get(batch.DefaultOps) {
		return s.sendAlone(ctx, w)
	}
	if s.recent.allSame(w.groups) {
		return s.sendAlone(ctx, w) // there is nobody to share with
	}
	return s.queue.Do(ctx, w)
}

func (s *sharer) sendAlone(ctx context.Context, w *write) (answer, error) {
	return s.send(ctx, w.body, s.receipts, patience(w)...)
}

// measure sets w.bytes, and reports whether w is simple enough for a batch: it has no key ranges,
// no nested transactions and no reads of a past revision.
func (w *write) measure() (plain bool) {
	const overhead = 32 // the tags, lengths and numbers around a key
	w.bytes, plain = 0, true
	for _, c := range w.body.Compare {
		w.bytes, plain = w.bytes+len(c.Key)+len(c.GetValue())+overhead, plain && len(c.RangeEnd) == 0
	}
	return rpc.EachOp(w.body, func(op *pb.RequestOp) bool {
		read := op.GetRequestRange()
		w.bytes += len(read.GetKey()) + len(rpc.WrittenKey(op)) + len(op.GetRequestPut().GetValue()) + overhead
		return op.GetRequestTxn() == nil && len(read.GetRangeEnd())+len(op.GetRequestDeleteRange().GetRangeEnd()) == 0 && read.GetRevision() == 0
	}) && plain
}

var valueBuffers = sync.Pool{New: func() any { return new([]byte) }}

// ownValues points w's puts at copies of their values. A caller whose context ends may reuse its
// buffers at once, while the batch that has its write is still being sent. Of a borrowed
// transaction that is true of the keys and comparisons too, so it is copied whole.
func (w *write) ownValues() {
	if w.copied {
		return
	}
	if w.copied = true; w.borrowed {
		w.body = proto.CloneOf(w.body)
		return
	}
	w.values = valueBuffers.Get().(*[]byte)
	*w.values = slices.Grow((*w.values)[:0], w.bytes)
	rpc.EachOp(w.body, func(op *pb.RequestOp) bool {
		if put := op.GetRequestPut(); put != nil {
			start := len(*w.values)
			*w.values = append(*w.values, put.Value...)
			put.Value = (*w.values)[start:]
		}
		return true
	})
}

// eachKey calls visit with each key that w compares, reads or writes. It stops and returns false if
// visit returns false.
func (w *write) eachKey(visit func(key []byte, writes bool) bool) bool {
	return !slices.ContainsFunc(w.body.Compare, func(c *pb.Compare) bool { return !visit(c.Key, false) }) &&
		rpc.EachOp(w.body, func(op *pb.RequestOp) bool {
			if key := rpc.WrittenKey(op); key != nil {
				return visit(key, true)
			}
			return visit(op.GetRequestRange().GetKey(), false)
		})
}

// touches names the keys and leases that w uses, for batch.Queues.Touches.
func (w *write) touches() (names []string) {
	w.eachKey(func(key []byte, _ bool) bool {
		names = append(names, string(key))
		return true
	})
	rpc.EachOp(w.body, func(op *pb.RequestOp) bool {
		if id := op.GetRequestPut().GetLease(); id != 0 {
			names = append(names, batch.LeaseName(id))
		}
		return true
	})
	return names
}

// plan returns the function that fills one batch, for batch.Queues.Plan.
func (s *sharer) plan() func(*write) batch.Placement {
	maxOps, maxBytes := s.ops.Get(batch.DefaultOps), s.bytes.Get(maxSharedBytes)
	total := s.sizeOf(nil)
	var groups []string // that are in the batch
	inBatch := func(group string) bool { return slices.Contains(groups, group) }
	claimed := claims{}
	return func(w *write) batch.Placement {
		grown := total.plus(w)
		if grown.ops() > maxOps || grown.bytes > maxBytes || slices.ContainsFunc(w.groups, inBatch) {
			return batch.NextBatch
		}
		if !claimed.admit(w) {
			return batch.Alone // waiting would let a hot key through one write at a time
		}
		total, groups = grown, append(groups, w.groups...)
		return batch.InBatch
	}
}

// sendBatch sends children in one transaction, and splits its answer among them. If etcd refuses
// the whole, each caller is told to send its own write, which shows who was at fault.
func (s *sharer) sendBatch(ctx context.Context, children []*write) ([]answer, error) {
	s.metrics.Batch(ctx, "write", len(children))
	parent := &pb.TxnRequest{Success: make([]*pb.RequestOp, len(children))}
	// A reply that was too large for the client would cost everyone their verdict.
	opts := append(patience(children...), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	for i, w := range children {
		parent.Success[i] = rpc.TxnOp(w.body)
	}
	all, err := s.send(ctx, parent, s.receipts, opts...)
	if err != nil {
		failure := fault.Classify(ctx, err)
		switch {
		case !failure.Refused || failure.Transient:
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
	last   string
	streak int
}

// allSame takes note of a write's groups, and reports whether the last few
// writes all began with the same one.
func (r *recentGroups) allSame(groups []string) bool {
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
func (s *sharer) sizeOf(children []*write) (size batchSize) {
	if s.receipts {
		size.children = 1
	}
	for _, w := range children {
		size = size.plus(w)
	}
	return size
}

func (b batchSize) plus(w *write) batchSize {
	return batchSize{b.children + 1, max(b.widest, len(w.body.Compare), len(w.body.Success), len(w.body.Failure)), b.bytes + w.bytes}
}

// ops returns what the batch counts against --max-txn-ops. etcd allows a nested transaction only as
// many operations as its parent has left over, so the longest list in any child is added.
func (b batchSize) ops() int { return b.children + b.widest }

// claims holds the keys that a batch touches, and whether it writes each. Every comparison sees the
// state before the whole batch, so no child may write a key that another touches. Keys are held by
// their hashes, since a collision does no more than keep two writes apart.
type claims map[uint64]bool

var claimSeed = maphash.MakeSeed()

// admit claims w's keys unless they clash.
func (c claims) admit(w *write) bool {
	return w.eachKey(func(key []byte, writes bool) bool {
		written, touched := c[maphash.Bytes(claimSeed, key)]
		return !written && (!touched || !writes)
	}) && w.eachKey(func(key []byte, writes bool) bool {
		hash := maphash.Bytes(claimSeed, key)
		c[hash] = c[hash] || writes
		return true
	})
}
