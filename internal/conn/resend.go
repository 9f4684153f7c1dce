package conn

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
)

// effect says what a second copy of a request would do, if the first was applied.
type effect uint8

const (
	changesAgain   effect = iota // so it is sent again only if it was certainly refused
	changesNothing               // it is a read
	changesOnce                  // the second copy does no harm, but may get another answer
)

// effectOf takes any request that it does not know for one that changes something.
func effectOf(request any) effect {
	switch r := request.(type) {
	case *pb.RangeRequest, *pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest, *pb.MemberListRequest, *pb.StatusRequest:
		return changesNothing
	case *pb.TxnRequest:
		if onlyReads(r) {
			return changesNothing
		}
	case *pb.LeaseGrantRequest, *pb.LeaseRevokeRequest, *pb.CompactionRequest: // an extra lease is empty, and expires
		return changesOnce
	}
	return changesAgain
}

func onlyReads(r *pb.TxnRequest) bool {
	writes := func(op *pb.RequestOp) bool {
		nested := op.GetRequestTxn()
		return op.GetRequestRange() == nil && (nested == nil || !onlyReads(nested))
	}
	return !slices.ContainsFunc(r.Success, writes) && !slices.ContainsFunc(r.Failure, writes)
}

// Retrying is a connection that sends a unary call again after a transient failure,
// where that is safe. Package write does better for a write, since it can keep a receipt.
type Retrying struct{ grpc.ClientConnInterface }

// Invoke implements grpc.ClientConnInterface. The error is classified, and says whether
// a change may have been made.
func (c Retrying) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	var doubt Doubt
	err := Bounded.Repeat(ctx, func() (bool, error) {
		err := c.ClientConnInterface.Invoke(ctx, method, request, reply, opts...)
		if err == nil {
			return false, nil
		}
		failure, effect := fault.Classify(ctx, err), effectOf(request)
		// Nobody knows of a lease whose grant got no answer.
		if effect != changesNothing && method != pb.Lease_LeaseGrant_FullMethodName {
			doubt.Add(failure)
		}
		return failure.Transient && (failure.Refused || effect != changesAgain), failure
	})
	if err != nil {
		return doubt.Qualify(err)
	}
	return nil
}
