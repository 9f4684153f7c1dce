// Package model is a small model of etcd's compare-and-write, and a way to run a
// write against it under every sequence of faults. A test in package txn checks
// the model against real etcd.
package model

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Etcd knows keys and their past, comparisons of mod revisions, and leases that
// end only when revoked. It is safe for concurrent use.
type Etcd struct {
	mu       sync.Mutex
	revision int64
	kvs      map[string]*mvccpb.KeyValue // the values never change
	log      []*mvccpb.KeyValue          // every change; a delete has no Version
	leases   map[int64]bool
	changed  bool // by the request at hand
}

// New returns an Etcd as it is when first started.
func New() *Etcd {
	return &Etcd{revision: 1, kvs: map[string]*mvccpb.KeyValue{}, leases: map[int64]bool{}}
}

// Clone returns a copy that goes its own way.
func (e *Etcd) Clone() *Etcd {
	e.mu.Lock()
	defer e.mu.Unlock()
	return &Etcd{revision: e.revision, kvs: maps.Clone(e.kvs), log: slices.Clip(e.log), leases: maps.Clone(e.leases)}
}

// Get returns key, or nil.
func (e *Etcd) Get(key string) *mvccpb.KeyValue {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.kvs[key]
}

// At returns key as it was at revision, or nil.
func (e *Etcd) At(revision int64, key string) *mvccpb.KeyValue {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.at(revision)[key]
}

// Deleted returns the number of keys that were deleted at revision.
func (e *Etcd) Deleted(revision int64) (n int64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, kv := range e.log {
		if kv.ModRevision == revision && kv.Version == 0 {
			n++
		}
	}
	return n
}

// Leases returns those that have not been revoked.
func (e *Etcd) Leases() []int64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Sorted(maps.Keys(e.leases))
}

// Apply serves one request. Only the reply's outermost header is set.
func (e *Etcd) Apply(request proto.Message) (proto.Message, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.changed = false
	switch r := request.(type) {
	case *pb.TxnRequest:
		plan := e.plan(r)
		if !e.leasesExist(plan) {
			return nil, rpctypes.ErrGRPCLeaseNotFound
		}
		if e.readsTheFuture(plan) {
			return nil, rpctypes.ErrGRPCFutureRev
		}
		reply := e.execute(plan)
		reply.Header = e.commit()
		return reply, nil
	case *pb.RangeRequest:
		reply := e.get(r)
		reply.Header = e.commit()
		return reply, nil
	case *pb.PutRequest:
		if r.Lease != 0 && !e.leases[r.Lease] {
			return nil, rpctypes.ErrGRPCLeaseNotFound
		}
		e.put(r)
		return &pb.PutResponse{Header: e.commit()}, nil
	case *pb.DeleteRangeRequest:
		return &pb.DeleteRangeResponse{Deleted: e.remove(string(r.Key)), Header: e.commit()}, nil
	case *pb.LeaseGrantRequest:
		id := cmp.Or(r.ID, 1000*e.revision+int64(len(e.leases)))
		e.leases[id] = true
		return &pb.LeaseGrantResponse{ID: id, TTL: r.TTL, Header: e.commit()}, nil
	case *pb.LeaseRevokeRequest:
		if !e.leases[r.ID] {
			return nil, rpctypes.ErrGRPCLeaseNotFound
		}
		delete(e.leases, r.ID)
		for key, kv := range e.kvs {
			if kv.Lease == r.ID {
				e.remove(key)
			}
		}
		return &pb.LeaseRevokeResponse{Header: e.commit()}, nil
	default:
		return nil, errUnimplemented
	}
}

var errUnimplemented = status.Error(codes.Unimplemented, "not in the model")

// commit ends a request, which takes one revision if it changed anything.
func (e *Etcd) commit() *pb.ResponseHeader {
	if e.changed {
		e.revision++
	}
	return &pb.ResponseHeader{Revision: e.revision}
}

// plan is the branches that a transaction takes. They are all chosen first.
type plan struct {
	succeeded bool
	ops       []*pb.RequestOp
	nested    map[int]plan // by index in ops
}

func (e *Etcd) plan(r *pb.TxnRequest) plan {
	p := plan{ops: r.Failure}
	p.succeeded = !slices.ContainsFunc(r.Compare, func(c *pb.Compare) bool {
		kvs := within(e.kvs, c.Key, c.RangeEnd)
		if len(kvs) == 0 {
			kvs = append(kvs, nil)
		}
		want := map[pb.Compare_CompareResult]int{pb.Compare_LESS: -1, pb.Compare_GREATER: 1}[c.Result]
		return slices.ContainsFunc(kvs, func(kv *mvccpb.KeyValue) bool { return cmp.Compare(kv.GetModRevision(), c.GetModRevision()) != want })
	})
	if p.succeeded {
		p.ops = r.Success
	}
	for i, op := range p.ops {
		if child := op.GetRequestTxn(); child != nil {
			if p.nested == nil {
				p.nested = map[int]plan{}
			}
			p.nested[i] = e.plan(child)
		}
	}
	return p
}

