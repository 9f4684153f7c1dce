package write

import (
	"context"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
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

// errSlotGone means that a slot has vanished, with its lease or by another's hand.
var errSlotGone = fault.Unavailable("the receipt slot is gone")

// answer is what came of an attempt that was applied, or that lost a comparison.
type answer struct {
	reply *pb.TxnResponse
	// If the reply was lost, a receipt has shown the revision at which it was applied. With
	// succeeded, it has also shown that the comparisons held.
	header    *pb.ResponseHeader
	succeeded bool
}

// send makes one attempt at t. With a receipt, its error says that t was refused unless
// the receipt could not be read.
func (c *Committer) send(ctx context.Context, t *pb.TxnRequest, receipt bool, opts ...grpc.CallOption) (answer, error) {
	if !receipt {
		reply, err := c.sendOnce(ctx, t, opts)
		return answer{reply: reply}, err
	}
	// A receipt is written only on success, so a failure branch that writes must go inside.
	if slices.ContainsFunc(t.Failure, rpc.Writes) {
		a, err := c.send(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{rpc.TxnOp(t)}}, true, opts...)
		return a.part(0), err
	}
	s, err := c.slots.take(ctx)
	if err != nil {
		return answer{}, fmt.Errorf("preparing a receipt: %w", fault.Classify(ctx, err).Unsent())
	}
	key := []byte(s.key)
	reply, err := c.sendOnce(ctx, &pb.TxnRequest{
		Compare: append([]*pb.Compare{rpc.ModRevisionIs(key, s.revision)}, t.Compare...),
		Success: append(slices.Clip(t.Success), rpc.PutOp(&pb.PutRequest{Key: key, Value: []byte(receiptValue), IgnoreLease: true})),
		Failure: append(slices.Clip(t.Failure), rpc.RangeOp(&pb.RangeRequest{Key: key, KeysOnly: true})),
	}, opts)
	if err != nil {
		return c.afterFailure(ctx, s, fault.Classify(ctx, err))
	}
	last := len(reply.Responses) - 1
	if reply.Succeeded {
		s.revision = reply.Header.GetRevision()
	} else if rpc.Found(reply.Responses[last].GetResponseRange()).GetModRevision() != s.revision {
		c.slots.lose(s)
		return answer{}, errSlotGone.Unsent()
	}
	c.slots.idle <- s
	reply.Responses = reply.Responses[:last]
	return answer{reply: reply}, nil
}

// part returns the answer to the ith operation, which is a nested transaction.
func (a answer) part(i int) answer {
	if a.reply == nil {
		return answer{header: a.header}
	}
	nested := a.reply.Responses[i].GetResponseTxn()
	nested.Header = a.reply.Header // its own holds no revision
	return answer{reply: nested}
}

const (
	// minServerReceiveLimit is the least that etcd's gRPC server accepts.
	minServerReceiveLimit = 512 << 10
	// The reply to a write that succeeded has a header, and a revision for each key.
	maxHeaderBytes, maxBytesPerWrite = 64, 18
)

func (c *Committer) sendOnce(ctx context.Context, t *pb.TxnRequest, opts []grpc.CallOption) (*pb.TxnResponse, error) {
	reply, err := c.kv.Txn(ctx, t, opts...)
	if err == nil {
		if reply.Succeeded && len(reply.Responses) != len(t.Success) || !reply.Succeeded && len(reply.Responses) != len(t.Failure) {
			return nil, fault.Unavailable("the reply to a write is incomplete")
		}
		return reply, nil
	}
	failure := fault.Classify(ctx, err)
	// gRPC has the same words for too large a request and too large a reply. Either way
	// nothing was written, if only a failure branch that just reads can have a large reply.
	plain := !slices.ContainsFunc(t.Failure, rpc.Writes) && rpc.EachOp(&pb.TxnRequest{Success: t.Success}, func(op *pb.RequestOp) bool {
		return op.GetRequestRange() == nil && !op.GetRequestPut().GetPrevKv() && !op.GetRequestDeleteRange().GetPrevKv()
	})
	if size, _ := failure.OversizedMessage(); plain && size > max(minServerReceiveLimit, maxHeaderBytes+maxBytesPerWrite*len(t.Success)) {
		return nil, failure.Unsent()
	}
	return nil, failure
}

// afterFailure takes back the slot of an attempt that has failed, and says what became of that.
func (c *Committer) afterFailure(ctx context.Context, s *slot, failure *fault.Error) (answer, error) {
	if failure.Refused {
		c.slots.idle <- s
		return answer{}, failure
	}
	switch header, err := c.slots.settle(ctx, s); {
	case err != nil:
		return answer{}, fmt.Errorf("%w; settling it: %w", failure.Final(), err)
	case header == nil:
		return answer{}, failure.Unsent()
	default:
		return answer{header: header, succeeded: true}, nil
	}
}

// settle finds out what became of the attempt that used s, and takes s back. It returns a
// header with the revision at which that was applied, or nil if it was not and now never
// will be. After an error, that is still open.
func (p *slotPool) settle(ctx context.Context, s *slot) (*pb.ResponseHeader, error) {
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
		return nil, err
	}
	fenced := reply.Succeeded
	if !fenced && len(reply.Responses) == len(fence.Failure) {
		now, anchor := rpc.Found(reply.Responses[0].GetResponseRange()), rpc.Found(reply.Responses[1].GetResponseRange())
		if now.GetModRevision() > s.revision {
			s.revision, reply.Header.Revision = now.ModRevision, now.ModRevision
			p.idle <- s
			return reply.Header, nil
		}
		// While the anchor stands, only a fence of ours deletes a slot.
		fenced = earlierFence.MayHaveApplied() && anchor != nil
	}
	if !fenced {
		p.lose(s)
		return nil, errSlotGone
	}
	p.free()
	return nil, nil
}
