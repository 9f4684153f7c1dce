package client

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"
)

// requests makes random requests of every kind, valid and not, on eight keys and a few leases.
type requests struct {
	*rand.Rand
	revision  int64 // the cluster's
	wholeKeys bool  // ranges may cover the whole key space
}

func oneOf[T any](r *requests, choices ...T) T { return choices[r.IntN(len(choices))] }

func (r *requests) rarely() bool    { return r.IntN(40) == 0 }
func (r *requests) sometimes() bool { return r.IntN(5) == 0 }

// maybe returns value sometimes, and otherwise the zero value.
func maybe[T any](r *requests, value T) (zero T) {
	if r.sometimes() {
		return value
	}
	return zero
}

func (r *requests) key() []byte {
	if r.IntN(100) == 0 {
		return nil
	}
	return fmt.Append(nil, "k", r.IntN(8))
}

func (r *requests) span() (key, end []byte) {
	switch key = r.key(); {
	case r.wholeKeys && r.rarely():
		return []byte{0}, []byte{0}
	case r.IntN(3) > 0:
		return key, nil
	default:
		return key, oneOf(r, r.key(), []byte("k6"), []byte("l"), []byte{0})
	}
}

// anyRevision may be negative, compacted, current or in the future.
func (r *requests) anyRevision() int64 {
	return oneOf(r, -1, 1, r.revision, r.revision+1000, max(r.revision-r.Int64N(8), 1), max(r.revision-r.Int64N(40), 1))
}

func (r *requests) lease() int64 { return 1 + r.Int64N(4) }

// enum returns one of n values, or rarely one that is not defined.
func (r *requests) enum(n int32) int32 {
	if r.rarely() {
		return 9
	}
	return r.Int32N(n)
}

func (r *requests) read() *pb.RangeRequest {
	q := &pb.RangeRequest{Limit: oneOf[int64](r, 0, 0, 1, 2, 100, -1), Revision: maybe(r, r.anyRevision())}
	q.Key, q.RangeEnd = r.span()
	if r.IntN(2) == 0 {
		q.KeysOnly, q.CountOnly, q.Serializable = r.sometimes(), r.sometimes(), r.sometimes()
		q.SortOrder, q.SortTarget = maybe(r, pb.RangeRequest_SortOrder(r.enum(3))), maybe(r, pb.RangeRequest_SortTarget(r.enum(5)))
	}
	if q.SortTarget > pb.RangeRequest_VALUE && os.Getenv("ETCDTEST_BINARY") != "" {
		q.SortTarget = pb.RangeRequest_VALUE // before 3.6, an undefined one crashes etcd
	}
	if r.sometimes() {
		*oneOf(r, &q.MinModRevision, &q.MaxModRevision, &q.MinCreateRevision, &q.MaxCreateRevision) = r.anyRevision()
	}
	return q
}

func (r *requests) put() *pb.PutRequest {
	p := &pb.PutRequest{Key: r.key(), Value: fmt.Append(nil, r.IntN(3)), Lease: maybe(r, r.lease()), PrevKv: r.IntN(3) == 0}
	switch r.IntN(30) {
	case 0, 1:
		p.IgnoreValue, p.Value = true, maybe(r, p.Value)
	case 2, 3:
		p.IgnoreLease = true
	case 4:
		p.Value = nil
	case 5:
		if r.sometimes() { // over etcd's limit, or over the client's
			p.Value = bytes.Repeat([]byte{'v'}, oneOf(r, 1600<<10, 2100<<10))
		}
	}
	return p
}

func (r *requests) remove() *pb.DeleteRangeRequest {
	d := &pb.DeleteRangeRequest{Key: r.key(), PrevKv: r.IntN(2) == 0}
	if r.sometimes() {
		d.Key, d.RangeEnd = r.span()
	}
	return d
}

