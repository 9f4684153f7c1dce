package read

import (
	"bytes"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// slabCodec makes the keys and values of a Range or RangeStream reply share one
// buffer. They do not overlap, and appending to one does not touch the next.
var slabCodec = grpc.ForceCodecV2(codec{encoding.GetCodecV2(grpcproto.Name)})

type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(data mem.BufferSlice, message any) error {
	switch m := message.(type) {
	case *pb.RangeResponse:
		if decodeRange(join(data), m) {
			return nil
		}
	case *pb.RangeStreamResponse:
		if decodeChunk(join(data), m) {
			return nil
		}
	}
	// Whatever is unusual or malformed is the generated code's to judge.
	return c.CodecV2.Unmarshal(data, message)
}

// join is data.Materialize without the cost of zeroing the buffer first.
func join(data mem.BufferSlice) []byte {
	parts := make([][]byte, len(data))
	for i, buffer := range data {
		parts[i] = buffer.ReadOnlyData()
	}
	return bytes.Join(parts, nil)
}

// Each field's tag as etcd writes it: one byte.
const (
	varint, delimited = byte(protowire.VarintType), byte(protowire.BytesType)

	chunkRange = 1<<3 | delimited

	rangeHeader = 1<<3 | delimited
	rangeKvs    = 2<<3 | delimited
	rangeMore   = 3<<3 | varint
	rangeCount  = 4<<3 | varint

	kvKey            = 1<<3 | delimited
	kvCreateRevision = 2<<3 | varint
	kvModRevision    = 3<<3 | varint
	kvVersion        = 4<<3 | varint
	kvValue          = 5<<3 | delimited
	kvLease          = 6<<3 | varint
)

// field is one field of a message. Its tag is 0 if it could not be read.
type field struct {
	tag    byte
	number int64
	bytes  []byte
}

// cut splits the first field from b, which is not empty.
func cut(b []byte) (f field, rest []byte) {
	tag, size := b[0], -1
	switch tag & 0x87 {
	case varint:
		var number uint64
		number, size = protowire.ConsumeVarint(b[1:])
		f.number = int64(number)
	case delimited:
		f.bytes, size = protowire.ConsumeBytes(b[1:])
		f.bytes = f.bytes[:len(f.bytes):len(f.bytes)]
	}
	if size < 0 {
		return field{}, nil
	}
	f.tag = tag
	return f, b[1+size:]
}

func decodeChunk(b []byte, m *pb.RangeStreamResponse) bool {
	if len(b) == 0 {
		return false
	}
	f, rest := cut(b)
	m.RangeResponse = &pb.RangeResponse{}
	return f.tag == chunkRange && len(rest) == 0 && decodeRange(f.bytes, m.RangeResponse)
}

func decodeRange(b []byte, m *pb.RangeResponse) bool {
	m.Reset()
	var f field
	count := 0
	for rest := b; len(rest) > 0; {
		f, rest = cut(rest)
		if f.tag == rangeKvs {
			count++
		}
	}
	slab := make([]mvccpb.KeyValue, count)
	if count > 0 {
		m.Kvs = make([]*mvccpb.KeyValue, 0, count)
	}
	for len(b) > 0 {
		switch f, b = cut(b); f.tag {
		case rangeKvs:
			kv := &slab[len(m.Kvs)]
			m.Kvs = append(m.Kvs, kv)
			if !decodeKeyValue(f.bytes, kv) {
				return false
			}
		case rangeHeader:
			repeated := m.Header != nil
			m.Header = &pb.ResponseHeader{}
			if repeated || proto.Unmarshal(f.bytes, m.Header) != nil {
				return false
			}
		case rangeMore:
			m.More = f.number != 0
		case rangeCount:
			m.Count = f.number
		default:
			return false
		}
	}
	return true
}

func decodeKeyValue(b []byte, kv *mvccpb.KeyValue) bool {
	for len(b) > 0 {
		var f field
		switch f, b = cut(b); f.tag {
		case kvKey:
			kv.Key = f.bytes
		case kvCreateRevision:
			kv.CreateRevision = f.number
		case kvModRevision:
			kv.ModRevision = f.number
		case kvVersion:
			kv.Version = f.number
		case kvValue:
			kv.Value = f.bytes
		case kvLease:
			kv.Lease = f.number
		default:
			return false
		}
	}
	return true
}
