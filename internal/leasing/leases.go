// Package leasing has a Store's calls on etcd leases: the pool for keys with a TTL, and
// the one way in which every lease is renewed.
package leasing

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// minTTL catches a number of seconds that was passed as a Duration.
	minTTL = time.Millisecond
	maxTTL = 10 * 365 * 24 * time.Hour
)

// CheckTTL refuses an absurd TTL.
func CheckTTL(ttl time.Duration) error {
	if ttl < minTTL || ttl > maxTTL {
		return fault.Invalid("TTL %v is not between 1ms and 10 years", ttl)
	}
	return nil
}

// RoundUpTTL rounds ttl up to etcd's unit, the second.
func RoundUpTTL(ttl time.Duration) time.Duration {
	return (ttl + time.Second - 1).Truncate(time.Second)
}

// elapsed returns the time from then to now, by whichever clock shows more. The monotonic clock
// stops while the machine is suspended, and the wall clock can be set back. etcd's leases run on
// in both cases.
func elapsed(then, now time.Time) time.Duration {
	return max(now.Sub(then), now.Round(0).Sub(then.Round(0)))
}

// Leases makes the lease calls of one Store. It is safe for concurrent use.
type Leases struct {
	client  pb.LeaseClient
	proxied func() bool
	closed  <-chan struct{}
	now     func() time.Time // by which Keepers expire

	mu       sync.Mutex
	renewers map[conn.Scope]*renewer // that have users
}

// New returns Leases on cc, which must make one attempt at each call. proxied reports whether cc
// leads through grpc-proxy. Keepers end when closed is closed.
func New(cc grpc.ClientConnInterface, proxied func() bool, closed <-chan struct{}) *Leases {
	client := pb.NewLeaseClient(conn.Retrying{ClientConnInterface: cc})
	return &Leases{client: client, proxied: proxied, closed: closed, now: time.Now, renewers: map[conn.Scope]*renewer{}}
}

// Grant is a new lease, which lasts at least TTL from Sent.
type Grant struct {
	ID   clientv3.LeaseID
	TTL  time.Duration // what was asked for, or etcd's minimum
	Sent time.Time
}

// Grant asks for a lease of at least ttl. An attempt whose reply is lost leaves
// an empty lease, which expires.
func (l *Leases) Grant(ctx context.Context, ttl time.Duration) (Grant, error) {
	sent := time.Now()
	reply, err := l.client.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(RoundUpTTL(ttl) / time.Second)})
	return Grant{ID: clientv3.LeaseID(reply.GetID()), TTL: time.Duration(reply.GetTTL()) * time.Second, Sent: sent}, err
}

// Renewal says that a lease lasts at least TTL from Sent.
type Renewal struct {
	TTL  time.Duration
	Sent time.Time
}

// Renew restarts a lease once, and checks the answer as confirm does. It uses a stream of its own,
// because etcd ends a stream on which it refuses a renewal.
func (l *Leases) Renew(ctx context.Context, id clientv3.LeaseID, least time.Duration) (renewal Renewal, err error) {
	r := l.newRenewer(ctx)
	defer close(r.closed)
	err = conn.Bounded.Do(ctx, func() error {
		renewal, err = r.renew(ctx, id)
		return err
	})
	if err != nil {
		return Renewal{}, err
	}
	return l.confirm(ctx, id, renewal, least)
}

// confirm checks that an answer has given the lease a TTL of at least least. If that is 0, it checks
// only that the lease exists.
//
// grpc-proxy makes both checks necessary. When its own renewal fails, it answers with the time that is
// left. And it renews on a schedule of its own, so it may pass on an answer that etcd gave long before
// we asked. Behind it, therefore, only the time that etcd says is left counts.
func (l *Leases) confirm(ctx context.Context, id clientv3.LeaseID, renewal Renewal, least time.Duration) (Renewal, error) {
	switch {
	case renewal.TTL <= 0:
		return Renewal{}, errGone
	case renewal.TTL < least:
		return Renewal{}, fault.Unavailable(fmt.Sprintf("the lease was not renewed: it has %v left of %v", renewal.TTL, least))
	case least == 0 || !l.proxied():
		return renewal, nil
	}
	asked := time.Now()
	left, err := l.TimeToLive(ctx, id)
	renewal.Sent = asked.Add(min(left-renewal.TTL, 0))
	return renewal, err
}

func (l *Leases) newRenewer(ctx context.Context) *renewer {
	return &renewer{client: l.client, scope: conn.InScopeOf(ctx, context.Background()), closed: make(chan struct{})}
}

// share returns the renewer that all Keepers of ctx's scope use. Its stream stays open until each of
// them has called release.
func (l *Leases) share(ctx context.Context) (_ *renewer, release func()) {
	scope := conn.ScopeOf(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.renewers[scope]
	if r == nil {
		r = l.newRenewer(ctx)
		l.renewers[scope] = r
	}
	r.users++
	return r, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if r.users--; r.users == 0 {
			delete(l.renewers, scope)
			close(r.closed)
		}
	}
}

// TimeToLive returns what is left of a lease, in whole seconds.
func (l *Leases) TimeToLive(ctx context.Context, id clientv3.LeaseID) (time.Duration, error) {
	reply, err := l.client.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: int64(id)})
	if reply.GetTTL() < 0 {
		return 0, errGone
	}
	return time.Duration(reply.GetTTL()) * time.Second, err
}

var errGone = fault.Classify(context.Background(), rpctypes.ErrGRPCLeaseNotFound)

// Revoke ends a lease and deletes its keys. A lease that is already gone is
// no error, since a lost attempt may have revoked it.
func (l *Leases) Revoke(ctx context.Context, id clientv3.LeaseID) error {
	_, err := l.client.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: int64(id)})
	if errors.Is(err, fault.ErrLeaseNotFound) {
		return nil
	}
	return err
}
