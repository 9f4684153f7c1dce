package leasing

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
)

// renewalStream is one keep-alive stream. The renewer's lock guards it.
type renewalStream struct {
	opened  time.Time
	work    chan struct{} // wakes the sender
	unsent  []*attempt
	waiting map[clientv3.LeaseID][]*attempt // sent, oldest first
	users   int                             // renewals in progress that have an attempt here
}

func (s *renewalStream) wake() {
	if s == nil {
		return
	}
	select {
	case s.work <- struct{}{}:
	default:
	}
}

// startStream returns a stream that is being opened. The caller holds mu.
func (r *renewer) startStream() *renewalStream {
	s := &renewalStream{opened: time.Now(), work: make(chan struct{}, 1), waiting: map[clientv3.LeaseID][]*attempt{}}
	r.newest = s
	ctx, cancel := context.WithCancel(r.scope)
	wires := make(chan pb.Lease_LeaseKeepAliveClient, 1)
	go func() {
		defer cancel()
		r.send(ctx, s, wires)
	}()
	go func() {
		defer cancel()
		wire, err := r.client.LeaseKeepAlive(ctx)
		if err == nil {
			wires <- wire
			err = r.receive(s, wire)
		}
		if errors.Is(err, io.EOF) {
			err = fault.Unavailable("the keep-alive stream ended")
		}
		r.fail(s, fault.Classify(r.scope, err))
	}()
	return s
}

// send returns when s has ended or is no longer needed.
func (r *renewer) send(ctx context.Context, s *renewalStream, wires <-chan pb.Lease_LeaseKeepAliveClient) {
	var wire pb.Lease_LeaseKeepAliveClient // nil until it is open
	for {
		select {
		case wire = <-wires:
		case <-s.work:
		case <-ctx.Done():
			return
		}
		if r.retire(s) {
			break
		}
		if wire != nil {
			for _, id := range r.takeUnsent(s) {
				_ = wire.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) // Recv reports the failure
			}
		}
	}
	if wire != nil {
		// etcd 3.5 and 3.6 count a stream that is cancelled as a failure.
		_ = wire.CloseSend()
		select {
		case <-ctx.Done():
		case <-time.After(drainTimeout):
		}
	}
}

// retire reports whether s is no longer needed, and if so takes it out of use.
func (r *renewer) retire(s *renewalStream) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s.users > 0 || s == r.shared && !r.closed {
		return false
	}
	r.forget(s)
	return true
}

func (r *renewer) forget(s *renewalStream) {
	if r.shared == s {
		r.shared = nil
	}
	if r.newest == s {
		r.newest = nil
	}
}

func (r *renewer) takeUnsent(s *renewalStream) (ids []clientv3.LeaseID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, a := range s.unsent {
		a.sent = time.Now()
		s.waiting[a.id], ids = append(s.waiting[a.id], a), append(ids, a.id)
	}
	s.unsent = nil
	return ids
}

func (r *renewer) receive(s *renewalStream, wire pb.Lease_LeaseKeepAliveClient) error {
	for {
		reply, err := wire.Recv()
		if err != nil {
			return err
		}
		r.mu.Lock()
		id := clientv3.LeaseID(reply.ID)
		if waiting := s.waiting[id]; len(waiting) > 0 {
			waiting[0].answers <- answer{attempt: waiting[0], reply: reply}
			s.waiting[id] = waiting[1:]
			if len(waiting) == 1 {
				delete(s.waiting, id)
			}
		}
		r.mu.Unlock()
	}
}

// fail answers every attempt on s. etcd takes requests in order, so a refusal
// is of the oldest, and the others may fare better on a new stream.
func (r *renewer) fail(s *renewalStream, failure *fault.Error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.forget(s)
	var sent []*attempt
	for _, waiting := range s.waiting {
		sent = append(sent, waiting...)
	}
	slices.SortFunc(sent, func(a, b *attempt) int { return a.sent.Compare(b.sent) })
	for i, a := range append(sent, s.unsent...) {
		if i > 0 && len(sent) > 0 && errors.Is(failure, fault.ErrPermission) {
			failure = fault.Unavailable("the keep-alive stream ended when another lease was refused")
		}
		a.answers <- answer{attempt: a, err: failure}
	}
	s.waiting, s.unsent = nil, nil
}
