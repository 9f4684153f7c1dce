package txn

import (
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/op"
)

// encode returns the transaction for r, with a receipt if s is not nil. It
// borrows r's values. The failure branch reads the slot, the guards and the
// current values, in that order, for decode to tell which comparison was lost.
func encode(r Request, s *slot) *pb.TxnRequest {
	t := &pb.TxnRequest{}
	if s != nil {
		key := []byte(s.key)
		t.Compare = append(t.Compare, op.ModRevisionIs(key, s.revision))
		t.Success = append(t.Success, op.Put(&pb.PutRequest{Key: key, Value: []byte(receiptValue), IgnoreLease: true}))
		t.Failure = append(t.Failure, op.Range(&pb.RangeRequest{Key: key, KeysOnly: true}))
	}
	for _, g := range r.Guards {
		key := []byte(g.Key)
		t.Compare = append(t.Compare, op.ModRevisionIs(key, g.ModRevision))
		t.Failure = append(t.Failure, op.Range(&pb.RangeRequest{Key: key, KeysOnly: true}))
	}
	for _, w := range r.Writes {
		key := []byte(w.Key)
		t.Compare = append(t.Compare, op.ModRevisionIs(key, w.ExpectedRevision))
		if w.Delete {
			t.Success = append(t.Success, op.Delete(key))
		} else {
			t.Success = append(t.Success, op.Put(&pb.PutRequest{Key: key, Value: w.Value, Lease: int64(w.LeaseID)}))
		}
		if r.GetOnFailure {
			t.Failure = append(t.Failure, op.Range(&pb.RangeRequest{Key: key}))
		}
	}
	return t
}

// errSlotGone means that an attempt was not applied because its slot had gone.
var errSlotGone = errors.New("the receipt slot is gone")

// decode reads the reply to encode(r, s). After an error, r was not applied.
func decode(r Request, s *slot, reply *pb.TxnResponse) (Result, error) {
	result := Result{Succeeded: reply.Succeeded, Revision: reply.GetHeader().GetRevision()}
	if reply.Succeeded {
		return result, nil
	}
	reads, complete := reply.Responses, true
	next := func() (kv *mvccpb.KeyValue) {
		if complete = len(reads) > 0; complete {
			kv, reads = op.Found(reads[0].GetResponseRange()), reads[1:]
		}
		return kv
	}
	if s != nil && next().GetModRevision() != s.revision {
		return Result{}, errSlotGone
	}
	for _, g := range r.Guards {
		if found := next().GetModRevision(); complete && found != g.ModRevision {
			return Result{}, fmt.Errorf("%w: %s is at revision %d, not %d", ErrGuardFailed, fault.Key(g.Key), found, g.ModRevision)
		}
	}
	if r.GetOnFailure {
		result.Current = make([]*mvccpb.KeyValue, len(r.Writes))
		for i := range result.Current {
			result.Current[i] = next()
		}
	}
	if !complete {
		return Result{}, fmt.Errorf("%w: the reply to a lost comparison is incomplete", ErrUnavailable)
	}
	return result, nil
}
