package wire

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"testing"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

var separate, slab = codec{generated: encoding.GetCodecV2("proto")}, codec{encoding.GetCodecV2("proto"), true}

// oldCodec has gRPC's first interface for codecs.
type oldCodec struct{ encoding.Codec }

func (oldCodec) Name() string { return "proto" }

func TestProgramKeepsACodecThatItHasRegisteredTheOldWay(t *testing.T) {
	encoding.RegisterCodec(oldCodec{})
	defer encoding.RegisterCodecV2(separate.generated)
	assert.Equal(t, grpc.EmptyCallOption{}, Codec())
}

func replies() []proto.Message {
	return []proto.Message{&pb.RangeResponse{}, &pb.RangeStreamResponse{}, &pb.TxnResponse{}, &pb.WatchResponse{}}
}

// fill sets random fields of m. It works from the descriptor, so it knows fields that the codec does not.
func fill(random *rand.Rand, m protoreflect.Message, depth int) protoreflect.Message {
	for i := range m.Descriptor().Fields().Len() {
		field := m.Descriptor().Fields().Get(i)
		for range random.IntN(3) {
			number := []int64{0, 1, -1, 300, random.Int64()}[random.IntN(5)]
			var value protoreflect.Value
			switch field.Kind() {
			case protoreflect.BoolKind:
				value = protoreflect.ValueOfBool(number != 0)
			case protoreflect.Int64Kind:
				value = protoreflect.ValueOfInt64(number)
			case protoreflect.Uint64Kind:
				value = protoreflect.ValueOfUint64(uint64(number))
			case protoreflect.EnumKind:
				value = protoreflect.ValueOfEnum(protoreflect.EnumNumber(number))
			case protoreflect.BytesKind:
				value = protoreflect.ValueOfBytes(bytes.Repeat([]byte{byte(number)}, []int{0, 1, 127, 128, 20_000}[random.IntN(5)]))
			default:
			}
			switch {
			case value.IsValid():
				m.Set(field, value)
			case field.Message() == nil || depth == 0:
			case field.IsList():
				fill(random, m.Mutable(field).List().AppendMutable().Message(), depth-1)
			default:
				fill(random, m.Mutable(field).Message(), depth-1)
			}
		}
	}
	return m
}

func marshal(t testing.TB, m proto.Message) []byte {
	b, err := proto.Marshal(m)
	require.NoError(t, err)
	return b
}

// compare checks that the codec and the generated code agree on data, as a request and as each reply.
func compare(t *testing.T, data []byte) {
	if request := (&pb.TxnRequest{}); proto.Unmarshal(data, request) == nil {
		got, err := separate.Marshal(request)
		require.NoError(t, err)
		require.True(t, bytes.Equal(marshal(t, request), got.Materialize()), "the encoding of %v", request)
		got.Free()
	}
	for _, c := range []codec{separate, slab} {
		for _, got := range replies() {
			want := proto.Clone(got)
			wantErr := proto.Unmarshal(data, want)
			err := c.Unmarshal(mem.BufferSlice{mem.SliceBuffer(data[:len(data)/2]), mem.SliceBuffer(data[len(data)/2:])}, got)
			clear(*buffers{}.Get(len(data))) // most likely the buffer that was just decoded from
			require.Equal(t, wantErr == nil, err == nil)
			require.True(t, err != nil || proto.Equal(want, got), "want %v, got %v", want, got)
		}
	}
}

func TestRandomMessagesAgainstGeneratedCode(t *testing.T) {
	require.True(t, knowsAllFields, "etcd's API has a new field, which encode.go must write")
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		for _, m := range append(replies(), &pb.TxnRequest{}) {
			data := marshal(t, fill(random, m.ProtoReflect(), 5).Interface())
			compare(t, data)
			compare(t, bytes.Repeat(data, 2)) // which merges the two
			compare(t, data[:random.IntN(len(data)+1)])
		}
	}
}

func TestNilMessagesAreEncodedAsEmptyOnes(t *testing.T) {
	request := &pb.TxnRequest{Compare: []*pb.Compare{nil}, Success: []*pb.RequestOp{
		nil, {Request: &pb.RequestOp_RequestRange{}}, {Request: &pb.RequestOp_RequestPut{}},
		{Request: &pb.RequestOp_RequestDeleteRange{}}, {Request: &pb.RequestOp_RequestTxn{}},
	}}
	assert.Equal(t, marshal(t, request), appendTxn(nil, request))
}

func FuzzAgainstGeneratedCode(f *testing.F) {
	random := rand.New(rand.NewPCG(2, 2))
	for range 20 {
		for _, m := range append(replies(), &pb.TxnRequest{}) {
			if data := marshal(f, fill(random, m.ProtoReflect(), 4).Interface()); len(data) < 4096 {
				f.Add(data)
			}
		}
	}
	f.Fuzz(compare)
}

func found(keys int) *pb.RangeResponse {
	reply := &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: 9}, More: true, Count: 1 << 40}
	for range keys {
		reply.Kvs = append(reply.Kvs, &mvccpb.KeyValue{Key: []byte("k"), Value: make([]byte, 200), CreateRevision: 1, ModRevision: 2, Version: 3, Lease: -4})
	}
	return reply
}

func TestAllocationsOfAListDoNotGrowWithItsKeys(t *testing.T) {
	chunk := mem.BufferSlice{mem.SliceBuffer(marshal(t, &pb.RangeStreamResponse{RangeResponse: found(500)}))}
	var reply pb.RangeStreamResponse
	assert.Less(t, testing.AllocsPerRun(10, func() { _ = slab.Unmarshal(chunk, &reply) }), 10.0)
	assert.Len(t, reply.RangeResponse.Kvs, 500)
}

func TestOneCallersResponseKeepsNoOthersAlive(t *testing.T) {
	read := &pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: found(1)}}
	child := &pb.ResponseOp{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: &pb.TxnResponse{Responses: []*pb.ResponseOp{read}}}}
	reply := &pb.TxnResponse{}
	require.NoError(t, separate.Unmarshal(mem.BufferSlice{mem.SliceBuffer(marshal(t, &pb.TxnResponse{Responses: []*pb.ResponseOp{child, child}}))}, reply))
	kept, other := reply.Responses[0], weak.Make(&reply.Responses[1].GetResponseTxn().Responses[0].GetResponseRange().Kvs[0].Value[0])
	runtime.GC()
	assert.Nil(t, other.Value())
	assert.True(t, proto.Equal(child, kept))
}
