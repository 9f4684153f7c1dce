// Package wire is a gRPC codec that encodes transactions and decodes etcd's replies by hand. The
// generated code finds each field by reflection, which takes a third of the time of a batched call.
//
// Only the codec is replaced. Requests and replies are etcd's own message types everywhere else, so an
// interceptor can read and change them. Any message that this package does not expect, including one
// that is malformed, is left to the generated code.
package wire

import (
	"bytes"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// Codec returns a call option with which each key and value of a reply gets memory of its own, and so
// does the response to each operation. A caller who keeps one does not keep the others alive.
func Codec() grpc.CallOption { return option(false) }

// SlabCodec returns a call option for a list, with which all keys and values of a reply share one
// buffer. They do not overlap, and appending to one does not touch the next.
func SlabCodec() grpc.CallOption { return option(true) }

func option(slab bool) grpc.CallOption {
	generated := encoding.GetCodecV2(grpcproto.Name)
	if generated == nil { // the program has replaced it through gRPC's older interface, and so keeps its own
		return grpc.EmptyCallOption{}
	}
	return grpc.ForceCodecV2(codec{generated, slab})
}

type codec struct {
	generated encoding.CodecV2
	slab      bool
}

// Name is empty, so that requests have the same content type as those of etcd's client.
func (codec) Name() string { return "" }

func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	t, ok := message.(*pb.TxnRequest)
	if !ok || !knowsAllFields {
		return c.generated.Marshal(message)
	}
	buffer := buffers{}.Get(0)
	*buffer = appendTxn(*buffer, t)
	return mem.BufferSlice{mem.NewBuffer(buffer, buffers{})}, nil
}

func (c codec) Unmarshal(data mem.BufferSlice, message any) error {
	var b []byte
	switch {
	case c.slab:
		parts := make([][]byte, len(data))
		for i, part := range data {
			parts[i] = part.ReadOnlyData()
		}
		b = bytes.Join(parts, nil) // unlike data.Materialize, this does not zero the buffer first
	case data.Len() > maxPooledBytes:
		// Most of the work for such a message is to find memory for it, and gRPC's pool keeps large buffers.
		return c.generated.Unmarshal(data, message)
	default:
		buffer := data.MaterializeToBuffer(buffers{})
		defer buffer.Free()
		b = buffer.ReadOnlyData()
	}
	if d := (decoder{slab: c.slab}); d.message(b, message) {
		return nil
	}
	return c.generated.Unmarshal(mem.BufferSlice{mem.SliceBuffer(b)}, message)
}

// buffers is a mem.BufferPool. gRPC's own pool would serve a batch of 40 KiB with a buffer of 1 MiB,
// and clear all of that each time.
type buffers struct{}

// gRPC does not return a buffer of 1 KiB or less to its pool, so a new one is larger than that. One
// that has grown beyond maxPooledBytes is not kept.
const minPooledBytes, maxPooledBytes = 2 << 10, 4 << 20

var pool = sync.Pool{New: func() any { return new(make([]byte, 0, minPooledBytes)) }}

func (buffers) Get(length int) *[]byte {
	buffer := pool.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], length)[:length]
	return buffer
}

func (buffers) Put(buffer *[]byte) {
	if cap(*buffer) <= maxPooledBytes {
		pool.Put(buffer)
	}
}
