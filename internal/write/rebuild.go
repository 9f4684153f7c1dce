package write

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// A receipt says at which revision a transaction was applied. The state one revision
// earlier is then what its comparisons saw and what its writes replaced, so the reply
// can be worked out from that. It holds for each child of a batch too, since none of them
// writes a key that another touches.

// errNotRebuilt is for a transaction whose reply depends on a state in the middle of its revision.
// etcd's history has only the states before and after.
var errNotRebuilt = errors.New("it reads or deletes a key both before and after writing it")

// rebuilder replays one transaction against etcd's history, with reads only.
type rebuilder struct {
	kv      pb.KVClient
	ctx     context.Context
	applied int64              // the revision at which the transaction was applied
	written []*pb.RequestOp    // the writes replayed so far that changed something
	read    []*pb.RangeRequest // the reads replayed so far that followed a write of their keys
}

// rebuild reconstructs the lost reply to t, which a receipt shows to have been answered at the
// revision in a.header.
func rebuild(ctx context.Context, kv pb.KVClient, t *pb.TxnRequest, a answer) (*pb.TxnResponse, error) {
	r := rebuilder{kv: kv, ctx: ctx, applied: a.header.Revision}
	reply, err := r.txn(t, a.succeeded)
	if errors.Is(err, fault.ErrCompacted) && r.stillShows(t) {
		r.written, r.read = nil, nil
		reply, err = r.txn(t, true)
	}
	if err != nil {
		// The caller cannot be given a result without a reply, and must not be told that nothing
		// was written. So the error is one that makes the outcome unknown.
		lost := fault.Unavailable("the reply was lost").Final()
		return nil, fmt.Errorf("%w; it was answered at revision %d, but that cannot be worked out: %w", lost, r.applied, err)
	}
	reply.Header = a.header
	return reply, nil
}

// stillShows reports whether the first key that t puts on success was last modified at the applied
// revision. That proves that t's comparisons held, even if the state that they saw has been
// compacted.
func (r *rebuilder) stillShows(t *pb.TxnRequest) bool {
	i := slices.IndexFunc(t.Success, func(op *pb.RequestOp) bool { return op.GetRequestPut() != nil })
	if i < 0 || slices.ContainsFunc(t.Failure, rpc.Writes) {
		return false
	}
	now, _ := r.at(0, &pb.RangeRequest{Key: t.Success[i].GetRequestPut().Key, KeysOnly: true})
	return rpc.Found(now).GetModRevision() == r.applied
}

// at makes request linearizably at revision, or at the request's own revision if it has one.
func (r *rebuilder) at(revision int64, request *pb.RangeRequest) (reply *pb.RangeResponse, err error) {
	request = proto.CloneOf(request)
	request.Revision, request.Serializable = cmp.Or(max(request.Revision, 0), revision), false
	err = conn.Bounded.Do(r.ctx, func() error {
		reply, err = r.kv.Range(r.ctx, request)
		return err
	})
	return reply, err
}

// txn rebuilds the reply to t. It evaluates the comparisons against the revision before the applied
// one, unless held says that they are known to have held.
func (r *rebuilder) txn(t *pb.TxnRequest, held bool) (*pb.TxnResponse, error) {
	reply, ops := &pb.TxnResponse{Header: &pb.ResponseHeader{}, Succeeded: true}, t.Success
	for i := 0; i < len(t.Compare) && !held && reply.Succeeded; i++ {
		before, err := r.at(r.applied-1, &pb.RangeRequest{Key: t.Compare[i].Key, RangeEnd: t.Compare[i].RangeEnd})
		if err != nil {
			return nil, err
		}
		if !holds(t.Compare[i], before.Kvs) {
			reply.Succeeded, ops = false, t.Failure
		}
	}
	for _, op := range ops {
		response, err := r.op(op)
		if err != nil {
			return nil, err
		}
		reply.Responses = append(reply.Responses, response)
	}
	return reply, nil
}

