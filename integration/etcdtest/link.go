package etcdtest

import (
	"fmt"
	"net"
	"net/url"
	"sync"
	"time"
)

// Link relays connections from a port on loopback to one member.
type Link struct {
	url              url.URL
	listener         net.Listener
	network, address string // of the member
	gate             gate
	gates            func(firstBytes []byte) []*gate // the others that a connection passes
	pipes            sync.WaitGroup

	up, down  direction  // to the member, and back
	authority *authority // nil unless the link decrypts what it carries

	mu    sync.Mutex
	traps []*trap // to be sprung in order
}

// NewLink returns a link to an etcd of your own that listens, without TLS, on
// the TCP address host:port. The caller closes it.
func NewLink(address string) (*Link, error) {
	l, err := listen("http", "tcp", address, func([]byte) []*gate { return nil })
	if err != nil {
		return nil, fmt.Errorf("etcdtest: %w", err)
	}
	l.serve()
	return l, nil
}

func listen(scheme, network, address string, gates func([]byte) []*gate) (*Link, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	return &Link{url: url.URL{Scheme: scheme, Host: listener.Addr().String()}, listener: listener, network: network, address: address, gates: gates}, nil
}

func (l *Link) serve() {
	l.pipes.Go(func() {
		for {
			client, err := l.listener.Accept()
			if err != nil {
				return
			}
			l.pipes.Go(func() { l.relay(client) })
		}
	})
}

// Close ends the link for good. A Cluster closes the links of its members.
func (l *Link) Close() {
	_ = l.listener.Close()
	l.gate.cut()
	l.pipes.Wait()
}

// Endpoint returns the link's URL, for clientv3.Config.Endpoints.
func (l *Link) Endpoint() string { return l.url.String() }

// SetLatency adds roundTrip, half in each direction, to what is sent from now
// on. Zero removes it; Heal does not.
func (l *Link) SetLatency(roundTrip time.Duration) {
	l.up.delay.Store(int64(roundTrip / 2))
	l.down.delay.Store(int64(roundTrip / 2))
}

// SetBandwidth limits each direction of the link, over all of its connections.
// What is sent faster queues in the link, as in a proxy that buffers. Zero
// removes the limit; Heal does not.
func (l *Link) SetBandwidth(bitsPerSecond int64) {
	l.up.bitsPerSecond.Store(bitsPerSecond)
	l.down.bitsPerSecond.Store(bitsPerSecond)
}

// Freeze holds up the link's traffic and leaves its connections open. What was
// sent meanwhile arrives after Heal.
func (l *Link) Freeze() { l.gate.freeze() }

// Cut closes the link's connections, and new ones as they come.
func (l *Link) Cut() { l.gate.cut() }

// Heal undoes Freeze and Cut, and forgets any DropReply or HoldRequest that has
// not caught a write.
func (l *Link) Heal() {
	l.mu.Lock()
	l.traps = nil
	l.mu.Unlock()
	l.gate.open()
}

// DropReply lets the next transaction that writes reach the member, and closes
// its connection in place of the reply. The channel is closed when that has
// happened. Several calls catch successive writes.
func (l *Link) DropReply() <-chan struct{} { return l.arm(false).finished }

// HoldRequest keeps the next transaction that writes from the member, and
// closes the client's connection.
func (l *Link) HoldRequest() *HeldRequest { return &HeldRequest{l.arm(true)} }

// HeldRequest is a write that is on its way for as long as the test likes.
type HeldRequest struct{ trap *trap }

// Caught returns a channel that is closed once a write is being held.
func (h *HeldRequest) Caught() <-chan struct{} { return h.trap.caught }

// Deliver passes the write on and waits for the member's answer, which nobody
// receives. etcd drops a write whose deadline has passed. If no write has been
// caught, Deliver does not wait, and the one that is caught goes straight on.
func (h *HeldRequest) Deliver() {
	h.trap.release()
	select {
	case <-h.trap.caught:
		<-h.trap.finished
	default:
	}
}

type trap struct {
	hold                       bool
	caught, released, finished chan struct{}
	release                    func()
}

func (l *Link) arm(hold bool) *trap {
	t := &trap{hold: hold, caught: make(chan struct{}), released: make(chan struct{}), finished: make(chan struct{})}
	t.release = sync.OnceFunc(func() { close(t.released) })
	l.mu.Lock()
	defer l.mu.Unlock()
	l.traps = append(l.traps, t)
	return t
}

func (l *Link) armed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.traps) > 0
}

// spring returns the next trap, or nil.
func (l *Link) spring() (t *trap) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.traps) > 0 {
		t, l.traps = l.traps[0], l.traps[1:]
	}
	return t
}
