// Package cluster is a gRPC connection to an etcd cluster that knows its
// members. It picks one for each call, signs in, and abandons calls that are
// stuck on a sick member. It never sends a call twice.
package cluster

import (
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

	"github.com/modrev-kv/modrev/internal/fault"
)

// defaultDialTimeout bounds Await when nothing else does.
const defaultDialTimeout = 10 * time.Second

// Cluster implements grpc.ClientConnInterface. Its errors are *fault.Error.
type Cluster struct {
	cfg     clientv3.Config
	log     *slog.Logger
	session session
	route   atomic.Pointer[route]
	turn    atomic.Uint64 // for round robin

	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu       sync.Mutex // guards what follows, and every member's health
	members  []*member
	election election
	probed   chan struct{} // closed and replaced after each probe
}

// New starts to connect, and does not wait.
func New(cfg clientv3.Config, log *slog.Logger) (*Cluster, error) {
	if err := checkConfig(cfg); err != nil {
		return nil, err
	}
	cfg.DialOptions, cfg.TLS = slices.Clone(cfg.DialOptions), cfg.TLS.Clone()
	c := &Cluster{cfg: cfg, log: log, probed: make(chan struct{})}
	c.session.init(cfg)
	c.ctx, c.stop = context.WithCancel(context.Background())

	var err error
	c.mu.Lock()
	for _, text := range cfg.Endpoints {
		err = errors.Join(err, c.add(text, true))
	}
	c.reroute(time.Now())
	if err == nil {
		for _, m := range c.members {
			c.workers.Go(func() { c.probeLoop(m) })
		}
	}
	c.mu.Unlock()
	if err != nil {
		c.Close()
		return nil, err
	}
	c.workers.Go(c.reviewLoop)
	if cfg.AutoSyncInterval > 0 {
		c.workers.Go(c.syncLoop)
	}
	return c, nil
}

func checkConfig(cfg clientv3.Config) error {
	switch {
	case len(cfg.Endpoints) == 0:
		return fault.Invalid("%w", clientv3.ErrNoAvailableEndpoints)
	case cfg.Token != "" && (cfg.Username != "" || cfg.Password != ""):
		return fault.Invalid("%w", clientv3.ErrMutuallyExclusiveCfg)
	case cfg.MaxCallSendMsgSize < 0 || cfg.MaxCallRecvMsgSize < 0:
		return fault.Invalid("a message size limit is negative")
	}
	return nil
}

// add appends a member unless its endpoint is known. The caller holds mu.
func (c *Cluster) add(text string, configured bool) error {
	e, err := parseEndpoint(text, c.cfg.TLS != nil)
	if err != nil || slices.ContainsFunc(c.members, func(m *member) bool { return m.target == e.target }) {
		return err
	}
	conn, err := dial(e, c.cfg)
	if err != nil {
		return err
	}
	c.members = append(c.members, newMember(c.ctx, e, conn, configured))
	return nil
}

// Await returns once a member has proved to have a quorum and has accepted
// the password, if there is one.
func (c *Cluster) Await(ctx context.Context) error {
	timeout := c.cfg.DialTimeout
	if _, bounded := ctx.Deadline(); !bounded && timeout <= 0 {
		timeout = defaultDialTimeout
	}
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	for {
		c.mu.Lock()
		probed, problems := c.probed, c.problems()
		ready := slices.ContainsFunc(c.members, func(m *member) bool { return m.health.proven && m.rank != down })
		hopeless := !slices.ContainsFunc(c.members, func(m *member) bool { return !isTLSFailure(m.health.failure) })
		c.mu.Unlock()
		if hopeless {
			return fault.Unavailable(problems)
		}
		if ready {
			_, err := c.Authorize(ctx)
			if err == nil || !fault.Classify(ctx, err).Transient {
				return err
			}
			problems = err.Error()
		}
		select {
		case <-probed:
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), fault.Unavailable(problems))
		}
	}
}

func isTLSFailure(err error) bool {
	return err != nil && strings.Contains(err.Error(), "tls: ")
}

// problems says what is wrong with each member. The caller holds mu.
func (c *Cluster) problems() string {
	lines := make([]string, len(c.members))
	for i, m := range c.members {
		lines[i] = m.name + ": " + m.health.problem()
	}
	return strings.Join(lines, "; ")
}

// Endpoints returns the members' endpoints.
func (c *Cluster) Endpoints() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	names := make([]string, len(c.members))
	for i, m := range c.members {
		names[i] = m.name
	}
	return names
}

// Close fails the calls in flight and waits for the Cluster's goroutines.
func (c *Cluster) Close() {
	c.mu.Lock()
	c.stop()
	c.route.Store(&route{failure: fault.Closed().Unsent()})
	c.mu.Unlock()
	c.workers.Wait()
	for _, m := range c.members {
		m.disconnect(nil, fault.Closed())
	}
}
