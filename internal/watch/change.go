package watch

import (
	"bytes"
	"slices"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// eventOverhead is about what a decoded event takes besides its keys and values.
const eventOverhead = 320

// change holds the events of one whole revision. One without events is a progress mark. A change can be in
// many queues at once, so it must not be altered.
type change struct {
	revision int64
	events   []*mvccpb.Event
	bytes    int64
	holders  atomic.Int32
}

// newChange returns the change for the events of one revision. It copies the slice, which would
// otherwise keep the other events of its message in memory.
func newChange(events []*mvccpb.Event) *change {
	c := &change{revision: events[0].Kv.GetModRevision(), events: slices.Clone(events)}
	for _, e := range events {
		c.bytes += int64(eventOverhead + len(e.Kv.GetKey()) + len(e.Kv.GetValue()) + len(e.PrevKv.GetKey()) + len(e.PrevKv.GetValue()))
	}
	return c
}

// hold records that one more queue has c. The Hub counts c's bytes only once, however many do.
func (c *change) hold(h *Hub) {
	if c.holders.Add(1) == 1 {
		h.queuedBytes.Add(c.bytes)
	}
}

func (c *change) release(h *Hub) {
	if c.holders.Add(-1) == 0 {
		h.queuedBytes.Add(-c.bytes)
	}
}

// claim takes c out of a queue, and returns events that the caller may keep and change. They are copies,
// except for the last queue that holds c. So a watch that shares its feed with no other copies nothing.
func (c *change) claim(h *Hub) []*mvccpb.Event {
	defer c.release(h)
	if c.holders.Load() == 1 || len(c.events) == 0 {
		return c.events
	}
	events := make([]*mvccpb.Event, len(c.events))
	for i, e := range c.events {
		events[i] = cloneEvent(e)
	}
	return events
}

// cloneEvent takes two allocations where proto.Clone takes four. With many
// watches of one range, collecting them is most of the work.
func cloneEvent(e *mvccpb.Event) *mvccpb.Event {
	clone := &struct {
		event mvccpb.Event
		kv    mvccpb.KeyValue
	}{}
	clone.event.Type, clone.event.Kv = e.Type, copyKV(&clone.kv, e.Kv)
	if e.PrevKv != nil {
		clone.event.PrevKv = copyKV(&mvccpb.KeyValue{}, e.PrevKv)
	}
	return &clone.event
}

func copyKV(to, from *mvccpb.KeyValue) *mvccpb.KeyValue {
	both, keySize := bytes.Join([][]byte{from.Key, from.Value}, nil), len(from.Key)
	to.Key = both[:keySize:keySize]
	if len(from.Value) > 0 {
		to.Value = both[keySize:]
	}
	to.CreateRevision, to.ModRevision, to.Version, to.Lease = from.CreateRevision, from.ModRevision, from.Version, from.Lease
	return to
}
