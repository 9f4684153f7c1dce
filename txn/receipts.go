package txn

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/etcdlease"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/op"
	"github.com/modrev-kv/modrev/internal/retry"
)

// A receipt is a slot key that an attempt compares and rewrites along with the
// caller's keys. A slot serves one attempt at a time, so afterwards it either
// has a new revision, which is the write's, or can be deleted, which stops the
// attempt from ever being applied.
//
// Writing a fresh key with each attempt would be simpler, but its absence
// proves nothing while the attempt may still be on its way, and fencing it off
// would take a put, which a full database refuses.

const (
	maxSlots       = 1024
	receiptTTL     = time.Minute
	receiptRenewal = 10 * time.Second
	receiptCleanup = 2 * time.Second // bounds close
	receiptWait    = time.Second     // for another caller; then the write's own backoff decides
	receiptValue   = "1"             // the format's version
)

// book is one etcd lease and the slots on it. Its anchor key is never
// rewritten, and shows that the lease was alive at a given revision.
type book struct {
	lease  clientv3.LeaseID
	anchor string
	slots  atomic.Int64 // numbers are never reused
}

// slot belongs to one attempt between take and release, lose or settle.
type slot struct {
	book     *book
	key      string
	revision int64
}

type receipts struct {
	kv     pb.KVClient
	leases etcdlease.Client
	prefix string

	book    atomic.Pointer[book]
	opening chan struct{} // held while a book is opened
	// A slot holds one permit from before its key is made until it is gone.
	permits chan struct{}
	idle    chan *slot
	spoiled chan *slot // to be deleted

	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
}

func newReceipts(conn grpc.ClientConnInterface, prefix string) *receipts {
	r := &receipts{
		kv: pb.NewKVClient(conn), leases: etcdlease.New(conn), prefix: prefix,
		opening: make(chan struct{}, 1), permits: make(chan struct{}, maxSlots),
		idle: make(chan *slot, maxSlots), spoiled: make(chan *slot, maxSlots),
	}
	r.ctx, r.stop = context.WithCancel(context.Background())
	r.workers.Go(r.renewLoop)
	r.workers.Go(r.sweepLoop)
	return r
}

