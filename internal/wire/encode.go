package wire

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// The numbers in this file are those of the fields in etcd's rpc.proto.

// knowsAllFields is false if the program was built with a newer etcd API, in which the messages of a
// transaction have more fields than this file writes.
var knowsAllFields = countFields(&pb.TxnRequest{}, &pb.Compare{}, &pb.RequestOp{}, &pb.RangeRequest{}, &pb.PutRequest{}, &pb.DeleteRangeRequest{}) == 3+9+4+13+6+3

func countFields(messages ...proto.Message) (n int) {
	for _, m := range messages {
		n += m.ProtoReflect().Descriptor().Fields().Len()
	}
	return n
}

func appendTxn(b []byte, t *pb.TxnRequest) []byte {
	for _, c := range t.GetCompare() {
		b = appendMessage(b, 1, c, appendCompare)
	}
	for _, op := range t.GetSuccess() {
		b = appendMessage(b, 2, op, appendOp)
	}
	for _, op := range t.GetFailure() {
		b = appendMessage(b, 3, op, appendOp)
	}
	return appendUnknown(b, t)
}

func appendCompare(b []byte, c *pb.Compare) []byte {
	b = appendInts(b, 1, int64(c.GetResult()), int64(c.GetTarget()))
	b = appendBytes(b, 3, c.GetKey())
	b = appendBytes(b, 64, c.GetRangeEnd())
	// The chosen field of a oneof is written even if it is zero.
	switch target := c.GetTargetUnion().(type) {
	case *pb.Compare_Version:
		b = appendVarint(b, 4, target.Version)
	case *pb.Compare_CreateRevision:
		b = appendVarint(b, 5, target.CreateRevision)
	case *pb.Compare_ModRevision:
		b = appendVarint(b, 6, target.ModRevision)
	case *pb.Compare_Value:
		b = protowire.AppendBytes(protowire.AppendTag(b, 7, protowire.BytesType), target.Value)
	case *pb.Compare_Lease:
		b = appendVarint(b, 8, target.Lease)
	}
	return appendUnknown(b, c)
}

func appendOp(b []byte, op *pb.RequestOp) []byte {
	switch r := op.GetRequest().(type) {
	case *pb.RequestOp_RequestRange:
		b = appendMessage(b, 1, r.RequestRange, appendRange)
	case *pb.RequestOp_RequestPut:
		b = appendMessage(b, 2, r.RequestPut, appendPut)
	case *pb.RequestOp_RequestDeleteRange:
		b = appendMessage(b, 3, r.RequestDeleteRange, appendDelete)
	case *pb.RequestOp_RequestTxn:
		b = appendMessage(b, 4, r.RequestTxn, appendTxn)
	}
	return appendUnknown(b, op)
}

func appendRange(b []byte, r *pb.RangeRequest) []byte {
	b = appendBytes(appendBytes(b, 1, r.GetKey()), 2, r.GetRangeEnd())
	b = appendInts(b, 3, r.GetLimit(), r.GetRevision(), int64(r.GetSortOrder()), int64(r.GetSortTarget()))
	b = appendBools(b, 7, r.GetSerializable(), r.GetKeysOnly(), r.GetCountOnly())
	b = appendInts(b, 10, r.GetMinModRevision(), r.GetMaxModRevision(), r.GetMinCreateRevision(), r.GetMaxCreateRevision())
	return appendUnknown(b, r)
}

func appendPut(b []byte, r *pb.PutRequest) []byte {
	b = appendBytes(appendBytes(b, 1, r.GetKey()), 2, r.GetValue())
	b = appendInts(b, 3, r.GetLease())
	return appendUnknown(appendBools(b, 4, r.GetPrevKv(), r.GetIgnoreValue(), r.GetIgnoreLease()), r)
}

func appendDelete(b []byte, r *pb.DeleteRangeRequest) []byte {
	b = appendBytes(appendBytes(b, 1, r.GetKey()), 2, r.GetRangeEnd())
	return appendUnknown(appendBools(b, 3, r.GetPrevKv()), r)
}

// appendMessage writes m as a field. The length comes first but is not known yet, so it leaves one
// byte for that, and moves the contents along if it takes more. That is quicker than measuring them.
func appendMessage[M proto.Message](b []byte, number protowire.Number, m M, appendFields func([]byte, M) []byte) []byte {
	b = append(protowire.AppendTag(b, number, protowire.BytesType), 0)
	start := len(b)
	b = appendFields(b, m)
	return slices.Replace(b, start-1, start, protowire.AppendVarint(make([]byte, 0, 10), uint64(len(b)-start))...)
}

func appendUnknown(b []byte, m proto.Message) []byte {
	return append(b, m.ProtoReflect().GetUnknown()...)
}

func appendVarint(b []byte, number protowire.Number, value int64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(b, number, protowire.VarintType), uint64(value))
}

// Each of the following leaves out a field that has its zero value.

func appendBytes(b []byte, number protowire.Number, value []byte) []byte {
	if len(value) == 0 {
		return b
	}
	return protowire.AppendBytes(protowire.AppendTag(b, number, protowire.BytesType), value)
}

// appendInts writes values as the fields from the number first on.
func appendInts(b []byte, first protowire.Number, values ...int64) []byte {
	for i, value := range values {
		if value != 0 {
			b = appendVarint(b, first+protowire.Number(i), value)
		}
	}
	return b
}

// appendBools is appendInts for booleans.
func appendBools(b []byte, first protowire.Number, values ...bool) []byte {
	for i, value := range values {
		if value {
			b = appendVarint(b, first+protowire.Number(i), 1)
		}
	}
	return b
}
