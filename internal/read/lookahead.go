package read

import (
	"context"
	"errors"

	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// etcd counts the whole range for every request, however low its limit, so
// paging with the range's true end is quadratic. Instead, a keys-only
// look-ahead now and then notes landmarks: keys, each with the number of keys
// from it to the end, which never changes at a pinned revision. A page is then
// read only up to a landmark, and its Count is what etcd counted plus the
// landmark's number.
//
// Landmarks live in the process and not in tokens, so every number comes from
// etcd and none can be forged. Guessing ends from the look of the keys would
// save the look-ahead, but one huge namespace among tiny ones defeats a guess.

const (
	// Counting a short remainder costs less than looking ahead.
	shortPages, shortKeys = 8, 2048
	// A look-ahead is at most lookAheadGrowth times as long as what its list has
	// read, so a list that is abandoned has wasted little. It is not worth making
	// for fewer than minLookAheadPages.
	lookAheadGrowth, minLookAheadPages = 4, 6
	maxLookAheadKeys                   = 64 << 10
	// Before 3.7, etcd loads the values even for a keys-only request.
	maxLookAheadBytes = 96 << 20
)

func cheapToCount(remaining, limit int64) bool {
	return remaining <= shortKeys || remaining/shortPages <= limit
}

// readPiece returns the first limit keys of q.
func (s *Scanner) readPiece(ctx context.Context, q Query, limit int64, opts []grpc.CallOption) (Page, error) {
	q.scope = conn.ScopeOf(ctx)
	known := s.landmarks.furthest(q)
	if known != nil {
		page, err := s.readToLandmark(ctx, q, limit, known, opts)
		if !errors.Is(err, errNoLandmark) {
			return page, err
		}
	}
	page, err := s.readRange(ctx, q, limit, opts...)
	if page.More() && !cheapToCount(page.remaining(), limit) {
		s.landmarks.add(known.next(q, page, page.meanBytes(), landmark{page.Next(), page.remaining()}))
	}
	return page, err
}

// errNoLandmark means that the page must be read with the range's true end.
var errNoLandmark = errors.New("no landmark bounds the page")

func (s *Scanner) readToLandmark(ctx context.Context, q Query, limit int64, known *stretch, opts []grpc.CallOption) (page Page, err error) {
	if known.bound(q.Start, limit) == nil {
		known, err = s.lookAhead(ctx, q, limit, known)
		if err != nil {
			return Page{}, err
		}
	}
	end := known.bound(q.Start, limit)
	if end == nil {
		return Page{}, errNoLandmark
	}
	q.End = end.key
	page, err = s.readRange(ctx, q, limit, opts...)
	if errors.Is(err, fault.ErrFutureRevision) {
		s.landmarks.forget(q.Revision)
	}
	if err != nil {
		return Page{}, err
	}
	if known.epoch != page.epoch || int64(len(page.Kvs)) < limit {
		s.landmarks.forget(q.Revision)
		return Page{}, errNoLandmark
	}
	page.Count += end.remaining
	return page, nil
}

// lookAhead finds landmarks from q.Start on, or returns errNoLandmark if that
// would not pay.
func (s *Scanner) lookAhead(ctx context.Context, q Query, limit int64, known *stretch) (*stretch, error) {
	remaining := known.remainingAtMost(q.Start)
	if cheapToCount(remaining, limit) {
		return nil, errNoLandmark
	}
	q.KeysOnly, q.separate = true, false
	keys := min(lookAheadGrowth*(known.listed-remaining), maxLookAheadKeys, maxLookAheadBytes/known.meanBytes)
	for ; keys >= minLookAheadPages*limit; keys /= 4 {
		page, err := s.readRange(ctx, q, keys, s.pieceLimit)
		if errors.Is(err, fault.ErrTooLarge) {
			continue
		}
		if err != nil {
			return nil, err
		}
		found := known.next(q, page, known.meanBytes, landmarksOf(q, page, limit)...)
		s.landmarks.add(found)
		return found, nil
	}
	return nil, errNoLandmark
}
