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
	// nearRevisions is how far behind a watch may be and still count as current. It bounds the size
	// of the message with which etcd brings such a watch up to date.
	nearRevisions = 16
	// maxPrivateStreams bounds the watches at stage behindInPieces that have a stream to
	// themselves. Any further ones share.
	maxPrivateStreams = 16
	// lanes is how many streams of one kind take turns at getting the new watches.
	lanes = 4
	// maxQueuedBytes bounds all queues together.
	maxQueuedBytes = 128 << 20
	// maxSharedRange is far below what any etcd takes. A request for a larger range could be
	// refused as too large, which ends its stream, so it gets a stream of its own.
	maxSharedRange = 64 << 10
)

// Hub runs the watches of one Store. It is safe for concurrent use, and runs goroutines only while
// it has watches.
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
	lane        [Client + 1][stages]uint8 // the lane that gets new feeds, by kind and stage
}

// NewHub returns a Hub on cc, which must make one attempt at each call. history tells it when the
// cluster was restored or replaced, and roundTrip how far away the cluster is.
func NewHub(cc grpc.ClientConnInterface, history *conn.History, roundTrip func() time.Duration, metrics *telemetry.Metrics) *Hub {
	return &Hub{
		watches: pb.NewWatchClient(cc), kv: pb.NewKVClient(conn.Retrying{ClientConnInterface: cc}),
		history: history, roundTrip: roundTrip, metrics: metrics, streams: map[streamKey]*stream{}, subscribers: map[*subscriber]struct{}{},
	}
}

// stage says how far behind a watch is, and so how large a message its stream accepts. Watches at
// different stages are on different streams, because etcd answers no progress request on a stream
// while any watch there lags.
//
// A watch is current if it is within nearRevisions of the cluster. It is behind if it starts
// further back, or if its stream has broken. If a message is then too large, makeRoom moves it on
// to behindWhole or behindInPieces. From any stage, regroup returns it to current once it has
// caught up.
//
// etcd catches a watch up with messages of 1,000 revisions, however large. It can cut them into
// fragments, but at a cost that is quadratic in the events of a fragment. So fragments are asked
// for only once a message has proved too large, and only if the values are large and so the events
// few.
type stage uint8

const (
	current        stage = iota // no limit: a message is about one revision, which is needed whole
	behind                      // messages are limited, usually to maxCatchUpBytes
	behindWhole                 // a message was over the limit and events are small: no limit
	behindInPieces              // a message was over the limit and events are large: fragments
	stages
)

// streamKey holds all in which two watches must agree to share a stream.
type streamKey struct {
	epoch *conn.Epoch
	scope conn.Scope
	kind  Kind
	stage stage
	// lane tells apart streams that are otherwise alike. Each new feed may lag for a moment, so a
	// steady flow of them would keep etcd from ever answering a stream's progress requests. When
	// that happens, new feeds go to the next lane.
	lane uint8
	// owner, if not nil, has the stream to itself, which is then read only as fast
	// as its consumer reads. Detaching would waste the rest of a huge message.
	owner *subscriber
}

// attach gives s, which has no feed, one that starts at or before its cursor. It joins an existing
// feed in any lane if it can, and otherwise makes one, and a stream if need be. The caller holds
// mu.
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

// enforceBudget empties queues if together they hold over maxQueuedBytes, beginning with those that
// were read longest ago. Their watches later fetch the changes from etcd again. It goes down to
// three quarters of the budget, so that it seldom has to run. The caller holds mu.
func (h *Hub) enforceBudget() {
	if h.queuedBytes.Load() <= maxQueuedBytes {
		return
	}
	now := time.Now()
	lastRead := func(s *subscriber) time.Time { return cmp.Or(s.busySince, now) }
	for _, s := range slices.SortedFunc(maps.Keys(h.subscribers), func(a, b *subscriber) int { return lastRead(a).Compare(lastRead(b)) }) {
		// Consumers that are waiting sort last, and are spared. Each is about to take its first
		// change, and would never get one that is larger than the budget if that were dropped.
		if h.queuedBytes.Load() <= maxQueuedBytes*3/4 || s.busySince.IsZero() {
			return
		}
		if s.bytes > 0 {
			s.detach(s.failure)
			s.trim(0)
		}
	}
}

// RequestProgress asks etcd for a progress mark of at least revision for the watches of one kind.
// It skips a stream that has had such a mark or is already asking for one, except for kind Client,
// whose callers expect an answer to every request.
func (h *Hub) RequestProgress(kind Kind, revision int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for key, st := range h.streams {
		if key.kind == kind && (kind == Client || st.progress.isNews(revision, key.epoch.Newest())) {
			st.progress.want(revision)
			st.progress.owed = kind == Client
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
