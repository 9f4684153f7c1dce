package watch

import (
	"context"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// This file has the loop that hands a subscriber's changes to its consumer. All of it runs on the
// consumer's goroutine.

// etcd sends a backlog in messages of 1,000 revisions, however large those are. It can cut a message into
// fragments, but that costs it time which is quadratic in the number of events in a fragment. So a watch
// with a backlog first reads sampledKeys keys of its range, and asks for fragments only if their mean size
// is over largeValue. A fragment of 2 MiB then holds at most 512 events, which etcd can cut cheaply.
const sampledKeys, largeValue = 4, 4 << 10

// Range selects the keys from Key up to End, in etcd's notation.
type Range struct {
	Key, End string
	PrevKV   bool
}

// Kind says what a watch is for. Each kind has streams of its own, since the answer to a progress
// request wakes every watch on its stream.
type Kind uint8

// The kinds.
const (
	Wait    Kind = iota // a short-lived wait for a change, which needs no progress marks
	Marked              // a Store's Watch, which gets progress marks
	Mirror              // a mirror's watch, which asks for a mark for each consistent read
	relayed             // a Relay's
)

// Watch is what a consumer asks for.
type Watch struct {
	Range
	Kind  Kind
	After int64 // the revision after which it starts
	// BeforeResuming, if not nil, is called after the watch's stream has broken or could not be opened,
	// since etcd may have been restored meanwhile. Its error ends the watch.
	BeforeResuming func() error
}

// Deliver is given the events of one whole revision, which it may keep. With no events, the call is a
// progress mark. It returns false to end the watch.
type Deliver func(revision int64, events []*mvccpb.Event) bool

func compacted(cursor, oldest int64) error {
	return fmt.Errorf("%w: the watch is at revision %d, and history starts at %d", fault.ErrCompacted, cursor, oldest)
}

// Run delivers every change that w selects, across reconnects. It returns nil
// if deliver asked to stop, and otherwise says why it ended.
func (h *Hub) Run(ctx context.Context, w Watch, deliver Deliver) error {
	s := h.subscribe(ctx, w)
	defer s.leave()
	// These two wake the loop below. Selecting on their channels instead would make every watch lock them
	// for each event.
	wake := func() { signal(s.wake) }
	defer context.AfterFunc(ctx, wake)()
	defer s.topic.epoch.AfterEnd(wake)()
	c := consumer{subscriber: s}
	for {
		err := s.ended(ctx)
		if err != nil {
			return err
		}
		switch next := s.take(); {
		case next.change != nil:
			events := next.change.claim(h)
			if err = c.setPrevKVs(ctx, events); err == nil && !deliver(next.change.revision, events) {
				return nil
			}
		case next.failure != nil:
			err = c.recover(ctx, next.failure)
		case next.attach:
			err = c.attach(ctx, next)
		default:
			<-s.wake
		}
		if err != nil {
			return err
		}
	}
}

// consumer holds the state of Run that no other goroutine sees.
type consumer struct {
	*subscriber
	retries retries
	cutOff  bool // its feed has failed, so the cluster may have moved far ahead meanwhile
}

// retries spaces out a watch's attempts to resume. The pause grows while they keep failing.
type retries struct {
	backoff conn.Backoff
	last    time.Time
}

func (r *retries) pause(failure error) time.Duration {
	if time.Since(r.last) > time.Second {
		r.backoff.Reset()
	}
	r.last = time.Now()
	return r.backoff.Next(failure)
}

// recover deals with the failure of the subscriber's feed. It returns nil once it is time to attach again,
// or an error if the watch must end.
func (c *consumer) recover(ctx context.Context, failure error) error {
	if !fault.IsTransient(failure) {
		return failure
	}
	c.hub.metrics.Count(ctx, telemetry.WatchRestart)
	if c.cutOff = true; c.BeforeResuming != nil {
		if err := c.BeforeResuming(); err != nil {
			return err
		}
	}
	select {
	case <-time.After(c.retries.pause(failure)):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", ctx.Err(), failure)
	}
}

// attach gets the subscriber a feed. It usually reads from etcd first, to learn what kind of feed is
// needed. It skips that read if the Store has just heard from the cluster and the cursor is near the
// cluster's revision, as it is after a list. It also skips it for a wait on one key, since a program may
// have thousands of those.
func (c *consumer) attach(ctx context.Context, next step) (err error) {
	var p placement
	lag := c.topic.epoch.Newest() - next.cursor
	isNear := !c.cutOff && c.topic.epoch.IsFresh() && 0 <= lag && lag <= nearRevisions
	if !isNear && (c.Kind != Wait || c.End != "") {
		if p, err = c.inspect(ctx, next.cursor); err != nil {
			return err
		}
	}
	if next.overflowed || p.fragments {
		p.class = paced
	}
	c.cutOff = false
	c.hub.attach(c.subscriber, p)
	return nil
}

// inspect makes one read to learn how far behind cursor is, and how large the values are.
//
// It fails if the cluster has not reached cursor, as after a restore from a backup. etcd itself
// would accept such a watch, wait in silence, and then deliver changes from a different history.
// Whatever else is wrong is left for the watch to report.
func (c *consumer) inspect(ctx context.Context, cursor int64) (p placement, _ error) {
	epoch := c.topic.epoch
	reads := []*pb.RequestOp{rpc.RangeOp(&pb.RangeRequest{Key: []byte(c.Key), RangeEnd: []byte(c.End), Limit: sampledKeys})}
	reached := cursor <= epoch.Newest()
	if cursor < epoch.Newest() { // this read fails if the watch would, for a compaction
		reads = append(reads, rpc.RangeOp(&pb.RangeRequest{Key: []byte(c.Key), Revision: cursor + 1, CountOnly: true}))
	}
	if reached { // a watch needs no leader, so it does not wait for one
		ctx = clientv3.WithRequireLeader(ctx)
	}
	var reply *pb.TxnResponse
	err := conn.Unbounded.Do(ctx, func() (err error) {
		reply, err = c.hub.check(ctx, c.Range, reads...)
		return err
	})
	switch now := reply.GetHeader().GetRevision(); {
	case err != nil && (fault.ContextErr(ctx) != nil || !reached):
		return p, err
	case err == nil && now < cursor:
		return p, fmt.Errorf("%w: the watch is at revision %d and the cluster at %d; was it restored from a backup?", fault.ErrFutureRevision, cursor, now)
	default:
		p.checked = err == nil && (len(reads) > 1 || now == cursor)
	}
	if epoch.Newest()-cursor > nearRevisions {
		p.class, p.fragments = behind, len(reply.GetResponses()) > 0 && areLarge(reply.Responses[0].GetResponseRange().GetKvs())
	}
	return p, nil
}

func areLarge(kvs []*mvccpb.KeyValue) bool {
	size := 0
	for _, kv := range kvs {
		size += len(kv.Value)
	}
	return size > largeValue*len(kvs)
}

// setPrevKVs makes PrevKv present exactly when it was asked for. etcd drops it
// in silence after a compaction, and can do so just after the watch is created.
func (c *consumer) setPrevKVs(ctx context.Context, events []*mvccpb.Event) error {
	for _, event := range events {
		created := event.Type == mvccpb.Event_PUT && event.Kv.CreateRevision == event.Kv.ModRevision
		if !c.PrevKV || created {
			event.PrevKv = nil
		} else if event.PrevKv == nil {
			err := conn.Unbounded.Do(ctx, func() error {
				reply, err := pb.NewKVClient(c.hub.cc).Range(ctx, &pb.RangeRequest{Key: event.Kv.Key, Revision: event.Kv.ModRevision - 1}, anySize)
				event.PrevKv = rpc.Found(reply)
				return err
			})
			if err != nil {
				return fmt.Errorf("reading the previous value of %s: %w", fault.Key(string(event.Kv.Key)), err)
			}
		}
	}
	return nil
}
