package leasing

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// drainTimeout bounds the wait for a stream to end after its last request.
const drainTimeout = time.Second

var errOtherRefused = fault.Unavailable("the keep-alive stream ended when another lease was refused")

// renewer sends renewals on a keep-alive stream, and opens another when that fails.
//
// It has no timeout of its own for a slow answer, which would fail every renewal on a slow link.
// Package conn notices a renewal that is overdue, and ends the stream if another member would do better.
type renewer struct {
	client pb.LeaseClient
	scope  context.Context // has the metadata of its streams, and never ends
	closed chan struct{}   // closed once no more renewals will be asked for
	users  int             // the Keepers that share it; guarded by the lock of Leases

	mu     sync.Mutex
	stream *renewalStream // nil before the first renewal
}

// renewalStream is one keep-alive stream.
type renewalStream struct {
	ctx      context.Context // ends with the stream, and its cause says why
	requests chan *request

	mu      sync.Mutex
	waiting []*request // sent and not yet answered, oldest first
}

// request is one attempt to renew a lease.
type request struct {
	id      clientv3.LeaseID
	renewal Renewal
	done    chan error // gets nil once renewal is set
}

// renew makes one attempt to restart a lease.
func (r *renewer) renew(ctx context.Context, id clientv3.LeaseID) (Renewal, error) {
	s, attempt := r.currentStream(), &request{id: id, done: make(chan error, 1)}
	timeout := time.After(conn.NoReplyTimeout)
	for requests := s.requests; ; {
		select {
		case requests <- attempt:
			requests = nil
		case err := <-attempt.done:
			return attempt.renewal, err
		case <-s.ctx.Done():
			if len(attempt.done) == 0 { // or else its own answer came first
				return Renewal{}, context.Cause(s.ctx)
			}
		case <-timeout:
			return Renewal{}, fault.Unavailable("a renewal got no answer")
		case <-ctx.Done():
			return Renewal{}, fault.Classify(ctx, ctx.Err())
		}
	}
}

// currentStream returns the stream for a new request. It may still be opening.
func (r *renewer) currentStream() *renewalStream {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stream == nil || r.stream.ctx.Err() != nil {
		ctx, end := context.WithCancelCause(r.scope)
		s := &renewalStream{ctx: ctx, requests: make(chan *request)}
		r.stream = s
		go func() {
			keepAlive, err := r.client.LeaseKeepAlive(ctx)
			if err == nil {
				go s.send(keepAlive, r.closed, end)
				err = s.receive(keepAlive)
			}
			end(fault.Classify(r.scope, err))
		}()
	}
	return r.stream
}

// send passes requests to etcd until the stream ends, or ends it once the renewer is closed.
func (s *renewalStream) send(keepAlive pb.Lease_LeaseKeepAliveClient, closed <-chan struct{}, end context.CancelCauseFunc) {
	for {
		select {
		case attempt := <-s.requests:
			s.mu.Lock()
			attempt.renewal.Sent, s.waiting = time.Now(), append(s.waiting, attempt)
			s.mu.Unlock()
			_ = keepAlive.Send(&pb.LeaseKeepAliveRequest{ID: int64(attempt.id)}) // Recv reports the failure
		case <-closed:
			// etcd 3.5 and 3.6 count a stream that is cancelled as a failure, so let etcd end it.
			_ = keepAlive.CloseSend()
			select {
			case <-s.ctx.Done():
			case <-time.After(drainTimeout):
				end(fault.Closed())
			}
			return
		case <-s.ctx.Done():
			return
		}
	}
}

// receive hands each answer to the oldest request for its lease. When the stream ends, it returns
// the error for the requests that are left.
func (s *renewalStream) receive(keepAlive pb.Lease_LeaseKeepAliveClient) error {
	for {
		reply, err := keepAlive.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return fault.Unavailable("the keep-alive stream ended")
		case errors.Is(err, fault.ErrPermission) && !fault.IsTransient(err) && s.answer(clientv3.NoLease, 0, err):
			// etcd takes requests in order, so it has refused the oldest. The others may fare better.
			return errOtherRefused
		case err != nil:
			return err
		}
		s.answer(clientv3.LeaseID(reply.ID), time.Duration(reply.TTL)*time.Second, nil)
	}
}

// answer ends the oldest request for the lease id, or the oldest of all if err is not nil. It reports
// whether there was one.
func (s *renewalStream) answer(id clientv3.LeaseID, ttl time.Duration, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.waiting, func(attempt *request) bool { return attempt.id == id || err != nil })
	if i < 0 {
		return false
	}
	s.waiting[i].renewal.TTL = ttl
	s.waiting[i].done <- err
	copy(s.waiting[1:], s.waiting[:i]) // i is nearly always 0, so this moves less than slices.Delete would
	s.waiting = s.waiting[1:]
	return true
}
