package wire

import (
	"bytes"
	"iter"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
)

// A field's tag is its number in etcd's rpc.proto or kv.proto, shifted left by 3, with one of these types.
const varint, delimited = byte(protowire.VarintType), byte(protowire.BytesType)

// maxDepth is as deep as this library nests transactions. It also bounds the recursion.
const maxDepth = 4

// decoder decodes one reply. It knows the fields that etcd sends in bulk, and gives up on any other.
type decoder struct {
	slab   bool // the result may point into the input
	gaveUp bool
}

// field is the value of a field: a number if its type is varint, and otherwise bytes.
type field struct {
	number int64
	bytes  []byte
}

// fields yields the tag and the value of each field in b, until the decoder gives up.
func (d *decoder) fields(b []byte) iter.Seq2[byte, field] {
	return func(yield func(byte, field) bool) {
		for len(b) > 0 && !d.gaveUp {
			f, size := cut(b)
			if d.gaveUp = size < 0; d.gaveUp || !yield(b[0], f) {
				return
			}
			b = b[1+size:]
		}
	}
}

// cut reads the field that b starts with. It returns the size of what follows the tag, or a negative
// number if the field is malformed or its tag takes more than one byte.
func cut(b []byte) (f field, size int) {
	switch b[0] & 0x87 {
	case varint:
		number, size := protowire.ConsumeVarint(b[1:])
		return field{number: int64(number)}, size
	case delimited:
		f.bytes, size = protowire.ConsumeBytes(b[1:])
		return f, size
	default:
		return f, -1
	}
}

// message decodes b into m, and reports whether it could.
func (d *decoder) message(b []byte, m any) bool {
	switch m := m.(type) {
	case *pb.RangeResponse:
		m.Reset()
		d.rangeResponse(b, m, &pb.ResponseHeader{})
	case *pb.RangeStreamResponse:
		m.Reset()
		for tag, f := range d.fields(b) {
			d.gaveUp = tag != 1<<3|delimited || m.RangeResponse != nil
			m.RangeResponse = d.rangeResponse(f.bytes, &pb.RangeResponse{}, &pb.ResponseHeader{})
		}
	case *pb.TxnResponse:
		m.Reset()
		d.txnResponse(b, m, &pb.ResponseHeader{}, 0)
	case *pb.WatchResponse:
		m.Reset()
		d.watchResponse(b, m)
	default:
		return false
	}
	return !d.gaveUp
}

// Each of the following fills in m. One that takes a header uses it if b has one, so that its caller
// can allocate the two together.

func (d *decoder) txnResponse(b []byte, m *pb.TxnResponse, header *pb.ResponseHeader, depth int) *pb.TxnResponse {
	d.gaveUp = d.gaveUp || depth > maxDepth
	for tag, f := range d.fields(b) {
		switch tag {
		case 1<<3 | delimited:
			m.Header = d.header(f.bytes, header)
		case 2<<3 | varint:
			m.Succeeded = f.number != 0
		case 3<<3 | delimited:
			m.Responses = append(m.Responses, d.responseOp(f.bytes, depth))
		default:
			d.gaveUp = true
		}
	}
	return m
}

// response holds the messages of the response to one operation, which so takes one allocation.
type response[Kind, Message any] struct {
	op      pb.ResponseOp
	kind    Kind
	message Message
	header  pb.ResponseHeader
}

func (d *decoder) responseOp(b []byte, depth int) (op *pb.ResponseOp) {
	for tag, f := range d.fields(b) {
		switch d.gaveUp = op != nil; tag {
		case 1<<3 | delimited:
			r := &response[pb.ResponseOp_ResponseRange, pb.RangeResponse]{}
			op, r.op.Response, r.kind.ResponseRange = &r.op, &r.kind, d.rangeResponse(f.bytes, &r.message, &r.header)
		case 2<<3 | delimited:
			r := &response[pb.ResponseOp_ResponsePut, pb.PutResponse]{}
			op, r.op.Response, r.kind.ResponsePut = &r.op, &r.kind, d.putResponse(f.bytes, &r.message, &r.header)
		case 3<<3 | delimited:
			r := &response[pb.ResponseOp_ResponseDeleteRange, pb.DeleteRangeResponse]{}
			op, r.op.Response, r.kind.ResponseDeleteRange = &r.op, &r.kind, d.deleteResponse(f.bytes, &r.message, &r.header)
		case 4<<3 | delimited:
			r := &response[pb.ResponseOp_ResponseTxn, pb.TxnResponse]{}
			op, r.op.Response, r.kind.ResponseTxn = &r.op, &r.kind, d.txnResponse(f.bytes, &r.message, &r.header, depth+1)
		default:
			d.gaveUp = true
		}
	}
	d.gaveUp = d.gaveUp || op == nil
	return op
}

