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
	maxSlots         = 1024
	slotLeaseTTL     = time.Minute
	slotLeaseRenewal = 10 * time.Second
	slotCleanup      = 2 * time.Second // bounds close
	slotWait         = time.Second     // for another caller; then the write's own policy decides
)

// slot is one receipt key. It belongs to one attempt from take until its verdict
// is known, and revision is then its mod revision unless that attempt is applied.
type slot struct {
	lease    *slotLease
	key      string
	revision int64
}

// slotLease is the etcd lease that slots sit on. Its anchor key is never
// rewritten, and shows that the lease was alive at a given revision.
type slotLease struct {
	id       clientv3.LeaseID
	anchor   string
	scope    context.Context // has the metadata of the write that needed it, for the calls that no write makes
	lastSlot atomic.Int64    // numbers are never reused
}

// slotPool makes slots as they are needed, and keeps them for reuse.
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
	existing  chan struct{}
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
				return nil, fault.Unavailable("all receipt slots are in use").Unsent()
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}
		if s.lease == p.lease.Load() {
			return s, nil
		}
		p.free() // it goes with its lease
	}
	return nil, fault.Closed()
}

// free makes room for another slot.
func (p *slotPool) free() { <-p.existing }

// lose gives up a slot that has vanished, and its lease with it.
func (p *slotPool) lose(s *slot) {
	p.lease.CompareAndSwap(s.lease, nil)
	p.free()
}

// makeSlot uses the caller's token in existing. The put is never resent: a late
// copy would move the slot's revision, and so forge a receipt.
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
		return nil, errSlotLeaseGone
	case failure.Refused:
		p.free()
	default:
		p.abandoned <- s
	}
	return nil, failure
}

var errSlotLeaseGone = fault.Unavailable("the receipts' lease is gone")

func (p *slotPool) put(ctx context.Context, key string, l *slotLease) (*pb.PutResponse, error) {
	return p.kv.Put(ctx, &pb.PutRequest{Key: []byte(key), Value: []byte(receiptValue), Lease: int64(l.id)})
}

// currentLease grants one, with its anchor, if there is none.
func (p *slotPool) currentLease(ctx context.Context) (*slotLease, error) {
	select {
	case p.granting <- struct{}{}:
		defer func() { <-p.granting }()
	case <-time.After(slotWait):
		return nil, fault.Unavailable("the receipts' lease has not been granted yet").Unsent()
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
		return nil, errSlotLeaseGone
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
