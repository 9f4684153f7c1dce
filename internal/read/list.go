package read

import (
	"context"
	"errors"
	"hash/maphash"
	"iter"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// A list goes down through three files, and never back up. This one cuts it into
// pieces of a good size. lookahead.go reads one piece, and spares etcd from
// counting the rest. request.go talks to etcd.

const (
	firstPieceKeys = 100
	firstListKeys  = 4096 // for a caller who is going to hold the whole list, if its values are of unknown size
	maxPieceKeys   = 10_000
	pieceBytes     = 2 << 20  // the target
	maxPieceBytes  = 16 << 20 // a larger piece of several keys is asked for again, smaller
	unlimited      = math.MaxInt64
)

// Scanner reads a range of keys at one revision, in time that grows linearly
// with the range. It is safe for concurrent use.
type Scanner struct {
	kv         pb.KVClient
	history    *conn.History
	pieceLimit grpc.CallOption
	landmarks  landmarkCache
	sizes      sizes // of the values of each range that was listed whole
}

// NewScanner returns a Scanner on kv, which must retry reads and classify errors.
// receiveLimit is the connection's, or 0.
func NewScanner(kv pb.KVClient, history *conn.History, receiveLimit int) *Scanner {
	if receiveLimit == 0 || receiveLimit > maxPieceBytes {
		receiveLimit = maxPieceBytes
	}
	return &Scanner{kv: kv, history: history, sizes: sizes{seed: maphash.MakeSeed()}, pieceLimit: grpc.MaxCallRecvMsgSize(receiveLimit)}
}

// Page returns the first limit keys of q, or all of them if limit is 0.
func (s *Scanner) Page(ctx context.Context, q Query, limit int64) (page Page, err error) {
	pieces := s.byRequests(ctx, q, limit, sizer{keys: limit, bytes: math.MaxInt32})
	if limit == 0 {
		size := sizer{keys: firstListKeys, bytes: maxPieceBytes / 2, cap: s.pieceLimit}
		if mean, known := s.sizes.last(q.End); known {
			size.keys = min(max(size.bytes/int64(mean), 1), maxPieceKeys)
		}
		pieces = s.firstPieceThenStream(ctx, q, size)
		defer func() {
			if len(page.Kvs) > 0 && !q.KeysOnly {
				s.sizes.note(q.End, int(page.meanBytes()))
			}
		}()
	}
	if q.Revision > 0 {
		return concatenate(pieces)
	}
	err = conn.Reread(func() error {
		page, err = concatenate(pieces)
		return err
	})
	return page, err
}

// Range returns what etcd would answer to one request for the first limit keys of q. As with etcd's
// client, a value that the caller keeps does not keep the others in memory.
func (s *Scanner) Range(ctx context.Context, q Query, limit int64) (Page, error) {
	q.separate = true
	return s.readPiece(ctx, q, limit, nil)
}

// Count counts the keys under prefix at revision, or at the newest if that is 0.
func (s *Scanner) Count(ctx context.Context, prefix string, revision int64) (int64, error) {
	start, end := rpc.PrefixRange(prefix)
	reply, err := s.kv.Range(ctx, &pb.RangeRequest{Key: []byte(start), RangeEnd: []byte(end), Revision: revision, CountOnly: true})
	return reply.GetCount(), err
}

func concatenate(pieces iter.Seq2[Page, error]) (page Page, _ error) {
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

// Pieces yields all of q, in pieces of a few megabytes, and at least one.
func (s *Scanner) Pieces(ctx context.Context, q Query) iter.Seq2[Page, error] {
	return s.firstPieceThenStream(ctx, q, sizer{keys: firstPieceKeys, bytes: pieceBytes, cap: s.pieceLimit})
}

// Pages yields all of q, limit keys at a time, and at least one page. Once the
// caller has taken a piece's worth, it is likely to want the rest, which is then
// streamed, whatever the limit, and cut into pages here.
func (s *Scanner) Pages(ctx context.Context, q Query, limit int64) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		var bytesTaken int64
		for q := q; ; {
			page, err := s.Page(ctx, q, limit)
			if !page.More() {
				yield(page, err)
				return
			}
			// All this comes first, because the caller may change the page.
			q = q.after(page)
			bytesTaken += limit * page.meanBytes()
			size := sizer{keys: limit, bytes: pieceBytes, cap: s.pieceLimit}
			size.adapt(page)
			if !yield(page, nil) {
				return
			}
			if bytesTaken >= pieceBytes && !cheapToCount(page.remaining(), limit) {
				cutInto(limit, s.streamThenRequest(ctx, q, page.remaining(), size))(yield)
				return
			}
		}
	}
}

