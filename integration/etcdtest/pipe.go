package etcdtest

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

const (
	bufferSize = 64 << 10

	http2Preface    = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
	frameHeaderSize = 9
	grpcHeaderSize  = 5

	dataFrame, headersFrame, resetFrame = 0, 1, 3
	endStreamFlag                       = 1
)

// pipe is one relayed connection. It reads HTTP/2 frame by frame, so that
// a trap catches a write and not whatever else shares the connection.
type pipe struct {
	link   *Link
	ctx    context.Context
	close  context.CancelFunc
	gates  []*gate
	client net.Conn

	trap    *trap         // set by upstream; at most one, since it ends the pipe
	trapped atomic.Uint32 // its stream, or 0
}

func (l *Link) relay(client net.Conn) {
	p := &pipe{link: l, client: client}
	p.ctx, p.close = context.WithCancel(context.Background())
	defer p.close()
	context.AfterFunc(p.ctx, func() { _ = client.Close() })
	l.gate.enter(p)
	defer l.gate.leave(p)

	fromClient := peekable(client)
	for _, g := range l.gates(fromClient.first()) {
		g.enter(p)
		defer g.leave(p)
		p.gates = append(p.gates, g)
	}
	p.gates = append(p.gates, &l.gate)
	server, err := new(net.Dialer).DialContext(p.ctx, l.network, l.address)
	if err != nil {
		return
	}
	context.AfterFunc(p.ctx, func() { _ = server.Close() })

	toClient := &wire{Conn: fromClient, pipe: p, direction: &l.down}
	toServer := &wire{Conn: server, pipe: p, direction: &l.up}
	p.carry(toClient, toServer)
	if p.trap != nil {
		close(p.trap.finished)
	}
}

// carry relays in both directions. When one side ends, what it has sent still
// arrives, and then the pipe closes.
func (p *pipe) carry(toClient, toServer *wire) {
	finish := func(w *wire) {
		w.drain()
		p.close()
	}
	var client, server net.Conn = toClient, toServer
	if p.link.authority != nil {
		var err error
		client, server, err = p.link.authority.intercept(client, server)
		if err != nil {
			finish(toClient)
			finish(toServer)
			return
		}
	}
	from := peekable(client)
	framed := bytes.HasPrefix(from.first(), []byte(http2Preface))

	var upstream sync.WaitGroup
	defer upstream.Wait()
	upstream.Go(func() {
		defer finish(toServer)
		if framed {
			p.requests(server, from.reader)
		} else {
			_, _ = io.Copy(server, from) // any error ends the pipe
		}
	})
	defer finish(toClient)
	if framed {
		p.replies(client, bufio.NewReaderSize(server, bufferSize))
	} else {
		_, _ = io.Copy(client, server)
	}
}

// peeker is a connection whose first bytes can be seen before they are read.
type peeker struct {
	net.Conn
	reader *bufio.Reader
}

func peekable(conn net.Conn) peeker { return peeker{conn, bufio.NewReaderSize(conn, bufferSize)} }

func (p peeker) Read(b []byte) (int, error) { return p.reader.Read(b) }

// first waits for the first bytes. It returns none if the connection fails.
func (p peeker) first() []byte {
	_, _ = p.reader.Peek(1)
	first, _ := p.reader.Peek(p.reader.Buffered())
	return first
}

type frame []byte

func (f frame) kind() byte       { return f[3] }
func (f frame) endsStream() bool { return f[4]&endStreamFlag != 0 }
func (f frame) stream() uint32   { return binary.BigEndian.Uint32(f[5:]) }

// readFrame reuses buffer.
func readFrame(from *bufio.Reader, buffer frame) (frame, error) {
	header, err := from.Peek(frameHeaderSize)
	if err != nil {
		return nil, err
	}
	size := frameHeaderSize + int(binary.BigEndian.Uint32(header)>>8)
	buffer = slices.Grow(buffer[:0], size)[:size]
	_, err = io.ReadFull(from, buffer)
	return buffer, err
}

// forward writes f, and flushes unless more is at hand. A write that fails
// shows as a failed read on the same connection.
func forward(to *bufio.Writer, f frame, from *bufio.Reader) {
	_, _ = to.Write(f)
	if from.Buffered() == 0 {
		_ = to.Flush()
	}
}

func (p *pipe) requests(server io.Writer, from *bufio.Reader) {
	to := bufio.NewWriterSize(server, bufferSize)
	_, _ = from.Discard(len(http2Preface))
	forward(to, frame(http2Preface), from)
	bodies := map[uint32][]byte{}
	for f, err := readFrame(from, nil); err == nil; f, err = readFrame(from, f) {
		if f.kind() == dataFrame && p.trap == nil && p.link.armed() {
			bodies[f.stream()] = append(bodies[f.stream()], f[frameHeaderSize:]...)
			if f.endsStream() && isWrite(bodies[f.stream()]) {
				p.trap = p.link.spring()
			}
			if p.trap != nil {
				p.trapped.Store(f.stream())
				if p.trap.hold {
					p.holdBack(to, f)
					return
				}
			}
		}
		if f.endsStream() {
			delete(bodies, f.stream())
		}
		forward(to, f, from)
	}
}

// holdBack keeps the last frame of a request until it is released.
func (p *pipe) holdBack(to *bufio.Writer, last frame) {
	_ = to.Flush()
	_ = p.client.Close()
	close(p.trap.caught)
	select {
	case <-p.trap.released:
		_, _ = to.Write(last)
		_ = to.Flush()
		<-p.ctx.Done() // the member's answer closes the pipe
	case <-p.ctx.Done():
	}
}

// replies returns when the server closes, or answers the trapped request.
func (p *pipe) replies(client io.Writer, from *bufio.Reader) {
	to := bufio.NewWriterSize(client, bufferSize)
	for f, err := readFrame(from, nil); err == nil; f, err = readFrame(from, f) {
		if f.stream() != 0 && f.stream() == p.trapped.Load() && (f.kind() == headersFrame || f.kind() == resetFrame) {
			break
		}
		forward(to, f, from)
	}
	_ = to.Flush()
}

func isWrite(body []byte) bool {
	var request pb.TxnRequest
	return len(body) > grpcHeaderSize && proto.Unmarshal(body[grpcHeaderSize:], &request) == nil && writes(&request)
}

func writes(t *pb.TxnRequest) bool {
	return slices.ContainsFunc(t.GetSuccess(), func(op *pb.RequestOp) bool {
		return op.GetRequestPut() != nil || op.GetRequestDeleteRange() != nil || writes(op.GetRequestTxn())
	})
}
