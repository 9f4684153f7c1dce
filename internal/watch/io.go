package watch

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// Each stream has two goroutines, which are in this file. One sends its requests, and the other receives
// etcd's messages.

var anySize = grpc.MaxCallRecvMsgSize(math.MaxInt32)

// run opens the stream and receives until it fails, and then fails every feed on it.
func (st *stream) run() {
	err := st.open()
	if err == nil {
		go st.send()
		err = st.receive()
	}
	st.pool.mu.Lock()
	defer st.pool.mu.Unlock()
	st.fail(err)
}

// open retries until it succeeds, so that during an outage there is one retry loop for the stream
// and not one for each watch.
func (st *stream) open() error {
	opts := st.pool.opts
	if st.key.class == paced {
		opts = append(slices.Clip(opts), conn.Paced{})
	}
	return conn.Unbounded.Do(st.ctx, func() error {
		grpcStream, err := st.pool.cc.NewStream(st.ctx, &pb.Watch_ServiceDesc.Streams[0], pb.Watch_Watch_FullMethodName, opts...)
		st.pool.mu.Lock()
		defer st.pool.mu.Unlock()
		st.grpcStream, _ = grpcStream.(conn.Stream)
		st.outage = err
		for f := range st.feeds {
			if f.failsFast && err != nil {
				f.fail(err)
			}
		}
		return err
	})
}

// send writes the stream's requests until the stream ends. It ignores a failure, because the receiving
// goroutine meets the same one and reports it.
func (st *stream) send() {
	timer := time.NewTimer(progressInterval)
	defer timer.Stop()
	for {
		st.pool.mu.Lock()
		requests, next := st.takeRequests(time.Now())
		st.pool.mu.Unlock()
		for _, request := range requests {
			if st.grpcStream.SendMsg(request) != nil {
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

func (st *stream) receive() error {
	for {
		st.pool.awaitRoom(st)
		reply := &pb.WatchResponse{}
		switch err := st.grpcStream.RecvMsg(reply); {
		case errors.Is(err, io.EOF):
			return fault.Unavailable("the server ended the watch")
		case err != nil:
			return fault.Classify(st.ctx, err)
		}
		st.pool.mu.Lock()
		if st.key.epoch.Err() == nil && st.ctx.Err() == nil {
			st.handle(reply)
		}
		st.pool.mu.Unlock()
	}
}

// check reads the cluster's revision linearizably, and fails if the user may not read r. It makes
// one attempt, with any further reads in it. The read of r is in the failure branch of a transaction
// that always succeeds, so etcd checks the permission for it but does not scan the range.
func (p *pool) check(ctx context.Context, r Range, reads ...*pb.RequestOp) (*pb.TxnResponse, error) {
	permission := rpc.RangeOp(&pb.RangeRequest{Key: []byte(r.Key), RangeEnd: []byte(r.End)})
	return pb.NewKVClient(p.cc).Txn(ctx, &pb.TxnRequest{Success: reads, Failure: []*pb.RequestOp{permission}}, anySize)
}

// Revision reads the cluster's revision linearizably. It needs the same permission as a
// watch of r does.
func (p *pool) Revision(ctx context.Context, r Range) (revision int64, err error) {
	err = conn.Bounded.Do(ctx, func() error {
		reply, err := p.check(ctx, r)
		revision = reply.GetHeader().GetRevision()
		return err
	})
	return revision, err
}
