package watch

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

// sharedFeed is a feed of a Hub's. It brings every change after floor, and each of its subscribers
// has a cursor of at least floor. The Hub's lock is held by the caller of every method.
type sharedFeed struct {
	feed
	hub         *Hub
	topic       *topic
	class       class
	subscribers map[*subscriber]struct{}
	floor       int64           // of a live feed, it is known once the feed is created
	partial     []*mvccpb.Event // the start of a revision that comes in fragments
	caughtUp    bool            // it is not live, but has been near the cluster's revision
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

// prune drops f if it has no subscribers, and then the live feed and the topic if nobody is left to
// use them.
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

// end detaches each subscriber with the error that reason gives it.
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
			if s.cursor+1 >= reply.CompactRevision { // it had come further on another feed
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

// onEvents passes on the revisions that reply completes.
func (f *sharedFeed) onEvents(reply *pb.WatchResponse) {
	events := reply.Events
	if len(f.partial) > 0 {
		events = append(f.partial, events...)
	}
	var changes []*change
	first := 0 // of the revision at hand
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

// stays reports whether f's subscribers have no reason to move to a live feed, or cannot.
func (f *sharedFeed) stays() bool {
	return f.class == live || f.topic.refused || f.topic.key.kind == Wait && f.class == starting
}

// goLive moves to the live feed those of f's subscribers that are ready for it, and asks for that
// feed if there is none.
func (f *sharedFeed) goLive() {
	t := f.topic
	if !f.caughtUp || f.stays() {
		return
	}
	for s := range f.subscribers {
		switch {
		case s.bytes > pacedBytes: // the live feed would not wait for it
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
