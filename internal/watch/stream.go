package watch

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// maxCatchUpBytes limits a message at stage behind. A larger one ends the stream, and is asked
	// for again at a later stage. That takes three round trips, so if a round trip takes longer
	// than farAway, the limit is maxQueuedBytes instead.
	maxCatchUpBytes, farAway = 32 << 20, 10 * time.Millisecond
	// If etcd refuses a stream's token, grpc-proxy never confirms the watch. So
	// the wait for that is bounded, by a time that doubles whenever it runs out.
	firstConfirmTimeout, longestConfirmTimeout = 2 * time.Second, time.Minute
)

// stream is one gRPC stream and its feeds. It ends when it fails or its last
// feed is dropped. The Hub's lock guards its state, and is held by the caller of
// every method in this file.
type stream struct {
	hub    *Hub
	key    streamKey
	ctx    context.Context
	cancel context.CancelFunc
	work   chan struct{} // wakes the sender
	room   chan struct{} // wakes the receiver, if the stream has an owner

	outage error // why it could not be opened so far
	// peer says whether the stream leads to etcd or to grpc-proxy, once it is open. etcd takes the
	// watch IDs that we choose, and confirms watches in order. The proxy does neither, so there
	// feeds are created one at a time. The proxy also logs an error for each progress request, so
	// it is sent none.
	peer     conn.Peer
	progress progress

	// A feed is in unsent, then in unconfirmed, and then in byID.
	unsent, unconfirmed []*feed
	byID                map[int64]*feed
	byRange             map[Range][]*feed // all that have subscribers, oldest first
	cancelled           []int64           // IDs that the server has yet to be told of
	lastID              int64
	confirmTimeout      time.Duration
	confirmBy           time.Time // when the last feed that was sent should be confirmed
}

func (h *Hub) startStream(key streamKey, first *subscriber) *stream {
	st := &stream{
		hub: h, key: key, work: make(chan struct{}, 1), room: make(chan struct{}, 1),
		progress:       progress{next: time.Now().Add(progressInterval), pause: progressInterval},
		confirmTimeout: first.confirmTimeout,
		byID:           map[int64]*feed{}, byRange: map[Range][]*feed{},
	}
	st.ctx, st.cancel = context.WithCancel(first.scope)
	go st.run()
	return st
}

func (st *stream) wakeSender() { signal(st.work) }

// joinable returns a feed that s can join, or nil. st may be nil.
func (st *stream) joinable(s *subscriber) *feed {
	if st == nil {
		return nil
	}
	for _, f := range st.byRange[s.Range] {
		// The feed must not be past s's cursor. It may be short of it only at stage current,
		// because elsewhere s would have to wait while the feed catches up.
		joins := s.cursor == f.floor || s.cursor > f.floor && st.key.stage == current
		if s.FromNow { // it learns where it starts by a read, which a feed must be older than
			joins = f.created && st.key.stage == current
		}
		if joins {
			return f
		}
	}
	return nil
}

// feedFor returns a feed that s can join, which may be new.
func (st *stream) feedFor(s *subscriber) *feed {
	if f := st.joinable(s); f != nil {
		return f
	}
	if s.FromNow {
		f := st.newFeed(s.Range, unknownFloor)
		f.fromNow = true
		return f
	}
	f := st.newFeed(s.Range, s.cursor)
	f.fromNow = s.Kind != Wait && st.key.stage == current && s.cursor >= s.epoch.Newest()
	return f
}

func (st *stream) newFeed(r Range, after int64) *feed {
	f := &feed{Range: r, stream: st, floor: after, subscribers: map[*subscriber]struct{}{}}
	st.byRange[r] = append(st.byRange[r], f)
	st.unsent = append(st.unsent, f)
	st.wakeSender()
	return f
}

// drop forgets a feed that has no subscribers left, and ends the stream if it was the last. A feed
// that is sent but not yet confirmed is cancelled later, by onCreated.
func (st *stream) drop(f *feed) {
	same := func(other *feed) bool { return other == f }
	st.byRange[f.Range] = slices.DeleteFunc(st.byRange[f.Range], same)
	if len(st.byRange[f.Range]) == 0 {
		delete(st.byRange, f.Range)
	}
	switch {
	case len(st.byRange) == 0:
		st.seal()
		st.cancel()
	case f.created:
		st.cancelAtServer(f)
	case !f.sent:
		st.unsent = slices.DeleteFunc(st.unsent, same)
	}
}

