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
	// doubt holds the attempts that may have been applied, and that no receipt has settled.
	doubt conn.Doubt
}

var errLostAfterResend = errors.New("the comparison was lost, perhaps to the first attempt")

// decide takes the reply to an attempt, or its error. It returns the write's next state,
// whether to send it again, and otherwise the error with which it ends.
//
// An attempt that may have been applied is followed by another only if the request applies
// at most once. From then on only success is an answer: whatever else happens may be the
// first attempt's doing. A receipt turns such an attempt into one that was either answered
// or refused, so with receipts any request may be sent again.
func decide(s state, reply *pb.TxnResponse, err error) (_ state, again bool, _ error) {
	if err == nil {
		if !reply.Succeeded && s.doubt.MayHaveApplied() {
			return s, false, s.doubt.Qualify(errLostAfterResend)
		}
		return s, false, nil
	}
	failure := fault.Classify(context.Background(), err)
	s.doubt.Add(failure)
	switch {
	case failure.Refused && s.receipt && errors.Is(err, fault.ErrNoSpace) && onlyDeletes(s.body):
		s.receipt = false // the receipt is what needs space
		return s, true, err
	case failure.Transient && (failure.Refused || conn.AppliesAtMostOnce(s.body)):
		return s, true, err
	default:
		return s, false, s.doubt.Qualify(err)
	}
}
