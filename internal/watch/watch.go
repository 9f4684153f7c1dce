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
	// sampledKeys is how many keys makeRoom reads to see whether a range's values are large.
	sampledKeys = 8
	// largeValue is the mean size above which values count as large. A fragment of 2 MiB then holds
	// at most 512 events, few enough for etcd to cut cheaply.
	largeValue = 4 << 10
)

// Range selects the keys from Key up to End, in etcd's notation.
type Range struct {
	Key, End          string
	PrevKV            bool
	NoPuts, NoDeletes bool
}

// Kind says what a watch is for. Each kind has streams of its own, since a progress request
// is for a whole stream, and is ignored while any watch on that lags.
type Kind uint8

// The kinds.
const (
	Wait   Kind = iota // a short-lived wait for a change, which needs no progress marks
	Marked             // a Store's Watch, which gets progress marks
	Mirror             // a mirror's watch, which asks for a mark for each consistent read
	// Client is a watch of the clientv3 API, and behaves as one does there. It may start at a
	// future revision, a PrevKv that etcd left out is not fetched, and the consumer gets all queued
	// revisions in one delivery.
	Client
)

// Watch is what a consumer asks for.
type Watch struct {
	Range
	Kind    Kind
	After   int64 // the revision after which it starts
	FromNow bool  // it starts at the member's revision instead
	// Permitted says that the caller has just read the range, so its permission need not be checked
	// again when it joins an existing feed.
	Permitted bool

	// The rest may be nil.

	// Created is called once etcd has accepted the watch.
	Created func(*pb.ResponseHeader)
	// WantsMark reports whether to deliver a progress mark, and is called under the Hub's lock.
	// periodic says that etcd sent the mark unasked. If WantsMark is nil, every kind but Wait gets
	// the marks that advance its cursor.
	WantsMark func(revision int64, periodic bool) bool
	// BeforeResuming is called after the watch's stream has broken, and can end it.
	BeforeResuming func() error
	// Outlasts reports whether the watch should resume after a failure that is not transient.
	Outlasts func(error) bool
}

// Deliver takes one whole revision, or with no events a progress mark, and
// says whether to go on. The events are its own.
type Deliver func(revision int64, events []*mvccpb.Event) bool

// Compacted is the error of a watch that needs revisions from before Oldest.
type Compacted struct{ Cursor, Oldest int64 }

func (c Compacted) Error() string {
	return fmt.Sprintf("%v: the watch is at revision %d, and history starts at %d", fault.ErrCompacted, c.Cursor, c.Oldest)
}

// Unwrap returns ErrCompacted.
func (Compacted) Unwrap() error { return fault.ErrCompacted }

// Refusal is the error of a watch that etcd has refused or ended, with etcd's own words.
type Refusal struct{ Reason string }

func (r Refusal) Error() string { return r.Unwrap().Error() }

// Unwrap returns the reason, classified.
func (r Refusal) Unwrap() error { return fault.WatchRefusal(r.Reason) }

// Revision reads the cluster's revision linearizably. It needs the same permission as a
// watch of r does.
func (h *Hub) Revision(ctx context.Context, r Range) (int64, error) {
	header, err := h.check(ctx, r, false)
	return header.GetRevision(), err
}

// check asks a member for its revision, and whether the user may read r. The read of r is in the
// failure branch of a transaction that always succeeds, so etcd checks the permission for it but
// does not scan the range.
func (h *Hub) check(ctx context.Context, r Range, serializable bool) (*pb.ResponseHeader, error) {
	read := rpc.RangeOp(&pb.RangeRequest{Key: []byte(r.Key), RangeEnd: []byte(r.End), Serializable: serializable})
	reply, err := h.kv.Txn(ctx, &pb.TxnRequest{Failure: []*pb.RequestOp{read}})
	return reply.GetHeader(), err
}

