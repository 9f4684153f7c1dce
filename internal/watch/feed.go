package watch

import (
	"errors"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

// unknownFloor is the floor of a feed that starts at the member's current revision, until the
// confirmation tells which revision that is.
const unknownFloor = math.MaxInt64

// feed is one watch at the server. The Hub's lock guards it.
//
// It brings every change after floor, and each of its subscribers has a cursor
// of at least floor. It is dropped when the last of them leaves.
type feed struct {
	Range
	stream      *stream
	subscribers map[*subscriber]struct{}
	floor       int64
	partial     []*mvccpb.Event // the start of a revision that comes in fragments

	// fromNow creates the watch without a start revision. A watch that names the revision after the
	// last write starts in the future, and etcd then ignores all progress requests on its stream
	// until the next write. If the confirmation shows a revision above floor, the feed is replaced
	// by one that names its start.
	fromNow bool
	// These two apply behind grpc-proxy, where a feed's range gets a unique end; see proxy.go.
	// wider says that the range then holds extra keys, whose events are dropped. exact forgoes the
	// unique end, for a user who may not read those keys. The proxy may merge an exact feed with
	// another once it has had a message, so it is replaced after each message of events.
	wider, exact bool

	sent    bool  // its create request has left
	id      int64 // etcd's watch ID; 0 until the create request is sent
	created bool  // the server has confirmed it
	barrier barrier
}

func (f *feed) createRequest() *pb.WatchRequest {
	create := &pb.WatchCreateRequest{
		WatchId: f.id, Key: []byte(f.Key), RangeEnd: []byte(f.End), PrevKv: f.PrevKV,
		Fragment: f.stream.key.stage == behindInPieces,
		// Behind a proxy, etcd's periodic marks are the only ones.
		ProgressNotify: f.stream.key.kind != Wait,
	}
	if f.NoPuts {
		create.Filters = append(create.Filters, pb.WatchCreateRequest_NOPUT)
	}
	if f.NoDeletes {
		create.Filters = append(create.Filters, pb.WatchCreateRequest_NODELETE)
	}
	if f.stream.peer.Proxy {
		var end string
		if end, f.wider = f.privateEnd(); f.exact {
			end, f.wider = f.exclusiveEnd(), false // differs at least from clientv3's watch of one key
		}
		create.RangeEnd, f.fromNow = []byte(end), f.floor == unknownFloor && f.fromNow
	}
	if !f.fromNow {
		create.StartRevision = min(f.floor, math.MaxInt64-1) + 1
	}
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}
}

// add makes s a subscriber of f, and has its consumer verify what etcd will not check for it.
func (f *feed) add(s *subscriber) {
	s.feed, f.subscribers[s] = f, struct{}{}
	if s.FromNow && f.created {
		s.cursor, s.taken = max(s.cursor, f.floor), max(s.cursor, f.floor)
	}
	// etcd checks permission only when it creates a watch. If f's request has already been sent,
	// the permission may have been revoked since.
	if f.sent && !s.permitted {
		s.requireVerifying()
	}
	s.permitted = s.permitted || f.sent
	f.stream.progress.reached = min(f.stream.progress.reached, s.cursor)
	if f.created && s.cursor > s.epoch.Newest() && s.Kind != Client {
		s.requireVerifying()
	}
}

func (f *feed) remove(s *subscriber) {
	s.feed = nil
	delete(f.subscribers, s)
	if len(f.subscribers) == 0 {
		f.stream.drop(f)
	}
}

func (f *feed) move(s *subscriber, to *feed) {
	f.remove(s)
	to.add(s)
}

func (f *feed) fail(err error) {
	for s := range f.subscribers {
		s.detach(err)
	}
}

// replace moves the subscribers, if there are any, to a new feed.
func (f *feed) replace(exact bool) {
	if len(f.subscribers) == 0 {
		return
	}
	replacement := f.stream.newFeed(f.Range, f.floor)
	replacement.exact, replacement.fromNow = exact, f.fromNow && f.floor == unknownFloor
	for s := range f.subscribers {
		f.move(s, replacement)
	}
}

