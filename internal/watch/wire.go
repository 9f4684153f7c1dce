package watch

import (
	"errors"
	"io"
	"math"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// This file is a stream's I/O, on its two goroutines.

// run opens the stream and receives until it fails. It then detaches every subscriber with the
// error, and each consumer attaches again by itself.
func (st *stream) run() {
	wire, err := st.open()
	if err == nil {
		go st.send(wire)
		err = st.receive(wire)
	}
	st.hub.mu.Lock()
	defer st.hub.mu.Unlock()
	for _, feeds := range st.byRange {
		for _, f := range slices.Clone(feeds) {
			for s := range f.subscribers {
				s.stage = max(s.stage, behind) // there is no telling for how long it is cut off
			}
			f.fail(err)
		}
	}
}

// open opens the gRPC stream, with the receive limit of its stage. It retries until it succeeds, so
// that during an outage there is one retry loop for the stream and not one for each watch.
func (st *stream) open() (pb.Watch_WatchClient, error) {
	limit := math.MaxInt32 // only the server chooses the size, so the user's limit cannot apply
	if st.key.stage == behind {
		limit = maxCatchUpBytes
		if st.hub.roundTrip() > farAway {
			limit = maxQueuedBytes
		}
	}
	var wire pb.Watch_WatchClient
	err := conn.Unbounded.Do(st.ctx, func() (err error) {
		var peer conn.Peer
		wire, err = st.hub.watches.Watch(st.ctx, grpc.MaxCallRecvMsgSize(limit), conn.PeerOption{Peer: &peer})
		st.hub.mu.Lock()
		defer st.hub.mu.Unlock()
		st.peer, st.outage = peer, err
		return err
	})
	return wire, err
}

// send ends with the stream. Any failure is the receiver's to report.
func (st *stream) send(wire pb.Watch_WatchClient) {
	timer := time.NewTimer(progressInterval)
	defer timer.Stop()
	for {
		st.hub.mu.Lock()
		requests, next := st.takeRequests(time.Now())
		st.hub.mu.Unlock()
		for _, request := range requests {
			if wire.Send(request) != nil {
				return
			}
		}
		timer.Reset(next)
		select {
		case <-st.work:
		case <-timer.C:
		case <-st.ctx.Done():
			return
		}
	}
}

func (st *stream) receive(wire pb.Watch_WatchClient) error {
	for {
		reply, err := wire.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return fault.Unavailable("the server ended the watch")
		case err != nil:
			return fault.Classify(st.ctx, err)
		}
		st.hub.mu.Lock()
		if st.key.epoch.Err() == nil {
			st.handle(reply)
			st.hub.enforceBudget()
		}
		st.hub.mu.Unlock()
		st.awaitRoom()
	}
}

// awaitRoom holds up a private stream while its owner's queue is full.
func (st *stream) awaitRoom() {
	for s := st.key.owner; s != nil && st.ctx.Err() == nil; {
		st.hub.mu.Lock()
		full := s.bytes > unreadBytes
		st.hub.mu.Unlock()
		if !full {
			return
		}
		select {
		case <-st.room:
		case <-st.ctx.Done():
		}
	}
}
