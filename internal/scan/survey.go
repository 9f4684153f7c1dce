package scan

import (
	"context"
	"errors"
	"slices"
	"sort"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/wire"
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
	maxLookAheadKeys      = 64 << 10
	// Before 3.7, etcd loads the values even for a keys-only request.
	maxLookAheadBytes = 96 << 20

	maxSurveys       = 64
	maxLandmarks     = 1024
	maxLandmarkBytes = 256 << 10 // for each survey
	surveyLife       = time.Minute
)

type landmark struct {
	key       string
	remaining int64 // keys from key to the end
}

// survey is what is known of one stretch of a range. It never changes.
type survey struct {
	end           string
	revision      int64
	cluster, term uint64     // a restored cluster can reuse a revision
	landmarks     []landmark // in order; at least one
	meanBytes     int64
	made          time.Time
}

func newSurvey(q Query, p Page, meanBytes int64, landmarks ...landmark) *survey {
	return &survey{
		end: q.End, revision: p.Revision, cluster: p.Header.GetClusterId(), term: p.Header.GetRaftTerm(),
		landmarks: landmarks, meanBytes: meanBytes, made: time.Now(),
	}
}

func (v *survey) describes(h *pb.ResponseHeader) bool {
	return v.cluster == h.GetClusterId() && v.term == h.GetRaftTerm()
}

// from returns the index of the first landmark at or after key.
func (v *survey) from(key string) int {
	return sort.Search(len(v.landmarks), func(i int) bool { return v.landmarks[i].key >= key })
}

// bound returns the nearest landmark that is surely limit keys after start.
func (v *survey) bound(start string, limit int64) (landmark, bool) {
	ahead := v.landmarks[v.from(start):]
	i := slices.IndexFunc(ahead, func(l landmark) bool { return ahead[0].remaining-l.remaining >= limit })
	if i < 0 {
		return landmark{}, false
	}
	return ahead[i], true
}

// remainingAtMost bounds the keys from start, which is not before the first
// landmark, to the end.
func (v *survey) remainingAtMost(start string) int64 {
	return v.landmarks[v.from(start+"\x00")-1].remaining
}

// surveys keeps the newest few.
type surveys struct {
	mu   sync.Mutex
	list []*survey // oldest first
}

// nearest returns the survey that reaches furthest among those that begin at
// or before q.Start, or nil.
func (s *surveys) nearest(q Query) (best *survey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	reach := func(v *survey) int64 { return v.landmarks[len(v.landmarks)-1].remaining }
	for _, v := range s.list {
		if v.revision == q.Revision && v.end == q.End && v.landmarks[0].key <= q.Start &&
			time.Since(v.made) < surveyLife && (best == nil || reach(v) < reach(best)) {
			best = v
		}
	}
	return best
}

func (s *surveys) add(v *survey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.list) == maxSurveys {
		// A lone landmark, which each first page leaves, is the cheapest to lose.
		i := max(0, slices.IndexFunc(s.list[:maxSurveys/2], func(v *survey) bool { return len(v.landmarks) == 1 }))
		s.list = slices.Delete(s.list, i, i+1)
	}
	s.list = append(s.list, v)
}

func (s *surveys) forget(revision int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.list = slices.DeleteFunc(s.list, func(v *survey) bool { return v.revision == revision })
}

func short(remaining, limit int64) bool {
	return remaining <= shortKeys || remaining/shortPages <= limit
}

// bounded is read, but spares etcd from counting to the end where it can.
func (s *Scanner) bounded(ctx context.Context, q Query, limit int64, opts []grpc.CallOption) (Page, error) {
	v := s.surveys.nearest(q)
	if v != nil {
		page, ok, err := s.readToLandmark(ctx, q, limit, v, opts)
		if errors.Is(err, fault.ErrFutureRevision) {
			s.surveys.forget(q.Revision)
		}
		if ok || err != nil {
			return page, err
		}
	}
	page, err := s.read(ctx, q, limit, opts...)
	if remaining := page.Count - int64(len(page.Kvs)); v == nil && page.More() && !short(remaining, limit) {
		// Only a caller who comes back for more pays for a look-ahead.
		s.surveys.add(newSurvey(q, page, page.meanBytes(), landmark{page.Next(), remaining}))
	}
	return page, err
}

func (s *Scanner) readToLandmark(ctx context.Context, q Query, limit int64, v *survey, opts []grpc.CallOption) (page Page, ok bool, err error) {
	end, ok := v.bound(q.Start, limit)
	if !ok {
		if v, err = s.lookAhead(ctx, q, limit, v); v == nil {
			return Page{}, false, err
		}
		if end, ok = v.bound(q.Start, limit); !ok {
			return Page{}, false, nil
		}
	}
	q.End = end.key
	if page, err = s.read(ctx, q, limit, opts...); err != nil {
		return Page{}, false, err
	}
	if !v.describes(page.Header) || int64(len(page.Kvs)) < limit {
		s.surveys.forget(q.Revision)
		return Page{}, false, nil
	}
	page.Count += end.remaining
	return page, true, nil
}

// lookAhead surveys the keys from q.Start on. It returns nil if that would not pay.
func (s *Scanner) lookAhead(ctx context.Context, q Query, limit int64, known *survey) (*survey, error) {
	remaining := known.remainingAtMost(q.Start)
	if short(remaining, limit) {
		return nil, nil
	}
	q.KeysOnly = true
	// In proportion to the count that etcd takes anyway, so that a caller who
	// stops early has not paid much.
	for keys := min(remaining/2, maxLookAheadKeys, maxLookAheadBytes/known.meanBytes); keys >= 3*limit; keys /= 4 {
		page, err := s.read(ctx, q, keys, wire.Slab, s.pieceLimit)
		if errors.Is(err, fault.ErrTooLarge) {
			continue
		}
		if err != nil {
			return nil, err
		}
		v := newSurvey(q, page, known.meanBytes, landmark{q.Start, page.Count})
		stride, size := max(limit, keys/maxLandmarks), 0
		for n := stride; n <= int64(len(page.Kvs)) && size < maxLandmarkBytes; n += stride {
			key := string(page.Kvs[n-1].Key) + "\x00"
			v.landmarks, size = append(v.landmarks, landmark{key, page.Count - n}), size+len(key)
		}
		s.surveys.add(v)
		return v, nil
	}
	return nil, nil
}
