package conn

import (
	"context"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// maxConns bounds the connections to one member. Beyond it, calls wait for a
	// stream on one of them.
	maxConns = 256
	// assumedStreams is how many streams go on one connection while the server's limit is unknown.
	assumedStreams = 15
	// A stream waits for leastDialWait plus dialRoundTrips round trips for a new connection to come
	// up, before it falls back to the main one.
	leastDialWait, dialRoundTrips = 250 * time.Millisecond, 6
)

// member is one address of an endpoint, and the connections to it.
type member struct {
	endpoint
	cluster *Cluster
	address netip.Addr // set only if the endpoint's name resolves to several addresses
	state   *core.Member
	version Version // the last that the member has told, on any connection; guarded by Cluster.mu

	streamLimit            atomic.Int64 // how many streams the server allows on one connection; 0 if unknown
	openCalls, openStreams atomic.Int64

	mu     sync.Mutex
	main   *conn
	conns  []*conn // includes main
	writes core.WriteTimer
	closed *fault.Error // why it takes no more calls, or nil
}

// conn is one connection and the calls in flight on it.
type conn struct {
	*grpc.ClientConn
	member     *member
	meter      meter
	state      *core.Conn // nil until the next review; guarded by Cluster.mu
	peer       atomic.Pointer[Peer]
	added      time.Time
	probed     context.Context // ends when its first probe has ended, or when it is closed
	markProbed context.CancelFunc

	// The member's lock guards the rest.
	use               core.Use
	admitted, retired bool // copies of the core's verdicts, which a call can read without Cluster.mu
	calls             map[*call]struct{}
	activity          core.Activity
}

// load returns the counter of the calls that compete with t.
func (m *member) load(t traffic) *atomic.Int64 {
	if t.kind == core.Stream {
		return &m.openStreams
	}
	return &m.openCalls
}

// addConn makes a connection, which its first probe dials. The caller holds mu.
func (m *member) addConn(use core.Use) (*conn, error) {
	c := &conn{member: m, use: use, added: time.Now(), calls: map[*call]struct{}{}}
	c.probed, c.markProbed = context.WithCancel(context.Background())
	c.peer.Store(&Peer{})
	var err error
	c.ClientConn, err = dial(c)
	if err != nil {
		return nil, err
	}
	m.conns = append(m.conns, c)
	m.cluster.reviewSoon()
	return c, nil
}

// track registers call on one of m's connections. If the connection that call should use is still coming
// up, and was added less than dialWait ago, track returns that connection instead. The caller then waits
// for it, and tries again.
func (m *member) track(call *call, dialWait time.Duration) (pending *conn, _ *fault.Error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed != nil {
		return nil, m.closed.AsNotApplied()
	}
	conn, pending := m.connFor(call.traffic, dialWait)
	switch {
	case pending != nil:
		return pending, nil
	case conn == nil || !conn.admitted:
		return nil, fault.Unavailable(m.String() + ": no connection is ready").AsNotApplied()
	}
	call.conn = conn
	conn.calls[call] = struct{}{}
	conn.activity.Uploading += call.traffic.upload
	if conn.activity.Calls++; call.Kind == core.Write {
		m.writes.Sent(call.Began)
	}
	m.load(call.traffic).Add(1)
	return nil, nil
}

// untrack ends a call. If one that needs a quorum has succeeded, that is evidence that the member is well.
func (m *member) untrack(call *call, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	conn := call.conn
	delete(conn.calls, call)
	conn.activity.Uploading -= call.traffic.upload
	if err == nil && call.Unary && call.Kind != core.Local {
		conn.activity.Answered, conn.activity.Served = true, conn.activity.Served || !call.traffic.signIn
	}
	if call.Kind == core.Write && (err == nil || fault.FromEtcd(err) && !fault.Classify(context.Background(), err).Transient) {
		m.writes.Answered(time.Since(call.Began))
	}
	m.load(call.traffic).Add(-1)
}

// connFor chooses a connection for t's use, and adds one if none has room. Until the core has
// admitted a new one, a unary call uses main. A stream stays where it starts, so it first waits for
// the pending connection, and uses main only after that. Both results are nil if main has no room
// for it either. The caller holds mu.
func (m *member) connFor(t traffic, dialWait time.Duration) (chosen, pending *conn) {
	room := math.MaxInt
	if limit := int(m.streamLimit.Load()); limit > 0 {
		room = max(limit-1, 1) // one stream is kept for the probe
	} else if !t.unary() {
		room = assumedStreams
	}
	// Streams may fill only half of main, which leaves the rest for unary calls. A stream of
	// renewals goes there at once, since its messages are too small to delay a call.
	use, mainTakesStream := t.use, len(m.main.calls) < max(room/2, 1)
	if use == core.Main && len(m.main.calls) < room || t.renewal && mainTakesStream {
		return m.main, nil
	} else if use == core.Main {
		use = core.Overflow
	}
	switch conn := m.connWithRoom(use, room); {
	case conn.admitted:
		return conn, nil
	case t.unary():
		return m.main, nil
	case conn.probed.Err() == nil && time.Since(conn.added) < dialWait:
		return nil, conn
	case mainTakesStream:
		return m.main, nil
	default:
		return nil, nil
	}
}

// connWithRoom returns a connection for use that has fewer than room calls, and adds one if there
// is none. At maxConns it returns a full one.
func (m *member) connWithRoom(use core.Use, room int) *conn {
	last := m.main
	for _, conn := range m.conns {
		if conn.use != use || conn.retired {
			continue
		}
		if len(conn.calls) < room {
			return conn
		}
		last = conn
	}
	if len(m.conns) >= maxConns && last != m.main {
		return last
	}
	if conn, err := m.addConn(use); err == nil { // the same options have dialled before
		return conn
	}
	return last
}

func (m *member) mainConn() *conn {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.main
}

// close fails the calls in flight with cause, and closes the connections.
func (m *member) close(cause *fault.Error) {
	m.mu.Lock()
	m.closed = cause
	conns := m.conns
	for _, conn := range conns {
		for call := range conn.calls {
			call.cancel(cause)
		}
	}
	m.mu.Unlock()
	for _, conn := range conns {
		conn.close()
	}
}

func (c *conn) close() {
	c.markProbed()
	_ = c.Close() // fails only if already closed
}

// noteAnswer records that a probe has proved a quorum, before the probe goes on to ask for Status.
func (c *conn) noteAnswer() {
	c.member.mu.Lock()
	defer c.member.mu.Unlock()
	c.activity.Answered = true
}

// takeActivity returns what has happened since it was last called. The caller
// holds the member's lock.
func (c *conn) takeActivity() core.Activity {
	a := c.activity
	a.Open, a.Received, a.Streaming = len(c.calls), c.meter.received.Swap(false), c.meter.streaming.Swap(false)
	a.Lost = c.meter.redialled.Load() || c.admitted && c.GetState() != connectivity.Ready
	c.activity = core.Activity{Uploading: a.Uploading}
	return a
}
