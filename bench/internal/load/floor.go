package load

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/rpc"
)

// floor is the least that a write can cost: a bare gRPC call to the leader,
// with a request that was made beforehand. It serves only writes.
type floor struct {
	client
	kv       pb.KVClient
	requests sync.Pool
}

type readyMade struct {
	request  pb.TxnRequest
	key      []byte
	revision pb.Compare_ModRevision
	put      pb.PutRequest
	remove   pb.DeleteRangeRequest
	read     pb.RangeRequest

	onPut, onRemove, onFailure []*pb.RequestOp
}

func newReadyMade() any {
	r := &readyMade{}
	r.request.Compare = []*pb.Compare{{Target: pb.Compare_MOD, TargetUnion: &r.revision}}
	r.onPut = []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &r.put}}}
	r.onRemove = []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &r.remove}}}
	r.onFailure = []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: &r.read}}}
	return r
}

func (f *floor) remove(ctx context.Context, key string, revision int64) (verdict, error) {
	return f.put(ctx, key, nil, revision)
}

// put deletes if value is nil.
func (f *floor) put(ctx context.Context, key string, value []byte, revision int64) (verdict, error) {
	r := f.requests.Get().(*readyMade)
	defer f.requests.Put(r)
	r.key = append(r.key[:0], key...)
	r.request.Compare[0].Key, r.put.Key, r.remove.Key, r.read.Key = r.key, r.key, r.key, r.key
	r.revision.ModRevision, r.put.Value = revision, value
	r.request.Success, r.request.Failure = r.onPut, r.onFailure
	if value == nil {
		r.request.Success = r.onRemove
	}
	if revision == 0 {
		r.request.Failure = nil
	}
	reply, err := f.kv.Txn(ctx, &r.request)
	v := verdict{Succeeded: reply.GetSucceeded(), Revision: reply.GetHeader().GetRevision()}
	for _, response := range reply.GetResponses() {
		for _, kv := range response.GetResponseRange().GetKvs() {
			v.KV = kv
		}
	}
	return v, err
}

// floorBatch is the most writes that etcd takes as the children of one transaction.
const floorBatch = 127

// batchedGets is the floor of shared Gets: each call reads floorBatch keys.
func batchedGets(ctx context.Context, r round) (work, error) {
	keys, revisions, err := r.stored(ctx, r.callers*floorBatch)
	requests := make([]pb.TxnRequest, r.callers)
	for i, key := range keys {
		requests[i/floorBatch].Success = append(requests[i/floorBatch].Success, rpc.RangeOp(&pb.RangeRequest{Key: []byte(key)}))
	}
	return work{
		do: func(ctx context.Context, caller, _ int) error {
			reply, err := r.floor.kv.Txn(ctx, &requests[caller])
			return expect(len(reply.GetResponses()) == floorBatch, err)
		},
		check: r.at(revisions, func() int { return len(keys) }),
	}, err
}

// batchedUpdates is the floor of shared writes: each call updates floorBatch keys, each
// under its own comparison.
func batchedUpdates(ctx context.Context, r round) (work, error) {
	keys, revisions, err := r.stored(ctx, r.callers*floorBatch)
	if err != nil {
		return work{}, err
	}
	requests := make([]pb.TxnRequest, r.callers)
	for i, key := range keys {
		requests[i/floorBatch].Success = append(requests[i/floorBatch].Success, rpc.TxnOp(&pb.TxnRequest{
			Compare: []*pb.Compare{rpc.ModRevisionIs([]byte(key), 0)},
			Success: []*pb.RequestOp{rpc.PutOp(&pb.PutRequest{Key: []byte(key), Value: r.value})},
			Failure: []*pb.RequestOp{rpc.RangeOp(&pb.RangeRequest{Key: []byte(key)})},
		}))
	}
	return work{
		do: func(ctx context.Context, caller, _ int) error {
			own := revisions[caller*floorBatch:][:floorBatch]
			for i, child := range requests[caller].Success {
				child.GetRequestTxn().Compare[0].TargetUnion.(*pb.Compare_ModRevision).ModRevision = own[i]
			}
			reply, err := r.floor.kv.Txn(ctx, &requests[caller])
			for i := range own {
				own[i] = reply.GetHeader().GetRevision()
			}
			return err
		},
		check: r.at(revisions, func() int { return len(keys) + r.ops*floorBatch }),
	}, nil
}
