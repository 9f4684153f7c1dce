package read

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

func sample(t testing.TB, keys int) (plain, chunk []byte) {
	reply := &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: 9}, More: true, Count: 1 << 40}
	for range keys {
		reply.Kvs = append(reply.Kvs, &mvccpb.KeyValue{Key: []byte("k"), Value: make([]byte, 200), CreateRevision: 1, ModRevision: 2, Version: 3, Lease: -4})
	}
	plain, err := proto.Marshal(reply)
	require.NoError(t, err)
	chunk, err = proto.Marshal(&pb.RangeStreamResponse{RangeResponse: reply})
	require.NoError(t, err)
	return plain, chunk
}

func TestAllocationsDoNotGrowWithTheKeys(t *testing.T) {
	_, chunk := sample(t, 500)
	var reply pb.RangeStreamResponse
	require.Less(t, testing.AllocsPerRun(10, func() { decodeChunk(chunk, &reply) }), 10.0)
	require.Len(t, reply.RangeResponse.Kvs, 500)
}

func FuzzAgainstGeneratedCode(f *testing.F) {
	plain, chunk := sample(f, 2)
	for _, seed := range [][]byte{nil, plain, chunk, bytes.Repeat(plain, 2), bytes.Repeat(chunk, 2), plain[:50], append(plain, 0x28, 1)} {
		f.Add(seed)
	}
	c := codec{encoding.GetCodecV2("proto")}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, got := range []proto.Message{&pb.RangeResponse{}, &pb.RangeStreamResponse{}} {
			want := proto.Clone(got)
			wantErr := proto.Unmarshal(data, want)
			err := c.Unmarshal(mem.BufferSlice{mem.SliceBuffer(data[:len(data)/2]), mem.SliceBuffer(data[len(data)/2:])}, got)
			require.Equal(t, wantErr == nil, err == nil)
			require.True(t, err != nil || proto.Equal(want, got), "want %v, got %v", want, got)
		}
	})
}
