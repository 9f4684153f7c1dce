package watch

import (
	"context"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
)

const (
	// A subscriber whose queue holds over busyBytes is detached when more arrives. If its consumer
	// has stopped reading, the queue is also cut back to unreadBytes.
	unreadBytes, busyBytes = 2 << 20, 8 << 20
	// A consumer counts as having stopped reading once it has spent its grace period on one item.
	// The period doubles each time that its queue is cut back, since each resumption makes etcd
	// read the backlog again.
	firstGrace, longestGrace = 250 * time.Millisecond, 8 * time.Second
)

// subscriber is one consumer's watch.
//
// Every change up to taken has gone to the consumer. The queue holds those after
// taken and up to cursor. A feed, if there is one, brings those after cursor.
type subscriber struct {
	Watch
	hub      *Hub
	epoch    *conn.Epoch
	scope    context.Context // has the caller's metadata, and never ends
	wake     chan struct{}
	scopeKey conn.Scope

	// The Hub's lock guards the rest.
	taken, cursor  int64
	queue          []*change
	bytes          int64 // in queue
	feed           *feed
	stage          stage
	caughtUp       bool               // regroup made it current, so demoteStale must leave it alone
	failure        error              // why it has no feed; nil if its queue filled, and at first
	unverified     bool               // the consumer must call verify before it takes anything else
	permitted      bool               // etcd has checked the user's permission since the watch began, or is about to
	confirmation   *pb.ResponseHeader // etcd's confirmation of its feed, until passed to Created
	confirmTimeout time.Duration      // for a stream that it starts; see firstConfirmTimeout

	busySince time.Time // when the consumer took the item that it has; zero while it waits
	grace     time.Duration
	recheck   *time.Timer // not nil while a call of enforceLimits is pending
}

// step is what the consumer should do next. With no field set, it waits.
type step struct {
	verify  bool // that the user may read the range, and that the cluster has reached cursor
	cursor  int64
	created *pb.ResponseHeader
	change  *change
	later   []*change // to be delivered with it
	failure error
}

func (h *Hub) subscribe(ctx context.Context, w Watch) *subscriber {
	s := &subscriber{
		Watch: w, hub: h, epoch: h.history.Epoch(), scope: conn.InScopeOf(ctx, context.Background()), scopeKey: conn.ScopeOf(ctx),
		wake: make(chan struct{}, 1), cursor: w.After, permitted: w.Permitted, grace: firstGrace, confirmTimeout: firstConfirmTimeout,
	}
	if w.Kind == Client { // as in clientv3, interceptors see the values of a stream's first watch
		s.scope = context.WithoutCancel(ctx)
	}
	if w.FromNow {
		s.cursor = s.epoch.Newest()
	}
	s.taken = s.cursor
	h.mu.Lock()
	defer h.mu.Unlock()
	h.subscribers[s] = struct{}{}
	return s
}

// startAt fixes the start of a FromNow watch at header's revision, unless its start is already
// fixed, and drops what is queued up to there. It returns header, whose revision it raises if the
// watch is already further on.
func (s *subscriber) startAt(header *pb.ResponseHeader) *pb.ResponseHeader {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	if s.FromNow {
		for len(s.queue) > 0 && s.queue[0].revision <= header.Revision {
			s.pop().release(s.hub)
		}
		header.Revision = max(header.Revision, s.taken)
		s.FromNow, s.taken, s.cursor = false, header.Revision, max(s.cursor, header.Revision)
	}
	return header
}

// take returns the consumer's next step. Queued changes come before a failure, so that none is
// lost. If there is nothing to do and s has no feed, take attaches it to one.
func (s *subscriber) take() step {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	s.busySince = time.Time{}
	switch {
	case s.unverified:
		s.unverified = false
		return step{verify: true, cursor: s.cursor}
	case s.confirmation != nil:
		defer func() { s.confirmation = nil }()
		return step{created: s.confirmation}
	case len(s.queue) > 0:
		next := step{change: s.pop()}
		for s.Kind == Client && len(next.change.events) > 0 && len(s.queue) > 0 && len(s.queue[0].events) > 0 {
			next.later = append(next.later, s.pop())
		}
		return next
	case s.failure != nil:
		failure := s.failure
		s.failure = nil
		return step{failure: failure}
	case s.feed == nil:
		if newest := s.epoch.Newest(); s.FromNow {
			s.stage = current
		} else if s.stage == current && (newest == 0 || newest-s.cursor > nearRevisions) {
			s.stage = behind
		}
		s.caughtUp = false
		s.hub.attach(s)
	}
	return step{}
}

