package watch

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// This file is the consumer's side: all of it runs on the consumer's goroutine.

const (
	// A sample of sampledKeys shows whether a range's values are large.
	sampledKeys = 8
	// largeValue makes at most 512 events to a fragment.
	largeValue = 4 << 10
)

// Range selects the keys from Key up to End, in etcd's notation.
type Range struct {
	Key, End string
	PrevKV   bool
}

// Watch is what a consumer asks for.
type Watch struct {
	Range
	After int64 // the revision after which it starts
	Marks bool  // it wants progress marks
	// Permitted says that the caller has just read the range, and so may.
	Permitted bool
	// BeforeResuming, if not nil, is called after the watch's stream has broken, and can end it.
	BeforeResuming func() error
}

// Deliver takes one whole revision, or with no events a progress mark, and
// says whether to go on. The events are its own.
type Deliver func(revision int64, events []*mvccpb.Event) bool

// Revision reads the cluster's revision linearizably. It needs the same permission as a
// watch of r does.
func (h *Hub) Revision(ctx context.Context, r Range) (int64, error) {
	// etcd checks the permission for both branches of a transaction, and runs only one.
	reply, err := h.kv.Txn(ctx, &pb.TxnRequest{Failure: []*pb.RequestOp{rpc.RangeOp(&pb.RangeRequest{Key: []byte(r.Key), RangeEnd: []byte(r.End)})}})
	return reply.GetHeader().GetRevision(), err
}

// Run delivers every change that w selects, across reconnects. It returns nil
// if deliver asked to stop, and otherwise says why it ended.
func (h *Hub) Run(ctx context.Context, w Watch, deliver Deliver) error {
	s := &subscriber{
		Watch: w, hub: h, epoch: h.history.Epoch(), wake: make(chan struct{}, 1),
		cursor: w.After, taken: w.After, grace: firstGrace, confirmTimeout: firstConfirmTimeout,
	}
	s.scope, s.permitted = conn.InScopeOf(ctx, context.Background()), w.Permitted
	defer s.leave()
	// A select on these two would make all watches take their locks for each event.
	wake := func() { signal(s.wake) }
	defer context.AfterFunc(ctx, wake)()
	defer s.epoch.AfterEnd(wake)()
	c := consumer{subscriber: s}
	for {
		if err := s.ended(ctx); err != nil {
			return err
		}
		var err error
		switch next := s.take(); {
		case next.verify != 0:
			err = c.checkReached(ctx, next.verify)
		case next.change != nil:
			events := next.change.claim(h)
			if err = c.setPrevKVs(ctx, events); err == nil && !deliver(next.change.revision, events) {
				return nil
			}
		case next.failure != nil:
			err = c.recover(ctx, next.failure)
		default:
			<-s.wake
		}
		if err != nil {
			return err
		}
	}
}

// consumer is the state of Run that nothing else sees.
type consumer struct {
	*subscriber
	backoff conn.Backoff
	failed  time.Time // when its feed last did
}

// recover prepares to attach again after the feed failed, or returns why not.
func (c *consumer) recover(ctx context.Context, failure error) error {
	if errors.Is(failure, fault.ErrTooLarge) {
		return c.makeRoom(ctx, failure)
	}
	if !fault.IsTransient(failure) {
		return failure
	}
	c.hub.metrics.Count(ctx, telemetry.WatchRestart)
	if c.BeforeResuming != nil {
		if err := c.BeforeResuming(); err != nil {
			return err
		}
	}
	if time.Since(c.failed) > time.Second {
		c.backoff = conn.Backoff{}
	}
	c.failed = time.Now()
	select {
	case <-time.After(c.backoff.Next(failure)):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", ctx.Err(), failure)
	}
}

// makeRoom chooses the stage for a watch whose stream met too large a message.
// It needs no lock: the hub does not touch a detached subscriber's stage.
func (c *consumer) makeRoom(ctx context.Context, tooLarge error) error {
	switch c.stage {
	case behindInPieces:
		return tooLarge
	case behindWhole:
		c.stage = behindInPieces
		return nil
	}
	sample, err := c.read(ctx, &pb.RangeRequest{Key: []byte(c.Key), RangeEnd: []byte(c.End), Limit: sampledKeys})
	if err != nil && !errors.Is(err, fault.ErrTooLarge) {
		return err
	}
	size := 0
	for _, kv := range sample.GetKvs() {
		size += len(kv.Value)
	}
	c.stage = behindWhole
	if err != nil || size > largeValue*len(sample.Kvs) {
		c.stage = behindInPieces
	}
	return nil
}

// read outlasts any outage, as the watch does.
func (c *consumer) read(ctx context.Context, request *pb.RangeRequest) (reply *pb.RangeResponse, err error) {
	err = conn.Unbounded.Do(ctx, func() error {
		reply, err = c.hub.kv.Range(ctx, request)
		return err
	})
	return reply, err
}

// checkReached refuses a user who may not read the range, and a cluster that has not
// reached revision, on which etcd would wait in silence and then deliver changes from another history.
func (c *consumer) checkReached(ctx context.Context, revision int64) error {
	var now int64
	err := conn.Unbounded.Do(ctx, func() (err error) {
		now, err = c.hub.Revision(ctx, c.Range)
		return err
	})
	if err == nil && now < revision {
		return fmt.Errorf("%w: the watch is at revision %d and the cluster at %d; was it restored from a backup?",
			fault.ErrFutureRevision, revision, now)
	}
	return err
}

// setPrevKVs makes PrevKv present exactly when it was asked for. etcd drops it
// in silence after a compaction, and can do so just after the watch is created.
func (c *consumer) setPrevKVs(ctx context.Context, events []*mvccpb.Event) error {
	for _, event := range events {
		created := event.Type == mvccpb.Event_PUT && event.Kv.CreateRevision == event.Kv.ModRevision
		if !c.PrevKV || created {
			event.PrevKv = nil
		} else if event.PrevKv == nil {
			reply, err := c.read(ctx, &pb.RangeRequest{Key: event.Kv.Key, Revision: event.Kv.ModRevision - 1})
			if err != nil {
				return fmt.Errorf("reading the previous value of %s: %w", fault.Key(string(event.Kv.Key)), err)
			}
			event.PrevKv = rpc.Found(reply)
		}
	}
	return nil
}
