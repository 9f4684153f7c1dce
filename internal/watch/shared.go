package watch

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

// sharedFeed is a feed that belongs to a Hub. It brings every change after the revision floor, so it can
// serve any subscriber whose cursor has reached floor. The caller of every method holds the Hub's lock.
type sharedFeed struct {
	feed
	hub         *Hub
	topic       *topic
	class       class
	subscribers map[*subscriber]struct{}
	floor       int64           // for a live feed, this is known only once etcd has created the feed
	partial     []*mvccpb.Event // the first events of a revision whose other fragments are still to come
	caughtUp    bool            // it has come near the cluster's revision, so its subscribers can move to a live feed
}

func (f *sharedFeed) add(s *subscriber) {
	s.feed, f.subscribers[s] = f, struct{}{}
	f.stream.progress.reached = min(f.stream.progress.reached, s.cursor)
}

func (f *sharedFeed) remove(s *subscriber) {
	s.feed = nil
	delete(f.subscribers, s)
	f.prune()
}

// prune cancels f if it has no subscribers left. If that leaves the whole topic without subscribers, it
// also cancels the live feed and forgets the topic.
func (f *sharedFeed) prune() {
	t := f.topic
	if len(f.subscribers) == 0 && f != t.live {
		f.drop()
		delete(t.catchingUp, f)
	}
	if len(t.catchingUp) > 0 || t.live != nil && len(t.live.subscribers) > 0 {
		return
	}
	if t.live != nil {
		t.live.drop()
	}
	delete(f.hub.topics, t.key)
}

// end cancels f, and detaches each of its subscribers with the error that reason returns for it.
func (f *sharedFeed) end(reason func(*subscriber) error) {
	f.drop()
	if f == f.topic.live {
		f.topic.live = nil
	}
	for s := range f.subscribers {
		s.detach(reason(s))
	}
}

func (f *sharedFeed) onFailure(err error) {
	f.topic.refused = f.topic.refused || f.class == live && !fault.IsTransient(err)
	f.end(func(*subscriber) error { return err })
}

func (f *sharedFeed) onResponse(reply *pb.WatchResponse) {
	switch {
	case reply.CompactRevision != 0:
		f.end(func(s *subscriber) error {
			if s.cursor+1 >= reply.CompactRevision { // s has had the compacted revisions from an earlier feed, so it can resume
				return fault.Unavailable("a shared watch fell behind a compaction")
			}
			return compacted(s.cursor, reply.CompactRevision)
		})
	case reply.Canceled && reply.CancelReason == "" && !reply.Created:
		f.onFailure(fault.Unavailable("the server cancelled the watch"))
	case reply.Canceled:
		f.onFailure(fault.WatchRefusal(reply.CancelReason))
	case reply.Created:
		f.onCreated(reply.Header.GetRevision())
	case len(reply.Events) > 0:
		f.onEvents(reply)
	default:
		f.onProgress(reply.Header) // one of etcd's periodic marks
	}
}

func (f *sharedFeed) onCreated(revision int64) {
	switch {
	case f.class == live:
		f.floor = revision
		for other := range f.topic.catchingUp {
			other.goLive()
		}
	case !f.lagging:
		f.caughtUp = true
		f.goLive()
	case !f.stays():
		f.stream.wantProgress(revision) // if the range is quiet, only a mark shows that f has caught up
	}
}

// onEvents splits a message into revisions, and queues those that are complete for each subscriber.
func (f *sharedFeed) onEvents(reply *pb.WatchResponse) {
	events := reply.Events
	if len(f.partial) > 0 {
		events = append(f.partial, events...)
	}
	var changes []*change
	first := 0 // the index of the first event of the revision that is being collected
	for i := len(f.partial); i < len(events); i++ {
		if events[i].Kv.GetModRevision() != events[first].Kv.GetModRevision() {
			changes, first = append(changes, newChange(events[first:i])), i
		}
	}
	f.partial = events[first:]
	if !reply.Fragment {
		changes, f.partial = append(changes, newChange(f.partial)), nil
	}
	if len(changes) == 0 {
		return
	}
	f.floor = max(f.floor, changes[len(changes)-1].revision)
	f.caughtUp = f.caughtUp || reply.Header.GetRevision()-f.floor <= nearRevisions
	f.offer(changes)
	f.hub.enforceBudget(f.class, changes)
}

func (f *sharedFeed) onProgress(header *pb.ResponseHeader) {
	f.caughtUp = true
	f.offer([]*change{{revision: header.GetRevision()}})
}

func (f *sharedFeed) offer(changes []*change) {
	for s := range f.subscribers {
		s.offer(changes)
	}
	f.goLive()
}

// stays reports whether f's subscribers remain on f. They do if f is live, if etcd has refused a live feed,
// or if they are waits without a backlog.
func (f *sharedFeed) stays() bool {
	return f.class == live || f.topic.refused || f.topic.key.kind == Wait && f.class == starting
}

// goLive moves each of f's subscribers that is ready to the topic's live feed. If there is no live feed
// yet, it asks etcd for one.
func (f *sharedFeed) goLive() {
	t := f.topic
	if !f.caughtUp || f.stays() {
		return
	}
	for s := range f.subscribers {
		switch {
		case s.bytes > pacedBytes: // its consumer is slow, and a live feed cannot be paused for it
		case t.live == nil:
			t.live = f.hub.newFeed(t, live, &pb.WatchCreateRequest{})
			return
		case !t.live.created:
			return
		case s.cursor < t.live.floor:
			f.stream.wantProgress(t.live.floor)
		default:
			t.live.add(s)
			delete(f.subscribers, s)
			f.prune()
		}
	}
}
