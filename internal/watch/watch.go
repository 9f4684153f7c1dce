// Package watch runs one watch, across reconnects.
//
// Each watch has a gRPC stream of its own and is read only as fast as its
// consumer asks. HTTP/2 flow control then bounds what an unread watch holds,
// and etcd catches it up later. Sharing a stream would need a queue for each
// watch, and one lagging watch would silence progress for all.
package watch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/op"
	"github.com/modrev-kv/modrev/internal/retry"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

const progressInterval = time.Second

// Watch selects the changes to the keys from Key up to End, in etcd's notation.
type Watch struct {
	Conn     grpc.ClientConnInterface
	Metrics  *telemetry.Metrics
	Key, End string
	PrevKV   bool
}

// Deliver takes one whole revision, or with no events a progress mark, and
// says whether to go on.
type Deliver func(revision int64, events []*mvccpb.Event) bool

// Revision reads the cluster's revision linearizably.
func (w Watch) Revision(ctx context.Context) (int64, error) {
	reply, err := w.read(ctx, &pb.RangeRequest{Key: []byte(w.Key), CountOnly: true})
	return reply.GetHeader().GetRevision(), err
}

func (w Watch) read(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	return pb.NewKVClient(retry.Conn{ClientConnInterface: w.Conn}).Range(ctx, request)
}

// Run delivers every change after the given revision. It returns nil if
// deliver asked to stop, and otherwise says why it ended.
func (w Watch) Run(ctx context.Context, after int64, deliver Deliver) error {
	r := run{Watch: w, cursor: cursor{delivered: after, deliver: deliver}}
	var backoff retry.Backoff
	for {
		began := time.Now()
		err := r.session(ctx)
		if errors.Is(err, errStopped) {
			return nil
		}
		if !fault.IsTransient(err) {
			return err
		}
		if time.Since(began) > progressInterval {
			backoff = retry.Backoff{}
		}
		if err := backoff.Wait(ctx, err); err != nil {
			return err
		}
	}
}

type run struct {
	Watch
	cursor    cursor
	created   bool
	clusterID uint64
}

// session reads one stream until it fails.
func (r *run) session(ctx context.Context) error {
	streamCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	// Only the server chooses the size of a message, so none may be refused.
	stream, err := pb.NewWatchClient(r.Conn).Watch(streamCtx, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return fault.Classify(ctx, err)
	}
	r.cursor.rewind()
	go send(streamCtx, stream, &pb.WatchCreateRequest{
		Key: []byte(r.Key), RangeEnd: []byte(r.End), StartRevision: min(r.cursor.delivered, math.MaxInt64-1) + 1,
		PrevKv: r.PrevKV, Fragment: true, ProgressNotify: true,
	})
	for {
		reply, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return fault.Unavailable("the server ended the watch")
		case err != nil:
			return fault.Classify(ctx, err)
		}
		if err := r.handle(ctx, reply); err != nil {
			return err
		}
	}
}

// send creates the watch, then keeps asking for progress, which etcd would
// otherwise report only every ten minutes. Recv reports any failure.
func send(ctx context.Context, stream pb.Watch_WatchClient, create *pb.WatchCreateRequest) {
	request := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}
	progress := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
	for ; stream.Send(request) == nil; request = progress {
		select {
		case <-time.After(progressInterval):
		case <-ctx.Done():
			return
		}
	}
}

func (r *run) handle(ctx context.Context, reply *pb.WatchResponse) error {
	switch {
	case reply.CompactRevision != 0:
		return fmt.Errorf("%w: the watch is at revision %d, and history starts at %d", fault.ErrCompacted, r.cursor.delivered, reply.CompactRevision)
	case reply.Canceled && reply.CancelReason == "":
		return fault.Unavailable("the server cancelled the watch")
	case reply.Canceled:
		return fault.WatchRefusal(reply.CancelReason)
	case reply.Created:
		return r.checkHistory(ctx, reply.Header)
	case len(reply.Events) == 0:
		return r.cursor.progress(reply.Header.GetRevision())
	}
	for _, event := range reply.Events {
		if err := r.cursor.begin(event.Kv.GetModRevision()); err != nil {
			return err
		}
		if err := r.setPrevKV(ctx, event); err != nil {
			return err
		}
		r.cursor.add(event)
	}
	if reply.Fragment {
		return nil
	}
	return r.cursor.flush()
}

// checkHistory refuses a cluster that has not reached the cursor, on which
// etcd would wait in silence and then deliver changes from another history.
func (r *run) checkHistory(ctx context.Context, header *pb.ResponseHeader) error {
	if r.created {
		r.Metrics.Count(ctx, telemetry.WatchRestart)
	}
	r.created = true
	if id := header.GetClusterId(); r.clusterID == 0 {
		r.clusterID = id
	} else if id != 0 && id != r.clusterID {
		return fmt.Errorf("%w: cluster %x was replaced by %x", fault.ErrFutureRevision, r.clusterID, id)
	}
	if header.GetRevision() >= r.cursor.delivered {
		return nil
	}
	current, err := r.Revision(ctx) // this member may only be lagging
	if err == nil && current < r.cursor.delivered {
		return fmt.Errorf("%w: the watch is at revision %d and the cluster at %d; was it restored from a backup?",
			fault.ErrFutureRevision, r.cursor.delivered, current)
	}
	return err
}

// setPrevKV makes PrevKv present exactly when it was asked for. etcd drops it
// in silence after a compaction, and can do so just after the watch is created.
func (r *run) setPrevKV(ctx context.Context, event *mvccpb.Event) error {
	created := event.Type == mvccpb.Event_PUT && event.Kv.CreateRevision == event.Kv.ModRevision
	if !r.PrevKV || created {
		event.PrevKv = nil
		return nil
	}
	if event.PrevKv != nil {
		return nil
	}
	reply, err := r.read(ctx, &pb.RangeRequest{Key: event.Kv.Key, Revision: event.Kv.ModRevision - 1})
	if err != nil {
		return fmt.Errorf("reading the previous value of %s: %w", fault.Key(string(event.Kv.Key)), err)
	}
	event.PrevKv = op.Found(reply)
	return nil
}
