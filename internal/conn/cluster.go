// Package conn is a Store's connection to an etcd cluster. It picks a member for each call, signs
// in, and abandons calls that are stuck on a sick member.
//
// Package core makes the decisions, and this package does the I/O around it. The two meet in a
// review (review.go), which runs every core.Tick and after any notable event. A review tells the
// core what has happened on each connection, and carries out the core's plan: it starts probes,
// cancels the calls that should move, and publishes the route that new calls follow. A failover is
// such a cancellation. The call fails with a transient error, and if its caller sends it again, the
// new route leads to another member.
//
// The other packages also come here for the answers to five questions:
//
//   - May this connection carry a call? Only once it has shown the chosen cluster's ID: see
//     core.Core.Admits. No reply with another ID reaches a caller.
//   - May these two calls share a request? Only if they have the same [Scope].
//   - May a call be sent again? A [Cluster] never does that, and [Retrying] does where it is safe.
//   - Is a revision that I saw earlier still valid? Only while its [Epoch] lasts.
//   - What can the other end do? version.go decides that, from its [Peer].
package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/wire"
)

// defaultDialTimeout bounds Await when nothing else does.
const defaultDialTimeout = 10 * time.Second

// Cluster implements grpc.ClientConnInterface. Its errors are *fault.Error.
//
// Its lock is taken before a member's. A call reads the published route and does not take that lock
// on its way to etcd.
type Cluster struct {
	cfg     clientv3.Config
	options []grpc.CallOption // the defaults of every call
	log     *logger
	session session
	history History
	route   atomic.Pointer[route]
	turn    atomic.Uint64               // counts calls, so that members of equal cost take turns
	wanted  atomic.Bool                 // a call has found no member since the last review
	waiting atomic.Pointer[metadata.MD] // the metadata of the last ClientCall that had to wait; see ownrequests.go
	term    atomic.Uint64               // the last new raft term that a reply has shown, so that each election is reported once
	wake    chan struct{}               // asks for a review

	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu        sync.Mutex // guards what follows, and all state of package core
	core      core.Core
	members   []*member
	resolving map[string]bool // the endpoints whose names are being looked up
	reviewed  chan struct{}   // closed and replaced after each review

	redirections int           // how often SetEndpoints has changed the members
	listed       []string      // the URLs in the cluster's member list, as of the last sync
	synced       chan struct{} // closed and replaced after each sync
}