// take returns an idle slot, or makes one, or waits for one.
func (r *receipts) take(ctx context.Context) (*slot, error) {
	for r.ctx.Err() == nil {
		var s *slot
		select {
		case s = <-r.idle:
		default:
			select {
			case s = <-r.idle:
			case r.permits <- struct{}{}:
				return r.makeSlot(ctx)
			case <-time.After(receiptWait):
				return nil, fault.Unavailable("all receipt slots are in use").Unsent()
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}
		if s.book == r.book.Load() {
			return s, nil
		}
		<-r.permits // it goes with its book's lease
	}
	return nil, fault.Closed()
}

// makeSlot spends the caller's permit. The put is never resent: a late copy
// would move the slot's revision, and so forge a receipt.
func (r *receipts) makeSlot(ctx context.Context) (*slot, error) {
	b, err := r.openBook(ctx)
	if err != nil {
		<-r.permits
		return nil, err
	}
	s := &slot{book: b, key: fmt.Sprint(b.anchor, b.slots.Add(1))}
	reply, err := r.kv.Put(ctx, &pb.PutRequest{Key: []byte(s.key), Value: []byte(receiptValue), Lease: int64(b.lease)})
	if err == nil {
		s.revision = reply.GetHeader().GetRevision()
		return s, nil
	}
	failure := fault.Classify(ctx, err)
	switch {
	case errors.Is(failure, ErrLeaseNotFound):
		r.lose(s)
		return nil, fault.Unavailable("the receipts' lease is gone")
	case failure.Refused:
		<-r.permits
	default:
		r.spoiled <- s
	}
	return nil, failure
}

func (r *receipts) openBook(ctx context.Context) (*book, error) {
	select {
	case r.opening <- struct{}{}:
		defer func() { <-r.opening }()
	case <-time.After(receiptWait):
		return nil, fault.Unavailable("the receipts' lease has not been granted yet").Unsent()
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-r.ctx.Done():
		return nil, fault.Closed()
	}
	if b := r.book.Load(); b != nil {
		return b, nil
	}
	grant, err := r.leases.Grant(ctx, receiptTTL)
	if err != nil {
		return nil, err
	}
	id := grant.ID
	b := &book{lease: id, anchor: fmt.Sprintf("%s%016x/", r.prefix, int64(id))}
	err = retry.Do(ctx, func() error {
		_, err := r.kv.Put(ctx, &pb.PutRequest{Key: []byte(b.anchor), Value: []byte(receiptValue), Lease: int64(id)})
		return err
	})
	if err == nil && r.ctx.Err() != nil {
		err = fault.Closed()
	}
	if err != nil {
		_ = r.leases.Revoke(ctx, id) // or else it expires
		return nil, err
	}
	r.book.Store(b)
	return b, nil
}

// release returns a slot whose revision is known.
func (r *receipts) release(s *slot) { r.idle <- s }

// lose gives up a slot that has vanished, and its book with it.
func (r *receipts) lose(s *slot) {
	r.book.CompareAndSwap(s.book, nil)
	<-r.permits
}

// settle returns the revision at which the attempt that used s was applied, or
// 0 if it was not and now never will be.
func (r *receipts) settle(ctx context.Context, s *slot) (appliedAt int64, err error) {
	key := []byte(s.key)
	fence := &pb.TxnRequest{
		Compare: []*pb.Compare{op.ModRevisionIs(key, s.revision)},
		Success: []*pb.RequestOp{op.Delete(key)},
		Failure: []*pb.RequestOp{op.Range(&pb.RangeRequest{Key: key}), op.Range(&pb.RangeRequest{Key: []byte(s.book.anchor)})},
	}
	var reply *pb.TxnResponse
	mayHaveFenced := false
	err = retry.Do(ctx, func() (err error) {
		reply, err = r.kv.Txn(ctx, fence)
		mayHaveFenced = mayHaveFenced || err != nil && !fault.Classify(ctx, err).Refused
		return err
	})
	if err != nil {
		r.spoiled <- s
		return 0, err
	}
	if !reply.Succeeded && len(reply.Responses) == len(fence.Failure) {
		if kv := op.Found(reply.Responses[0].GetResponseRange()); kv.GetModRevision() > s.revision {
			s.revision = kv.ModRevision
			r.release(s)
			return kv.ModRevision, nil
		}
		// While the anchor stands, only a fence of ours deletes a slot.
		reply.Succeeded = mayHaveFenced && op.Found(reply.Responses[1].GetResponseRange()) != nil
	}
	if !reply.Succeeded {
		r.lose(s)
		return 0, errSlotGone
	}
	<-r.permits
	return 0, nil
}

func (r *receipts) renewLoop() {
	for {
		select {
		case <-time.After(receiptRenewal):
		case <-r.ctx.Done():
			return
		}
		if b := r.book.Load(); b != nil {
			if _, _, err := r.leases.RenewOnce(r.ctx, b.lease); errors.Is(err, ErrLeaseNotFound) {
				r.book.CompareAndSwap(b, nil)
			}
		}
	}
}

// sweepLoop deletes the slots of callers who stopped waiting for an outcome.
func (r *receipts) sweepLoop() {
	for {
		select {
		case s := <-r.spoiled:
			err := retry.Do(r.ctx, func() error {
				_, err := r.kv.DeleteRange(r.ctx, &pb.DeleteRangeRequest{Key: []byte(s.key)})
				return err
			})
			if err != nil {
				r.lose(s) // it goes when its lease, no longer renewed, expires
			} else {
				<-r.permits
			}
		case <-r.ctx.Done():
			return
		}
	}
}

func (r *receipts) close() {
	r.stop()
	r.workers.Wait()
	if b := r.book.Swap(nil); b != nil {
		ctx, cancel := context.WithTimeout(context.Background(), receiptCleanup)
		defer cancel()
		_ = r.leases.Revoke(ctx, b.lease) // or else it expires
	}
}
