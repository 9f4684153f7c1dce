package client

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/watch"
)

// watchStream answers a Watch call from the Store's hub. It speaks etcd's side of the
// protocol: it confirms watches in the order of their requests, and never breaks for a
// fault that the hub can outlast.
type watchStream struct {
	localStream[pb.WatchRequest, pb.WatchResponse]
	bridge *bridge

	mu       sync.Mutex
	watches  map[int64]*clientWatch
	nextID   int64
	answered <-chan struct{} // closed once the last create request has been; nil before the first
}

// clientWatch is one watch of a stream. It runs on a goroutine of its own.
type clientWatch struct {
	*pb.WatchCreateRequest
	stream *watchStream
	id     int64
	cancel context.CancelFunc
	asked  atomic.Pointer[progressRequest] // the last one, or nil

	earlier  <-chan struct{} // the stream's answered, when this watch was asked for
	answered chan struct{}
	header   *pb.ResponseHeader // of its confirmation; nil until then
}

// progressRequest is what one watch is owed for a progress request. A mark does not say which
// request it answers, and the first to come may be for an earlier one. So newer marks are
// passed on too, for as long as this one's answer could take.
type progressRequest struct {
	least    int64 // the revision of the next mark
	answered bool
	until    time.Time
}

func (b *bridge) newWatchStream(sc streamContext) grpc.ClientStream {
	s := &watchStream{bridge: b, watches: map[int64]*clientWatch{}}
	s.streamContext, s.replies, s.onRequest = sc, make(chan *pb.WatchResponse), s.handle
	s.copyReply = func(to, from *pb.WatchResponse) {
		to.Header, to.WatchId, to.Events, to.CompactRevision = from.Header, from.WatchId, from.Events, from.CompactRevision
		to.Created, to.Canceled, to.CancelReason = from.Created, from.Canceled, from.CancelReason
	}
	return s
}

func (s *watchStream) handle(r *pb.WatchRequest) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case r.GetCreateRequest() != nil:
		s.create(r.GetCreateRequest())
	case r.GetCancelRequest() != nil:
		if w := s.watches[r.GetCancelRequest().WatchId]; w != nil {
			delete(s.watches, w.id)
			w.cancel()
		}
	case r.GetProgressRequest() != nil:
		newest := max(s.bridge.Cluster.History().Epoch().Newest(), 1)
		until := time.Now().Add(time.Second + 2*s.bridge.Cluster.RoundTrip())
		for _, w := range s.watches {
			w.asked.Store(&progressRequest{least: newest, until: until})
		}
		s.bridge.Watches.RequestProgress(watch.Client, newest)
	}
}

// create starts a watch. The caller holds mu.
func (s *watchStream) create(r *pb.WatchCreateRequest) {
	w := &clientWatch{WatchCreateRequest: r, stream: s, id: r.WatchId, earlier: s.answered, answered: make(chan struct{})}
	s.answered = w.answered
	switch {
	case r.StartRevision < 0:
		go w.refuse(rpctypes.ErrCompacted.Error())
		return
	case w.id == clientv3.AutoWatchID:
		for w.id = s.nextID; s.watches[w.id] != nil; {
			w.id++
		}
		s.nextID = w.id + 1
	case s.watches[w.id] != nil:
		go w.refuse("mvcc: duplicate watch ID provided on the WatchStream")
		return
	}
	ctx, cancel := context.WithCancel(s.ctx)
	s.watches[w.id], w.cancel = w, cancel
	go w.run(ctx)
}

// answer sends the reply to the create request, after those to the earlier ones.
func (w *clientWatch) answer(r *pb.WatchResponse) {
	defer close(w.answered)
	if w.earlier != nil {
		<-w.earlier
	}
	r.Created = true
	w.stream.reply(r)
}

func (w *clientWatch) confirm(header *pb.ResponseHeader) {
	w.header = header
	w.answer(&pb.WatchResponse{Header: copyHeader(header), WatchId: w.id})
}

func (w *clientWatch) refuse(reason string) {
	w.answer(&pb.WatchResponse{Header: w.headerAt(w.newest()), WatchId: clientv3.InvalidWatchID, Canceled: true, CancelReason: reason})
}

func (w *clientWatch) newest() int64 { return w.stream.bridge.Cluster.History().Epoch().Newest() }

func (w *clientWatch) headerAt(revision int64) *pb.ResponseHeader {
	header := copyHeader(w.header)
	header.Revision = revision
	return header
}

