// Package watch runs all of a Store's watches on a few gRPC streams.
//
// A consumer's watch is a subscriber, which has a cursor and a queue. A watch at
// the server is a feed, which serves any number of subscribers. Streams are read
// as fast as they deliver, so no consumer delays another. A subscriber whose
// queue fills is detached from its feed, and attaches again at its cursor once
// the consumer has emptied the queue: etcd's history is the overflow buffer.
//
// A stream for each watch would bound memory by flow control alone. But it
// costs etcd two goroutines and 40 kB for each, and a proxy may allow only 100.
package watch

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

const (
	// nearRevisions is how far behind a watch may be and still count as current.
	// It bounds the message with which etcd catches it up.
	nearRevisions = 16
	// maxPrivateStreams watches at a time have a stream to themselves.
	maxPrivateStreams = 16
	// lanes is how many streams of one kind take turns at getting the new watches.
	lanes = 4
	// maxQueuedBytes bounds all queues together.
	maxQueuedBytes = 128 << 20
	// maxSharedRange is far below what any etcd takes. A request for a larger range could be
	// refused as too large, which ends its stream, so it gets a stream of its own.
	maxSharedRange = 64 << 10
)

// Hub is safe for concurrent use. It runs goroutines only while it has watches.
type Hub struct {
	watches   pb.WatchClient // makes one attempt
	kv        pb.KVClient    // retries
	history   *conn.History
	roundTrip func() time.Duration
	metrics   *telemetry.Metrics

	queuedBytes atomic.Int64 // of all queues; what several share counts once

	mu          sync.Mutex // guards all streams, feeds and subscribers
	subscribers map[*subscriber]struct{}
	streams     map[streamKey]*stream     // those that take new feeds
	lane        [Client + 1][stages]uint8 // that gets the new watches of each kind
}

// NewHub returns a Hub on cc, which has that history and that distance.
func NewHub(cc grpc.ClientConnInterface, history *conn.History, roundTrip func() time.Duration, metrics *telemetry.Metrics) *Hub {
	return &Hub{
		watches: pb.NewWatchClient(cc), kv: pb.NewKVClient(conn.Retrying{ClientConnInterface: cc}),
		history: history, roundTrip: roundTrip, metrics: metrics, streams: map[streamKey]*stream{}, subscribers: map[*subscriber]struct{}{},
	}
}

// stage says how a watch gets its events. Watches at different stages are on
// different streams, because one that lags silences its whole stream's progress.
//
// etcd catches a watch up with messages of 1,000 revisions, however large. It
// can cut them into fragments, but at a cost that is quadratic in the events of
// a fragment. So fragments are asked for only once a message has proved too
// large, and only if the values are large and so the events few.
type stage uint8

const (
	current        stage = iota // a message is a revision, which is needed whole anyway
	behind                      // a message may have up to maxCatchUpBytes
	behindWhole                 // one had more, in small events
	behindInPieces              // one had more, in large events
	stages
)

// streamKey holds all in which two watches must agree to share a stream.
type streamKey struct {
	epoch *conn.Epoch
	scope conn.Scope
	kind  Kind
	stage stage
	// Each new watch may lag for a moment, so a steady flow of them would silence
	// a stream for good. It is then turned to the next lane.
	lane uint8
	// owner, if not nil, has the stream to itself, which is then read only as fast
	// as its consumer reads. Detaching would waste the rest of a huge message.
	owner *subscriber
}

// attach gives s, which has no feed, one that starts at or before its cursor.
// The caller holds mu.
func (h *Hub) attach(s *subscriber) {
	key := streamKey{epoch: s.epoch, scope: s.scopeKey, kind: s.Kind, stage: s.stage}
	if s.stage == behindInPieces && h.privateStreams() < maxPrivateStreams || len(s.Key)+len(s.End) > maxSharedRange {
		key.owner = s
	}
	if s.Kind != Wait {
		for key.lane = range lanes {
			if f := h.streams[key].joinable(s); f != nil {
				f.add(s)
				return
			}
		}
		key.lane = h.lane[s.Kind][s.stage]
	}
	st := h.streams[key]
	if st == nil {
		st = h.startStream(key, s)
		h.streams[key] = st
	}
	st.feedFor(s).add(s)
}

func (h *Hub) privateStreams() (n int) {
	for key := range h.streams {
		if key.owner != nil {
			n++
		}
	}
	return n
}

// enforceBudget empties queues if together they hold too much, beginning with those that
// were read longest ago. It makes room to spare, so that it seldom has to. The caller holds mu.
func (h *Hub) enforceBudget() {
	if h.queuedBytes.Load() <= maxQueuedBytes {
		return
	}
	now := time.Now()
	lastRead := func(s *subscriber) time.Time { return cmp.Or(s.busySince, now) }
	for _, s := range slices.SortedFunc(maps.Keys(h.subscribers), func(a, b *subscriber) int { return lastRead(a).Compare(lastRead(b)) }) {
		// One that is waiting is about to take its first change, which may be larger than the budget.
		if h.queuedBytes.Load() <= maxQueuedBytes*3/4 || s.busySince.IsZero() {
			return
		}
		if s.bytes > 0 {
			s.detach(s.failure)
			s.trim(0)
		}
	}
}

// RequestProgress asks etcd, now, to tell the watches of one kind that they have reached
// revision. Those of a Client are told even if they know, since they want the newest.
func (h *Hub) RequestProgress(kind Kind, revision int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for key, st := range h.streams {
		if key.kind == kind && (kind == Client || st.progress.isNews(revision, key.epoch.Newest())) {
			st.progress.want(revision)
			st.wakeSender()
		}
	}
}

// signal wakes the goroutine that waits on c, a channel with room for one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
