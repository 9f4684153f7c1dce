package client

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// invoke is the shell's unary interceptor.
func (b *bridge) invoke(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	o := b.readOptions(opts)
	if err := b.admit(o); err != nil {
		return err
	}
	bound := ctx
	if b.Close == nil { // or else closing the client closes the Store, which ends its calls
		var cancel context.CancelFunc
		bound, cancel = b.whileOpen(ctx)
		defer cancel()
	}
	if o.waitForReady {
		bound = WithoutGivingUp(bound)
	}
	name := operation(request)
	call, err := b.Metrics.Begin(name), errSendAsItIs
	if !o.own {
		err = b.serve(bound, request, reply)
	}
	if errors.Is(err, errSendAsItIs) {
		err = conn.Retrying{ClientConnInterface: b.Cluster}.Invoke(bound, method, request, reply, append(forStore(opts), conn.Patient{})...)
		err = b.forgiveRepeat(reply, err)
	}
	if txn, isTxn := reply.(*pb.TxnResponse); name != "" {
		call.EndWrite(ctx, !isTxn || txn.Succeeded, err)
	}
	return asGRPC(ctx, err)
}

// errSendAsItIs says that the Store has no better way to serve a request.
var errSendAsItIs = errors.New("the request goes to etcd as it is")

// serve hands a request to the part of the Store that is made for it.
func (b *bridge) serve(ctx context.Context, request, reply any) error {
	// A lone put is cheapest as it is, and is never sent again without a receipt.
	wrapsWrites := b.Sharing.Share || b.Committer.KeepsReceipts()
	switch r := request.(type) {
	case *pb.RangeRequest:
		if to, ok := reply.(*pb.RangeResponse); ok && len(r.Key) > 0 && inKeyOrder(r) && !r.Serializable && !r.CountOnly {
			return b.read(ctx, r, to)
		}
	case *pb.TxnRequest:
		if to, ok := reply.(*pb.TxnResponse); ok && !rpc.ReadOnly(r) {
			from, err := b.commit(ctx, r)
			to.Header, to.Succeeded, to.Responses = copyHeader(from.GetHeader()), from.GetSucceeded(), from.GetResponses()
			return err
		}
	case *pb.PutRequest:
		if to, ok := reply.(*pb.PutResponse); ok && wrapsWrites && len(r.Key) > 0 {
			from, err := b.commit(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{rpc.PutOp(r)}})
			if err == nil {
				to.Header, to.PrevKv = copyHeader(from.Header), from.Responses[0].GetResponsePut().GetPrevKv()
			}
			return err
		}
	case *pb.DeleteRangeRequest:
		if to, ok := reply.(*pb.DeleteRangeResponse); ok && wrapsWrites && len(r.Key) > 0 {
			from, err := b.commit(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}}}})
			if err == nil {
				deleted := from.Responses[0].GetResponseDeleteRange()
				to.Header, to.Deleted, to.PrevKvs = copyHeader(from.Header), deleted.GetDeleted(), deleted.GetPrevKvs()
			}
			return err
		}
	}
	return errSendAsItIs
}

// inKeyOrder reports whether r asks for its keys as etcd keeps them, and for all of them.
func inKeyOrder(r *pb.RangeRequest) bool {
	ascending := r.SortTarget == pb.RangeRequest_KEY && (r.SortOrder == pb.RangeRequest_NONE || r.SortOrder == pb.RangeRequest_ASCEND)
	return ascending && r.MinModRevision|r.MaxModRevision|r.MinCreateRevision|r.MaxCreateRevision == 0
}

func queryOf(r *pb.RangeRequest) read.Query {
	return read.Query{Start: string(r.Key), End: string(r.RangeEnd), Revision: max(r.Revision, 0), KeysOnly: r.KeysOnly}
}

func (b *bridge) read(ctx context.Context, r *pb.RangeRequest, to *pb.RangeResponse) error {
	if len(r.RangeEnd) > 0 {
		page, err := b.Scanner.Page(ctx, queryOf(r), max(r.Limit, 0))
		if errors.Is(err, fault.ErrCompacted) && r.Revision <= 0 {
			return errSendAsItIs // no compaction can overtake a single request
		}
		to.Header, to.Kvs, to.Count, to.More = copyHeader(page.Header), page.Kvs, page.Count, page.More()
		return err
	}
	if r.KeysOnly {
		return errSendAsItIs
	}
	entry, err := b.Getter.Get(ctx, string(r.Key), max(r.Revision, 0))
	if to.Header = copyHeader(entry.Header); entry.KV != nil {
		to.Kvs, to.Count = []*mvccpb.KeyValue{entry.KV}, 1
	}
	return err
}

func (b *bridge) commit(ctx context.Context, t *pb.TxnRequest) (*pb.TxnResponse, error) {
	opts := b.Sharing
	opts.Share = opts.Share && b.Cluster.Nests() && !joinsQueue(t)
	opts.OwnsValues, opts.Patient = true, true // gRPC's callers may not change a request that they have sent
	return b.Committer.DoFitting(ctx, t, opts)
}

// joinsQueue reports whether t looks like the way in which etcd's elections and locks take
// their place in line: it creates a key on a lease. They are ordered by revision, so two
// that shared one would both be first.
func joinsQueue(t *pb.TxnRequest) bool {
	return slices.ContainsFunc(t.Compare, func(c *pb.Compare) bool { return c.Target == pb.Compare_CREATE || c.Target == pb.Compare_VERSION }) &&
		slices.ContainsFunc(t.Success, func(op *pb.RequestOp) bool { return op.GetRequestPut().GetLease() != 0 })
}

// forgiveRepeat takes it for success if a lease or a history is gone after an attempt to
// remove it got no answer.
func (b *bridge) forgiveRepeat(reply any, err error) error {
	if !errors.Is(err, fault.ErrOutcomeUnknown) {
		return err
	}
	if to, ok := reply.(*pb.LeaseRevokeResponse); ok && errors.Is(err, rpctypes.ErrLeaseNotFound) {
		to.Header, err = b.newestHeader(), nil
	}
	if to, ok := reply.(*pb.CompactionResponse); ok && errors.Is(err, rpctypes.ErrCompacted) {
		to.Header, err = b.newestHeader(), nil
	}
	return err
}

// newestHeader stands in for the header of a reply that etcd did not send.
func (b *bridge) newestHeader() *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: b.Cluster.ID(), Revision: b.Cluster.History().Epoch().Newest()}
}

// copyHeader gives a caller its own copy of a header that a batch shares.
func copyHeader(h *pb.ResponseHeader) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: h.GetClusterId(), MemberId: h.GetMemberId(), Revision: h.GetRevision(), RaftTerm: h.GetRaftTerm()}
}

// operation returns the name under which the metrics count request, or "" if they do not.
func operation(request any) string {
	switch r := request.(type) {
	case *pb.RangeRequest:
		if r.CountOnly {
			return "count"
		} else if len(r.RangeEnd) > 0 {
			return "list"
		}
		return "get"
	case *pb.PutRequest:
		return "put"
	case *pb.DeleteRangeRequest:
		return "delete"
	case *pb.TxnRequest:
		if len(r.Success) == 1 && r.Success[0].GetRequestPut() != nil {
			return "put"
		} else if len(r.Success) == 1 && r.Success[0].GetRequestDeleteRange() != nil {
			return "delete"
		}
		return "commit"
	default:
		return ""
	}
}
