// Package leasing has a Store's calls on etcd leases: the pool for keys with a TTL, and
// the one way in which every lease is renewed.
package leasing

import (
	"context"
	"errors"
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
	TTL    time.Duration
	Sent   time.Time
	Header *pb.ResponseHeader
}

// Renew restarts a lease once. It uses a stream of its own, because etcd ends a stream on which it
// refuses a renewal. An answer with a TTL below least counts as a failure. With least 0, any
// positive TTL is accepted unchecked, even from a proxy.
func (l *Leases) Renew(ctx context.Context, id clientv3.LeaseID, least time.Duration) (Renewal, error) {
	r := l.newRenewer(ctx)
	defer r.close()
	return l.renewOn(ctx, r, id, least, conn.Bounded, func(error) {})
}

// renewOn is Renew on the stream of r. failed is told of each attempt that does not succeed.
//
// grpc-proxy renews on a schedule of its own, and passes on the next answer that it
// gets, which etcd may have given long before we asked. So behind it, only the time that
// etcd says is left counts.
func (l *Leases) renewOn(ctx context.Context, r *renewer, id clientv3.LeaseID, least time.Duration, policy conn.Policy, failed func(error)) (Renewal, error) {
	renewal, err := r.renew(ctx, id, least, policy, failed)
	if err != nil || least == 0 || !l.proxied() {
		return renewal, err
	}
	asked := time.Now()
	left, err := l.TimeToLive(ctx, id)
	renewal.Sent = asked.Add(min(left-renewal.TTL, 0))
	return renewal, err
}

func (l *Leases) newRenewer(ctx context.Context) *renewer {
	return &renewer{client: l.client, scope: conn.InScopeOf(ctx, context.Background())}
}

// Shared is one user's handle on the keep-alive stream that all renewals of a scope share.
type Shared struct {
	leases  *Leases
	renewer *renewer
	refused sync.Map // the set of lease IDs that etcd has denied it permission to renew
}

// Share returns a handle on the stream of ctx's scope. The stream stays open until every handle on
// it is closed.
func (l *Leases) Share(ctx context.Context) *Shared {
	scope := conn.ScopeOf(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.renewers[scope]
	if r == nil {
		r = l.newRenewer(ctx)
		l.renewers[scope] = r
	}
	r.users++
	return &Shared{leases: l, renewer: r}
}

// Renew is Leases.Renew on the shared stream, and keeps trying until ctx ends. failed is
// told of each attempt that does not succeed.
func (s *Shared) Renew(ctx context.Context, id clientv3.LeaseID, least time.Duration, failed func(error)) (Renewal, error) {
	r := s.renewer
	// A refusal ends the stream for everyone, so each lease may cause only one.
	if _, refused := s.refused.Load(id); refused {
		r = s.leases.newRenewer(r.scope)
		defer r.close()
	}
	renewal, err := s.leases.renewOn(ctx, r, id, least, conn.Unbounded, failed)
	if errors.Is(err, fault.ErrPermission) {
		s.refused.Store(id, true)
	}
	return renewal, err
}

// Close gives up the share.
func (s *Shared) Close() {
	s.leases.mu.Lock()
	defer s.leases.mu.Unlock()
	if s.renewer.users--; s.renewer.users == 0 {
		delete(s.leases.renewers, conn.ScopeOf(s.renewer.scope))
		s.renewer.close()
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
