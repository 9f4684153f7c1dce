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

// A receipt tells whether an attempt was applied when its reply is lost. The attempt borrows a slot, which
// is a key of this Store's whose mod revision is known. It compares that revision, and rewrites the slot
// along with the caller's keys. A slot serves one attempt at a time, so afterwards there are two cases. If
// the slot has a new revision, the attempt was applied at that revision. If not, we delete the slot, which
// makes the attempt's comparison fail should it still arrive. That is called voiding the attempt.
//
// Writing a fresh key with each attempt would be simpler. But the absence of that key proves nothing while
// the attempt may still be on its way, and voiding the attempt would take a put, which a full database
// refuses.

// receiptValue is the value of every slot and anchor. It is the version of their format.
const receiptValue = "1"

// errSlotGone means that a slot has vanished, with its lease or by another's hand.
var errSlotGone = fault.Unavailable("the receipt slot is gone")

// answer is what came of an attempt that was applied, or that lost a comparison.
type answer struct {
	reply *pb.TxnResponse
	// If the reply was lost, reply is nil and header has the revision that the receipt shows.
	// succeeded then says that the comparisons are known to have held. That is not known for a
	// nested transaction, since the receipt belongs to the outer one.
	header    *pb.ResponseHeader
	succeeded bool
}

// send makes one attempt at t. With a receipt, it resolves a lost reply itself: it returns an
// answer if t was applied, and an error marked as NotApplied if it was not. The outcome stays open
// only if the receipt cannot be read.
func (c *Committer) send(ctx context.Context, t *pb.TxnRequest, receipt bool, opts ...grpc.CallOption) (answer, error) {
	if !receipt {
		reply, err := c.sendOnce(ctx, t, opts)
		return answer{reply: reply}, err
	}
	// A receipt is written only in the success branch. If t's failure branch writes too, t is
	// nested in a transaction without comparisons, so that the receipt covers both branches.
	if slices.ContainsFunc(t.Failure, rpc.Writes) {
		a, err := c.send(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{rpc.TxnOp(t)}}, true, opts...)
		return a.part(0), err
	}
	s, err := c.slots.take(ctx)
	if err != nil {
		return answer{}, fmt.Errorf("preparing a receipt under %s: %w", fault.Key(c.slots.prefix), fault.Classify(ctx, err).AsNotApplied())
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
	// The last response is the receipt's. In the failure branch it is a read of the slot, which
	// shows whether the comparison that failed was the slot's and not the caller's.
	last := len(reply.Responses) - 1
	if reply.Succeeded {
		s.revision = reply.Header.GetRevision()
	} else if rpc.Found(reply.Responses[last].GetResponseRange()).GetModRevision() != s.revision {
		c.slots.lose(s)
		return answer{}, errSlotGone.AsNotApplied()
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
	// minServerReceiveLimit is a lower bound on the gRPC receive limit of any etcd, which is
	// --max-request-bytes plus this much.
	minServerReceiveLimit = 512 << 10
	// These bound the size of the reply to a successful write that reads nothing. It has a header,
	// and a revision for each key.
	maxHeaderBytes, maxBytesPerWrite = 64, 18
)

// sendOnce sends t as it is, checks that the reply is complete, and classifies any error.
func (c *Committer) sendOnce(ctx context.Context, t *pb.TxnRequest, opts []grpc.CallOption) (*pb.TxnResponse, error) {
	reply, err := c.kv.Txn(ctx, t, opts...)
	if err == nil {
		if reply.Succeeded && len(reply.Responses) != len(t.Success) || !reply.Succeeded && len(reply.Responses) != len(t.Failure) {
			return nil, fault.Unavailable("the reply to a write is incomplete")
		}
		return reply, nil
	}
	failure := fault.Classify(ctx, err)
	// gRPC reports an oversized request and an oversized reply in the same words, and only the
	// first means that nothing was written. But if the success branch returns no data and the
	// failure branch does not write, a message this large was either the request or the reply of
	// the failure branch. In both cases nothing was written.
	plain := !slices.ContainsFunc(t.Failure, rpc.Writes) && rpc.EachOp(&pb.TxnRequest{Success: t.Success}, func(op *pb.RequestOp) bool {
		return op.GetRequestRange() == nil && !op.GetRequestPut().GetPrevKv() && !op.GetRequestDeleteRange().GetPrevKv()
	})
	if size, _ := failure.OversizedMessage(); plain && size > max(minServerReceiveLimit, maxHeaderBytes+maxBytesPerWrite*len(t.Success)) {
		return nil, failure.AsNotApplied()
	}
	return nil, failure
}

// afterFailure returns s to the pool after its attempt has failed. Unless the attempt was certainly
// refused, it first finds out from s whether the attempt was applied.
func (c *Committer) afterFailure(ctx context.Context, s *slot, failure *fault.Error) (answer, error) {
	if failure.NotApplied {
		c.slots.idle <- s
		return answer{}, failure
	}
	switch header, err := c.slots.settle(ctx, s); {
	case err != nil:
		return answer{}, fmt.Errorf("%w; settling it: %w", failure.Final(), err)
	case header == nil:
		return answer{}, failure.AsNotApplied()
	default:
		return answer{header: header, succeeded: true}, nil
	}
}

// settle finds out whether the attempt that used s was applied, by trying to void it, and takes s
// back. It returns a header with the attempt's revision, or nil if the attempt was not applied and
// now never will be. After an error, the attempt's outcome is unknown.
func (p *slotPool) settle(ctx context.Context, s *slot) (*pb.ResponseHeader, error) {
	key := []byte(s.key)
	void := &pb.TxnRequest{
		Compare: []*pb.Compare{rpc.ModRevisionIs(key, s.revision)},
		Success: []*pb.RequestOp{rpc.DeleteOp(key)},
		Failure: []*pb.RequestOp{rpc.RangeOp(&pb.RangeRequest{Key: key}), rpc.RangeOp(&pb.RangeRequest{Key: []byte(s.lease.anchor)})},
	}
	var reply *pb.TxnResponse
	var earlierTries conn.Attempts
	err := conn.Bounded.Do(ctx, func() (err error) {
		reply, err = p.kv.Txn(ctx, void)
		return earlierTries.Note(ctx, err)
	})
	if err != nil {
		p.abandoned <- s
		return nil, err
	}
	voided := reply.Succeeded
	if !voided && len(reply.Responses) == len(void.Failure) {
		now, anchor := rpc.Found(reply.Responses[0].GetResponseRange()), rpc.Found(reply.Responses[1].GetResponseRange())
		if now.GetModRevision() > s.revision {
			s.revision, reply.Header.Revision = now.ModRevision, now.ModRevision
			p.idle <- s
			return reply.Header, nil
		}
		// The slot is gone. If the anchor is still there, the lease has not expired, so the slot
		// was deleted by an earlier try at this delete whose reply was lost.
		voided = earlierTries.MaybeApplied() && anchor != nil
	}
	if !voided {
		p.lose(s)
		return nil, errSlotGone
	}
	p.free()
	return nil, nil
}
