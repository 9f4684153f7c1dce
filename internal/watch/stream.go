package watch

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// This file keeps track of which feeds are on which gRPC stream, for a Hub and for a Relay. io.go has the
// goroutines that send and receive.

const (
	// maxSharedRange bounds the size of the keys in a create request that shares its stream. etcd ends the
	// whole stream if a request is too large, so a larger one gets a stream of its own.
	maxSharedRange = 64 << 10
	// maxStarvedStreams bounds how many streams with one streamKey are opened to get progress requests
	// answered. See onCreated.
	maxStarvedStreams = 8
)

// feed is one watch in etcd. Its pool's lock guards it, and is held when its owner is called.
type feed struct {
	request *pb.WatchCreateRequest
	owner   owner
	// failsFast makes it fail if its stream cannot be opened at the first attempt, where other feeds wait.
	failsFast bool

	stream  *stream // nil once the feed has been dropped
	sent    bool    // its create request has left
	created bool    // etcd has confirmed it
	id      int64   // the watch ID that etcd has given it
	lagging bool    // it starts in the past, so etcd has to catch it up
	barrier barrier
	moved   bool // it has already been moved to a new stream once, because of an outdated token
	proxied
}

// owner is the Hub's or the Relay's side of a feed. It is told all that happens to the feed.
type owner interface {
	// onResponse is given each of etcd's messages about the feed. If the message is a refusal or a
	// cancellation, the feed has already been dropped. If it reports a compaction, the owner must drop the
	// feed, because etcd keeps such a watch until it is cancelled.
	onResponse(*pb.WatchResponse)
	// onProgress says that the feed has brought every change up to the header's revision.
	onProgress(*pb.ResponseHeader)
	// onFailure says that the feed has been dropped, because its stream has failed.
	onFailure(error)
}

// streamKey holds everything that must be equal for two feeds to share a stream.
type streamKey struct {
	epoch *conn.Epoch
	scope conn.Scope
	kind  Kind
	class class
}

// pool puts feeds on gRPC streams. It opens a stream when a feed needs one, and closes the stream when its
// last feed is gone.
//
// A stream is never closed while it has a healthy feed. When new feeds should no longer go on a stream, for
// example because its token has expired, the stream is sealed. It keeps the feeds that it has, and new ones
// get a new stream.
type pool struct {
	cc   grpc.ClientConnInterface // makes one attempt at each call
	opts []grpc.CallOption
	// awaitRoom is called without the lock before each message is read from a stream, and may block.
	awaitRoom func(*stream)
	peers     *pools // all pools of the same Store, including this one

	mu             sync.Mutex
	streams        map[*stream]struct{}
	accepting      map[streamKey]*stream // for each key, the stream that is not sealed and so takes new feeds
	confirmTimeout time.Duration         // how long grpc-proxy may take to confirm a watch; see giveUpUnconfirmed
}

func (p *pool) init(cc grpc.ClientConnInterface, opts []grpc.CallOption, awaitRoom func(*stream), peers *pools) {
	// Only etcd chooses the size of a watch's messages, so the user's limit cannot apply.
	p.cc, p.opts, p.awaitRoom = cc, append(slices.Clip(opts), anySize), awaitRoom
	p.streams, p.accepting, p.confirmTimeout = map[*stream]struct{}{}, map[streamKey]*stream{}, firstConfirmTimeout
	p.peers = peers
	peers.add(p)
}

// stream is one gRPC stream and its feeds. The pool's lock guards it, and is held by the caller of
// every method in this file.
type stream struct {
	pool   *pool
	key    streamKey
	scope  context.Context // has the callers' metadata; ctx is derived from it
	ctx    context.Context
	cancel context.CancelFunc
	work   chan struct{} // wakes the goroutine that sends requests

	grpcStream conn.Stream // nil until it is open
	outage     error       // why it could not be opened so far
	failed     bool        // it has broken, and its feeds are being failed
	paused     bool        // it is not being read, because there is no room for its messages
	progress   progress

	feeds map[*feed]struct{}
	// A new feed waits in unsent until its create request leaves, then in unconfirmed until etcd answers,
	// and then it is in byID. etcd's answers are matched to the requests by their order. So a feed that is
	// dropped while it is unconfirmed leaves a nil in its place.
	unsent, unconfirmed []*feed
	byID                map[int64]*feed
	overdue             *time.Timer // behind grpc-proxy, fires if the unconfirmed feed gets no answer
	cancelled           []int64     // the IDs of dropped feeds, whose cancel requests have yet to be sent
}

