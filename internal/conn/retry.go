package conn

import (
	"bytes"
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// effect says what a second copy of a request would do, if the first was applied.
type effect uint8

const (
	changesAgain   effect = iota // it would change something again, so it is retried only if it was certainly not applied
	changesNothing               // it is a read
	changesOnce                  // the second copy does no harm, but may get another answer
)

// effectOf takes any request that it does not know for one that changes something.
func effectOf(request any) effect {
	switch r := request.(type) {
	case *pb.RangeRequest, *pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest, *pb.MemberListRequest, *pb.StatusRequest,
		*pb.HashRequest, *pb.HashKVRequest, *pb.AuthStatusRequest, *pb.AuthUserGetRequest, *pb.AuthUserListRequest,
		*pb.AuthRoleGetRequest, *pb.AuthRoleListRequest, *pb.AuthenticateRequest:
		return changesNothing
	case *pb.TxnRequest:
		if rpc.ReadOnly(r) {
			return changesNothing
		}
	case *pb.LeaseGrantRequest, *pb.LeaseRevokeRequest, *pb.CompactionRequest, *pb.AlarmRequest, *pb.DefragmentRequest, *pb.MoveLeaderRequest: // an extra lease is empty, and expires
		return changesOnce
	}
	return changesAgain
}

// AppliesAtMostOnce reports whether two copies of t cannot both write. That holds if t writes only
// on success, and then changes a key whose mod revision it has compared with a number above 0. A
// key never returns to a revision, though it can be absent again, which is why a create does not
// qualify. If the second copy loses its comparison, the first may be the cause.
func AppliesAtMostOnce(t *pb.TxnRequest) bool {
	if slices.ContainsFunc(t.Failure, rpc.Writes) {
		return false
	}
	for _, c := range t.Compare {
		pins := c.Target == pb.Compare_MOD && c.Result == pb.Compare_EQUAL && c.GetModRevision() > 0 && len(c.RangeEnd) == 0
		if pins && slices.ContainsFunc(t.Success, func(op *pb.RequestOp) bool { return bytes.Equal(rpc.WrittenKey(op), c.Key) }) {
			return true
		}
	}
	return false
}

// Retrying is a connection that sends a unary call again after a transient failure,
// where that is safe. Package write does better for a write, since it can keep a receipt.
type Retrying struct{ grpc.ClientConnInterface }

// Invoke implements grpc.ClientConnInterface. The error is classified, and says whether
// a change may have been made.
func (c Retrying) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	var attempts Attempts
	err := Bounded.Retry(ctx, func() (bool, error) {
		err := c.ClientConnInterface.Invoke(ctx, method, request, reply, opts...)
		if err == nil {
			return false, nil
		}
		failure, effect := fault.Classify(ctx, err), effectOf(request)
		// A grant without an answer leaves no doubt worth reporting: nobody knows the lease's ID,
		// so it stays empty and expires.
		if effect != changesNothing && method != pb.Lease_LeaseGrant_FullMethodName {
			attempts.Add(failure)
		}
		return failure.Transient && (failure.NotApplied || effect != changesAgain), failure
	})
	switch {
	case err == nil:
		return nil
	case attempts.MaybeApplied() && method == pb.Lease_LeaseRevoke_FullMethodName:
		return fault.Unknown(err) // etcd's client repeats this too, and reports the last attempt's error
	default:
		return attempts.Qualify(err)
	}
}

// AwaitReply is a call option for a write whose caller would rather wait than get an unknown outcome. If
// its member falls silent, the write stays there for 10 seconds, which is longer than etcd works on it. If
// it is Retryable, which means that it applies at most once, it stays for 5 seconds at most, and only until
// an election.
type AwaitReply struct {
	grpc.EmptyCallOption
	Retryable bool
}
