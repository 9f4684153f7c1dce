// Package rpc spells etcd's requests.
package rpc

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// ModRevisionIs holds while key is at revision; 0 means absent.
func ModRevisionIs(key []byte, revision int64) *pb.Compare {
	return &pb.Compare{Key: key, Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: revision}}
}

// RangeOp wraps a read.
func RangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

// PutOp wraps a put.
func PutOp(r *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}}
}

// DeleteOp deletes one key.
func DeleteOp(key []byte) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: key}}}
}

// TxnOp wraps a nested transaction.
func TxnOp(r *pb.TxnRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: r}}
}

// Found returns what a read of one key found, or nil.
func Found(r *pb.RangeResponse) *mvccpb.KeyValue {
	if kvs := r.GetKvs(); len(kvs) > 0 {
		return kvs[0]
	}
	return nil
}

// PrefixRange returns the bounds of the keys that start with prefix.
func PrefixRange(prefix string) (start, end string) {
	if prefix == "" {
		return "\x00", "\x00"
	}
	return prefix, clientv3.GetPrefixRangeEnd(prefix)
}

// UnchangedSince holds while no key under prefix was written after revision. It cannot
// see that one was deleted.
func UnchangedSince(prefix string, revision int64) *pb.Compare {
	start, end := PrefixRange(prefix)
	c := ModRevisionIs([]byte(start), revision+1)
	c.Result, c.RangeEnd = pb.Compare_LESS, []byte(end)
	return c
}

// WrittenKey returns the key of a put or the first of a delete, and otherwise nil.
func WrittenKey(op *pb.RequestOp) []byte {
	if put := op.GetRequestPut(); put != nil {
		return put.Key
	}
	return op.GetRequestDeleteRange().GetKey()
}

// EachOp shows visit every operation of t, in both branches and at any depth, until that
// returns false. It reports whether it never did.
func EachOp(t *pb.TxnRequest, visit func(*pb.RequestOp) bool) bool {
	for _, ops := range [...][]*pb.RequestOp{t.GetSuccess(), t.GetFailure()} {
		for _, op := range ops {
			if nested := op.GetRequestTxn(); !visit(op) || nested != nil && !EachOp(nested, visit) {
				return false
			}
		}
	}
	return true
}

// Writes reports whether op is a put or a delete, or holds one.
func Writes(op *pb.RequestOp) bool {
	if nested := op.GetRequestTxn(); nested != nil {
		return !ReadOnly(nested)
	}
	return op.GetRequestRange() == nil
}

// ReadOnly reports whether t has no put and no delete.
func ReadOnly(t *pb.TxnRequest) bool {
	return !slices.ContainsFunc(t.Success, Writes) && !slices.ContainsFunc(t.Failure, Writes)
}