func (w *clientWatch) run(ctx context.Context) {
	defer w.cancel()
	key := string(w.Key)
	if key == "" {
		key = "\x00" // as in etcd
	}
	err := w.stream.bridge.Watches.Run(ctx, watch.Watch{
		Range: watch.Range{
			Key: key, End: string(w.RangeEnd), PrevKV: w.PrevKv,
			NoPuts: slices.Contains(w.Filters, pb.WatchCreateRequest_NOPUT), NoDeletes: slices.Contains(w.Filters, pb.WatchCreateRequest_NODELETE),
		},
		Kind: watch.Client, After: max(w.StartRevision-1, 0), FromNow: w.StartRevision == 0, Created: w.confirm, WantsMark: w.wantsMark,
		Outlasts: func(err error) bool { return w.header != nil && w.stream.bridge.mayBeAnElection(err) },
	}, func(revision int64, events []*mvccpb.Event) bool {
		if len(events) > 0 { // as in etcd, the header then tells how far a watch has to catch up
			revision = max(revision, w.header.Revision)
		}
		return w.stream.reply(&pb.WatchResponse{Header: w.headerAt(revision), WatchId: w.id, Events: events})
	})
	w.finish(ctx, err)
}

// wantsMark lets through only the progress marks that etcd would have sent to this watch.
func (w *clientWatch) wantsMark(revision int64, periodic bool) bool {
	if r := w.asked.Load(); r != nil && revision >= r.least && (!r.answered || time.Now().Before(r.until)) {
		r.least, r.answered = revision+1, true // only this function touches them, under the hub's lock
		return true
	}
	return periodic && w.ProgressNotify
}

// finish tells the client why the watch has ended.
func (w *clientWatch) finish(ctx context.Context, err error) {
	s := w.stream
	compacted, isCompacted := errors.AsType[watch.Compacted](err)
	refusal, refused := errors.AsType[watch.Refusal](err)
	if !refused && (errors.Is(err, fault.ErrPermission) || errors.Is(err, fault.ErrTooLarge)) {
		refusal.Reason, refused = fault.Original(err).Error(), true
	}
	if refused && w.header == nil {
		s.forget(w)
		w.refuse(refusal.Reason)
		return
	}
	switch {
	case isCompacted || ctx.Err() != nil:
	case refused:
		// A refusal can only answer a create request. After this error, clientv3 sends one.
		s.end(status.Error(codes.Unavailable, refusal.Reason))
	case errors.Is(err, fault.ErrFutureRevision):
		s.end(rpctypes.ErrGRPCFutureRev) // the cluster was restored, and the watch would miss what follows
	default:
		s.end(err)
	}
	if w.header == nil {
		w.confirm(w.headerAt(w.newest()))
	}
	if isCompacted {
		s.reply(&pb.WatchResponse{Header: w.headerAt(0), WatchId: w.id, Canceled: true, CompactRevision: compacted.Oldest})
		<-ctx.Done() // etcd keeps it, too, until it is cancelled
	}
	s.reply(&pb.WatchResponse{Header: w.headerAt(w.newest()), WatchId: w.id, Canceled: true})
}

func (s *watchStream) forget(w *clientWatch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watches[w.id] == w {
		delete(s.watches, w.id)
	}
}

// localStream is a stream of requests Q and replies R that this process answers.
type localStream[Q, R any] struct {
	streamContext
	replies chan *R

	onRequest   func(*Q) // must not block
	onCloseSend func()
	copyReply   func(to, from *R) // shallowly, which the protobuf package cannot
}

// reply reports false if the stream has ended.
func (s *localStream[Q, R]) reply(r *R) bool {
	select {
	case s.replies <- r:
		return true
	case <-s.ctx.Done():
		return false
	}
}

var errWrongMessage = status.Error(codes.Internal, "the message is not of the stream's type")

func (s *localStream[Q, R]) SendMsg(message any) error {
	request, ok := message.(*Q)
	switch {
	case !ok:
		return s.fail(errWrongMessage)
	case s.ctx.Err() != nil:
		return io.EOF // RecvMsg tells why
	}
	s.onRequest(request)
	return nil
}

func (s *localStream[Q, R]) RecvMsg(message any) error {
	to, ok := message.(*R)
	if !ok {
		return s.fail(errWrongMessage)
	}
	select {
	case from := <-s.replies:
		s.copyReply(to, from)
		return nil
	case <-s.ctx.Done():
		return s.fail(nil)
	}
}

func (s *localStream[Q, R]) CloseSend() error {
	if s.onCloseSend != nil {
		s.onCloseSend()
	}
	return nil
}

func (s *localStream[Q, R]) Header() (metadata.MD, error) { return nil, nil }
func (s *localStream[Q, R]) Trailer() metadata.MD         { return nil }

// leaderPatience is how long etcd, by default, keeps a stream that requires a leader without one.
const leaderPatience = 3 * time.Second

// mayBeAnElection reports whether err is for a lack of a leader that has not yet lasted so long.
// etcd refuses a new stream at once, and ours may be new where the client's is not.
func (b *bridge) mayBeAnElection(err error) bool {
	return errors.Is(err, rpctypes.ErrNoLeader) && b.Cluster.LeaderlessFor() < leaderPatience
}