func (d *decoder) rangeResponse(b []byte, m *pb.RangeResponse, header *pb.ResponseHeader) *pb.RangeResponse {
	var slab []mvccpb.KeyValue
	if d.slab {
		count := 0
		for tag := range d.fields(b) {
			if tag == 2<<3|delimited {
				count++
			}
		}
		slab, m.Kvs = make([]mvccpb.KeyValue, count), slices.Grow(m.Kvs, count)
	}
	for tag, f := range d.fields(b) {
		switch {
		case tag == 1<<3|delimited:
			m.Header = d.header(f.bytes, header)
		case tag == 2<<3|delimited && d.slab:
			m.Kvs = append(m.Kvs, d.keyValue(f.bytes, &slab[len(m.Kvs)]))
		case tag == 2<<3|delimited:
			m.Kvs = append(m.Kvs, d.keyValue(f.bytes, nil))
		case tag == 3<<3|varint:
			m.More = f.number != 0
		case tag == 4<<3|varint:
			m.Count = f.number
		default:
			d.gaveUp = true
		}
	}
	return m
}

func (d *decoder) putResponse(b []byte, m *pb.PutResponse, header *pb.ResponseHeader) *pb.PutResponse {
	for tag, f := range d.fields(b) {
		switch tag {
		case 1<<3 | delimited:
			m.Header = d.header(f.bytes, header)
		case 2<<3 | delimited:
			m.PrevKv = d.keyValue(f.bytes, m.PrevKv)
		default:
			d.gaveUp = true
		}
	}
	return m
}

func (d *decoder) deleteResponse(b []byte, m *pb.DeleteRangeResponse, header *pb.ResponseHeader) *pb.DeleteRangeResponse {
	for tag, f := range d.fields(b) {
		switch tag {
		case 1<<3 | delimited:
			m.Header = d.header(f.bytes, header)
		case 2<<3 | varint:
			m.Deleted = f.number
		default:
			d.gaveUp = true
		}
	}
	return m
}

func (d *decoder) watchResponse(b []byte, m *pb.WatchResponse) {
	header := &pb.ResponseHeader{}
	for tag, f := range d.fields(b) {
		switch tag {
		case 1<<3 | delimited:
			m.Header = d.header(f.bytes, header)
		case 2<<3 | varint:
			m.WatchId = f.number
		case 11<<3 | delimited:
			m.Events = append(m.Events, d.event(f.bytes, &mvccpb.Event{}))
		default:
			d.gaveUp = true
		}
	}
}

func (d *decoder) event(b []byte, m *mvccpb.Event) *mvccpb.Event {
	for tag, f := range d.fields(b) {
		switch tag {
		case 1<<3 | varint:
			m.Type = mvccpb.Event_EventType(f.number)
		case 2<<3 | delimited:
			m.Kv = d.keyValue(f.bytes, m.Kv)
		case 3<<3 | delimited:
			m.PrevKv = d.keyValue(f.bytes, m.PrevKv)
		default:
			d.gaveUp = true
		}
	}
	return m
}

func (d *decoder) header(b []byte, m *pb.ResponseHeader) *pb.ResponseHeader {
	for tag, f := range d.fields(b) {
		switch tag {
		case 1<<3 | varint:
			m.ClusterId = uint64(f.number)
		case 2<<3 | varint:
			m.MemberId = uint64(f.number)
		case 3<<3 | varint:
			m.Revision = f.number
		case 4<<3 | varint:
			m.RaftTerm = uint64(f.number)
		default:
			d.gaveUp = true
		}
	}
	return m
}

// keyValue allocates m if it is nil.
func (d *decoder) keyValue(b []byte, m *mvccpb.KeyValue) *mvccpb.KeyValue {
	if m == nil {
		m = &mvccpb.KeyValue{}
	}
	for tag, f := range d.fields(b) {
		switch tag {
		case 1<<3 | delimited:
			m.Key = d.keep(f.bytes)
		case 2<<3 | varint:
			m.CreateRevision = f.number
		case 3<<3 | varint:
			m.ModRevision = f.number
		case 4<<3 | varint:
			m.Version = f.number
		case 5<<3 | delimited:
			m.Value = d.keep(f.bytes)
		case 6<<3 | varint:
			m.Lease = f.number
		default:
			d.gaveUp = true
		}
	}
	return m
}

// keep returns b in a form that outlasts the decoding.
func (d *decoder) keep(b []byte) []byte {
	if d.slab {
		return b[:len(b):len(b)]
	}
	return bytes.Clone(b)
}