// cutInto turns pieces of any size into pages of limit keys.
func cutInto(limit int64, pieces iter.Seq2[Page, error]) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		var page Page
		for piece, err := range pieces {
			if err != nil {
				yield(Page{}, err)
				return
			}
			for len(piece.Kvs) > 0 {
				if page.Kvs == nil {
					page = Page{Count: piece.Count, Revision: piece.Revision}
				}
				n := min(limit-int64(len(page.Kvs)), int64(len(piece.Kvs)))
				page.Kvs = append(page.Kvs, piece.Kvs[:n]...)
				piece.Kvs, piece.Count = piece.Kvs[n:], piece.Count-n
				if int64(len(page.Kvs)) < limit && page.More() {
					continue
				}
				if !yield(page, nil) {
					return
				}
				page = Page{}
			}
		}
	}
}

// firstPieceThenStream yields all of q. A stream tells its revision and count only at its end, so
// the first piece is asked for plainly.
func (s *Scanner) firstPieceThenStream(ctx context.Context, q Query, size sizer) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		size := size
		first, err := s.fetch(ctx, q, unlimited, &size)
		if !first.More() {
			yield(first, err)
			return
		}
		rest := s.streamThenRequest(ctx, q.after(first), first.remaining(), size)
		if yield(first, nil) {
			rest(yield)
		}
	}
}

// streamThenRequest yields the count keys of q, which is pinned: from a stream for as long as
// that works, and then by requests.
func (s *Scanner) streamThenRequest(ctx context.Context, q Query, count int64, size sizer) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		left := q
		for piece := range streamRange(ctx, s.kv, q, count, s.pieceLimit) {
			left = left.after(piece)
			if !yield(piece, nil) || !piece.More() {
				return
			}
		}
		s.byRequests(ctx, left, unlimited, size)(yield)
	}
}

// byRequests yields the first limit keys of q, one request at a time.
func (s *Scanner) byRequests(ctx context.Context, q Query, limit int64, size sizer) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		for q, limit, size := q, limit, size; ; {
			piece, err := s.fetch(ctx, q, limit, &size)
			limit -= int64(len(piece.Kvs))
			if !piece.More() || limit <= 0 {
				yield(piece, err)
				return
			}
			q = q.after(piece)
			if !yield(piece, nil) {
				return
			}
		}
	}
}

// fetch returns at most limit keys, asking for fewer while the reply is too large.
func (s *Scanner) fetch(ctx context.Context, q Query, limit int64, size *sizer) (Page, error) {
	for {
		size.keys = min(size.keys, limit)
		var opts []grpc.CallOption
		if size.cap != nil && size.keys > 1 {
			opts = append(opts, size.cap)
		}
		page, err := s.readPiece(ctx, q, size.keys, opts)
		if err == nil {
			size.adapt(page)
			return page, nil
		}
		if size.keys == 1 || !errors.Is(err, fault.ErrTooLarge) {
			return Page{}, err
		}
		size.shrink(fault.Classify(ctx, err))
	}
}

// sizer steers the number of keys in a request toward a number of bytes.
type sizer struct {
	keys, bytes int64
	cap         grpc.CallOption // on replies of several keys; may be nil
}

// adapt follows the size of p's keys. It grows by steps, since the next may be larger.
func (z *sizer) adapt(p Page) {
	z.keys = max(1, min(z.bytes/p.meanBytes(), 8*min(z.keys, maxPieceKeys), maxPieceKeys))
}

// shrink follows a reply that was too large.
func (z *sizer) shrink(failure *fault.Error) {
	z.keys = min(z.keys/2, maxPieceKeys)
	if got, allowed := failure.OversizedMessage(); got > 0 {
		z.bytes = min(z.bytes, int64(allowed/2))
		z.keys = max(1, min(z.keys, 2*z.keys*z.bytes/int64(got)))
	}
}
