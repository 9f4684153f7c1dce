package rpc

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// A renewal is sent again, beside its earlier attempts, after a 16th of the
	// lease's duration, but no sooner than shortestHedge.
	hedgesPerDuration = 16
	shortestHedge     = 200 * time.Millisecond
	// idleStreamLasts is how long the stream stays open without a renewal.
	idleStreamLasts = 30 * time.Second
	// drainTimeout bounds the wait for a stream to end after its last request.
	drainTimeout = time.Second
)

// Renewer renews leases on a stream that they share. It is safe for concurrent use.
//
// A renewal that gets no answer is sent on a newer stream as well, which leads
// to another member if there is one. The stream that answers is then the shared
// one. A timeout in place of that would fail every renewal on a slow link.
type Renewer struct {
	client   pb.LeaseClient
	metadata metadata.MD

	mu      sync.Mutex
	shared  *renewalStream // nil if there is none
	newest  *renewalStream // likewise; often the same
	latency time.Duration  // of the last renewal
}

// NewRenewer returns a Renewer on conn, whose streams carry md. Its goroutines
// outlast a renewal by idleStreamLasts, unless conn is closed.
func NewRenewer(conn grpc.ClientConnInterface, md metadata.MD) *Renewer {
	return &Renewer{client: pb.NewLeaseClient(conn), metadata: md}
}

type attempt struct {
	id      clientv3.LeaseID
	stream  *renewalStream
	sent    time.Time
	answers chan<- answer
}

type answer struct {
	*attempt
	ttl time.Duration
	err error
}

// Renew restarts a lease, which then lasts at least d from sent. It keeps trying
// until ctx ends, unless the lease is gone or etcd refuses. failed is told of
// each attempt that does not succeed.
func (r *Renewer) Renew(ctx context.Context, id clientv3.LeaseID, d time.Duration, failed func(error)) (sent time.Time, err error) {
	answers := make(chan answer, 2*hedgesPerDuration) // one for each attempt that can be open
	var open []*attempt
	defer func() { r.release(open...) }()
	var backoff Backoff
	for again := time.NewTimer(0); ; {
		select {
		case <-again.C:
			hedge := r.hedgeAfter(d)
			if len(open) < cap(answers) {
				open = append(open, r.enqueue(id, open, hedge, answers))
			}
			again.Reset(hedge)
		case a := <-answers:
			if a.err == nil && a.ttl >= d {
				r.succeeded(a.attempt)
				return a.sent, nil
			}
			open = slices.DeleteFunc(open, func(other *attempt) bool { return other == a.attempt })
			r.release(a.attempt)
			failure := a.failure(d)
			failed(failure)
			if !fault.IsTransient(failure) {
				return time.Time{}, failure
			}
			if len(open) == 0 && a.err != nil {
				again.Reset(backoff.Next(failure))
			}
		case <-ctx.Done():
			return time.Time{}, ctx.Err()
		}
	}
}

func (a answer) failure(d time.Duration) error {
	switch {
	case a.err != nil:
		return a.err
	case a.ttl <= 0:
		return fault.Classify(context.Background(), rpctypes.ErrGRPCLeaseNotFound)
	default:
		return NotRenewed(a.ttl, d)
	}
}

// NotRenewed is the error for an answer with less than the full duration d. When
// its own renewal fails, grpc-proxy answers with the time that is left.
func NotRenewed(left, d time.Duration) error {
	return fault.Unavailable(fmt.Sprintf("the lease was not renewed: it has %v left of %v", left, d))
}

func (r *Renewer) hedgeAfter(d time.Duration) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return max(d/hedgesPerDuration, shortestHedge, min(2*r.latency, d/4))
}

// enqueue makes an attempt on the shared stream or, beside earlier attempts, on
// one that is at most maxAge old and has none of them.
func (r *Renewer) enqueue(id clientv3.LeaseID, earlier []*attempt, maxAge time.Duration, answers chan<- answer) *attempt {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.shared
	if s == nil || len(earlier) > 0 {
		s = r.newest
		if s == nil || time.Since(s.opened) > maxAge || slices.ContainsFunc(earlier, func(a *attempt) bool { return a.stream == s }) {
			s = r.startStream()
		}
	}
	a := &attempt{id: id, stream: s, answers: answers}
	s.unsent = append(s.unsent, a)
	s.users++
	s.wake()
	return a
}

func (r *Renewer) succeeded(a *attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.latency = time.Since(a.sent)
	if old := r.shared; a.stream.waiting != nil && old != a.stream {
		r.shared = a.stream
		old.wake() // to close
	}
}

func (r *Renewer) release(attempts ...*attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, a := range attempts {
		s := a.stream
		s.unsent = slices.DeleteFunc(s.unsent, func(other *attempt) bool { return other == a })
		s.users--
		if s.users == 0 && s != r.shared {
			s.wake()
		}
	}
}