func (s *subscriber) pop() *change {
	c := s.queue[0]
	s.queue[0] = nil
	if len(s.queue) == 1 && cap(s.queue) <= 64 {
		s.queue = s.queue[:0] // a consumer that keeps up allocates nothing
	} else {
		s.queue = s.queue[1:]
	}
	s.bytes -= c.bytes
	s.taken, s.busySince = c.revision, time.Now()
	if s.feed != nil && s.feed.stream.key.owner == s {
		signal(s.feed.stream.room)
	}
	return c
}

// ended returns why the watch is over, or nil.
func (s *subscriber) ended(ctx context.Context) error {
	err := ctx.Err()
	if err == nil {
		return s.epoch.Err()
	}
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	if s.feed != nil && s.feed.stream.outage != nil {
		return fmt.Errorf("%w: %w", err, s.feed.stream.outage)
	}
	return err
}

func (s *subscriber) leave() {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	s.detach(nil)
	s.trim(-1)
	delete(s.hub.subscribers, s)
	if s.recheck != nil {
		s.recheck.Stop()
	}
}

// The caller of each of the following holds the Hub's lock.

// offer queues those of changes that are after s's cursor, or detaches s if its queue is already
// full. The changes came in one message, and are queued together even if they overfill the queue,
// since etcd would otherwise have to read and send them again.
func (s *subscriber) offer(changes []*change) {
	last := changes[len(changes)-1]
	if len(last.events) == 0 && last.revision >= s.cursor {
		if s.wantsMark(last) {
			s.push(last)
		}
		s.cursor = last.revision
	}
	if last.revision <= s.cursor {
		return
	}
	if s.bytes > busyBytes && s.feed.stream.key.owner != s {
		s.detach(nil)
		return
	}
	for _, c := range changes {
		if c.revision > s.cursor {
			s.push(c)
		}
	}
	s.enforceLimits()
}

func (s *subscriber) wantsMark(mark *change) bool {
	if s.WantsMark != nil {
		return s.WantsMark(mark.revision, mark.periodic)
	}
	return s.Kind != Wait && mark.revision > s.cursor
}

// push queues c and advances the cursor to it. A mark replaces a mark at the end of the queue.
func (s *subscriber) push(c *change) {
	s.cursor = c.revision
	if last := len(s.queue) - 1; last >= 0 && len(c.events) == 0 && len(s.queue[last].events) == 0 {
		s.queue[last].release(s.hub) // the newer mark says more
		s.queue = s.queue[:last]
	}
	c.hold(s.hub)
	s.queue = append(s.queue, c)
	s.bytes += c.bytes
	signal(s.wake)
}

// enforceLimits cuts back a long queue whose consumer has stopped reading.
func (s *subscriber) enforceLimits() {
	switch {
	case s.bytes <= unreadBytes:
	case !s.busySince.IsZero() && time.Since(s.busySince) >= s.grace:
		s.detach(s.failure)
		s.trim(unreadBytes)
		s.grace = min(2*s.grace, longestGrace)
	case s.recheck == nil:
		s.recheck = time.AfterFunc(firstGrace/2, func() {
			s.hub.mu.Lock()
			defer s.hub.mu.Unlock()
			s.recheck = nil
			s.enforceLimits()
		})
	}
}

// trim drops the newest changes of a detached subscriber until at most limit bytes are left, and
// moves the cursor back so that the next feed brings them again. Marks count as 0 bytes, so it
// takes a limit of -1 to be sure of an empty queue.
func (s *subscriber) trim(limit int64) {
	for len(s.queue) > 0 && s.bytes > limit {
		last := len(s.queue) - 1
		s.bytes -= s.queue[last].bytes
		s.queue[last].release(s.hub)
		s.queue[last], s.queue = nil, s.queue[:last]
		s.cursor = s.taken
		if last > 0 {
			s.cursor = s.queue[last-1].revision
		}
	}
}

// detach takes s off its feed. Once the consumer has emptied the queue, it deals
// with failure, unless that is nil, and attaches again.
func (s *subscriber) detach(failure error) {
	if s.feed != nil {
		s.feed.remove(s)
	}
	s.failure = failure
	signal(s.wake)
}

func (s *subscriber) requireVerifying() {
	s.unverified = true
	signal(s.wake)
}
