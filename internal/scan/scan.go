// Package scan reads a range of keys at one revision, by pages or in pieces,
// in time that grows linearly with the range.
package scan

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/wire"
)

const (
	firstPieceKeys   = 100
	maxFirstPageKeys = 1000
	maxPieceKeys     = 10_000
	pieceBytes       = 2 << 20  // the target
	maxPieceBytes    = 16 << 20 // a larger piece of several keys is asked for again, smaller
	// rereads bounds how often a read of the newest revision starts again
	// because a compaction overtook it.
	rereads = 3
)

// Query selects the keys from Start up to End, in etcd's notation.
type Query struct {
	Start, End string
	Revision   int64 // 0: the newest
	KeysOnly   bool
}

func (q Query) request(limit int64) *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(q.Start), RangeEnd: []byte(q.End), Revision: q.Revision, KeysOnly: q.KeysOnly, Limit: limit}
}

// after returns the query for what follows p, which is not empty.
func (q Query) after(p Page) Query {
	q.Start, q.Revision = p.Next(), p.Revision
	return q
}

// Page is the start of what a Query selects.
type Page struct {
	Kvs      []*mvccpb.KeyValue
	Count    int64 // of all that the Query selects
	Revision int64 // that was read
	Header   *pb.ResponseHeader
}

// More reports whether keys follow this page.
func (p Page) More() bool { return len(p.Kvs) > 0 && p.Count > int64(len(p.Kvs)) }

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

// Scanner is safe for concurrent use.
type Scanner struct {
	kv         pb.KVClient
	pieceLimit grpc.CallOption
	surveys    surveys
}

// New returns a Scanner on kv, which must retry reads and classify errors.
// receiveLimit is the connection's, or 0.
func New(kv pb.KVClient, receiveLimit int) *Scanner {
	if receiveLimit == 0 || receiveLimit > maxPieceBytes {
		receiveLimit = maxPieceBytes
	}
	return &Scanner{kv: kv, pieceLimit: grpc.MaxCallRecvMsgSize(receiveLimit)}
}

// Page returns the first limit keys of q, or all of them if limit is 0.
func (s *Scanner) Page(ctx context.Context, q Query, limit int64) (Page, error) {
	for reread := 0; ; reread++ {
		page, err := s.collect(ctx, q, limit)
		if q.Revision > 0 || reread == rereads || !errors.Is(err, fault.ErrCompacted) {
			return page, err
		}
	}
}

func (s *Scanner) collect(ctx context.Context, q Query, limit int64) (Page, error) {
	// The caller holds all of it anyway, so larger pieces save round trips.
	pieces := s.pieces(ctx, q, sizer{keys: maxFirstPageKeys, bytes: maxPieceBytes / 2, cap: s.pieceLimit})
	if limit > 0 {
		pieces = s.requests(ctx, q, limit, sizer{keys: limit, bytes: math.MaxInt32})
	}
	var page Page
	for piece, err := range pieces {
		switch {
		case err != nil:
			return Page{}, err
		case page.Kvs == nil:
			page = piece
		default:
			page.Kvs = append(page.Kvs, piece.Kvs...)
		}
	}
	return page, nil
}

// Pieces yields all of q in pages of a few megabytes, and at least one.
func (s *Scanner) Pieces(ctx context.Context, q Query) iter.Seq2[Page, error] {
	return s.pieces(ctx, q, sizer{keys: firstPieceKeys, bytes: pieceBytes, cap: s.pieceLimit})
}

func (s *Scanner) pieces(ctx context.Context, q Query, size sizer) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		// A stream tells its revision and count only at its end, so the first
		// piece is asked for plainly.
		size := size
		first, err := s.fetch(ctx, q, math.MaxInt64, &size)
		if err != nil {
			yield(Page{}, err)
			return
		}
		rest := q
		// emit looks at a piece before the caller can change it.
		emit := func(piece Page) bool {
			more := piece.More()
			if more {
				rest = q.after(piece)
			}
			return yield(piece, nil) && more
		}
		if !emit(first) {
			return
		}
		for piece := range s.stream(ctx, rest, first.Count-int64(len(first.Kvs))) {
			if !emit(piece) {
				return
			}
		}
		s.requests(ctx, rest, math.MaxInt64, size)(yield)
	}
}

