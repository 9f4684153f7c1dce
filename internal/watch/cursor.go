package watch

import (
	"errors"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

var errStopped = errors.New("the consumer stopped")

// cursor turns a stream of events into whole revisions, each delivered once.
type cursor struct {
	deliver   Deliver
	delivered int64           // everything up to here has been
	partial   []*mvccpb.Event // all of one revision after delivered
}

// rewind drops a revision that a broken stream left incomplete.
func (c *cursor) rewind() { c.partial = nil }

// begin announces an event, which completes any earlier revision.
func (c *cursor) begin(revision int64) error {
	if len(c.partial) > 0 && c.partial[0].Kv.ModRevision != revision {
		return c.flush()
	}
	return nil
}

func (c *cursor) add(event *mvccpb.Event) {
	if event.Kv.GetModRevision() > c.delivered {
		c.partial = append(c.partial, event)
	}
}

// flush delivers the revision in hand, which is complete.
func (c *cursor) flush() error {
	if len(c.partial) == 0 {
		return nil
	}
	events := c.partial
	c.partial = nil
	return c.advance(events[0].Kv.ModRevision, events)
}

func (c *cursor) progress(revision int64) error {
	if revision <= c.delivered || len(c.partial) > 0 {
		return nil
	}
	return c.advance(revision, nil)
}

func (c *cursor) advance(revision int64, events []*mvccpb.Event) error {
	c.delivered = revision
	if !c.deliver(revision, events) {
		return errStopped
	}
	return nil
}
