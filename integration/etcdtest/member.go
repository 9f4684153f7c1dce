package etcdtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

var tlsFlag = regexp.MustCompile(`^--?(cert|key|client-c|trusted-ca|tls|cipher|auto-tls)`)

// Member is one etcd server.
type Member struct {
	cluster *Cluster
	name    string
	link    *Link
	peers   *Link // its gate governs all peer traffic, in and out
	whole   gate  // governs all of its traffic
	power   gate  // cut while it is stopped

	mu     sync.Mutex
	links  []*Link
	server server // nil while stopped
}

func newMember(c *Cluster, name string) (m *Member, err error) {
	m = &Member{cluster: c, name: name}
	m.link, err = m.NewLink()
	if err != nil {
		return m, err
	}
	m.peers, err = m.newLink("http", m.peerSocket(), m.peerGates)
	return m, err
}

// Sockets are named as etcd wants them, host:port, in the cluster's directory.
func (m *Member) clientSocket() string { return m.name + ":1" }
func (m *Member) peerSocket() string   { return m.name + ":2" }

// peerGates finds the sender of a peer request among its headers.
func (m *Member) peerGates(request []byte) []*gate {
	gates := []*gate{&m.whole, &m.power}
	for _, sender := range m.cluster.all {
		if bytes.Contains(request, []byte(": "+sender.peers.Endpoint()+"\r\n")) {
			gates = append(gates, &sender.peers.gate, &sender.whole, &sender.power)
		}
	}
	return gates
}

// Link returns the link that Cluster.Config uses to reach the member.
func (m *Member) Link() *Link { return m.link }

// NewLink returns another way to the member, so that one client can have
// faults that others do not.
func (m *Member) NewLink() (*Link, error) {
	scheme := "http"
	if m.cluster.tls {
		scheme = "https"
	}
	l, err := m.newLink(scheme, m.clientSocket(), func([]byte) []*gate { return []*gate{&m.whole, &m.power} })
	if err != nil {
		return nil, err
	}
	// Flags can give the member other certificates or rules, which only it can apply.
	if !slices.ContainsFunc(m.cluster.flags, tlsFlag.MatchString) {
		l.authority = m.cluster.authority
	}
	l.serve()
	return l, nil
}

func (m *Member) newLink(scheme, socket string, gates func([]byte) []*gate) (*Link, error) {
	l, err := listen(scheme, "unix", filepath.Join(m.cluster.dir, socket), gates)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.links = append(m.links, l)
	return l, nil
}

// DataDir returns the member's data directory. Copy it while the member is
// stopped, and put the copy back later, to act out a restore from a backup.
func (m *Member) DataDir() string { return filepath.Join(m.cluster.dir, m.name) }

// Freeze holds up all of the member's traffic, as if its process were paused.
func (m *Member) Freeze() { m.whole.freeze() }

// Isolate cuts the member off from its peers. Clients still reach it.
func (m *Member) Isolate() { m.peers.Cut() }

// Heal undoes Freeze and Isolate.
func (m *Member) Heal() {
	m.whole.open()
	m.peers.Heal()
}

// Stop ends the member as a crash would: it says no goodbyes, and does not hand
// over its leadership. Its data stays.
func (m *Member) Stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.power.cut()
	if m.server != nil {
		m.server.kill()
		m.server = nil
	}
}

// Restart starts a stopped member. It does not wait for it to serve, which may
// take other members; Cluster.Leader does.
func (m *Member) Restart() error {
	if err := m.launch(); err != nil {
		return fmt.Errorf("etcdtest: %w", err)
	}
	return nil
}

func (m *Member) launch() (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.server != nil {
		return nil
	}
	m.power.open()
	if program := os.Getenv("ETCDTEST_BINARY"); program != "" {
		m.server, err = startProcess(program, m)
	} else {
		m.server, err = startEmbedded(m)
	}
	if err != nil {
		return fmt.Errorf("starting %s: %w", m.name, err)
	}
	return nil
}

// flags returns all of the member's configuration but its URLs.
func (m *Member) flags() []string {
	c := m.cluster
	var peers []string
	for _, peer := range c.all {
		peers = append(peers, peer.name+"="+peer.peers.Endpoint())
	}
	flags := []string{
		"--name=" + m.name, "--data-dir=" + m.DataDir(), "--initial-cluster=" + strings.Join(peers, ","),
		"--unsafe-no-fsync", "--bcrypt-cost=4", "--enable-grpc-gateway=false",
	}
	if c.members == 1 {
		flags = append(flags, "--heartbeat-interval=10", "--election-timeout=100")
	}
	if c.tls {
		flags = append(flags, "--client-cert-auth", "--trusted-ca-file="+filepath.Join(c.dir, caFile),
			"--cert-file="+filepath.Join(c.dir, certFile), "--key-file="+filepath.Join(c.dir, keyFile))
	}
	return append(flags, c.flags...)
}

func (m *Member) socketScheme() string {
	if m.cluster.tls {
		return "unixs"
	}
	return "unix"
}

// admin runs do with a client that no fault can touch.
func (m *Member) admin(ctx context.Context, do func(*clientv3.Client) error) error {
	cfg := m.cluster.Config()
	cfg.Context = ctx
	cfg.Endpoints = []string{m.socketScheme() + "://" + filepath.Join(m.cluster.dir, m.clientSocket())}
	client, err := clientv3.New(cfg)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	return do(client)
}

func (m *Member) running() server {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.server
}

func (m *Member) status(ctx context.Context) (status *pb.StatusResponse, err error) {
	if m.running() == nil {
		return nil, errors.New(m.name + " is stopped")
	}
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	err = m.admin(ctx, func(client *clientv3.Client) (err error) {
		status, err = pb.NewMaintenanceClient(client.ActiveConnection()).Status(ctx, &pb.StatusRequest{})
		return err
	})
	return status, err
}

func (m *Member) awaitServing(ctx context.Context) error {
	for {
		if err := m.running().failure(); err != nil {
			return fmt.Errorf("%s ended: %w", m.name, err)
		}
		status, err := m.status(ctx)
		if err == nil && status.Leader != 0 {
			return nil
		}
		if ended := pause(ctx); ended != nil {
			return fmt.Errorf("waiting for %s: %w", m.name, errors.Join(ended, err))
		}
	}
}

func (m *Member) close() {
	m.Stop()
	m.mu.Lock()
	links := slices.Clone(m.links)
	m.mu.Unlock()
	for _, l := range links {
		l.Close()
	}
}