// Run delivers every change that w selects, across reconnects. It returns nil
// if deliver asked to stop, and otherwise says why it ended.
func (h *Hub) Run(ctx context.Context, w Watch, deliver Deliver) error {
	s := h.subscribe(ctx, w)
	defer s.leave()
	// A select on these two would make all watches take their locks for each event.
	wake := func() { signal(s.wake) }
	defer context.AfterFunc(ctx, wake)()
	defer s.epoch.AfterEnd(wake)()
	c := consumer{subscriber: s, created: w.Created}
	for {
		if err := s.ended(ctx); err != nil {
			return err
		}
		var err error
		switch next := s.take(); {
		case next.verify:
			err = c.verify(ctx, next.cursor)
		case next.created != nil:
			c.confirm(next.created)
		case next.change != nil:
			var more bool
			if more, err = c.deliver(ctx, next, deliver); err == nil && !more {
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
	failed  time.Time                // when its feed last failed
	created func(*pb.ResponseHeader) // nil once it has been called
}

func (c *consumer) confirm(header *pb.ResponseHeader) {
	if c.created != nil {
		c.created(header)
		c.created = nil
	}
}

func (c *consumer) deliver(ctx context.Context, next step, deliver Deliver) (more bool, _ error) {
	revision, events := next.change.revision, next.change.claim(c.hub)
	for _, later := range next.later {
		revision, events = later.revision, append(events, later.claim(c.hub)...)
	}
	if err := c.setPrevKVs(ctx, events); err != nil {
		return false, err
	}
	return deliver(revision, events), nil
}

// recover prepares to attach again after the feed failed, or returns why not.
func (c *consumer) recover(ctx context.Context, failure error) error {
	// A receive limit this high is the one that stream.open has set, and not a server's.
	if _, limit := fault.Classify(ctx, failure).OversizedMessage(); limit >= maxCatchUpBytes {
		return c.makeRoom(ctx, failure)
	}
	if !fault.IsTransient(failure) && (c.Outlasts == nil || !c.Outlasts(failure)) {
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

// makeRoom chooses the next stage for a watch whose stream met too large a message, or returns the
// error if no stage is left. It samples the range: large values are asked for in fragments, and
// small ones in whole messages of any size. It needs no lock, because the hub does not touch a
// detached subscriber's stage.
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

// read makes a Range call. Like the watch itself, it retries through any outage until ctx ends.
func (c *consumer) read(ctx context.Context, request *pb.RangeRequest) (reply *pb.RangeResponse, err error) {
	err = conn.Unbounded.Do(ctx, func() error {
		reply, err = c.hub.kv.Range(ctx, request)
		return err
	})
	return reply, err
}

// verify ends the watch if the user may not read the range, or if the cluster has not reached
// cursor, as after a restore from a backup. etcd itself would accept such a watch, wait in silence,
// and then deliver changes from a different history.
func (c *consumer) verify(ctx context.Context, cursor int64) error {
	var header *pb.ResponseHeader
	err := conn.Unbounded.Do(ctx, func() (err error) {
		header, err = c.hub.check(ctx, c.Range, c.Kind == Client)
		return err
	})
	switch now := header.GetRevision(); {
	case err != nil:
		return err
	case now < cursor && c.Kind != Client:
		return fmt.Errorf("%w: the watch is at revision %d and the cluster at %d; was it restored from a backup?",
			fault.ErrFutureRevision, cursor, now)
	}
	c.confirm(c.startAt(header))
	return nil
}

// setPrevKVs makes PrevKv present exactly when it was asked for. etcd drops it
// in silence after a compaction, and can do so just after the watch is created.
func (c *consumer) setPrevKVs(ctx context.Context, events []*mvccpb.Event) error {
	for _, event := range events {
		created := event.Type == mvccpb.Event_PUT && event.Kv.CreateRevision == event.Kv.ModRevision
		if !c.PrevKV || created {
			event.PrevKv = nil
		} else if event.PrevKv == nil && c.Kind != Client {
			reply, err := c.read(ctx, &pb.RangeRequest{Key: event.Kv.Key, Revision: event.Kv.ModRevision - 1})
			if err != nil {
				return fmt.Errorf("reading the previous value of %s: %w", fault.Key(string(event.Kv.Key)), err)
			}
			event.PrevKv = rpc.Found(reply)
		}
	}
	return nil
}