// New starts to connect, and does not wait. login, if not nil, replaces the
// credentials in cfg.
func New(cfg clientv3.Config, login LoginFunc, log *slog.Logger) (*Cluster, error) {
	if err := checkConfig(cfg, login); err != nil {
		return nil, err
	}
	cfg.DialOptions, cfg.TLS = slices.Clone(cfg.DialOptions), cfg.TLS.Clone()
	c := &Cluster{cfg: cfg, log: startLogger(log), resolving: map[string]bool{}, wake: make(chan struct{}, 1)}
	c.reviewed, c.synced = make(chan struct{}), make(chan struct{})
	send, receive := MessageLimits(cfg)
	c.options = []grpc.CallOption{wire.Codec(), grpc.MaxCallSendMsgSize(send), grpc.MaxCallRecvMsgSize(receive)}
	c.session.init(cfg, login)
	c.route.Store(&route{changed: make(chan struct{})}) // a probe may end before the first review has published one
	c.ctx, c.stop = context.WithCancel(context.Background())

	var err error
	for _, text := range cfg.Endpoints {
		e, parseErr := parseEndpoint(text, cfg.TLS != nil)
		err = errors.Join(err, parseErr)
		if parseErr == nil {
			err = errors.Join(err, c.addEndpoint(e, true))
		}
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	c.update(func(time.Time) {})
	c.workers.Go(c.reviewLoop)
	if cfg.AutoSyncInterval > 0 {
		c.workers.Go(c.syncLoop)
	}
	return c, nil
}

func checkConfig(cfg clientv3.Config, login LoginFunc) error {
	switch {
	case len(cfg.Endpoints) == 0:
		return fault.Invalid("%w", clientv3.ErrNoAvailableEndpoints)
	case cfg.Token != "" && (cfg.Username != "" || cfg.Password != ""):
		return fault.Invalid("%w", clientv3.ErrMutuallyExclusiveCfg)
	case login != nil && cfg.Token+cfg.Username+cfg.Password != "":
		return fault.Invalid("WithLogin excludes the Config's Username, Password and Token")
	case cfg.MaxCallSendMsgSize < 0 || cfg.MaxCallRecvMsgSize < 0:
		return fault.Invalid("a message size limit is negative")
	}
	return nil
}

// Await returns once a member has proved to have a quorum and has accepted
// the password, if there is one.
func (c *Cluster) Await(ctx context.Context) error {
	timeout := c.cfg.DialTimeout
	if _, bounded := ctx.Deadline(); !bounded && timeout <= 0 && clientCallOf(ctx) == nil {
		timeout = defaultDialTimeout
	}
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	for {
		c.wanted.Store(true)
		c.mu.Lock()
		reviewed, problems := c.reviewed, c.core.Problems()
		hopeless := !slices.ContainsFunc(c.members, func(m *member) bool { return !isTLSFailure(m.state.Failure()) })
		c.mu.Unlock()
		if hopeless && clientCallOf(ctx) == nil { // etcd's client waits, since a certificate may be replaced
			return fault.Unavailable(problems)
		}
		if c.route.Load().failure == nil {
			_, err := c.signIn(ctx)
			switch {
			case err == nil && c.route.Load().failure == nil: // a sign-in starts a new vote
				return nil
			case err != nil && !fault.IsTransient(err):
				return err
			case err != nil:
				problems = err.Error()
			}
		}
		select {
		case <-reviewed:
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), fault.Unavailable(problems))
		}
	}
}

func isTLSFailure(err error) bool {
	return err != nil && strings.Contains(err.Error(), "tls: ")
}

// WarnAgain logs once more what is wrong with each member, for a logger that has just been added.
func (c *Cluster) WarnAgain() { c.update(func(time.Time) { c.core.WarnAgain() }) }

// History returns the History that tells when the cluster has been restored or replaced.
func (c *Cluster) History() *History { return &c.history }

// Proxied reports whether any endpoint is a grpc-proxy.
func (c *Cluster) Proxied() bool { return c.route.Load().proxied }

// TellsProgress reports whether every endpoint gives true answers to a watch's progress requests, as far as
// is known. See Peer.TellsProgress.
func (c *Cluster) TellsProgress() bool { return c.route.Load().tellsProgress }

// State says in gRPC's terms whether any member can be reached. changed is closed when that may
// have changed.
func (c *Cluster) State() (_ connectivity.State, changed <-chan struct{}) {
	r := c.route.Load()
	return r.state, r.changed
}

// roundTrip returns the probe latency of the nearest member that can take calls, or 0.
func (c *Cluster) roundTrip() time.Duration {
	if usable := c.route.Load().usable; len(usable) > 0 {
		return slices.MinFunc(usable, func(a, b choice) int { return cmp.Compare(a.latency, b.latency) }).latency
	}
	return 0
}

// ID returns the chosen cluster's ID, or 0 if no member has reported it.
func (c *Cluster) ID() uint64 { return c.route.Load().cluster }

// Endpoints returns the members' endpoints, each once.
func (c *Cluster) Endpoints() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	names := make([]string, len(c.members))
	for i, m := range c.members {
		names[i] = m.name
	}
	return slices.Compact(names)
}

// Close fails the calls in flight and waits for the Cluster's goroutines.
func (c *Cluster) Close() {
	c.mu.Lock()
	c.stop()
	c.route.Store(&route{failure: fault.Closed().AsNotApplied()})
	members := c.members
	c.mu.Unlock()
	for _, m := range members {
		m.close(fault.Closed())
	}
	c.workers.Wait()
	c.log.close()
}
