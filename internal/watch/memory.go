package watch

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// This file bounds the memory that a Hub's queues take. It avoids throwing away changes that have been
// fetched, since etcd would have to read and send them again. There are three measures, from the mildest to
// the harshest:
//
//   - A stream that carries backlogs is not read until there is room. gRPC's flow control then makes etcd
//     wait.
//   - A stream that other subscribers depend on cannot be paused for one of them. So a subscriber whose
//     queue is full is detached. Once its consumer has emptied the queue, it attaches again, on a stream of
//     its own.
//   - If all queues together are still too long, the ones that were read longest ago are emptied.

const (
	// A subscriber counts as full once its queue holds more than one of these. Which one depends on the
	// class of its feed.
	pacedBytes, currentBytes, behindBytes = 2 << 20, 8 << 20, 32 << 20
	// maxQueuedBytes bounds all queues together. Backlogs are read only while the total is below
	// backlogBudget, which leaves room for the watches that are current.
	maxQueuedBytes, backlogBudget = 128 << 20, 96 << 20
	// maxPacedStreams is the number of paced streams that fit into backlogBudget, if each has a full queue
	// and one more fragment.
	maxPacedStreams = 24
	// A consumer that has spent stalledAfter on one change loses its queue if a backlog needs the room.
	// After abandonedAfter its paused feed is cancelled as well, because etcd has to hold events for it.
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

// mustPause reports whether st should not be read now. That is so if all of its subscribers are full, or if
// all queues together are. waited is how long st has been paused so far.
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
	st.seal() // a new feed would make us read the stream again, which would overflow these subscribers
	for _, s := range full {
		if s.busyFor() > abandonedAfter {
			s.detach(nil)
		}
	}
	return true
}

// lacksRoom reports whether all queues together are too long to read another message of a backlog. starved
// says that the backlog's consumer has had nothing to do for a while. Its stream may then use the room
// above backlogBudget, because slow consumers could keep the budget full for ever.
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

// enforceBudget is called after a message has brought changes to a feed of class, and empties some queues
// if all of them together are too long. It allows for the largest message of a backlog, because that was
// read while there was still room.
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

// evict empties queues until together they hold at most target bytes. It begins with the queues that were
// read longest ago, and stops at the first whose consumer has been busy for less than busy. It spares short
// queues, since emptying them would free little.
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
