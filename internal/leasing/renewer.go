package leasing

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// An unanswered renewal is hedged: it is sent again while its earlier attempts stay open. That
	// happens after a 16th of the lease's duration, but no sooner than shortestHedge.
	hedgesPerDuration = 16
	shortestHedge     = 200 * time.Millisecond
	// assumedDuration is used to time the hedges when the caller does not know the lease's
	// duration.
	assumedDuration = 10 * time.Second
	// drainTimeout bounds the wait for a stream to end after its last request.
	drainTimeout = time.Second
)

// renewer renews the leases of one scope, on a stream that they share.
//
// A renewal that gets no answer is sent on a newer stream as well, which leads
// to another member if there is one. The stream that answers is then the shared
// one. A timeout in place of that would fail every renewal on a slow link.
type renewer struct {
	client pb.LeaseClient
	scope  context.Context // of its streams
	users  int             // guarded by the lock of Leases

	mu      sync.Mutex
	shared  *renewalStream // nil if there is none
	newest  *renewalStream // likewise; often the same
	latency time.Duration  // of the last renewal
	closed  bool
}

// close makes each stream end once no renewal waits on it.
func (r *renewer) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.shared.wake()
}

// attempt is one keep-alive request on one stream.
type attempt struct {
	id      clientv3.LeaseID
	stream  *renewalStream
	sent    time.Time
	answers chan<- answer
}

type answer struct {
	*attempt
	reply *pb.LeaseKeepAliveResponse
	err   error
}

// renew restarts a lease. It keeps trying as policy says, unless the lease is gone or
// etcd refuses. failed is told of each attempt that does not succeed.
func (r *renewer) renew(ctx context.Context, id clientv3.LeaseID, least time.Duration, policy conn.Policy, failed func(error)) (Renewal, error) {
	answers := make(chan answer, 2*hedgesPerDuration) // one for each attempt that can be open
	var open []*attempt
	defer func() { r.release(open...) }()
	var backoff conn.Backoff
	var failure error = fault.Unavailable("a renewal got no answer")
	for again, began := time.NewTimer(0), time.Now(); ; {
		select {
		case <-again.C:
			if err := policy.GiveUp(ctx, began, failure); err != nil {
				return Renewal{}, err
			}
			hedge := r.hedgeAfter(cmp.Or(least, assumedDuration))
			if len(open) < cap(answers) {
				open = append(open, r.enqueue(id, open, hedge, answers))
			}
			again.Reset(hedge)
		case a := <-answers:
			ttl := time.Duration(a.reply.GetTTL()) * time.Second
			if failure = cmp.Or(a.err, checkRenewed(ttl, least)); failure == nil {
				r.succeeded(a.attempt)
				return Renewal{TTL: ttl, Sent: a.sent, Header: a.reply.Header}, nil
			}
			open = slices.DeleteFunc(open, func(other *attempt) bool { return other == a.attempt })
			r.release(a.attempt)
			failed(failure)
			// A caller who is waiting is told at once that a proxy cannot renew.
			if !fault.IsTransient(failure) || a.err == nil && policy == conn.Bounded {
				return Renewal{}, failure
			}
			if len(open) == 0 && a.err != nil {
				again.Reset(backoff.Next(failure))
			}
		case <-ctx.Done():
			return Renewal{}, policy.GiveUp(ctx, began, failure)
		}
	}
}

// checkRenewed judges the TTL in an answer. When its own renewal fails, grpc-proxy
// answers with the time that is left.
func checkRenewed(ttl, least time.Duration) error {
	switch {
	case ttl <= 0:
		return errGone
	case ttl < least:
		return fault.Unavailable(fmt.Sprintf("the lease was not renewed: it has %v left of %v", ttl, least))
	default:
		return nil
	}
}

// hedgeAfter returns how long to wait before hedging the renewal of a lease of duration d. On a
// slow link it allows twice the last renewal's latency, up to a quarter of d.
func (r *renewer) hedgeAfter(d time.Duration) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return max(d/hedgesPerDuration, shortestHedge, min(2*r.latency, d/4))
}

// enqueue queues an attempt. A first attempt goes on the shared stream, if there is one. Any other
// goes on the newest stream if that is at most maxAge old and has none of the earlier attempts, and
// otherwise on a new stream.
func (r *renewer) enqueue(id clientv3.LeaseID, earlier []*attempt, maxAge time.Duration, answers chan<- answer) *attempt {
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

// succeeded makes the stream that answered a the shared one, unless it has since failed.
func (r *renewer) succeeded(a *attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.latency = time.Since(a.sent)
	if old := r.shared; a.stream.waiting != nil && old != a.stream {
		r.shared = a.stream
		old.wake() // to close
	}
}

// release gives up attempts, and wakes each stream that may now be able to close.
func (r *renewer) release(attempts ...*attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, a := range attempts {
		s := a.stream
		s.unsent = slices.DeleteFunc(s.unsent, func(other *attempt) bool { return other == a })
		s.users--
		if s.users == 0 && (s != r.shared || r.closed) {
			s.wake()
		}
	}
}
