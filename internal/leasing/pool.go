package leasing

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

const (
	// etcd deletes all of a lease's keys in one revision, which stalls it if
	// they are many.
	maxKeysPerLease = 1000
	// maxOpenLeases bounds the leases that the Pool keeps for further keys.
	maxOpenLeases = 1024
	// maxReplacements bounds how often one call to Use tries another lease.
	maxReplacements = 5
)

// Granting a lease for each key would double the writes, and make etcd track all those leases. So the Pool
// grants a lease that lasts a little longer than was asked for, and attaches further keys to it for as long
// as it still covers their TTL.
//
// The API server keeps only one such lease at a time. That is simpler, but a program that alternates
// between two TTLs would then need a new lease for every key. Pooled leases are never renewed, since that
// would extend all their keys.

// Pool shares etcd leases among keys of similar expiry. It is safe for
// concurrent use. It never revokes a lease, so keys outlive it.
type Pool struct {
	leases  *Leases
	metrics *telemetry.Metrics

	mu   sync.Mutex
	open []*pooled // oldest first
}

// pooled is an etcd lease that is granted, or is being.
type pooled struct {
	scope conn.Scope // etcd lets a user put on a lease only if it may write all the other keys there
	ttl   time.Duration
	asked time.Time // it expires no sooner than ttl from here
	keys  int       // guarded by Pool.mu

	granted chan struct{} // closed once id or err is set
	id      clientv3.LeaseID
	err     error
}

// NewPool returns an empty Pool.
func NewPool(leases *Leases, metrics *telemetry.Metrics) *Pool {
	return &Pool{leases: leases, metrics: metrics}
}

// Use calls put with an etcd lease, for one key, that lasts at least ttl from
// now. Beyond etcd's rounding to seconds, it may last 5% longer; that slack is
// never under a second or over a minute. If put reports that the lease is gone
// and nothing was written, Use calls it again with another.
func (p *Pool) Use(ctx context.Context, ttl time.Duration, put func(clientv3.LeaseID) error) error {
	if err := cmp.Or(CheckTTL(ttl), ctx.Err()); err != nil {
		return err
	}
	var suspectBefore time.Time // once a lease has turned out to be revoked, the leases from before this time may be too
	for replaced := 0; ; replaced++ {
		l, isNew := p.reserve(conn.ScopeOf(ctx), ttl, time.Now(), suspectBefore)
		if isNew {
			go p.grant(conn.InScopeOf(ctx, context.Background()), l) // others may be waiting for it
		}
		select {
		case <-l.granted:
		case <-ctx.Done():
			return ctx.Err()
		}
		if l.err != nil {
			if _, bounded := ctx.Deadline(); bounded && errors.Is(l.err, fault.ErrUnavailable) && replaced < maxReplacements {
				continue
			}
			return l.err
		}
		err := put(l.id)
		if !errors.Is(err, fault.ErrLeaseNotFound) {
			if err != nil && !errors.Is(err, fault.ErrOutcomeUnknown) {
				p.mu.Lock()
				l.keys-- // its place is free again
				p.mu.Unlock()
			}
			return err
		}
		p.drop(l)
		suspectBefore = time.Now()
		if errors.Is(err, fault.ErrOutcomeUnknown) || replaced == maxReplacements {
			return err
		}
	}
}

// longestLease is the most that may be granted for a key with this ttl. The bound is on the granted
// length and not on the time left, because an election restarts every lease in full.
func longestLease(ttl time.Duration) time.Duration {
	extra := min(max(ttl/20, time.Second), time.Minute)
	return RoundUpTTL(ttl) + extra.Truncate(time.Second)
}

// reserve counts one key against the newest lease that lasts long enough but not too long, has
// room, and was not asked for before notBefore. If there is none it adds one, which the caller must
// then grant.
func (p *Pool) reserve(scope conn.Scope, ttl time.Duration, now, notBefore time.Time) (l *pooled, isNew bool) {
	longest := longestLease(ttl)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range slices.Backward(p.open) {
		if l.scope == scope && l.keys < maxKeysPerLease && l.ttl <= longest && l.ttl-elapsed(l.asked, now) >= ttl && !l.asked.Before(notBefore) {
			l.keys++
			return l, false
		}
	}
	p.open = slices.DeleteFunc(p.open, func(l *pooled) bool {
		return l.keys == maxKeysPerLease || now.Sub(l.asked) > time.Minute+time.Second
	})
	if len(p.open) == maxOpenLeases {
		// Prefer to forget a lease with a single key, so that a caller who uses ever new TTLs
		// cannot push out the leases that are being shared.
		i := max(0, slices.IndexFunc(p.open, func(l *pooled) bool { return l.keys <= 1 }))
		p.open = slices.Delete(p.open, i, i+1)
	}
	l = &pooled{scope: scope, ttl: longest, asked: now, keys: 1, granted: make(chan struct{})}
	p.open = append(p.open, l)
	return l, true
}

func (p *Pool) grant(ctx context.Context, l *pooled) {
	defer close(l.granted)
	grant, err := p.leases.Grant(ctx, l.ttl)
	l.id, l.err = grant.ID, err
	if err != nil {
		p.drop(l)
		return
	}
	p.metrics.Count(ctx, telemetry.LeaseGrant)
}

func (p *Pool) drop(l *pooled) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open = slices.DeleteFunc(p.open, func(open *pooled) bool { return open == l })
}
