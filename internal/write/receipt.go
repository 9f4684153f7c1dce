package write

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/txn"
)

// A receipt is a slot key that an attempt compares and rewrites along with the
// caller's keys. A slot serves one attempt at a time, so afterwards it either
// has a new revision, which is the write's, or can be deleted, which stops the
// attempt from ever being applied.
//
// Writing a fresh key with each attempt would be simpler, but its absence
// proves nothing while the attempt may still be on its way, and fencing it off
// would take a put, which a full database refuses.

// receiptValue is the format's version.
const receiptValue = "1"

// settle finds out what became of the attempt that used s, and takes s back. If
// the result has not Succeeded, the attempt was not applied and now never will
// be. After an error, that is still open.
func (p *slotPool) settle(ctx context.Context, s *slot) (txn.Result, error) {
	key := []byte(s.key)
	fence := &pb.TxnRequest{
		Compare: []*pb.Compare{rpc.ModRevisionIs(key, s.revision)},
		Success: []*pb.RequestOp{rpc.DeleteOp(key)},
		Failure: []*pb.RequestOp{rpc.RangeOp(&pb.RangeRequest{Key: key}), rpc.RangeOp(&pb.RangeRequest{Key: []byte(s.lease.anchor)})},
	}
	var reply *pb.TxnResponse
	var earlierFence conn.Doubt
	err := conn.Bounded.Do(ctx, func() (err error) {
		reply, err = p.kv.Txn(ctx, fence)
		return earlierFence.Note(ctx, err)
	})
	if err != nil {
		p.abandoned <- s
		return txn.Result{}, err
	}
	fenced := reply.Succeeded
	if !fenced && len(reply.Responses) == len(fence.Failure) {
		now, anchor := rpc.Found(reply.Responses[0].GetResponseRange()), rpc.Found(reply.Responses[1].GetResponseRange())
		if now.GetModRevision() > s.revision {
			result := txn.Result{Succeeded: true, Revision: now.ModRevision}
			p.giveBack(s, result, nil)
			return result, nil
		}
		// While the anchor stands, only a fence of ours deletes a slot.
		fenced = earlierFence.MayHaveApplied() && anchor != nil
	}
	if !fenced {
		p.lose(s)
		return txn.Result{}, errSlotGone
	}
	p.free()
	return txn.Result{}, nil
}
