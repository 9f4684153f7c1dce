package conn

import (
	"context"
	"log/slog"
	"time"

	"github.com/modrev-kv/modrev/internal/conn/core"
)

const (
	maxQueuedLogs = 256
	// logDrainTimeout bounds how long Close waits for the user's handler.
	logDrainTimeout = 250 * time.Millisecond
)

// logger calls the user's handler on a goroutine of its own, so that a handler
// which blocks delays no call and no failover.
type logger struct {
	lines   chan core.Log
	drained chan struct{}
}

func startLogger(log *slog.Logger) *logger {
	l := &logger{lines: make(chan core.Log, maxQueuedLogs), drained: make(chan struct{})}
	go func() {
		defer close(l.drained)
		for line := range l.lines {
			log.LogAttrs(context.Background(), line.Level, line.Message, line.Attrs...)
		}
	}()
	return l
}

// write drops the line if the queue is full.
func (l *logger) write(line core.Log) {
	select {
	case l.lines <- line:
	default:
	}
}

func (l *logger) close() {
	close(l.lines)
	select {
	case <-l.drained:
	case <-time.After(logDrainTimeout):
	}
}
