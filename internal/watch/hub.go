// Package watch runs watches on a few gRPC streams, and resumes them when a member fails.
//
// A watch in etcd is called a feed here, and stream.go puts feeds on streams. There are two kinds of
// user. A [Relay] serves etcd's client types, and gives each of their watches a feed of its own. A
// [Hub] serves a Store's watches, which are called subscribers, and lets them share.
//
// A subscriber always begins on a feed that starts at its own revision, so etcd itself checks its
// permission and whether that revision has been compacted. Once that feed has caught up, the Hub
// asks for the range's live feed, which starts at the present and so never lags. The subscriber
// moves over when it has had every change that the live feed will not bring. Only then is its first
// feed cancelled, so the move never exposes it to a compaction.
//
// Each subscriber has a queue. memory.go says what happens when one grows too long.
package watch

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// nearRevisions is how far behind a watch may be and still count as current. It bounds the size of
// the message with which etcd brings such a watch up to date.
const nearRevisions = 16

// class keeps apart feeds that would trouble each other on one stream. etcd answers no progress
// request on a stream while any watch there lags or starts in the future, and a stream that is not
// read delays all of its feeds.
type class uint8

const (
	starting class = iota // it names a start revision near the cluster's, or is a Relay's
	live                  // it started at the present
	ahead                 // it starts well in the future
	behind                // it has a backlog, so its stream is read only while memory allows
	paced                 // likewise, but it has a stream to itself, which is read as fast as it is consumed
)

// Hub runs the watches of one Store. It is safe for concurrent use, and runs goroutines only while
// it has watches.
type Hub struct {
	pool    // whose lock guards all subscribers and topics too
	history *conn.History
	metrics *telemetry.Metrics

	subscribers map[*subscriber]struct{}
	topics      map[topicKey]*topic

	queuedBytes  atomic.Int64  // of all queues; what several share counts once
	backlogBytes int64         // of the largest message of a backlog, since the queues were last short
	room         chan struct{} // closed to wake the paused streams; nil if none waits
	wantsBudget  bool          // one of them waits for queuedBytes to fall
}

// NewHub returns a Hub on cc, which must make one attempt at each call, and whose streams must be
// conn.Streams. history tells it when the cluster was restored or replaced.
func NewHub(cc grpc.ClientConnInterface, history *conn.History, metrics *telemetry.Metrics) *Hub {
	h := &Hub{history: history, metrics: metrics, subscribers: map[*subscriber]struct{}{}, topics: map[topicKey]*topic{}}
	h.init(cc, nil, h.waitForRoom, &pools{all: map[*pool]struct{}{}})
	return h
}

// topicKey holds all in which two subscribers must agree to share a feed.
type topicKey struct {
	Range
	epoch *conn.Epoch
	scope conn.Scope
	kind  Kind
	wait  *subscriber // waits are short, so they do not share
}

// topic has the feeds of one topicKey.
type topic struct {
	key        topicKey
	scope      context.Context // has the Scope of key, and never ends
	live       *sharedFeed     // may be nil
	refused    bool            // etcd has refused a live feed, so the subscribers stay where they are
	catchingUp map[*sharedFeed]struct{}
}

// placement says how a subscriber should begin.
type placement struct {
	class     class
	fragments bool // etcd should cut its messages into pieces
	// checked says that etcd has just shown that it would accept the watch and has its history.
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
		// Such a feed brings what one of its own would, so a backlog is fetched once for both.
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

// RequestProgress asks etcd for a progress mark of at least revision for the watches of one kind.
// It skips a stream that has had such a mark or is already asking for one.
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