func (e *Etcd) leasesExist(p plan) bool {
	for i, op := range p.ops {
		if lease := op.GetRequestPut().GetLease(); lease != 0 && !e.leases[lease] || !e.leasesExist(p.nested[i]) {
			return false
		}
	}
	return true
}

func (e *Etcd) readsTheFuture(p plan) bool {
	for i, op := range p.ops {
		if op.GetRequestRange().GetRevision() > e.revision || e.readsTheFuture(p.nested[i]) {
			return true
		}
	}
	return false
}

func (e *Etcd) execute(p plan) *pb.TxnResponse {
	reply := &pb.TxnResponse{Succeeded: p.succeeded}
	for i, op := range p.ops {
		result := &pb.ResponseOp{}
		switch r := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			result.Response = &pb.ResponseOp_ResponseRange{ResponseRange: e.get(r.RequestRange)}
		case *pb.RequestOp_RequestPut:
			e.put(r.RequestPut)
			result.Response = &pb.ResponseOp_ResponsePut{ResponsePut: &pb.PutResponse{}}
		case *pb.RequestOp_RequestDeleteRange:
			var deleted int64
			for _, kv := range within(e.kvs, r.RequestDeleteRange.Key, r.RequestDeleteRange.RangeEnd) {
				deleted += e.remove(string(kv.Key))
			}
			result.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: &pb.DeleteRangeResponse{Deleted: deleted}}
		case *pb.RequestOp_RequestTxn:
			result.Response = &pb.ResponseOp_ResponseTxn{ResponseTxn: e.execute(p.nested[i])}
		}
		reply.Responses = append(reply.Responses, result)
	}
	return reply
}

// within returns the keys from start until end, or start alone if end is empty.
func within(kvs map[string]*mvccpb.KeyValue, start, end []byte) (found []*mvccpb.KeyValue) {
	if kv := kvs[string(start)]; len(end) == 0 && kv != nil {
		return append(found, kv)
	} else if len(end) == 0 {
		return nil
	}
	for _, key := range slices.Sorted(maps.Keys(kvs)) {
		if key >= string(start) && key < string(end) {
			found = append(found, kvs[key])
		}
	}
	return found
}

// at returns the keys as they were at revision, or as they are if that is 0.
func (e *Etcd) at(revision int64) map[string]*mvccpb.KeyValue {
	if revision == 0 {
		return e.kvs
	}
	kvs := map[string]*mvccpb.KeyValue{}
	for _, kv := range e.log {
		if kv.ModRevision <= revision {
			kvs[string(kv.Key)] = kv
		}
	}
	maps.DeleteFunc(kvs, func(_ string, kv *mvccpb.KeyValue) bool { return kv.Version == 0 })
	return kvs
}

func (e *Etcd) get(r *pb.RangeRequest) *pb.RangeResponse {
	kvs := within(e.at(r.Revision), r.Key, r.RangeEnd)
	if r.CountOnly {
		return &pb.RangeResponse{Count: int64(len(kvs))}
	}
	for i, kv := range kvs {
		if r.KeysOnly {
			kvs[i] = &mvccpb.KeyValue{Key: kv.Key, CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version}
		}
	}
	return &pb.RangeResponse{Kvs: kvs, Count: int64(len(kvs))}
}

func (e *Etcd) put(r *pb.PutRequest) {
	old := e.kvs[string(r.Key)]
	kv := &mvccpb.KeyValue{
		Key: bytes.Clone(r.Key), Value: bytes.Clone(r.Value), Lease: r.Lease, Version: old.GetVersion() + 1,
		CreateRevision: cmp.Or(old.GetCreateRevision(), e.revision+1), ModRevision: e.revision + 1,
	}
	if r.IgnoreLease {
		kv.Lease = old.GetLease()
	}
	e.kvs[string(r.Key)], e.log, e.changed = kv, append(e.log, kv), true
}

func (e *Etcd) remove(key string) (deleted int64) {
	if e.kvs[key] == nil {
		return 0
	}
	delete(e.kvs, key)
	e.log, e.changed = append(e.log, &mvccpb.KeyValue{Key: []byte(key), ModRevision: e.revision + 1}), true
	return 1
}

// Conn is a gRPC connection whose unary calls a function serves.
type Conn func(ctx context.Context, request proto.Message) (proto.Message, error)

// Invoke implements grpc.ClientConnInterface.
func (c Conn) Invoke(ctx context.Context, _ string, request, reply any, _ ...grpc.CallOption) error {
	answer, err := c(ctx, request.(proto.Message))
	if err == nil {
		proto.Merge(reply.(proto.Message), answer)
	}
	return err
}

// NewStream implements grpc.ClientConnInterface, and always fails.
func (Conn) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, errUnimplemented
}
