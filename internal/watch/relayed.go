package watch

import (
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// relayedWatch is one watch of a Relay, whose lock is held by the caller of every method.
type relayedWatch struct {
	relay   *Relay
	request *pb.WatchCreateRequest // as the caller sent it
	feed    *feed
	id      int64
	header  *pb.ResponseHeader // from etcd's first confirmation; nil until then
	retries retries

	next      int64               // the revision at which to resume; 0 for the present
	told      int64               // the revision at which clientv3 would resume, going by the responses that it has had
	fragments []*pb.WatchResponse // held back until the last one has come, so that a failure in between repeats none
	owed      bool                // the caller has asked for progress, and has had no answer
	over      bool                // it has been compacted or cancelled, and is not resumed
	cancelled bool                // the caller has cancelled it, and awaits the confirmation
}

func (w *relayedWatch) start(class class) {
	key, request := w.relay.key, proto.CloneOf(w.request)
	key.class, request.WatchId, request.StartRevision = class, clientv3.AutoWatchID, w.next
	w.feed, w.fragments = &feed{request: request, owner: w}, nil
	w.relay.add(w.relay.ctx, key, w.feed)
}

func (w *relayedWatch) cancel() {
	if w.over, w.cancelled = true, true; w.feed.stream != nil && w.feed.created {
		w.feed.stream.cancelInEtcd(w.feed.id)
		return
	}
	w.feed.drop()
	w.onResponse(&pb.WatchResponse{Header: w.header, Canceled: true}) // etcd does not have it at the moment
}

func (w *relayedWatch) onResponse(reply *pb.WatchResponse) {
	r := w.relay
	if reply.Created {
		w.onCreated(reply)
		return
	}
	if reply.WatchId = w.id; reply.Fragment {
		w.fragments = append(w.fragments, reply)
		return
	}
	switch last := len(reply.Events) - 1; {
	case reply.CompactRevision != 0:
		w.over = true
	case reply.Canceled:
		delete(r.watches, w.id)
	case last >= 0:
		w.next = reply.Events[last].Kv.GetModRevision() + 1
		w.told = w.next
		r.pass(w.fragments...)
	default: // one of etcd's periodic marks
		if w.next = max(w.next, reply.Header.GetRevision()+1); !w.request.ProgressNotify {
			return
		}
		w.told = reply.Header.GetRevision() + 1
	}
	w.fragments = nil
	r.pass(reply)
}

func (w *relayedWatch) onCreated(reply *pb.WatchResponse) {
	r, resumed, revision := w.relay, w.header != nil, reply.Header.GetRevision()
	// A watch that starts in the future keeps etcd from answering progress requests on its stream, so it is
	// moved to another. Only the confirmation shows for sure that it starts there. No event is due yet, so
	// it loses nothing by the move.
	if !reply.Canceled && w.feed.stream.key.class != ahead && w.next > max(revision, r.key.epoch.Newest())+nearRevisions {
		w.feed.drop()
		w.start(ahead)
	}
	switch {
	case reply.Canceled && resumed:
		r.handOver(fault.Unavailable(reply.CancelReason))
	case reply.Canceled:
		r.answer(reply)
	case resumed:
		// The member is behind what we have already seen. It may only be lagging, or the cluster may have
		// been restored. A linearizable read lets package conn find out which.
		if revision < min(w.next-1, r.key.epoch.Newest()) {
			go func() { _, _ = r.Revision(r.ctx, rangeOf(w.request)) }()
		}
	default:
		if w.next == 0 {
			w.next, w.told = revision+1, revision
		}
		if w.id == clientv3.AutoWatchID {
			for r.watches[r.nextID] != nil {
				r.nextID++
			}
			w.id, r.nextID = r.nextID, r.nextID+1
		}
		w.header, r.watches[w.id], reply.WatchId = proto.CloneOf(reply.Header), w, w.id
		r.answer(reply)
	}
}

func (w *relayedWatch) onProgress(header *pb.ResponseHeader) {
	r, st := w.relay, w.feed.stream
	if st.grpcStream.Peer().TellsProgress() {
		w.next = max(w.next, header.GetRevision()+1)
	}
	// An answer does not say which request it is for, and the first to come may be for one of ours. So after
	// the caller's request, all answers are passed on until we have sent another request of our own.
	if w.owed || st.progress.forwarded {
		if r.mark != header {
			r.passMark() // the pending mark came on another stream
		}
		w.owed, w.told, r.mark, r.marked = false, header.GetRevision()+1, header, append(r.marked, w)
	}
}

func (w *relayedWatch) onFailure(err error) {
	r := w.relay
	// etcd refuses a new stream as soon as it has no leader, but gives those that are open some time.
	othersGoOn := errors.Is(err, rpctypes.ErrNoLeader) && r.hasOpenStream()
	switch {
	case r.ctx.Err() != nil:
	case w.cancelled:
		w.onResponse(&pb.WatchResponse{Header: w.header, Canceled: true})
	case w.over: // it was compacted; reporting a cancellation now would make clientv3 drop that error
	case fault.IsTransient(err) || othersGoOn:
		r.hub.metrics.Count(r.ctx, telemetry.WatchRestart)
		time.AfterFunc(w.retries.pause(err), func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			if !w.over && r.ctx.Err() == nil {
				w.start(starting)
			}
		})
	case errors.Is(err, fault.ErrTooLarge) && w.header == nil: // its request was too large, and it had a stream to itself
		r.answer(refusal(&pb.ResponseHeader{}, fault.Original(err).Error()))
	default:
		r.end(err)
	}
}