// onRefused takes the reason why the server will not create the feed, or has ended it.
func (f *feed) onRefused(err error) {
	if f.wider && errors.Is(err, fault.ErrPermission) {
		f.replace(true)
	}
	f.fail(err)
}

// onCreated handles the server's confirmation of f. Its revision fixes the start of a feed that is
// from now, and shows which subscribers are at the wrong stage or ahead of the member.
func (f *feed) onCreated(header *pb.ResponseHeader) {
	revision := header.GetRevision()
	f.created, f.barrier.revision = true, revision
	for s := range f.subscribers {
		if s.FromNow && f.floor == unknownFloor {
			s.FromNow, s.cursor, s.taken = false, revision, revision
		}
		if s.Created != nil && !s.permitted {
			s.confirmation = header
			signal(s.wake)
		}
		s.permitted = true
	}
	if f.fromNow && f.floor == unknownFloor {
		f.floor = revision
	}
	f.demoteStale(revision)
	if len(f.subscribers) == 0 {
		return
	}
	if f.fromNow && revision > f.floor {
		f.replace(false) // it may have missed a write
		return
	}
	for s := range f.subscribers {
		// A cursor beyond the member's revision suggests a restore. But the member may only be
		// lagging, and a proxy may make the header up, so the consumer checks with a read.
		if s.cursor > min(revision, s.epoch.Newest()) && s.Kind != Client {
			s.requireVerifying()
		}
	}
	if header.GetClusterId() != 0 {
		f.regroup(revision)
	}
}

// demoteStale moves subscribers to stage behind if the server's revision shows that they were taken
// for current only because this Store had not heard of the latest writes.
func (f *feed) demoteStale(revision int64) {
	for s := range f.subscribers {
		if s.stage == current && !s.caughtUp && revision-s.cursor > 2*nearRevisions {
			f.remove(s)
			s.stage = behind
			s.hub.attach(s)
		}
	}
}

// onEvents passes on the revisions that reply completes.
func (f *feed) onEvents(reply *pb.WatchResponse) {
	events := reply.Events
	if f.wider {
		if events = f.withoutExtraKeys(events); len(events) == 0 {
			return
		}
	}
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
	if len(changes) > 0 {
		f.floor = max(f.floor, changes[len(changes)-1].revision)
		f.offer(changes, reply.Header)
	}
	if f.exact {
		f.replace(true)
	}
}

// onProgress passes on a mark.
func (f *feed) onProgress(mark []*change, header *pb.ResponseHeader) {
	if len(f.partial) == 0 {
		f.offer(mark, header)
	}
}

func (f *feed) offer(changes []*change, header *pb.ResponseHeader) {
	for s := range f.subscribers {
		s.offer(changes)
	}
	if len(f.partial) == 0 {
		f.regroup(header.GetRevision())
	}
}

// regroup moves the subscribers that have caught up with revision, which is the server's. On a
// stream for watches that are behind, they move to stage current. On a current stream they move to
// the oldest feed of the same range, so that duplicate feeds empty and are dropped.
func (f *feed) regroup(revision int64) {
	st := f.stream
	if st.key.stage != current {
		for s := range f.subscribers {
			if revision-s.cursor <= nearRevisions {
				f.remove(s)
				s.stage, s.caughtUp = current, true
				st.hub.attach(s)
			}
		}
		return
	}
	if siblings := st.byRange[f.Range]; len(siblings) > 1 && siblings[0] != f {
		for s := range f.subscribers {
			if s.cursor >= siblings[0].floor {
				f.move(s, siblings[0])
			}
		}
	}
}

// onCompacted ends the subscribers that need revisions from before oldest. The others joined the
// feed with a later cursor, and get a transient error that makes them attach again.
func (f *feed) onCompacted(oldest int64) {
	for s := range f.subscribers {
		if s.cursor+1 >= oldest {
			s.detach(fault.Unavailable("a shared watch fell behind a compaction"))
		} else {
			s.detach(Compacted{s.cursor, oldest})
		}
	}
}
