// Package etcdtest starts real etcd, embedded, for tests and demos, and injects
// faults into its connections.
//
// Members listen on unix sockets in a temporary directory. Clients and peers
// reach them through relays on loopback, which hold their ports from start to
// Close. So there is no race for a port, and an endpoint survives a restart.
// Members log nothing and do not fsync.
//
// If the environment variable ETCDTEST_BINARY names an etcd program, members
// run as processes of that program instead.
package etcdtest

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const (
	startTimeout = time.Minute
	pollInterval = 10 * time.Millisecond
	rootPassword = "etcdtest-root-password"
)

// Option configures a Cluster.
type Option struct{ apply func(*settings) }

type settings struct {
	members   int
	tls, auth bool
	flags     []string
}

// WithMembers sets the number of members, 1 by default. Several members keep
// etcd's default timing; a single one elects itself faster.
func WithMembers(n int) Option { return Option{func(s *settings) { s.members = n }} }

// WithTLS requires mutual TLS of clients, under a CA made for the Cluster.
func WithTLS() Option { return Option{func(s *settings) { s.tls = true }} }

// WithAuth turns on authentication. Config then signs in as root.
func WithAuth() Option { return Option{func(s *settings) { s.auth = true }} }

// WithQuota limits the size of the database.
func WithQuota(bytes int64) Option { return WithFlags(fmt.Sprint("--quota-backend-bytes=", bytes)) }

// WithFlags passes flags such as "--max-txn-ops=16" to every member. Embedded
// etcd heeds those that take one number, duration or string, and Start refuses
// those that take a list. With flags for TLS, DropReply and HoldRequest catch
// nothing.
func WithFlags(flags ...string) Option {
	return Option{func(s *settings) { s.flags = append(s.flags, flags...) }}
}

// Cluster is a running etcd cluster. It is safe for concurrent use.
type Cluster struct {
	settings
	dir       string
	authority *authority // nil without TLS
	all       []*Member
	closeOnce sync.Once
}

// New starts a Cluster that is closed when the test ends.
func New(t testing.TB, opts ...Option) *Cluster {
	t.Helper()
	c, err := Start(opts...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

// Start returns a Cluster once all of its members serve.
func Start(opts ...Option) (*Cluster, error) {
	c := &Cluster{settings: settings{members: 1}}
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&c.settings)
		}
	}
	if err := c.start(); err != nil {
		c.Close()
		return nil, fmt.Errorf("etcdtest: %w", err)
	}
	return c, nil
}

func (c *Cluster) start() (err error) {
	if c.members < 1 || c.members > 7 {
		return fmt.Errorf("%d members: want 1 to 7", c.members)
	}
	c.dir, err = os.MkdirTemp("", "etcd")
	if err != nil {
		return err
	}
	if c.tls {
		c.authority, err = writeCertificates(c.dir)
		if err != nil {
			return err
		}
	}
	for i := range c.members {
		m, err := newMember(c, fmt.Sprint("m", i))
		c.all = append(c.all, m)
		if err != nil {
			return err
		}
	}
	for _, m := range c.all {
		m.peers.serve()
		if err := m.launch(); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), startTimeout)
	defer cancel()
	for _, m := range c.all {
		if err := m.awaitServing(ctx); err != nil {
			return err
		}
	}
	if c.auth {
		return c.enableAuth(ctx)
	}
	return nil
}

func (c *Cluster) enableAuth(ctx context.Context) error {
	return c.all[0].admin(ctx, func(client *clientv3.Client) error {
		_, added := client.UserAdd(ctx, "root", rootPassword)
		_, granted := client.UserGrantRole(ctx, "root", "root")
		_, enabled := client.AuthEnable(ctx)
		return errors.Join(added, granted, enabled)
	})
}

// Config returns a new configuration that reaches every member.
func (c *Cluster) Config() clientv3.Config {
	cfg := clientv3.Config{Logger: zap.NewNop()}
	if c.tls {
		cfg.TLS = &tls.Config{Certificates: []tls.Certificate{c.authority.pair}, RootCAs: c.authority.pool}
	}
	for _, m := range c.all {
		cfg.Endpoints = append(cfg.Endpoints, m.Link().Endpoint())
	}
	if c.auth {
		cfg.Username, cfg.Password = "root", rootPassword
	}
	return cfg
}

// Members returns the members, in the order of Config's endpoints.
func (c *Cluster) Members() []*Member { return slices.Clone(c.all) }

// Leader waits until a majority of the members agree on a running leader.
func (c *Cluster) Leader(ctx context.Context) (*Member, error) {
	for {
		votes := map[uint64]int{}
		byID := map[uint64]*Member{}
		for _, m := range c.all {
			if status, err := m.status(ctx); err == nil {
				votes[status.Leader]++
				byID[status.Header.MemberId] = m
			}
		}
		for id, m := range byID {
			if votes[id] > len(c.all)/2 {
				return m, nil
			}
		}
		if err := pause(ctx); err != nil {
			return nil, fmt.Errorf("etcdtest: waiting for a leader: %w", err)
		}
	}
}

// MoveLeader hands the leadership to a member, and waits until it leads.
func (c *Cluster) MoveLeader(ctx context.Context, to *Member) error {
	for {
		leader, err := c.Leader(ctx)
		if err != nil || leader == to {
			return err
		}
		status, err := to.status(ctx)
		if err == nil {
			err = leader.admin(ctx, func(client *clientv3.Client) error {
				ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
				defer cancel()
				_, err := client.MoveLeader(ctx, status.Header.MemberId)
				return err
			})
		}
		if ended := pause(ctx); ended != nil {
			return fmt.Errorf("etcdtest: moving the leader: %w", errors.Join(ended, err))
		}
	}
}

// Close stops the members and removes their files. It may be called again.
func (c *Cluster) Close() {
	c.closeOnce.Do(func() {
		var stopping sync.WaitGroup
		for _, m := range c.all {
			stopping.Go(m.close)
		}
		stopping.Wait()
		_ = os.RemoveAll(c.dir) // nothing more can be done about a temporary directory
	})
}

func pause(ctx context.Context) error {
	select {
	case <-time.After(pollInterval):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
