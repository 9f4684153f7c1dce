package write

import (
	"hash/maphash"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// child is a write that may be nested in a batch, with all that is needed to place it in one. Its
// caller works that out before queueing, so that little is left to do under the queue's lock.
type child struct {
	footprint
	body  *pb.TxnRequest
	bytes int // at least what body takes on the wire
	// simple says that body has no key ranges, no nested transactions and no reads of a past revision.
	simple               bool
	awaitReply, borrowed bool // as in Options

	copied bool   // it has had to queue, and no longer points to its caller's memory
	values []byte // the copies of its values

	// These two wrap body as an operation of the batch.
	op     pb.RequestOp
	nested pb.RequestOp_RequestTxn
}

var spareChildren = sync.Pool{New: func() any { return &child{} }}

func newChild(body *pb.TxnRequest, opts Options) *child {
	const overhead = 32 // the tags, lengths and numbers around a key
	w := spareChildren.Get().(*child)
	w.body, w.simple, w.awaitReply, w.borrowed = body, true, opts.AwaitReply, opts.borrowed
	for _, c := range body.Compare {
		w.bytes, w.simple = w.bytes+len(c.Key)+len(c.GetValue())+overhead, w.simple && len(c.RangeEnd) == 0
		w.add(c.Key, false)
	}
	w.simple = w.simple && rpc.EachOp(body, func(op *pb.RequestOp) bool {
		read, key := op.GetRequestRange(), rpc.WrittenKey(op)
		if key == nil {
			key = read.GetKey()
		} else if opts.Group != nil {
			w.groups = append(w.groups, maphash.String(seed, opts.Group(string(key))))
		}
		w.add(key, read == nil)
		w.bytes += len(key) + len(op.GetRequestPut().GetValue()) + overhead
		return op.GetRequestTxn() == nil && len(read.GetRangeEnd())+len(op.GetRequestDeleteRange().GetRangeEnd()) == 0 && read.GetRevision() == 0
	})
	return w
}

// recycle returns w to the pool. It may be called only once nothing can read w any more.
func (w *child) recycle() {
	*w = child{footprint: footprint{w.touched[:0], w.written[:0], w.groups[:0]}, values: w.values[:0]}
	spareChildren.Put(w)
}

// ownValues points w's puts at copies of their values. A caller whose context ends may reuse its
// buffers at once, while the batch that has its write is still being sent. Of a borrowed
// transaction that is true of the keys and comparisons too, so it is copied whole.
func (w *child) ownValues() {
	if w.copied {
		return
	}
	if w.copied = true; w.borrowed {
		w.body = proto.CloneOf(w.body)
		return
	}
	w.values = slices.Grow(w.values, w.bytes)
	rpc.EachOp(w.body, func(op *pb.RequestOp) bool {
		if put := op.GetRequestPut(); put != nil {
			start := len(w.values)
			w.values = append(w.values, put.Value...)
			put.Value = w.values[start:]
		}
		return true
	})
}

// touches names the keys and leases that w uses, for batch.Queues.Touches.
func (w *child) touches() (names []string) {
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
