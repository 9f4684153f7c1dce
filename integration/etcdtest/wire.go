package etcdtest

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// queuedWrites bounds what is on its way in one direction of a connection:
	// at most 64 MiB, in writes of bufferSize.
	queuedWrites = 1024
	// smallestPiece is about what one TCP segment carries.
	smallestPiece = 1400
	// pieceTime is how long a connection has the bandwidth before the next does.
	pieceTime = 2 * time.Millisecond
	// timerSlack is how late a timer may fire without costing bandwidth.
	timerSlack = 10 * time.Millisecond
)

// direction is one way along a Link. All of the Link's connections share its
// bandwidth. The zero value neither delays nor limits.
type direction struct {
	delay         atomic.Int64 // a time.Duration
	bitsPerSecond atomic.Int64

	mu        sync.Mutex
	busyUntil time.Time
}

// reserve books the link for the first piece of size bytes. It returns the
// size of that piece, and the time at which it has crossed.
func (d *direction) reserve(size int) (int, time.Time) {
	bytesPerSecond := float64(d.bitsPerSecond.Load()) / 8
	if bytesPerSecond <= 0 {
		return size, time.Time{}
	}
	size = min(size, max(smallestPiece, int(bytesPerSecond*pieceTime.Seconds())))
	d.mu.Lock()
	defer d.mu.Unlock()
	if earliest := time.Now().Add(-timerSlack); d.busyUntil.Before(earliest) {
		d.busyUntil = earliest
	}
	d.busyUntil = d.busyUntil.Add(time.Duration(float64(size) / bytesPerSecond * float64(time.Second)))
	return size, d.busyUntil
}

// wire is a connection whose writes take the Link's time, and wait at the
// pipe's gates.
type wire struct {
	net.Conn
	pipe      *pipe
	direction *direction

	mu       sync.Mutex // TLS may write an alert while it reads
	finished bool
	queue    chan packet   // nil until a write is first delayed
	drained  chan struct{} // closed once queue is closed and empty
}

type packet struct {
	data []byte
	due  time.Time
}

func (w *wire) Write(b []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.finished {
		return 0, net.ErrClosed
	}
	delay := time.Duration(w.direction.delay.Load())
	if w.queue == nil {
		if delay <= 0 && w.direction.bitsPerSecond.Load() <= 0 {
			return w.pass(b)
		}
		w.queue, w.drained = make(chan packet, queuedWrites), make(chan struct{})
		go w.deliver()
	}
	w.queue <- packet{bytes.Clone(b), time.Now().Add(delay)}
	return len(b), w.pipe.ctx.Err()
}

func (w *wire) deliver() {
	defer close(w.drained)
	for p := range w.queue {
		w.sleepUntil(p.due)
		for len(p.data) > 0 && w.pipe.ctx.Err() == nil {
			size, crossed := w.direction.reserve(len(p.data))
			w.sleepUntil(crossed)
			_, _ = w.pass(p.data[:size]) // a failure shows as a failed read on the same connection
			p.data = p.data[size:]
		}
	}
}

func (w *wire) sleepUntil(t time.Time) {
	if d := time.Until(t); d > 0 {
		select {
		case <-time.After(d):
		case <-w.pipe.ctx.Done():
		}
	}
}

func (w *wire) pass(b []byte) (int, error) {
	for _, g := range w.pipe.gates {
		g.await(w.pipe)
	}
	if err := w.pipe.ctx.Err(); err != nil {
		return 0, err
	}
	return w.Conn.Write(b)
}

// drain waits until all that was written has arrived, or the pipe is closed.
// Later writes fail.
func (w *wire) drain() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.finished = true
	if w.queue != nil {
		close(w.queue)
		<-w.drained
	}
}