// add asks etcd for f, on a stream that has key. scope must have key's Scope. The caller holds mu.
func (p *pool) add(scope context.Context, key streamKey, f *feed) {
	alone := key.class == paced || len(f.request.Key)+len(f.request.RangeEnd) > maxSharedRange
	st := p.accepting[key]
	// A stream keeps the token that it was opened with, and etcd checks that for each new watch.
	if st == nil || alone || st.grpcStream != nil && st.grpcStream.TokenOutdated() {
		st = &stream{pool: p, key: key, scope: scope, work: make(chan struct{}, 1), feeds: map[*feed]struct{}{}, byID: map[int64]*feed{}}
		st.progress.rest(time.Now())
		st.ctx, st.cancel = context.WithCancel(scope)
		if p.streams[st] = struct{}{}; !alone {
			p.accepting[key] = st
		}
		go st.run()
	}
	f.stream, f.sent, st.feeds[f], st.unsent = st, false, struct{}{}, append(st.unsent, f)
	signal(st.work)
}

// count returns how many streams match. The caller holds mu.
func (p *pool) count(match func(streamKey) bool) (n int) {
	for st := range p.streams {
		if match(st.key) {
			n++
		}
	}
	return n
}

// drop forgets f, and cancels it in etcd. It does nothing if f has been dropped.
func (f *feed) drop() {
	st := f.stream
	if st == nil {
		return
	}
	f.stream = nil
	delete(st.feeds, f)
	switch {
	case len(st.feeds) == 0:
		st.seal()
		st.cancel()
		delete(st.pool.streams, st)
	case st.byID[f.id] == f:
		delete(st.byID, f.id)
		st.cancelInEtcd(f.id)
	case !f.sent:
		st.unsent = slices.DeleteFunc(st.unsent, func(other *feed) bool { return other == f })
	default:
		if i := slices.Index(st.unconfirmed, f); i >= 0 {
			st.unconfirmed[i] = nil
		}
	}
}

func (f *feed) fail(err error) {
	f.drop()
	f.owner.onFailure(err)
}

func (st *stream) fail(err error) {
	st.failed = true
	for f := range st.feeds {
		f.fail(err)
	}
}

// askAgain sends f's create request once more, on the stream that now takes new feeds. etcd must not have
// confirmed f.
func (f *feed) askAgain() {
	st := f.stream
	f.drop()
	st.pool.add(st.scope, st.key, f)
}

func (st *stream) cancelInEtcd(id int64) {
	st.cancelled = append(st.cancelled, id)
	signal(st.work)
}

func (st *stream) seal() {
	if st.pool.accepting[st.key] == st {
		delete(st.pool.accepting, st.key)
	}
}

