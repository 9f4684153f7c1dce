package read

import (
	"cmp"
	"context"
	"fmt"
	"iter"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/wire"
)

// Query selects the keys from Start up to End, in etcd's notation.
type Query struct {
	Start, End string
	Revision   int64 // 0: the newest
	KeysOnly   bool

	epoch    *conn.Epoch // of the pages so far; nil before the first
	scope    conn.Scope  // of the caller
	separate bool        // each key and value gets memory of its own
}

func (q Query) request(limit int64) *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(q.Start), RangeEnd: []byte(q.End), Revision: q.Revision, KeysOnly: q.KeysOnly, Limit: limit}
}

// after returns the query for what follows p, which is not empty.
func (q Query) after(p Page) Query {
	q.Start, q.Revision, q.epoch = p.Next(), p.Revision, p.epoch
	return q
}

// Page is the start of what a Query selects.
type Page struct {
	Kvs      []*mvccpb.KeyValue
	Count    int64 // of all that the Query selects
	Revision int64 // that was read
	Header   *pb.ResponseHeader

	epoch *conn.Epoch
}

// remaining counts the keys after p.
func (p Page) remaining() int64 { return p.Count - int64(len(p.Kvs)) }

// More reports whether keys follow this page.
func (p Page) More() bool { return len(p.Kvs) > 0 && p.remaining() > 0 }

// Next returns the least key after this page, which must not be empty.
func (p Page) Next() string { return string(p.Kvs[len(p.Kvs)-1].Key) + "\x00" }

// meanBytes estimates what one key of p takes on the wire.
func (p Page) meanBytes() int64 {
	const overhead = 32
	size := 0
	for _, kv := range p.Kvs {
		size += len(kv.Key) + len(kv.Value)
	}
	return int64(size/max(len(p.Kvs), 1) + overhead)
}

// readRange makes one plain request.
func (s *Scanner) readRange(ctx context.Context, q Query, limit int64, opts ...grpc.CallOption) (Page, error) {
	if !q.separate {
		opts = append(opts, wire.SlabCodec())
	}
	reply, err := s.kv.Range(ctx, q.request(limit), opts...)
	epoch := cmp.Or(q.epoch, s.history.Epoch())
	if err := cmp.Or(epoch.Err(), err); err != nil {
		return Page{}, err
	}
	page := Page{Kvs: reply.Kvs, Count: reply.Count, Revision: q.Revision, Header: reply.Header, epoch: epoch}
	if reply.More && page.remaining() <= 0 {
		return Page{}, fmt.Errorf("%w: the server has more keys than it counts", fault.ErrUnavailable)
	}
	if q.Revision == 0 {
		page.Revision = reply.Header.GetRevision()
	}
	return page, nil
}

// streamRange yields what it can of the count keys of q, which is pinned. It ends
// early, and silently, on a server without RangeStream and on any failure:
// plain requests then carry on, and report what is really wrong.
func streamRange(ctx context.Context, kv pb.KVClient, q Query, count int64, receiveLimit grpc.CallOption) iter.Seq[Page] {
	return func(yield func(Page) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		chunks, err := kv.RangeStream(ctx, q.request(0), wire.SlabCodec(), receiveLimit)
		for err == nil {
			var chunk *pb.RangeStreamResponse
			chunk, err = chunks.Recv()
			piece := Page{Kvs: chunk.GetRangeResponse().GetKvs(), Count: count, Revision: q.Revision, epoch: q.epoch}
			count = piece.remaining()
			if q.epoch.Err() != nil || len(piece.Kvs) > 0 && !yield(piece) {
				return
			}
		}
	}
}
