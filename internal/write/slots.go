package write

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

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
)

const (
	// maxSlots bounds the attempts with a receipt that can be in flight at once.
	maxSlots         = 1024
	slotLeaseTTL     = time.Minute
	slotLeaseRenewal = 10 * time.Second
	slotCleanup      = 2 * time.Second // bounds close
	// slotWait bounds the wait for a slot, or for another caller's grant of the lease. The attempt
	// then fails as unsent, and the write's retry policy decides whether to go on.
	slotWait = time.Second
)

// slot is one receipt key. It belongs to one attempt from take until that attempt's outcome is
// known. revision is the key's mod revision from before the attempt.
type slot struct {
	lease    *slotLease
	key      string
	revision int64
}

// slotLease is the etcd lease to which slots are attached, so that they vanish if the process dies.
// Its anchor is a key on the same lease that no attempt touches or deletes. So the anchor tells a
// slot that we deleted from one that expired. It is also the prefix of the slots' keys.
type slotLease struct {
	id       clientv3.LeaseID
	anchor   string
	scope    context.Context // carries the first write's gRPC metadata, for background calls
	lastSlot atomic.Int64    // the number in the newest slot's key; never reused
}

// slotPool makes slots as they are needed, and keeps them for reuse.
//
// Callers of all Scopes use the same slots. That is harmless, because a slot holds nothing of a
// caller's, and an attempt compares, rewrites and deletes it under the caller's own metadata, so etcd
// checks that caller's permission. Only the renewal of the lease uses another's, and if that is
// refused, the lease is replaced. A pool for each Scope would cost a lease for each write where an
// interceptor gives every call an ID of its own.
//
// Each slot is idle, abandoned or with an attempt. It has one token in existing
// from before its key is made until it is gone or left to expire, so sending to
// idle or abandoned never blocks.
type slotPool struct {
	kv     pb.KVClient
	leases *leasing.Leases
	prefix string

	lease     atomic.Pointer[slotLease] // nil until needed, and after a loss
	granting  chan struct{}             // held while a lease is set up
	existing  chan struct{}             // a semaphore with one token for each slot
	idle      chan *slot
	abandoned chan *slot // of attempts that were never settled; to be deleted

	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
}

func newSlotPool(cc grpc.ClientConnInterface, leases *leasing.Leases, prefix string) *slotPool {
	p := &slotPool{
		kv: pb.NewKVClient(cc), leases: leases, prefix: prefix,
		granting: make(chan struct{}, 1), existing: make(chan struct{}, maxSlots),
		idle: make(chan *slot, maxSlots), abandoned: make(chan *slot, maxSlots),
	}
	p.ctx, p.stop = context.WithCancel(context.Background())
	p.workers.Go(p.renewLoop)
	p.workers.Go(p.sweepLoop)
	return p
}

// take returns an idle slot, or makes one, or waits for one.
func (p *slotPool) take(ctx context.Context) (*slot, error) {
	for p.ctx.Err() == nil {
		var s *slot
		select {
		case s = <-p.idle:
		default:
			select {
			case s = <-p.idle:
			case p.existing <- struct{}{}:
				return p.makeSlot(ctx)
			case <-time.After(slotWait):
				return nil, fault.Unavailable("all receipt slots are in use").AsNotApplied()
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}
		if s.lease == p.lease.Load() {
			return s, nil
		}
		p.free() // s is on a lease that was given up, and expires with it
	}
	return nil, fault.Closed()
}

// free makes room for another slot.
func (p *slotPool) free() { <-p.existing }

// lose gives up s and stops using its lease, which may have expired. The next slot gets a new one.
func (p *slotPool) lose(s *slot) {
	p.lease.CompareAndSwap(s.lease, nil)
	p.free()
}

// makeSlot creates a slot's key. The caller has already put a token for it in existing. The put is
// never resent: a late copy would change the slot's revision, which would look like a receipt.
func (p *slotPool) makeSlot(ctx context.Context) (*slot, error) {
	l, err := p.currentLease(ctx)
	if err != nil {
		p.free()
		return nil, err
	}
	s := &slot{lease: l, key: fmt.Sprint(l.anchor, l.lastSlot.Add(1))}
	reply, err := p.put(ctx, s.key, l)
	if err == nil {
		s.revision = reply.GetHeader().GetRevision()
		return s, nil
	}
	failure := fault.Classify(ctx, err)
	switch {
	case errors.Is(failure, fault.ErrLeaseNotFound):
		p.lose(s)
		return nil, errSlotGone
	case failure.NotApplied:
		p.free()
	default:
		p.abandoned <- s
	}
	return nil, failure
}

func (p *slotPool) put(ctx context.Context, key string, l *slotLease) (*pb.PutResponse, error) {
	return p.kv.Put(ctx, &pb.PutRequest{Key: []byte(key), Value: []byte(receiptValue), Lease: int64(l.id)})
}

// currentLease returns the lease for new slots. If there is none, it grants one and puts its
// anchor.
func (p *slotPool) currentLease(ctx context.Context) (*slotLease, error) {
	select {
	case p.granting <- struct{}{}:
		defer func() { <-p.granting }()
	case <-time.After(slotWait):
		return nil, fault.Unavailable("the receipts' lease has not been granted yet").AsNotApplied()
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-p.ctx.Done():
		return nil, fault.Closed()
	}
	if l := p.lease.Load(); l != nil {
		return l, nil
	}
	grant, err := p.leases.Grant(ctx, slotLeaseTTL)
	if err != nil {
		return nil, err
	}
	l := &slotLease{id: grant.ID, scope: conn.InScopeOf(ctx, p.ctx), anchor: fmt.Sprintf("%s%016x/", p.prefix, int64(grant.ID))}
	err = conn.Bounded.Do(ctx, func() error {
		_, err := p.put(ctx, l.anchor, l)
		return err
	})
	switch {
	case errors.Is(err, fault.ErrLeaseNotFound):
		return nil, errSlotGone
	case err == nil && p.ctx.Err() == nil:
		p.lease.Store(l)
		return l, nil
	case err == nil:
		err = fault.Closed()
	}
	_ = p.leases.Revoke(ctx, l.id) // or else it expires
	return nil, err
}

func (p *slotPool) renewLoop() {
	for {
		select {
		case <-time.After(slotLeaseRenewal):
		case <-p.ctx.Done():
			return
		}
		if l := p.lease.Load(); l != nil {
			if _, err := p.leases.Renew(l.scope, l.id, 0); errors.Is(err, fault.ErrLeaseNotFound) {
				p.lease.CompareAndSwap(l, nil)
			}
		}
	}
}

// sweepLoop deletes the slots of callers who stopped waiting for an outcome.
func (p *slotPool) sweepLoop() {
	for {
		select {
		case s := <-p.abandoned:
			err := conn.Bounded.Do(p.ctx, func() error {
				_, err := p.kv.DeleteRange(s.lease.scope, &pb.DeleteRangeRequest{Key: []byte(s.key)})
				return err
			})
			if err != nil {
				p.lose(s) // it goes when its lease, no longer renewed, expires
			} else {
				p.free()
			}
		case <-p.ctx.Done():
			return
		}
	}
}

func (p *slotPool) close() {
	p.stop()
	p.workers.Wait()
	if l := p.lease.Swap(nil); l != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(l.scope), slotCleanup)
		defer cancel()
		_ = p.leases.Revoke(ctx, l.id) // or else it expires
	}
}