// takeRequests returns the requests that should be sent now, and how long it is until the next progress
// request is due.
func (st *stream) takeRequests(now time.Time) (requests []*pb.WatchRequest, next time.Duration) {
	for _, id := range st.cancelled {
		requests = append(requests, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}})
	}
	st.cancelled = nil
	// grpc-proxy confirms watches in any order, so there they are created one at a time.
	peer := st.grpcStream.Peer()
	for len(st.unsent) > 0 && (!peer.Proxy || len(st.unconfirmed) == 0) {
		f := st.unsent[0]
		st.unsent[0], st.unsent = nil, st.unsent[1:]
		f.sent, f.barrier.asked = true, st.progress.asked
		create := f.requestFor(peer)
		if st.unconfirmed = append(st.unconfirmed, f); peer.Proxy {
			st.overdue = time.AfterFunc(st.pool.confirmTimeout, func() { st.giveUpUnconfirmed(f, rangeOf(create)) })
		}
		requests = append(requests, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	}
	if st.progress.due(now, peer.TellsProgress() && !st.paused) {
		requests = append(requests, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
	}
	return requests, st.progress.next.Sub(now)
}

// handle passes one message from etcd to the owner of each feed that it concerns.
func (st *stream) handle(reply *pb.WatchResponse) {
	switch f := st.byID[reply.WatchId]; {
	case reply.Created:
		st.onCreated(reply)
	case reply.WatchId == clientv3.InvalidWatchID:
		st.onProgress(reply.Header)
	case f == nil: // it has been dropped
	case reply.Canceled && reply.CompactRevision == 0:
		delete(st.byID, f.id)
		f.drop()
		f.owner.onResponse(reply)
	default:
		f.deliver(reply)
	}
}

func (st *stream) onCreated(reply *pb.WatchResponse) {
	if len(st.unconfirmed) == 0 {
		return
	}
	f := st.unconfirmed[0]
	st.unconfirmed[0], st.unconfirmed = nil, st.unconfirmed[1:]
	if signal(st.work); st.overdue != nil {
		st.overdue.Stop()
	}
	switch {
	case f == nil && !reply.Canceled:
		st.cancelInEtcd(reply.WatchId)
	case f == nil:
	case reply.Canceled:
		st.onRefused(f, reply)
	default:
		f.created, f.id, f.barrier.revision, st.byID[reply.WatchId] = true, reply.WatchId, reply.Header.GetRevision(), f
		f.lagging = f.request.StartRevision > 0 && f.request.StartRevision <= f.barrier.revision
		// etcd ignores progress requests while any watch on the stream lags. A new watch lags only for a
		// moment, but a steady flow of new ones would keep etcd from ever answering. Sealing the stream sends
		// that flow elsewhere.
		if f.lagging && st.key.kind != Wait && st.progress.starved(time.Now()) &&
			st.pool.count(func(key streamKey) bool { return key == st.key }) < maxStarvedStreams {
			st.seal()
		}
		f.owner.onResponse(reply)
	}
}

// refusal returns what etcd answers to a create request that it refuses.
func refusal(header *pb.ResponseHeader, reason string) *pb.WatchResponse {
	return &pb.WatchResponse{Header: header, WatchId: clientv3.InvalidWatchID, Created: true, Canceled: true, CancelReason: reason}
}

// onRefused deals with etcd's refusal to create f. If the cause may be the stream's token, or the wider
// range that we use behind grpc-proxy, it asks again without that cause. Otherwise it tells the owner.
func (st *stream) onRefused(f *feed, refusal *pb.WatchResponse) {
	switch outdated := st.grpcStream.TokenOutdated(); {
	case outdated && !f.moved:
		f.moved = true
		f.askAgain()
	case outdated:
		f.fail(fault.Unavailable("the auth token has expired")) // its owner tries again after a pause
	case f.wider && errors.Is(fault.WatchRefusal(refusal.CancelReason), fault.ErrPermission):
		f.exact = true
		f.askAgain()
	default:
		f.drop()
		f.owner.onResponse(refusal)
	}
}

// onProgress passes the answer to a progress request on to the stream's feeds. It leaves out a feed with a
// backlog if etcd may have made the answer before that feed existed.
func (st *stream) onProgress(header *pb.ResponseHeader) {
	var covered []*feed
	for _, f := range st.byID {
		if !f.lagging || st.progress.covers(f.barrier, header.GetRevision()) {
			covered = append(covered, f)
		}
	}
	st.progress.settle(header.GetRevision(), len(covered) == len(st.byID), time.Now())
	signal(st.work)
	for _, f := range covered {
		if f.stream == st { // an owner may have dropped it meanwhile
			f.owner.onProgress(header)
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
