package watch

import (
	"context"
	"fmt"
	"time"

	"github.com/modrev-kv/modrev/internal/conn"
)

// subscriber is one of the Store's watches.
//
// Two revisions say how far it has come. The consumer has been given every change up to taken. The queue
// holds the changes after taken and up to cursor. The feed, if there is one, brings the changes after
// cursor.
type subscriber struct {
	Watch
	hub   *Hub
	topic topicKey
	scope context.Context // has the caller's metadata, and never ends
	wake  chan struct{}

	// The Hub's lock guards the rest.
	taken, cursor int64
	queue         []*change
	bytes         int64 // the size of the changes in queue
	feed          *sharedFeed
	failure       error     // why it has lost its feed; nil if it is new, or lost it through an overflow
	overflowed    bool      // it lost its last feed because its queue was too long
	busySince     time.Time // when the consumer took its current change; zero while it waits for one
}

// step is what the consumer should do next. With no field set, it waits.
type step struct {
	change     *change
	failure    error
	attach     bool // the subscriber needs a feed that starts after cursor
	cursor     int64
	overflowed bool
}

func (h *Hub) subscribe(ctx context.Context, w Watch) *subscriber {
	s := &subscriber{Watch: w, hub: h, scope: conn.InScopeOf(ctx, context.Background()), wake: make(chan struct{}, 1), taken: w.After, cursor: w.After}
	s.topic = topicKey{Range: w.Range, epoch: h.history.Epoch(), scope: conn.ScopeOf(ctx), kind: w.Kind}
	if w.Kind == Wait {
		s.topic.wait = s
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.subscribers[s] = struct{}{}
	return s
}

// take returns the consumer's next step. Queued changes come before a failure, so that none is lost.
func (s *subscriber) take() (next step) {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	s.busySince = time.Time{}
	var bytes int64
	switch {
	case len(s.queue) > 0:
		next.change = s.pop()
		bytes = next.change.bytes
	case s.failure != nil:
		next.failure, s.failure = s.failure, nil
	case s.feed == nil:
		next, s.overflowed = step{attach: true, cursor: s.cursor, overflowed: s.overflowed}, false
	}
	s.hub.noteTaken(s, bytes)
	return next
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
	return c
}

// ended returns why the watch is over, or nil.
func (s *subscriber) ended(ctx context.Context) error {
	err := ctx.Err()
	if err == nil {
		return s.topic.epoch.Err()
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
	s.clear()
	delete(s.hub.subscribers, s)
	s.hub.noteTaken(s, 0)
}

// The caller of each of the following holds the Hub's lock.

func (s *subscriber) busyFor() time.Duration {
	if s.busySince.IsZero() {
		return 0
	}
	return time.Since(s.busySince)
}

// offer queues those of changes that are after s's cursor, or detaches s if its queue is already
// full. The changes came in one message, and are queued together even if they overfill the queue,
// since etcd would otherwise have to read and send them again.
func (s *subscriber) offer(changes []*change) {
	switch last := changes[len(changes)-1]; {
	case last.revision <= s.cursor:
	case len(last.events) == 0 && s.Kind == Wait:
		s.cursor = last.revision
	case len(last.events) > 0 && s.bytes > max(s.feed.class.fullBytes(), currentBytes):
		s.overflow()
	default:
		for _, c := range changes {
			if c.revision > s.cursor {
				s.push(c)
			}
		}
	}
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

// clear empties the queue of a detached subscriber, and moves the cursor back so that the next feed
// brings those changes again.
func (s *subscriber) clear() {
	for _, c := range s.queue {
		c.release(s.hub)
	}
	s.queue, s.bytes, s.cursor = nil, 0, s.taken
}

// overflow takes s off its feed because its queue is too long.
func (s *subscriber) overflow() {
	s.overflowed = true
	s.detach(s.failure)
}

// detach takes s off its feed. The consumer first empties the queue. It then deals with failure, unless
// that is nil, and attaches s again.
func (s *subscriber) detach(failure error) {
	if s.feed != nil {
		s.feed.remove(s)
	}
	s.failure = failure
	signal(s.wake)
}
