package conn

import (
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// traffic is what routing needs to know of a call.
type traffic struct {
	kind                  core.Kind
	use                   core.Use
	watch, renewal        bool // the call is a stream of watches, or of lease renewals
	awaitReply, retryable bool // as in core.Call
	repeatable            bool // a write of which a second copy would do no harm
	toLeader              bool // a member without a leader can answer it, but the leader answers best
	cheap                 bool // as in core.Call
	signIn                bool // an Authenticate call, which etcd puts through raft
	upload                int  // the size of the request if that is large, and otherwise 0
}

func (t traffic) unary() bool { return t.use != core.Scans && t.kind != core.Stream }

// unaryTraffic classifies a unary call by its request and its ReplySize and AwaitReply options.
func unaryTraffic(method string, request any, opts []grpc.CallOption) traffic {
	switch r := request.(type) {
	case *pb.StatusRequest, *pb.LeaseLeasesRequest:
		return traffic{kind: core.Local, toLeader: true, cheap: true}
	case *pb.MoveLeaderRequest, *pb.DowngradeRequest:
		return traffic{kind: core.Local, toLeader: true}
	case *pb.AuthenticateRequest:
		return traffic{kind: core.SmallRead, signIn: true}
	case *pb.HashRequest, *pb.HashKVRequest, *pb.DefragmentRequest:
		return traffic{kind: core.Local}
	case *pb.MemberListRequest:
		if !r.Linearizable {
			return traffic{kind: core.Local}
		}
	case *pb.RangeRequest:
		if t, ok := rangeTraffic(r); ok {
			return t
		}
	case *pb.TxnRequest:
		switch {
		case !rpc.ReadOnly(r):
		case !linearizable(r) && !slices.ContainsFunc(r.Success, isPinned):
			return traffic{kind: core.Local}
		case slices.ContainsFunc(r.Success, readsRange):
			return traffic{kind: core.LargeRead, use: core.Bulk}
		}
	}
	if !strings.HasPrefix(method, "/etcdserverpb.") {
		return traffic{kind: core.Local} // such as Lock, which blocks by design and outlasts an election
	}
	if effect := effectOf(request); effect != changesNothing {
		t := writeTraffic(request)
		t.repeatable = effect == changesOnce
		for _, opt := range opts {
			if awaitReply, ok := opt.(AwaitReply); ok && effect == changesAgain {
				t.awaitReply, t.retryable = true, awaitReply.Retryable
			}
		}
		return t
	}
	t := traffic{kind: core.SmallRead}
	for _, opt := range opts {
		if size, ok := opt.(ReplySize); ok && size.Bytes >= LargeBytes {
			t = traffic{kind: core.LargeRead, use: core.Bulk}
		} else if ok && size.Bytes == 0 {
			t.use = core.Bulk
		}
	}
	return t
}

// linearizable reports whether the answer to request has the newest revision.
func linearizable(request any) bool {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return !r.Serializable
	case *pb.PutRequest, *pb.DeleteRangeRequest:
		return true
	case *pb.TxnRequest:
		// A member serves a transaction by itself if no operation asks for more.
		asksForMore := func(o *pb.RequestOp) bool { return !o.GetRequestRange().GetSerializable() }
		return slices.ContainsFunc(r.Success, asksForMore) || slices.ContainsFunc(r.Failure, asksForMore)
	default:
		return false
	}
}

// isPinned reports whether o reads at a given revision.
func isPinned(o *pb.RequestOp) bool { return o.GetRequestRange().GetRevision() > 0 }

func readsRange(o *pb.RequestOp) bool { return len(o.GetRequestRange().GetRangeEnd()) > 0 }

// rangeTraffic classifies a serializable read, or a read of a range. It reports false for a
// linearizable read of one key, which the caller classifies by its expected size.
func rangeTraffic(r *pb.RangeRequest) (traffic, bool) {
	t := traffic{kind: core.LargeRead}
	if r.Serializable {
		t.kind = core.Local
	}
	if len(r.RangeEnd) > 0 && !r.CountOnly {
		t.use = core.Bulk
	}
	return t, r.Serializable || len(r.RangeEnd) > 0
}

func writeTraffic(request any) traffic {
	size := 0
	switch r := request.(type) {
	case *pb.PutRequest:
		size = len(r.Key) + len(r.Value)
	case *pb.TxnRequest:
		size = txnBytes(r)
	}
	if size >= LargeBytes {
		return traffic{kind: core.Write, use: core.Bulk, upload: size}
	}
	return traffic{kind: core.Write}
}

// txnBytes counts the keys and values of r. proto.Size would take 4% of a write's CPU.
func txnBytes(r *pb.TxnRequest) (size int) {
	for _, compare := range r.GetCompare() {
		size += len(compare.GetKey()) + len(compare.GetValue())
	}
	for _, ops := range [][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()} {
		for _, o := range ops {
			put := o.GetRequestPut()
			size += len(put.GetKey()) + len(put.GetValue())
			if nested := o.GetRequestTxn(); nested != nil {
				size += txnBytes(nested)
			}
		}
	}
	return size
}

// Paced is a call option for a watch stream that is read only as fast as its consumer asks. It goes
// on a connection where gRPC buffers little for a stream that is not being read.
type Paced struct{ grpc.EmptyCallOption }

func streamTraffic(method string, opts []grpc.CallOption) traffic {
	if slices.ContainsFunc(opts, func(opt grpc.CallOption) bool { _, is := opt.(Paced); return is }) {
		return traffic{kind: core.Stream, use: core.Backlogs, watch: true}
	}
	switch method {
	case pb.KV_RangeStream_FullMethodName:
		return traffic{kind: core.LargeRead, use: core.Scans}
	case pb.Maintenance_Snapshot_FullMethodName:
		return traffic{kind: core.Local, use: core.Scans}
	default:
		return traffic{kind: core.Stream, use: core.Streams, watch: method == pb.Watch_Watch_FullMethodName, renewal: method == pb.Lease_LeaseKeepAlive_FullMethodName}
	}
}
