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

// pipe is one relayed connection. It reads plain HTTP/2 frame by frame, so that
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

	fromClient := bufio.NewReaderSize(client, bufferSize)
	if _, err := fromClient.Peek(1); err != nil {
		return
	}
	first, _ := fromClient.Peek(fromClient.Buffered())
	framed := bytes.HasPrefix(first, []byte(http2Preface))
	for _, g := range l.gates(first) {
		g.enter(p)
		defer g.leave(p)
		p.gates = append(p.gates, g)
	}
	p.gates = append(p.gates, &l.gate)
	server, err := new(net.Dialer).DialContext(p.ctx, "unix", l.socket)
	if err != nil {
		return
	}
	context.AfterFunc(p.ctx, func() { _ = server.Close() })

	var upstream sync.WaitGroup
	if framed {
		upstream.Go(func() { p.requests(gated{p, server}, fromClient) })
		p.replies(gated{p, client}, bufio.NewReaderSize(server, bufferSize))
	} else {
		upstream.Go(func() { p.copy(server, fromClient) })
		p.copy(client, server)
	}
	p.close()
	upstream.Wait()
	if p.trap != nil {
		close(p.trap.finished)
	}
}

// gated writes only while the pipe's gates are open.
type gated struct {
	pipe *pipe
	conn net.Conn
}

func (w gated) Write(b []byte) (int, error) {
	for _, g := range w.pipe.gates {
		g.await(w.pipe)
	}
	if err := w.pipe.ctx.Err(); err != nil {
		return 0, err
	}
	return w.conn.Write(b)
}

func (p *pipe) copy(to net.Conn, from io.Reader) {
	defer p.close()
	_, _ = io.Copy(gated{p, to}, from) // any error ends the pipe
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
	p.close()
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
