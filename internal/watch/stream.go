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

// This file keeps track of the watches in etcd, for a Hub and a Relay alike. wire.go has its I/O.

const (
	// maxSharedRange is far below what any etcd takes. A request for a larger range could be
	// refused as too large, which ends its stream, so it gets a stream of its own.
	maxSharedRange = 64 << 10
	// maxStarvedStreams bounds the streams of one key that are opened because of starved progress.
	maxStarvedStreams = 8
)

// feed is one watch in etcd. Its pool's lock guards it, and is held when its owner is called.
type feed struct {
	request *pb.WatchCreateRequest
	owner   owner
	// failsFast makes it fail if its stream cannot be opened at the first attempt, where other feeds wait.
	failsFast bool

	stream  *stream // nil once it has been dropped
	sent    bool    // its create request has left
	created bool    // etcd has confirmed it
	id      int64   // etcd's, once it is created
	lagging bool    // it began before the revision at which it was created
	barrier barrier
	moved   bool // it has been moved to another stream, because its first had an outdated token
	proxied
}

// owner is told what becomes of a feed.
type owner interface {
	// onResponse takes a message of etcd's about the feed. After a refusal or a cancellation the
	// feed has been dropped. After a compaction it has not, because etcd keeps it too.
	onResponse(*pb.WatchResponse)
	// onProgress takes the answer to a progress request, which is true of the feed.
	onProgress(*pb.ResponseHeader)
	// onFailure says that the feed has been dropped, because its stream has failed.
	onFailure(error)
}

// streamKey holds all in which two feeds must agree to share a stream.
type streamKey struct {
	epoch *conn.Epoch
	scope conn.Scope
	kind  Kind
	class class
}

// pool puts feeds on gRPC streams. It opens a stream for its first feed, and closes it after its last.
//
// A stream is never closed while it has a healthy feed. If new feeds should not go there any more,
// it is sealed, and they get another.
type pool struct {
	cc   grpc.ClientConnInterface // makes one attempt at each call
	opts []grpc.CallOption
	// awaitRoom is called without the lock before each message is read from a stream, and may block.
	awaitRoom func(*stream)
	peers     *pools // all of the same Store, itself included

	mu             sync.Mutex
	streams        map[*stream]struct{}
	accepting      map[streamKey]*stream // those that are not sealed
	confirmTimeout time.Duration         // see giveUpUnconfirmed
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
	scope  context.Context // of which ctx is made
	ctx    context.Context
	cancel context.CancelFunc
	work   chan struct{} // wakes the sender

	grpcStream conn.Stream // nil until it is open
	outage     error       // why it could not be opened so far
	failed     bool        // its feeds are being told so
	paused     bool        // it is not being read
	progress   progress

	feeds map[*feed]struct{}
	// A feed is in unsent, then in unconfirmed, and then in byID. etcd confirms watches in order,
	// so one that is dropped while it is unconfirmed leaves a nil behind.
	unsent, unconfirmed []*feed
	byID                map[int64]*feed
	overdue             *time.Timer // behind grpc-proxy, for the one that is unconfirmed
	cancelled           []int64     // IDs that etcd has yet to be told of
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

// askAgain puts f, which is not confirmed, on whichever stream now takes new feeds.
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

// takeRequests returns what to send now, and when to look again.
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
		// etcd ignores progress requests while any watch on the stream lags. Each new one does so only
		// for a moment, but a steady flow of them would keep it from ever answering.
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

// onRefused asks for f again if the refusal may be due to how it was asked for.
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

// onProgress passes the answer to a progress request to every feed of which it is true.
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
