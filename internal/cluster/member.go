package cluster

import (
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/modrev-kv/modrev/internal/cluster/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// maxConns bounds the connections to one member. Beyond it, calls wait for a
	// stream on one of them.
	maxConns = 256
	// assumedStreams go on one connection while the server's limit is unknown.
	assumedStreams = 15
	// redialStreamsAfter is how long streams use main after a failed dial.
	redialStreamsAfter = 5 * time.Second
)

// member is one address of an endpoint, and the connections to it.
type member struct {
	endpoint
	cluster    *Cluster
	address    netip.Addr // valid if the endpoint's name has several
	configured bool       // false if AutoSyncInterval found it
	state      *core.Member

	version                              atomic.Pointer[string] // nil until it has told
	proxied                              atomic.Bool            // the last member list was not etcd's own
	streamLimit                          atomic.Int64           // the server's, for one connection; 0 if unknown
	openCalls, openWatches, openRenewals atomic.Int64

	mu         sync.Mutex
	main       *conn
	conns      []*conn      // main among them
	dialFailed time.Time    // for a stream
	closed     *fault.Error // why it takes no more calls, or nil
}

// conn is one connection and the calls in flight on it.
type conn struct {
	*grpc.ClientConn
	member *member
	meter  meter
	state  *core.Conn // nil until the next review; guarded by Cluster.mu

	// The member's lock guards the rest.
	use      core.Use
	retired  bool
	calls    map[*call]struct{}
	activity core.Activity
}

// load counts the calls that compete with t. Streams of renewals count apart,
// so that a second one goes to another member than the first.
func (m *member) load(t traffic) *atomic.Int64 {
	switch {
	case t.renewal:
		return &m.openRenewals
	case t.kind == core.Stream:
		return &m.openWatches
	default:
		return &m.openCalls
	}
}

// addConn makes a connection, which is dialled when first used. The caller holds mu.
func (m *member) addConn(use core.Use) (*conn, error) {
	c := &conn{member: m, use: use, calls: map[*call]struct{}{}}
	var err error
	c.ClientConn, err = dial(c)
	if err != nil {
		return nil, err
	}
	m.conns = append(m.conns, c)
	return c, nil
}

// track puts call on one of m's connections.
func (m *member) track(call *call) *fault.Error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed != nil {
		return m.closed.Unsent()
	}
	conn := m.connFor(call.traffic)
	call.conn = conn
	conn.calls[call] = struct{}{}
	conn.activity.Uploading += call.traffic.upload
	conn.activity.Used = conn.activity.Used || call.Kind != core.Stream
	m.load(call.traffic).Add(1)
	return nil
}

// untrack ends a call. answered says that it took a quorum and succeeded.
func (m *member) untrack(call *call, answered bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	conn := call.conn
	delete(conn.calls, call)
	conn.activity.Uploading -= call.traffic.upload
	conn.activity.Answered = conn.activity.Answered || answered
	m.load(call.traffic).Add(-1)
}

// connFor chooses a connection, or makes one. A stream waits for its connection
// to be dialled. A unary call does not, and uses main meanwhile.
func (m *member) connFor(t traffic) *conn {
	room := math.MaxInt
	if limit := int(m.streamLimit.Load()); limit > 0 {
		room = max(limit-1, 1) // one stream is kept for the probe
	} else if !t.unary() {
		room = assumedStreams
	}
	if !t.unary() && time.Since(m.dialFailed) < redialStreamsAfter && len(m.main.calls) < room/2 {
		return m.main // the member takes no more connections
	}
	use := t.use
	if use == core.Main {
		if len(m.main.calls) < room {
			return m.main
		}
		use = core.Overflow
	}
	conn := m.connWithRoom(use, room)
	if t.unary() && conn.GetState() != connectivity.Ready {
		conn.Connect()
		return m.main
	}
	return conn
}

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

func (m *member) noteFailedDial() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.dialFailed = time.Now()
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
	_ = c.Close() // fails only if already closed
}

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
	c.activity = core.Activity{Uploading: a.Uploading, Used: a.Open > 0 && c.use != core.Streams}
	return a
}
