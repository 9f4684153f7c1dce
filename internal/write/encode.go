package write

import (
	"fmt"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/txn"
)

// encoding is a transaction in reusable memory. Made afresh, it would be an
// eighth of all that a write allocates, and over half for a shared one.
type encoding struct {
	pb.TxnRequest
	parts []*part
	used  int // of parts
}

// part holds the messages for one key: its comparison, its put or delete, and its read in the
// failure branch.
type part struct {
	key []byte

	compare     pb.Compare
	revision    pb.Compare_ModRevision
	write, read pb.RequestOp
	put         pb.RequestOp_RequestPut
	remove      pb.RequestOp_RequestDeleteRange
	get         pb.RequestOp_RequestRange
}

// maxPooledBytes keeps a rare large write from staying in memory.
const maxPooledBytes = 16 << 10

var encodings = sync.Pool{New: func() any { return &encoding{} }}

// encode returns the transaction for r, which borrows r's values. The failure branch reads
// the guards and then the current values, for decode to tell which comparison was lost.
func encode(r txn.Request) *encoding {
	e := encodings.Get().(*encoding)
	for _, g := range r.Guards {
		e.readOnFailure(e.compare(g.Key, g.ModRevision), true)
	}
	for _, w := range r.Writes {
		p := e.compare(w.Key, w.ExpectedRevision)
		if w.Delete {
			e.remove(p)
		} else {
			e.put(p, w.Value, int64(w.LeaseID))
		}
		if r.GetOnFailure {
			e.readOnFailure(p, false)
		}
	}
	return e
}

// compare adds a comparison of key's mod revision, and returns the key's part. With
// txn.AnyRevision, the key only has to exist.
func (e *encoding) compare(key string, revision int64) *part {
	if e.used == len(e.parts) {
		p := &part{}
		p.compare.Target, p.compare.TargetUnion, p.read.Request = pb.Compare_MOD, &p.revision, &p.get
		p.put.RequestPut, p.remove.RequestDeleteRange, p.get.RequestRange = &pb.PutRequest{}, &pb.DeleteRangeRequest{}, &pb.RangeRequest{}
		e.parts = append(e.parts, p)
	}
	p := e.parts[e.used]
	e.used++
	p.key = append(p.key[:0], key...)
	p.compare.Key, p.compare.Result, p.revision.ModRevision = p.key, pb.Compare_EQUAL, revision
	if revision == txn.AnyRevision {
		p.compare.Result, p.revision.ModRevision = pb.Compare_GREATER, 0
	}
	e.Compare = append(e.Compare, &p.compare)
	return p
}

func (e *encoding) put(p *part, value []byte, lease int64) {
	*p.put.RequestPut = pb.PutRequest{Key: p.key, Value: value, Lease: lease}
	p.write.Request, e.Success = &p.put, append(e.Success, &p.write)
}

func (e *encoding) remove(p *part) {
	p.remove.RequestDeleteRange.Key = p.key
	p.write.Request, e.Success = &p.remove, append(e.Success, &p.write)
}

func (e *encoding) readOnFailure(p *part, keysOnly bool) {
	p.get.RequestRange.Key, p.get.RequestRange.KeysOnly = p.key, keysOnly
	e.Failure = append(e.Failure, &p.read)
}

// recycle returns e to the pool. It may be called only once nothing can read e any more.
func (e *encoding) recycle() {
	held := 0
	for _, p := range e.parts {
		p.put.RequestPut.Value = nil
		held += cap(p.key)
	}
	clear(e.Compare) // some may be the caller's
	clear(e.Success)
	e.used, e.Compare, e.Success, e.Failure = 0, e.Compare[:0], e.Success[:0], e.Failure[:0]
	if held <= maxPooledBytes {
		encodings.Put(e)
	}
}

// decode reads the reply to encode(r). After an error, r was not applied.
func decode(r txn.Request, reply *pb.TxnResponse) (txn.Result, error) {
	result := txn.Result{Succeeded: reply.Succeeded, Revision: reply.GetHeader().GetRevision()}
	if reply.Succeeded {
		return result, nil
	}
	reads, complete := reply.Responses, true
	next := func() (kv *mvccpb.KeyValue) {
		complete = len(reads) > 0
		if complete {
			kv, reads = rpc.Found(reads[0].GetResponseRange()), reads[1:]
		}
		return kv
	}
	for _, g := range r.Guards {
		if err := g.Check(next()); complete && err != nil {
			return txn.Result{}, err
		}
	}
	if r.GetOnFailure {
		result.Current = make([]*mvccpb.KeyValue, len(r.Writes))
		for i := range result.Current {
			result.Current[i] = next()
		}
	}
	if !complete {
		return txn.Result{}, fmt.Errorf("%w: the reply to a lost comparison is incomplete", fault.ErrUnavailable)
	}
	return result, nil
}