// PagePieces yields what Page returns for a limit above 0. One request is
// tried first, so a page of ordinary size costs no more than from Page.
func (s *Scanner) PagePieces(ctx context.Context, q Query, limit int64) iter.Seq2[Page, error] {
	return s.requests(ctx, q, limit, sizer{keys: min(limit, maxFirstPageKeys), bytes: pieceBytes, cap: s.pieceLimit})
}

// requests yields the first limit keys of q, one request at a time.
func (s *Scanner) requests(ctx context.Context, q Query, limit int64, size sizer) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		for more := true; more; {
			piece, err := s.fetch(ctx, q, limit, &size)
			limit -= int64(len(piece.Kvs))
			if more = piece.More() && limit > 0; more {
				q = q.after(piece)
			}
			if !yield(piece, err) {
				return
			}
		}
	}
}

// sizer steers the number of keys in a request toward a number of bytes.
type sizer struct {
	keys, bytes int64
	cap         grpc.CallOption // on replies of several keys; may be nil
}

// fetch returns at most limit keys, asking for fewer while the reply is too large.
func (s *Scanner) fetch(ctx context.Context, q Query, limit int64, size *sizer) (Page, error) {
	for {
		keys := min(size.keys, limit)
		opts := []grpc.CallOption{wire.Slab}
		if size.cap != nil && keys > 1 {
			opts = append(opts, size.cap)
		}
		page, err := s.bounded(ctx, q, keys, opts)
		if err == nil {
			size.keys = max(1, min(size.bytes/page.meanBytes(), 8*min(keys, maxPieceKeys), maxPieceKeys))
			return page, nil
		}
		if keys == 1 || !errors.Is(err, fault.ErrTooLarge) {
			return Page{}, err
		}
		size.keys = min(keys/2, maxPieceKeys)
		if got, allowed := fault.Classify(ctx, err).OversizedMessage(); got > 0 {
			size.bytes = min(size.bytes, int64(allowed/2))
			size.keys = max(1, min(size.keys, 2*size.keys*size.bytes/int64(got)))
		}
	}
}

// read makes one plain request.
func (s *Scanner) read(ctx context.Context, q Query, limit int64, opts ...grpc.CallOption) (Page, error) {
	reply, err := s.kv.Range(ctx, q.request(limit), opts...)
	if err != nil {
		return Page{}, err
	}
	if reply.More && reply.Count <= int64(len(reply.Kvs)) {
		return Page{}, fmt.Errorf("%w: the server has more keys than it counts", fault.ErrUnavailable)
	}
	page := Page{Kvs: reply.Kvs, Count: reply.Count, Revision: q.Revision, Header: reply.Header}
	if q.Revision == 0 {
		page.Revision = reply.Header.GetRevision()
	}
	return page, nil
}

// stream yields what it can of the count keys of q, which is pinned. It ends
// early, and silently, on a server without RangeStream and on any failure:
// plain requests then carry on, and report what is really wrong.
func (s *Scanner) stream(ctx context.Context, q Query, count int64) iter.Seq[Page] {
	return func(yield func(Page) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		chunks, err := s.kv.RangeStream(ctx, q.request(0), wire.Slab, s.pieceLimit)
		for err == nil {
			var chunk *pb.RangeStreamResponse
			chunk, err = chunks.Recv()
			if kvs := chunk.GetRangeResponse().GetKvs(); len(kvs) > 0 {
				piece := Page{Kvs: kvs, Count: count, Revision: q.Revision}
				count -= int64(len(kvs))
				if !yield(piece) {
					return
				}
			}
		}
	}
}
