package cluster

import (
	"cmp"
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	defaultSendLimit = 2 << 20
	// Fixed windows spare the pings with which gRPC would size them, and bound
	// what an unread stream holds.
	streamWindow     = 2 << 20
	connectionWindow = 16 << 20
)

// member is one endpoint, its connection and the calls in flight on it.
type member struct {
	endpoint
	configured bool // false if AutoSyncInterval found it
	conn       atomic.Pointer[grpc.ClientConn]
	ctx        context.Context // ends the probes
	stop       context.CancelFunc
	probeNow   chan struct{}
	health     health // guarded by Cluster.mu
	rank       rank   // as last routed; guarded by Cluster.mu
	reported   bool   // logged as set aside; guarded by Cluster.mu

	mu       sync.Mutex
	calls    map[*call]struct{}
	used     bool      // a call awaited an answer since the last probe
	answered time.Time // when a unary call last succeeded
}

func newMember(ctx context.Context, e endpoint, conn *grpc.ClientConn, configured bool) *member {
	m := &member{endpoint: e, configured: configured, probeNow: make(chan struct{}, 1), calls: map[*call]struct{}{}}
	m.ctx, m.stop = context.WithCancel(ctx)
	m.conn.Store(conn)
	return m
}

func dial(e endpoint, cfg clientv3.Config) (*grpc.ClientConn, error) {
	transport := insecure.NewCredentials()
	if e.secure {
		transport = credentials.NewTLS(cfg.TLS)
	}
	opts := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connectionWindow),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
			MinConnectTimeout: redialAfter,
		}),
		grpc.WithDefaultCallOptions(
			grpc.MaxCallSendMsgSize(cmp.Or(cfg.MaxCallSendMsgSize, defaultSendLimit)),
			grpc.MaxCallRecvMsgSize(cmp.Or(cfg.MaxCallRecvMsgSize, math.MaxInt32))),
	}
	if e.socket != "" && (cfg.TLS == nil || cfg.TLS.ServerName == "") {
		opts = append(opts, grpc.WithAuthority(e.socket))
	}
	if cfg.DialKeepAliveTime > 0 {
		opts = append(opts, grpc.WithKeepaliveParams(keepalive.ClientParameters{
			Time: cfg.DialKeepAliveTime, Timeout: cfg.DialKeepAliveTimeout, PermitWithoutStream: cfg.PermitWithoutStream,
		}))
	}
	opts = append(opts, cfg.DialOptions...)
	// Last, so that no service config can make gRPC resend a write.
	conn, err := grpc.NewClient(e.target, append(opts, grpc.WithDisableRetry())...)
	if err != nil {
		return nil, fault.Invalid("endpoint %q: %w", e.name, err)
	}
	return conn, nil
}

// disconnect fails the calls in flight with cause and closes the connection.
// Later calls use next, if there is one.
func (m *member) disconnect(next *grpc.ClientConn, cause *fault.Error) {
	old := m.conn.Load()
	m.abandon(func(*call) *fault.Error { return cause })
	if next != nil {
		m.conn.Store(next)
	}
	_ = old.Close() // fails only if already closed
}

// abandon cancels each call in flight for which why returns a cause.
func (m *member) abandon(why func(*call) *fault.Error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for c := range m.calls {
		if cause := why(c); cause != nil {
			c.cancel(cause)
		}
	}
}

func (m *member) track(c *call) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calls[c] = struct{}{}
	m.used = m.used || c.kind != stream
}

func (m *member) untrack(c *call, answered bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.calls, c)
	if answered {
		m.answered = time.Now()
	}
}

func (m *member) lastAnswer() time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.answered
}

// takeUsed reports whether a call has awaited an answer since it was last called.
func (m *member) takeUsed() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	used := m.used
	m.used = false
	for c := range m.calls {
		m.used = m.used || c.kind != stream
	}
	return used
}
