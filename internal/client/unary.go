package client

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/write"
)

// invoke is the shell's innermost unary interceptor.
func (b *bridge) invoke(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if b.open.Err() != nil {
		return errClosed
	}
	o, direct := b.readOptions(opts), cc != b.shell.ActiveConnection()
	bound := o.call.Mark(ctx)
	if b.Close == nil || direct { // or else closing the client closes the Store, which ends its calls
		var cancel context.CancelFunc
		bound, cancel = b.whileOpen(bound)
		defer cancel()
	}
	if direct {
		return asGRPC(ctx, conn.Retrying{ClientConnInterface: directConn{cc, b.Cluster, next}}.Invoke(bound, method, request, reply, opts...))
	}
	name := operation(request)
	call, writing := b.Metrics.Begin(name), b.Sharing
	if o.ownRequest {
		writing = write.Options{CallOptions: opts}
	}
	err := b.fastPath(bound, request, reply, o.ownRequest, writing)
	if errors.Is(err, errNoFastPath) {
		err = conn.Retrying{ClientConnInterface: b.Cluster}.Invoke(bound, method, request, reply, append(slices.Clip(opts), conn.AwaitReply{})...)
	}
	if txn, isTxn := reply.(*pb.TxnResponse); name != "" {
		call.EndWrite(ctx, !isTxn || txn.Succeeded, err)
	}
	return asGRPC(ctx, err)
}

// errNoFastPath says that a request must go to etcd unchanged.
var errNoFastPath = errors.New("the request has no fast path")

// fastPath hands a request to a part of the Store, if that is known to give etcd's own answer.
// A call that needs a request of its own can still have a receipt.
func (b *bridge) fastPath(ctx context.Context, request, reply any, ownRequest bool, writing write.Options) error {
	// Only then does a Put or a Delete gain anything from being made a transaction.
	wraps := writing.Share || b.Committer.KeepsReceipts()
	switch to := reply.(type) {
	case *pb.RangeResponse:
		if r, ok := request.(*pb.RangeRequest); ok && !ownRequest && len(r.GetKey()) > 0 && inKeyOrder(r) && !r.Serializable && !r.CountOnly {
			return b.read(ctx, r, to)
		}
	case *pb.TxnResponse:
		if r, ok := request.(*pb.TxnRequest); ok && r != nil && !rpc.ReadOnly(r) {
			from, err := b.commit(ctx, writing, r)
			to.Header, to.Succeeded, to.Responses = copyHeader(from.GetHeader()), from.GetSucceeded(), from.GetResponses()
			return err
		}
	case *pb.PutResponse:
		if r, ok := request.(*pb.PutRequest); ok && wraps {
			return b.put(ctx, writing, r, to)
		}
	case *pb.DeleteRangeResponse:
		if r, ok := request.(*pb.DeleteRangeRequest); ok && wraps && len(r.GetKey()) > 0 {
			from, err := b.commit(ctx, writing, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}}}})
			if err == nil {
				deleted := from.Responses[0].GetResponseDeleteRange()
				to.Header, to.Deleted, to.PrevKvs = copyHeader(from.Header), deleted.GetDeleted(), deleted.GetPrevKvs()
			}
			return err
		}
	}
	return errNoFastPath
}

// inKeyOrder reports whether r asks for its keys as etcd keeps them, and for all of them.
func inKeyOrder(r *pb.RangeRequest) bool {
	ascending := r.SortTarget == pb.RangeRequest_KEY && (r.SortOrder == pb.RangeRequest_NONE || r.SortOrder == pb.RangeRequest_ASCEND)
	return ascending && r.MinModRevision|r.MaxModRevision|r.MinCreateRevision|r.MaxCreateRevision == 0
}

// read batches a Get of the newest value, and spares etcd from counting a whole range for each page of it.
func (b *bridge) read(ctx context.Context, r *pb.RangeRequest, to *pb.RangeResponse) error {
	switch {
	case len(r.RangeEnd) > 0 && r.Limit > 0:
		q := read.Query{Start: string(r.Key), End: string(r.RangeEnd), Revision: max(r.Revision, 0), KeysOnly: r.KeysOnly}
		page, err := b.Scanner.Range(ctx, q, r.Limit)
		to.Header, to.Kvs, to.Count, to.More = page.Header, page.Kvs, page.Count, page.More()
		if _, classified := errors.AsType[*fault.Error](err); err != nil && !classified {
			return errNoFastPath // the Scanner did not trust the reply, which is then the caller's to judge
		}
		return err
	case len(r.RangeEnd) == 0 && r.Revision <= 0 && !r.KeysOnly:
		entry, err := b.Getter.Get(ctx, string(r.Key), 0)
		if to.Header, to.Kvs, to.Count, to.More = copyHeader(entry.Header), nil, 0, false; entry.KV != nil {
			to.Kvs, to.Count = []*mvccpb.KeyValue{entry.KV}, 1
		}
		return err
	default:
		return errNoFastPath
	}
}

func (b *bridge) put(ctx context.Context, writing write.Options, r *pb.PutRequest, to *pb.PutResponse) error {
	if err := b.Cluster.AwaitVersion(ctx); err != nil {
		return err
	}
	// Older versions check who may read the previous value, or use the lease, only in a lone Put.
	if len(r.GetKey()) == 0 || (r.PrevKv || r.Lease != 0) && !b.Cluster.Nests() {
		return errNoFastPath
	}
	from, err := b.commit(ctx, writing, &pb.TxnRequest{Success: []*pb.RequestOp{rpc.PutOp(r)}})
	if err == nil {
		to.Header, to.PrevKv = copyHeader(from.Header), from.Responses[0].GetResponsePut().GetPrevKv()
	}
	return err
}

func (b *bridge) commit(ctx context.Context, writing write.Options, t *pb.TxnRequest) (*pb.TxnResponse, error) {
	if err := b.Cluster.AwaitVersion(ctx); err != nil {
		return nil, err
	}
	writing.Share = writing.Share && !joinsQueue(t)
	return b.Committer.Forward(ctx, t, writing)
}

// joinsQueue reports whether t looks like the way in which etcd's elections and locks take
// their place in line: it creates a key on a lease. They are ordered by revision, so two
// that shared one would both be first.
func joinsQueue(t *pb.TxnRequest) bool {
	return slices.ContainsFunc(t.Compare, func(c *pb.Compare) bool { return c.Target == pb.Compare_CREATE || c.Target == pb.Compare_VERSION }) &&
		slices.ContainsFunc(t.Success, func(op *pb.RequestOp) bool { return op.GetRequestPut().GetLease() != 0 })
}

// copyHeader gives a caller its own copy of a header that a batch shares.
func copyHeader(h *pb.ResponseHeader) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: h.GetClusterId(), MemberId: h.GetMemberId(), Revision: h.GetRevision(), RaftTerm: h.GetRaftTerm()}
}

// operation returns the name under which the metrics count request, or "" if they do not.
func operation(request any) string {
	switch r := request.(type) {
	case *pb.RangeRequest:
		if r.GetCountOnly() {
			return "count"
		} else if len(r.GetRangeEnd()) > 0 {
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
