// Package watch runs watches on a few gRPC streams, and resumes them when a member fails.
//
// A watch that exists in etcd is called a feed here, to tell it from the watch that a caller has made.
// stream.go puts feeds on gRPC streams. Two types build on that. A [Relay] serves etcd's client types, and
// gives each of their watches a feed of its own. A [Hub] serves the Store's watches, which are called
// subscribers, and lets several of them share one feed.
//
// A subscriber always begins on a feed that starts at its own revision. That way etcd itself checks the
// subscriber's permission, and whether the revision has been compacted. Once that feed has caught up, the
// Hub asks etcd for a live feed of the same range, which starts at the present and so never lags. The
// subscriber moves to the live feed when it has received every change that the live feed will not bring.
// Its first feed is cancelled only then, so a compaction during the move cannot hurt it.
//
// Each subscriber has a queue of changes that its consumer, the caller's loop, has yet to take. memory.go
// says what happens when a queue grows too long.
package watch

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// nearRevisions is how many revisions a watch may be behind and still be treated as current. etcd sends
// such a watch all that it has missed in one message, and this keeps that message small.
const nearRevisions = 16

// class says what kind of stream a feed goes on. Feeds of different classes would hinder each other on one
// stream, for two reasons. etcd answers no progress request on a stream while any watch there lags or
// starts in the future. And while we do not read a stream, all of its feeds wait.
type class uint8

const (
	// starting is for a feed whose start revision is near the cluster's, and for the feeds of a Relay.
	starting class = iota
	// live is for a feed that has no start revision, and so began at the present.
	live
	// ahead is for a feed that starts at a revision well in the future.
	ahead
	// behind is for a feed that has a backlog to fetch. Its stream is read only while there is memory for
	// that.
	behind
	// paced is for a feed with a backlog that has a stream to itself. That stream is read only as fast as
	// the consumer takes the changes.
	paced
)

// Hub runs the watches of one Store. It is safe for concurrent use, and runs goroutines only while
// it has watches.
type Hub struct {
	// The pool's lock also guards the fields below, and all subscribers and topics.
	pool
	history *conn.History
	metrics *telemetry.Metrics

	subscribers map[*subscriber]struct{}
	topics      map[topicKey]*topic

	// queuedBytes is the size of all queues together. A change that is in several queues counts once.
	queuedBytes atomic.Int64
	// backlogBytes is the size of the largest message that a backlog has brought since the queues were last
	// within their budget.
	backlogBytes int64
	// room is closed to wake the streams that are paused. It is nil if none is.
	room chan struct{}
	// wantsBudget says that a paused stream is waiting for queuedBytes to fall.
	wantsBudget bool
}

// NewHub returns a Hub that opens its streams on cc. cc must not retry calls, and its streams must be
// conn.Streams. history tells the Hub when the cluster has been restored or replaced.
func NewHub(cc grpc.ClientConnInterface, history *conn.History, metrics *telemetry.Metrics) *Hub {
	h := &Hub{history: history, metrics: metrics, subscribers: map[*subscriber]struct{}{}, topics: map[topicKey]*topic{}}
	h.init(cc, nil, h.waitForRoom, &pools{all: map[*pool]struct{}{}})
	return h
}

// topicKey holds everything that must be equal for two subscribers to share a feed.
type topicKey struct {
	Range
	epoch *conn.Epoch
	scope conn.Scope
	kind  Kind
	wait  *subscriber // set for a Wait, which ends too soon to gain from sharing, and so gets a topic of its own
}

// topic holds the feeds of the subscribers that have one topicKey.
type topic struct {
	key        topicKey
	scope      context.Context // has the Scope of key, and never ends
	live       *sharedFeed     // nil until a subscriber has caught up
	refused    bool            // etcd has refused a live feed, so the subscribers stay where they are
	catchingUp map[*sharedFeed]struct{}
}

// placement says on what kind of feed a subscriber should begin.
type placement struct {
	class     class
	fragments bool // etcd should cut its messages into pieces
	// checked says that a read has just shown that the user may watch the range, and that the start revision
	// has not been compacted.
	checked bool
}

// attach gives s a feed that starts at its cursor.
func (h *Hub) attach(s *subscriber, p placement) {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.topics[s.topic]
	if t == nil {
		t = &topic{key: s.topic, scope: s.scope, catchingUp: map[*sharedFeed]struct{}{}}
		h.topics[s.topic] = t
	}
	for f := range t.catchingUp {
		// This feed will bring the same changes as a new one would, so a backlog is fetched once for both
		// subscribers. But etcd checks a watch only when it creates it. If the request has already left, s
		// may join only if it has been checked in another way.
		if f.floor == s.cursor && (!f.sent || p.checked) {
			f.add(s)
			return
		}
	}
	if p.class == paced && h.count(func(key streamKey) bool { return key.class == paced }) >= maxPacedStreams {
		p.class = behind
	}
	f := h.newFeed(t, p.class, &pb.WatchCreateRequest{StartRevision: s.cursor + 1, Fragment: p.fragments})
	f.floor, f.failsFast, t.catchingUp[f] = s.cursor, s.BeforeResuming != nil, struct{}{}
	f.add(s)
}

// newFeed asks etcd for a watch of t's range. The caller holds mu.
func (h *Hub) newFeed(t *topic, class class, request *pb.WatchCreateRequest) *sharedFeed {
	request.Key, request.RangeEnd, request.PrevKv = []byte(t.key.Key), []byte(t.key.End), t.key.PrevKV
	f := &sharedFeed{hub: h, topic: t, class: class, subscribers: map[*subscriber]struct{}{}}
	f.request, f.owner = request, f
	h.add(t.scope, streamKey{t.key.epoch, t.key.scope, t.key.kind, class}, &f.feed)
	return f
}

// RequestProgress asks etcd to tell the watches of one kind that they have reached revision. It skips the
// streams that have been told so, or are already asking.
func (h *Hub) RequestProgress(kind Kind, revision int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for st := range h.streams {
		if st.key.kind == kind {
			st.wantProgress(revision)
		}
	}
}

func (st *stream) wantProgress(revision int64) {
	if st.progress.isNews(revision, st.key.epoch.Newest()) {
		st.progress.want(revision)
		signal(st.work)
	}
}
