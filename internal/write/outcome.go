package write

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// This file decides what a write's outcome is. It does no I/O.

// state is all that is remembered of a write between its attempts.
type state struct {
	body    *pb.TxnRequest
	receipt bool // attempts carry a receipt
	// attempts remembers whether an earlier attempt may have been applied, and no receipt has settled that.
	attempts conn.Attempts
}

// errLostOnRetry is why an outcome is unknown when a second attempt loses its comparison: the
// write that it lost to may have been its own first attempt.
var errLostOnRetry = errors.New("the comparison was lost, perhaps to the first attempt")

// decide takes the reply to an attempt, or its error. It returns the write's next state, whether to
// send the write again, and the error with which it ends if it is not sent again.
//
// An attempt that may have been applied is followed by another only if two copies of the request
// cannot both write. From then on, only a success settles the outcome, because a lost comparison or
// an error may have been caused by the first attempt. With a receipt, send has normally found out
// by now whether the attempt was applied, and reports it as answered or as refused. So with
// receipts any request may be sent again.
func decide(s state, reply *pb.TxnResponse, err error) (_ state, again bool, _ error) {
	if err == nil {
		if !reply.Succeeded && s.attempts.MaybeApplied() {
			return s, false, s.attempts.Qualify(errLostOnRetry)
		}
		return s, false, nil
	}
	failure := fault.Classify(context.Background(), err)
	s.attempts.Add(failure)
	switch {
	case failure.NotApplied && s.receipt && errors.Is(err, fault.ErrNoSpace) && onlyDeletes(s.body):
		s.receipt = false // a full database takes deletes, but not the put of a receipt
		return s, true, err
	case failure.Transient && (failure.NotApplied || conn.AppliesAtMostOnce(s.body)):
		return s, true, err
	default:
		return s, false, s.attempts.Qualify(err)
	}
}
