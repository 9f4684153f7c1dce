package client

import (
	"cmp"
	"context"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/read"
)

// newRangeStream answers a RangeStream call from the Store's scanner. The API
// server lists this way, and so gets linear paging, and lists that survive the
// loss of a member, on servers that have no RangeStream too.
func (b *bridge) newRangeStream(sc streamContext) grpc.ClientStream {
	s := &localStream[pb.RangeRequest, pb.RangeStreamResponse]{streamContext: sc, replies: make(chan *pb.RangeStreamResponse)}
	s.copyReply = func(to, from *pb.RangeStreamResponse) { to.RangeResponse = from.RangeResponse }
	s.onRequest = func(r *pb.RangeRequest) {
		go func() {
			call := b.Metrics.Begin("list")
			err := b.streamRange(WithoutGivingUp(s.ctx), r, func(chunk *pb.RangeResponse) bool { return s.reply(&pb.RangeStreamResponse{RangeResponse: chunk}) })
			call.End(s.ctx, err)
			s.end(cmp.Or(err, io.EOF))
		}()
	}
	return s
}

func (b *bridge) streamRange(ctx context.Context, r *pb.RangeRequest, send func(*pb.RangeResponse) bool) error {
	if !inKeyOrder(r) {
		return status.Error(codes.Unimplemented, "RangeStream takes no sort order or revision filter")
	}
	if r.CountOnly || r.Serializable || len(r.RangeEnd) == 0 {
		reply, err := b.KV.Range(ctx, r)
		if err == nil && !send(reply) {
			return ctx.Err()
		}
		return err
	}
	var first *read.Page
	var sent int64
	for piece, err := range b.Scanner.Pieces(ctx, queryOf(r), max(r.Limit, 0)) {
		if err != nil {
			return err
		}
		first = cmp.Or(first, &piece)
		sent += int64(len(piece.Kvs))
		chunk := &pb.RangeResponse{Kvs: piece.Kvs}
		if !piece.More() || sent == r.Limit { // as in etcd, these come last
			chunk.Header, chunk.Count, chunk.More = first.Header, first.Count, piece.More()
		}
		if !send(chunk) {
			return ctx.Err()
		}
	}
	return nil
}
