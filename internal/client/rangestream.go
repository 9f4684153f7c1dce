package client

import (
	"cmp"
	"context"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
)

// rangeStream answers a RangeStream call from the Store's scanner. The API
// server lists this way, and so gets linear paging, and lists that survive the
// loss of a member, on servers that have no RangeStream too.
type rangeStream struct {
	*Backend
	ctx     context.Context
	chunks  chan *pb.RangeResponse
	failure error // set before chunks is closed
}

func (s *rangeStream) SendMsg(message any) error {
	request, ok := message.(*pb.RangeRequest)
	if !ok || s.chunks != nil {
		return status.Error(codes.Internal, "RangeStream takes one RangeRequest")
	}
	s.chunks = make(chan *pb.RangeResponse)
	go func() {
		defer close(s.chunks)
		call := s.Metrics.Begin("list")
		err := s.serve(request)
		call.End(s.ctx, err)
		s.failure = cmp.Or(fault.Original(err), io.EOF)
	}()
	return nil
}

func (s *rangeStream) serve(r *pb.RangeRequest) error {
	ascending := r.SortTarget == pb.RangeRequest_KEY && r.SortOrder != pb.RangeRequest_DESCEND
	if !ascending || r.MinModRevision|r.MaxModRevision|r.MinCreateRevision|r.MaxCreateRevision != 0 {
		return status.Error(codes.Unimplemented, "RangeStream takes no sort order or revision filter")
	}
	if r.CountOnly || r.Serializable || len(r.RangeEnd) == 0 {
		reply, err := pb.NewKVClient(conn.Retrying{ClientConnInterface: s.Cluster}).Range(s.ctx, r)
		if err != nil {
			return err
		}
		return s.send(reply)
	}
	query := read.Query{Start: string(r.Key), End: string(r.RangeEnd), Revision: max(r.Revision, 0), KeysOnly: r.KeysOnly}
	var first *read.Page
	var sent int64
	for piece, err := range s.Scanner.Pieces(s.ctx, query, max(r.Limit, 0)) {
		if err != nil {
			return err
		}
		first = cmp.Or(first, &piece)
		sent += int64(len(piece.Kvs))
		chunk := &pb.RangeResponse{Kvs: piece.Kvs}
		if !piece.More() || sent == r.Limit { // as in etcd, these come last
			chunk.Header, chunk.Count, chunk.More = first.Header, first.Count, piece.More()
		}
		if err := s.send(chunk); err != nil {
			return err
		}
	}
	return nil
}

func (s *rangeStream) send(chunk *pb.RangeResponse) error {
	select {
	case s.chunks <- chunk:
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

func (s *rangeStream) RecvMsg(message any) error {
	reply, ok := message.(*pb.RangeStreamResponse)
	if !ok || s.chunks == nil {
		return status.Error(codes.Internal, "RangeStream gives RangeStreamResponses, after its request")
	}
	reply.RangeResponse, ok = <-s.chunks
	if !ok {
		return s.failure
	}
	return nil
}

func (s *rangeStream) Context() context.Context     { return s.ctx }
func (s *rangeStream) Header() (metadata.MD, error) { return nil, nil }
func (s *rangeStream) Trailer() metadata.MD         { return nil }
func (s *rangeStream) CloseSend() error             { return nil }
