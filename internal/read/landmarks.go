package read

import (
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/modrev-kv/modrev/internal/conn"
)

const (
	maxStretches = 256
	// These two are for each stretch.
	maxLandmarks, maxLandmarkBytes = 1024, 64 << 10
	stretchLasts                   = time.Minute
)

// landmark is a key at which a page's range can end, because the number of keys after it is known.
type landmark struct {
	key       string
	remaining int64 // keys from key to the end of the range
}

// landmarksOf returns q's start, and then a landmark for every limit keys of p,
// or fewer if that would be too many.
func landmarksOf(q Query, p Page, limit int64) []landmark {
	keys := int64(len(p.Kvs))
	stride := max(limit, keys/maxLandmarks)
	landmarks, size := []landmark{{q.Start, p.Count}}, 0
	for n := stride; n <= keys && size < maxLandmarkBytes; n += stride {
		key := string(p.Kvs[n-1].Key) + "\x00"
		landmarks = append(landmarks, landmark{key, p.Count - n})
		size += len(key)
	}
	return landmarks
}

// stretch holds the landmarks for a part of one range, at one revision. It never changes.
type stretch struct {
	end       string
	revision  int64
	epoch     *conn.Epoch // a restored cluster can reuse a revision
	scope     conn.Scope  // another caller may not be allowed to count these keys
	landmarks []landmark  // in order; at least one
	listed    int64       // how many keys the list had left when we first saw it
	meanBytes int64
	made      time.Time
}

// next returns the stretch that follows v, which is nil for a list's first. p is
// the answer to q that the landmarks are from.
func (v *stretch) next(q Query, p Page, meanBytes int64, landmarks ...landmark) *stretch {
	listed := p.Count
	if v != nil {
		listed = v.listed
	}
	return &stretch{
		end: q.End, revision: p.Revision, epoch: p.epoch, scope: q.scope,
		landmarks: landmarks, listed: listed, meanBytes: meanBytes, made: time.Now(),
	}
}

// from returns the index of the first landmark at or after key.
func (v *stretch) from(key string) int {
	return sort.Search(len(v.landmarks), func(i int) bool { return v.landmarks[i].key >= key })
}

// bound returns the nearest landmark that is surely limit keys after start, or nil.
func (v *stretch) bound(start string, limit int64) *landmark {
	ahead := v.landmarks[v.from(start):]
	for i := range ahead {
		if ahead[0].remaining-ahead[i].remaining >= limit {
			return &ahead[i]
		}
	}
	return nil
}

// remainingAtMost bounds the keys from start, which is not before the first
// landmark, to the end.
func (v *stretch) remainingAtMost(start string) int64 {
	return v.landmarks[v.from(start+"\x00")-1].remaining
}

// landmarkCache keeps the newest stretches. A list whose stretch is evicted
// starts afresh, so when too many run at once they page as etcd's client does.
type landmarkCache struct {
	mu        sync.Mutex
	stretches []*stretch // oldest first
}

// furthest returns the stretch that reaches furthest among those that begin at
// or before q.Start, or nil.
func (c *landmarkCache) furthest(q Query) (best *stretch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	unreached := func(v *stretch) int64 { return v.landmarks[len(v.landmarks)-1].remaining }
	for _, v := range c.stretches {
		applies := v.revision == q.Revision && v.end == q.End && v.scope == q.scope && v.landmarks[0].key <= q.Start && time.Since(v.made) < stretchLasts
		if applies && (best == nil || unreached(v) < unreached(best)) {
			best = v
		}
	}
	return best
}

func (c *landmarkCache) add(v *stretch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.stretches) == maxStretches {
		// A lone landmark, which each plain page leaves, is the cheapest to lose.
		i := max(0, slices.IndexFunc(c.stretches[:maxStretches/2], func(v *stretch) bool { return len(v.landmarks) == 1 }))
		c.stretches = slices.Delete(c.stretches, i, i+1)
	}
	c.stretches = append(c.stretches, v)
}

func (c *landmarkCache) forget(revision int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stretches = slices.DeleteFunc(c.stretches, func(v *stretch) bool { return v.revision == revision })
}
