package watch

import (
	"cmp"
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
)

// maxUnread bounds the responses that wait for a Relay's caller. clientv3 reads them at once.
const maxUnread = 64

// Relay serves one gRPC Watch call that etcd's client types have made. Each watch of that call gets a feed
// of its own, and etcd's responses are passed on as they come.
//
// The Relay adds one thing: when a feed fails, it resumes the feed on another member or with another token,
// without the caller noticing. So that a quiet watch can resume from a recent revision, the Relay sends
// progress requests of its own. It passes the answers on only if the caller has asked too. Since the
// watches of one call can end up on different streams, the Relay gives them IDs of its own.
type Relay struct {
	// The pool's lock also guards the fields below.
	pool
	hub       *Hub
	handovers *Handovers
	ctx       context.Context // the parent of its streams' contexts
	stop      context.CancelFunc
	key       streamKey

	watches map[int64]*relayedWatch // the watches that have been confirmed to the caller, by ID
	nextID  int64
	// creating says that a create request is unanswered. The caller matches answers to requests by their
	// order, so later requests stay in waiting until then.
	creating bool
	waiting  []*pb.WatchRequest // oldest first
	// marked holds the watches to which mark, the answer to a progress request, has yet to be passed on.
	marked []*relayedWatch
	mark   *pb.ResponseHeader

	unread      []*pb.WatchResponse
	err         error         // what Recv returns once unread is empty; nil while the Relay runs
	ready, room chan struct{} // ready wakes Recv, and room wakes a stream that waits for unread to shrink
}

// Relay starts a Relay that lasts as long as ctx, whose streams have opts.
func (h *Hub) Relay(ctx context.Context, handovers *Handovers, opts []grpc.CallOption) *Relay {
	r := &Relay{hub: h, handovers: handovers, watches: map[int64]*relayedWatch{}, ready: make(chan struct{}, 1), room: make(chan struct{}, 1)}
	r.init(h.cc, opts, r.waitForRoom, h.peers)
	r.ctx, r.stop = context.WithCancel(ctx)
	r.key = streamKey{epoch: h.history.Epoch(), scope: conn.ScopeOf(ctx), kind: relayed}
	unhook := r.key.epoch.AfterEnd(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.end(rpctypes.ErrGRPCFutureRev) // the cluster was restored, and the watches would miss what follows
	})
	context.AfterFunc(r.ctx, func() {
		unhook()
		r.peers.remove(&r.pool)
		signal(r.ready)
	})
	return r
}

// Recv returns the next response, or why there will be none.
func (r *Relay) Recv() (*pb.WatchResponse, error) {
	for ; ; <-r.ready {
		r.mu.Lock()
		if len(r.unread) > 0 {
			next := r.unread[0]
			r.unread[0], r.unread = nil, r.unread[1:]
			r.mu.Unlock()
			signal(r.room)
			return next, nil
		}
		err := cmp.Or(r.err, r.ctx.Err())
		r.mu.Unlock()
		if err != nil {
			return nil, err
		}
	}
}

// Send takes a request. It does not block.
func (r *Relay) Send(request *pb.WatchRequest) {
	request = proto.CloneOf(request)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.handle(request)
}

// waitForRoom passes on the answer to a progress request, if st's last message was one, and returns
// when the caller has room for another message.
func (r *Relay) waitForRoom(st *stream) {
	for waited := false; ; waited = true {
		r.mu.Lock()
		r.passMark()
		full := len(r.unread) >= maxUnread
		r.mu.Unlock()
		if !full {
			if waited {
				signal(r.room) // for the next stream
			}
			return
		}
		select {
		case <-r.room:
		case <-st.ctx.Done():
			return
		}
	}
}

// The caller of each of the following holds the lock.

func (r *Relay) handle(request *pb.WatchRequest) {
	cancelled := r.watches[request.GetCancelRequest().GetWatchId()]
	switch {
	case r.ctx.Err() != nil:
	case request.GetProgressRequest() != nil:
		for _, w := range r.watches {
			w.owed = true
		}
		for st := range r.streams {
			st.progress.owed = true
			signal(st.work)
		}
	case request.GetCancelRequest() != nil && cancelled != nil:
		cancelled.cancel()
	case r.creating:
		r.waiting = append(r.waiting, request)
	case request.GetCreateRequest() != nil:
		r.create(request.GetCreateRequest())
	}
}

func (r *Relay) create(request *pb.WatchCreateRequest) {
	w := &relayedWatch{relay: r, request: request, id: request.WatchId, next: request.StartRevision, told: request.StartRevision}
	r.creating = true
	if other := r.watches[w.id]; other != nil && w.id != clientv3.AutoWatchID {
		r.answer(refusal(other.header, "mvcc: duplicate watch ID provided on the WatchStream"))
	} else if err := r.handovers.take(w); err != nil {
		r.end(err)
	} else {
		w.start(starting)
	}
}

// answer passes on the answer to a create request, and turns to the requests that have waited for it.
func (r *Relay) answer(reply *pb.WatchResponse) {
	r.pass(reply)
	r.creating = false
	for !r.creating && len(r.waiting) > 0 {
		next := r.waiting[0]
		r.waiting = r.waiting[1:]
		r.handle(next)
	}
}

func (r *Relay) pass(replies ...*pb.WatchResponse) {
	if r.err == nil {
		r.unread = append(r.unread, replies...)
		signal(r.ready)
	}
}

// passMark passes on the answer to a progress request. If it applies to all watches, it is one message, as
// etcd would send it. Otherwise each watch that it applies to gets a message.
func (r *Relay) passMark() {
	if r.marked = slices.DeleteFunc(r.marked, func(w *relayedWatch) bool { return r.watches[w.id] != w }); len(r.marked) == 0 {
		return
	}
	if len(r.marked) == len(r.watches) {
		r.pass(&pb.WatchResponse{Header: r.mark, WatchId: clientv3.InvalidWatchID})
	} else {
		for _, w := range r.marked {
			r.pass(&pb.WatchResponse{Header: proto.CloneOf(r.mark), WatchId: w.id})
		}
	}
	r.marked = nil
}

// end makes err follow the responses that are still unread.
func (r *Relay) end(err error) {
	if r.ctx.Err() == nil {
		r.passMark()
		r.err = err
		r.stop()
	}
}

func (r *Relay) hasOpenStream() bool {
	for st := range r.streams {
		if len(st.byID) > 0 && !st.failed {
			return true
		}
	}
	return false
}
