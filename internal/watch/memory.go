package watch

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// This file bounds the memory of a Hub's queues. What has been fetched is kept if at all possible,
// since etcd would have to read and send it again. There are three measures, the mildest first:
//
//   - A stream with backlogs is paused until there is room, and gRPC's flow control makes etcd wait.
//   - A stream that others depend on cannot be paused for one subscriber. So one whose queue is full
//     is detached, and attaches again once it has emptied the queue, on a stream of its own.
//   - If all queues together are too long, those that were read longest ago are emptied.

const (
	// A subscriber with more than this in its queue is full, on a feed of each class.
	pacedBytes, currentBytes, behindBytes = 2 << 20, 8 << 20, 32 << 20
	// maxQueuedBytes bounds all queues together, and backlogs are read only below backlogBudget.
	maxQueuedBytes, backlogBudget = 128 << 20, 96 << 20
	// maxPacedStreams is as many as fit into backlogBudget, each with a full queue and one fragment.
	maxPacedStreams = 24
	// A consumer that has spent stalledAfter on one item loses its queue to a backlog that needs the
	// room. After abandonedAfter it also loses a paused feed, for which etcd has to hold events.
	stalledAfter, abandonedAfter = time.Second, 30 * time.Second
)

func (c class) fullBytes() int64 {
	switch c {
	case paced:
		return pacedBytes
	case behind:
		return behindBytes
	default:
		return currentBytes
	}
}

// waitForRoom returns when st may be read.
func (h *Hub) waitForRoom(st *stream) {
	if st.key.class < behind {
		return
	}
	for began := time.Now(); st.ctx.Err() == nil; {
		h.mu.Lock()
		if st.paused = h.mustPause(st, time.Since(began)); st.paused && h.room == nil {
			h.room = make(chan struct{})
		}
		paused, room := st.paused, h.room
		h.mu.Unlock()
		if !paused {
			return
		}
		select {
		case <-room:
		case <-time.After(stalledAfter / 4):
		case <-st.ctx.Done():
		}
	}
}

// The caller of each of the following holds the Hub's lock.

// mustPause reports whether all of st's subscribers are full, or all queues together are. st has
// been paused for waited.
func (h *Hub) mustPause(st *stream, waited time.Duration) bool {
	var full []*subscriber
	for f := range st.feeds {
		for s := range f.owner.(*sharedFeed).subscribers {
			if s.bytes <= st.key.class.fullBytes() {
				return h.lacksRoom(s.bytes == 0 && waited >= stalledAfter)
			}
			full = append(full, s)
		}
	}
	st.seal() // a newcomer would have it read, and these detached
	for _, s := range full {
		if s.busyFor() > abandonedAfter {
			s.detach(nil)
		}
	}
	return true
}

// lacksRoom reports whether all queues together are too long for another message of a backlog. A
// starved subscriber may use the reserve above backlogBudget, since slow consumers can fill the
// budget for as long as they like.
func (h *Hub) lacksRoom(starved bool) bool {
	if h.queuedBytes.Load() > backlogBudget {
		h.evict(backlogBudget, stalledAfter)
	}
	queued := h.queuedBytes.Load()
	lacks := queued > backlogBudget && (!starved || queued > maxQueuedBytes)
	h.wantsBudget = h.wantsBudget || lacks
	return lacks
}

// noteTaken wakes the paused streams if one may go on, now that s has taken bytes from its queue.
func (h *Hub) noteTaken(s *subscriber, bytes int64) {
	if h.room == nil {
		return
	}
	noLongerFull := s.feed != nil && s.bytes <= s.feed.class.fullBytes() && s.bytes+bytes > s.feed.class.fullBytes()
	if noLongerFull || h.wantsBudget && h.queuedBytes.Load() <= backlogBudget {
		close(h.room)
		h.room, h.wantsBudget = nil, false
	}
}

// enforceBudget follows a message with changes for a feed of class. The largest message of a backlog
// does not count, since it was read while there was room.
func (h *Hub) enforceBudget(class class, changes []*change) {
	if class >= behind {
		var bytes int64
		for _, c := range changes {
			bytes += c.bytes
		}
		h.backlogBytes = max(h.backlogBytes, bytes)
	}
	if queued := h.queuedBytes.Load(); queued <= backlogBudget {
		h.backlogBytes = 0
	} else if queued > maxQueuedBytes+h.backlogBytes {
		h.evict(backlogBudget+h.backlogBytes, 0) // with room to spare, so that it seldom has to run
	}
}

// evict empties queues until together they hold at most target, beginning with those that were read
// longest ago, and of those only the ones whose consumer has been busy for longer than busy. It spares
// the short ones, which are not to blame.
func (h *Hub) evict(target int64, busy time.Duration) {
	short := backlogBudget / 2 / int64(max(len(h.subscribers), 1))
	now := time.Now()
	lastRead := func(s *subscriber) time.Time { return cmp.Or(s.busySince, now) }
	for _, s := range slices.SortedFunc(maps.Keys(h.subscribers), func(a, b *subscriber) int { return lastRead(a).Compare(lastRead(b)) }) {
		// Consumers that are waiting sort last, and are spared. Each is about to take its first
		// change, and would never get one that is larger than the budget if that were dropped.
		if h.queuedBytes.Load() <= target || s.busySince.IsZero() || s.busyFor() < busy {
			return
		}
		if s.bytes > short {
			s.overflow()
			s.clear()
		}
	}
}
