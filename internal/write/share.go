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

// measure sets w's size and footprint, and reports whether w is simple enough for a batch: it has no
// key ranges, no nested transactions and no reads of a past revision.
func (w *write) measure() (plain bool) {
	const overhead = 32 // the tags, lengths and numbers around a key
	w.bytes, w.footprint, plain = 0, footprint{w.hashes[0:0:1], w.hashes[1:1:2], w.hashes[2:2:3]}, true
	for _, c := range w.body.Compare {
		w.bytes, plain = w.bytes+len(c.Key)+len(c.GetValue())+overhead, plain && len(c.RangeEnd) == 0
		w.add(c.Key, false)
	}
	return rpc.EachOp(w.body, func(op *pb.RequestOp) bool {
		read, key := op.GetRequestRange(), rpc.WrittenKey(op)
		if key != nil && w.Group != nil {
			w.groups = append(w.groups, maphash.String(seed, w.Group(string(key))))
		} else if key == nil {
			key = read.GetKey()
		}
		w.add(key, read == nil)
		w.bytes += len(key) + len(op.GetRequestPut().GetValue()) + overhead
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

// touches names the keys and leases that w uses, for batch.Queues.Touches.
func (w *write) touches() (names []string) {
	for _, c := range w.body.Compare {
		names = append(names, string(c.Key))
	}
	rpc.EachOp(w.body, func(op *pb.RequestOp) bool {
		if names = append(names, string(spanOf(op).Key)); op.GetRequestPut().GetLease() != 0 {
			names = append(names, batch.LeaseName(op.GetRequestPut().Lease))
		}
		return true
	})
	return names
}

// plan returns the function that fills one batch, for batch.Queues.Plan.
func (s *sharer) plan() func(*write) batch.Placement {
	maxOps, maxBytes := s.ops.Get(batch.DefaultOps), s.bytes.Get(maxSharedBytes)
	total := s.sizeOf(nil)
	var all footprint
	return func(w *write) batch.Placement {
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

// footprint holds the keys that one write or a whole batch touches, and their groups. They are held
// by their hashes, since a collision does no more than keep two writes apart.
type footprint struct{ touched, written, groups []uint64 }

var seed = maphash.MakeSeed()

// add takes note of a key that is compared, read or written.
func (f *footprint) add(key []byte, written bool) {
	hash := maphash.Bytes(seed, key)
	if !slices.Contains(f.touched, hash) {
		f.touched = append(f.touched, hash)
	}
	if written {
		f.written = append(f.written, hash)
	}
}

// clashes reports whether either of f and other writes a key that the other touches. Two such writes
// cannot be in one batch, since every comparison sees the state before the whole batch.
func (f *footprint) clashes(other *footprint) bool {
	return intersect(f.written, other.touched) || intersect(f.touched, other.written)
}

func intersect(few, many []uint64) bool {
	return slices.ContainsFunc(few, func(hash uint64) bool { return slices.Contains(many, hash) })
}