func (r *requests) compare() *pb.Compare {
	c := &pb.Compare{Result: pb.Compare_CompareResult(r.enum(4))}
	c.Key, c.RangeEnd = r.span()
	switch c.Target = pb.Compare_CompareTarget(r.enum(5)); c.Target {
	case pb.Compare_VERSION:
		c.TargetUnion = &pb.Compare_Version{Version: r.Int64N(3)}
	case pb.Compare_CREATE:
		c.TargetUnion = &pb.Compare_CreateRevision{CreateRevision: oneOf(r, 0, r.anyRevision())}
	case pb.Compare_MOD:
		c.TargetUnion = &pb.Compare_ModRevision{ModRevision: oneOf(r, 0, r.anyRevision())}
	case pb.Compare_VALUE:
		c.TargetUnion = &pb.Compare_Value{Value: fmt.Append(nil, r.IntN(3))}
	case pb.Compare_LEASE:
		c.TargetUnion = &pb.Compare_Lease{Lease: oneOf(r, 0, r.lease())}
	}
	if r.rarely() { // the operand no longer matches the target
		c.Target = pb.Compare_CompareTarget(r.enum(5))
	}
	return c
}

func (r *requests) txn(depth int) *pb.TxnRequest {
	t := &pb.TxnRequest{}
	for range r.IntN(3) {
		t.Compare = append(t.Compare, r.compare())
	}
	for _, branch := range []*[]*pb.RequestOp{&t.Success, &t.Failure} {
		for range r.IntN(3) {
			op := &pb.RequestOp{}
			switch n := r.IntN(60); {
			case n < 20:
				op.Request = &pb.RequestOp_RequestPut{RequestPut: r.put()}
			case n < 30:
				op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r.remove()}
			case n < 40 && depth > 0:
				op.Request = &pb.RequestOp_RequestTxn{RequestTxn: r.txn(depth - 1)}
			case n < 59:
				op.Request = &pb.RequestOp_RequestRange{RequestRange: r.read()}
			}
			*branch = append(*branch, op)
		}
		boundDeletesOfPutKeys(*branch)
	}
	if r.rarely() { // around the limit on operations
		for n := 127 + r.IntN(3); len(t.Success) < n; {
			t.Success = append(t.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte("k0")}}})
		}
	}
	return t
}

// boundDeletesOfPutKeys gives an end to each delete that has none, if the branch also puts a key in its
// range. etcd refuses such a branch only if the range has an end. Otherwise it applies both, and after a
// compaction at that revision, a read of the key ends the server.
func boundDeletesOfPutKeys(branch []*pb.RequestOp) {
	ops := slices.Clone(branch)
	for i := 0; i < len(ops); i++ {
		nested := ops[i].GetRequestTxn()
		ops = slices.Concat(ops, nested.GetSuccess(), nested.GetFailure())
	}
	for _, op := range ops {
		remove := op.GetRequestDeleteRange()
		if bytes.Equal(remove.GetRangeEnd(), []byte{0}) && slices.ContainsFunc(ops, func(other *pb.RequestOp) bool {
			return other.GetRequestPut() != nil && bytes.Compare(other.GetRequestPut().Key, remove.Key) >= 0
		}) {
			remove.RangeEnd = []byte{0xff}
		}
	}
}

// next returns a request. streamed says to send a RangeRequest as a RangeStream.
func (r *requests) next() (request proto.Message, streamed bool) {
	switch n := r.IntN(100); {
	case n < 25:
		return r.read(), n < 5
	case n < 42:
		return r.put(), false
	case n < 48:
		return r.remove(), false
	case n < 84:
		return r.txn(2), false
	case n < 86:
		return &pb.CompactionRequest{Revision: r.anyRevision(), Physical: r.sometimes()}, false
	case n < 91:
		return &pb.LeaseGrantRequest{ID: r.lease(), TTL: oneOf[int64](r, 3600, 7200, clientv3.MaxLeaseTTL+1)}, false
	default:
		return oneOf[proto.Message](r, &pb.LeaseRevokeRequest{ID: r.lease()}, &pb.LeaseKeepAliveRequest{ID: r.lease()},
			&pb.LeaseTimeToLiveRequest{ID: r.lease(), Keys: r.IntN(2) == 0}, &pb.LeaseLeasesRequest{}), false
	}
}