func (st *stream) cancelAtServer(f *feed) {
	delete(st.byID, f.id)
	st.cancelled = append(st.cancelled, f.id)
	st.wakeSender()
}

// seal makes later watches use another stream.
func (st *stream) seal() {
	if st.hub.streams[st.key] == st {
		delete(st.hub.streams, st.key)
	}
}

// takeRequests returns what to send now, and when to look again.
func (st *stream) takeRequests(now time.Time) (requests []*pb.WatchRequest, next time.Duration) {
	if st.peer.Proxy && len(st.unconfirmed) > 0 && now.After(st.confirmBy) {
		st.giveUpUnconfirmed()
	}
	for _, id := range st.cancelled {
		requests = append(requests, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}})
	}
	st.cancelled = nil
	for len(st.unsent) > 0 && (!st.peer.Proxy || len(st.unconfirmed) == 0) {
		f := st.unsent[0]
		st.unsent[0], st.unsent = nil, st.unsent[1:]
		st.lastID++
		f.sent, f.id, f.barrier.asked = true, st.lastID, st.progress.asked
		st.unconfirmed, st.confirmBy = append(st.unconfirmed, f), now.Add(st.confirmTimeout)
		requests = append(requests, f.createRequest())
	}
	if st.peer.Proxy {
		return requests, firstConfirmTimeout / 4
	}
	if lane := &st.hub.lane[st.key.kind][st.key.stage]; st.key.kind != Wait && *lane == st.key.lane && st.progress.starved(now) {
		*lane = (*lane + 1) % lanes
	}
	if st.progress.due(now) {
		requests = append(requests, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
	}
	return requests, st.progress.next.Sub(now)
}

// giveUpUnconfirmed sends the watches that wait for a confirmation to a new
// stream. Each makes a read first, which renews the token or says what is wrong.
func (st *stream) giveUpUnconfirmed() {
	st.seal()
	for _, f := range slices.Concat(st.unconfirmed, st.unsent) {
		for s := range f.subscribers {
			s.confirmTimeout = min(2*st.confirmTimeout, longestConfirmTimeout)
			s.requireVerifying()
			s.detach(nil)
		}
	}
}

// handle passes one message from the server to the feed or feeds that it concerns.
func (st *stream) handle(reply *pb.WatchResponse) {
	f := st.byID[reply.WatchId]
	switch {
	case reply.Created:
		st.onCreated(reply)
	case reply.WatchId == clientv3.InvalidWatchID:
		st.onProgress(reply.Header)
	case f == nil: // it has been cancelled
	case reply.CompactRevision != 0:
		f.onCompacted(reply.CompactRevision)
	case reply.Canceled:
		f.onRefused(cancellation(reply))
	case len(reply.Events) > 0:
		f.onEvents(reply)
	default:
		f.onProgress([]*change{{revision: reply.Header.GetRevision(), periodic: true}}, reply.Header)
	}
}

func cancellation(reply *pb.WatchResponse) error {
	if reply.CancelReason == "" {
		return fault.Unavailable("the server cancelled the watch")
	}
	return Refusal{reply.CancelReason}
}

func (st *stream) onCreated(reply *pb.WatchResponse) {
	if len(st.unconfirmed) == 0 {
		return
	}
	f := st.unconfirmed[0]
	st.unconfirmed[0], st.unconfirmed = nil, st.unconfirmed[1:]
	defer st.wakeSender()
	if reply.Canceled {
		f.onRefused(Refusal{reply.CancelReason})
		return
	}
	f.id = reply.WatchId
	if len(f.subscribers) == 0 {
		st.cancelAtServer(f)
		return
	}
	st.byID[f.id] = f
	if f.floor < reply.Header.GetRevision() && (st.key.kind != Wait || st.key.stage != current) {
		// Only a mark shows that a quiet watch has caught up.
		st.progress.lags(f.floor, time.Now())
	}
	f.onCreated(reply.Header)
}

// onProgress passes the answer to a progress request to every feed that existed when etcd made it.
func (st *stream) onProgress(header *pb.ResponseHeader) {
	mark, complete := []*change{{revision: header.GetRevision()}}, true
	for _, f := range st.byID {
		if st.progress.covers(f.barrier, header.GetRevision()) {
			f.onProgress(mark, header)
		} else if f.floor < header.GetRevision() {
			complete = false
		}
	}
	st.progress.settle(header.GetRevision(), complete, time.Now())
	st.wakeSender()
}