// op rebuilds the response to one operation. A read sees the applied revision if the transaction
// has already written one of its keys, and otherwise the revision before.
func (r *rebuilder) op(op *pb.RequestOp) (*pb.ResponseOp, error) {
	if nested := op.GetRequestTxn(); nested != nil {
		reply, err := r.txn(nested, false)
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: reply}}, err
	}
	span := spanOf(op)
	overwritten := slices.ContainsFunc(r.written, func(w *pb.RequestOp) bool { return overlap(spanOf(w), span) })
	if read := op.GetRequestRange(); read != nil {
		revision := r.applied - 1
		if overwritten {
			revision, r.read = r.applied, append(r.read, read)
		}
		reply, err := r.at(revision, read)
		if err == nil {
			reply.Header = r.header()
		}
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: reply}}, err
	}
	if overwritten || slices.ContainsFunc(r.read, func(read *pb.RangeRequest) bool { return overlap(read, span) }) {
		return nil, errNotRebuilt
	}
	put, remove := op.GetRequestPut(), op.GetRequestDeleteRange()
	var before *pb.RangeResponse
	if span.CountOnly = !put.GetPrevKv() && !remove.GetPrevKv(); put == nil || !span.CountOnly {
		var err error
		if before, err = r.at(r.applied-1, span); err != nil {
			return nil, err
		}
	}
	if put != nil || before.Count > 0 {
		r.written = append(r.written, op)
	}
	if put != nil {
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponsePut{ResponsePut: &pb.PutResponse{Header: r.header(), PrevKv: rpc.Found(before)}}}, nil
	}
	deleted := &pb.DeleteRangeResponse{Header: r.header(), Deleted: before.Count, PrevKvs: before.Kvs}
	return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: deleted}}, nil
}

// header returns the header for the response to an operation. As in etcd, it has the new revision
// only once the transaction has changed something.
func (r *rebuilder) header() *pb.ResponseHeader {
	if len(r.written) == 0 {
		return &pb.ResponseHeader{Revision: r.applied - 1}
	}
	return &pb.ResponseHeader{Revision: r.applied}
}

// spanOf returns the keys that op touches.
func spanOf(op *pb.RequestOp) *pb.RangeRequest {
	if read := op.GetRequestRange(); read != nil {
		return read
	}
	return &pb.RangeRequest{Key: rpc.WrittenKey(op), RangeEnd: op.GetRequestDeleteRange().GetRangeEnd()}
}

func overlap(a, b *pb.RangeRequest) bool {
	startsIn := func(a, b *pb.RangeRequest) bool {
		unbounded := bytes.Equal(b.RangeEnd, []byte{0})
		return bytes.Equal(a.Key, b.Key) || bytes.Compare(a.Key, b.Key) > 0 && (unbounded || bytes.Compare(a.Key, b.RangeEnd) < 0)
	}
	return startsIn(a, b) || startsIn(b, a)
}

// holds reports whether c is true of every key in its range. An absent key counts as all
// zeros, and has no value to compare. etcd takes a relation that it does not know for true.
func holds(c *pb.Compare, kvs []*mvccpb.KeyValue) bool {
	if len(kvs) == 0 {
		return c.Target != pb.Compare_VALUE && holds(c, []*mvccpb.KeyValue{{}})
	}
	return !slices.ContainsFunc(kvs, func(kv *mvccpb.KeyValue) bool {
		order := map[pb.Compare_CompareTarget]int{
			pb.Compare_VALUE: bytes.Compare(kv.Value, c.GetValue()), pb.Compare_VERSION: cmp.Compare(kv.Version, c.GetVersion()),
			pb.Compare_CREATE: cmp.Compare(kv.CreateRevision, c.GetCreateRevision()), pb.Compare_MOD: cmp.Compare(kv.ModRevision, c.GetModRevision()),
			pb.Compare_LEASE: cmp.Compare(kv.Lease, c.GetLease()),
		}[c.Target]
		return map[pb.Compare_CompareResult]bool{ // whether kv contradicts c
			pb.Compare_EQUAL: order != 0, pb.Compare_NOT_EQUAL: order == 0, pb.Compare_GREATER: order <= 0, pb.Compare_LESS: order >= 0,
		}[c.Result]
	})
}
