package client

import (
	"context"
	"log/slog"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// Warnings is a slog.Handler that passes a Store's warnings to the logger of a client on that Store.
// The zero value has no client yet, and drops them.
type Warnings struct {
	client atomic.Pointer[clientv3.Client]
}

// SendTo makes client's logger get the warnings, and reports whether it is the first to ask. One is
// enough, since all clients of a Store are made from the same Config.
func (w *Warnings) SendTo(client *clientv3.Client) bool { return w.client.CompareAndSwap(nil, client) }

// Enabled implements slog.Handler.
func (w *Warnings) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && w.client.Load() != nil
}

// Handle implements slog.Handler.
func (w *Warnings) Handle(_ context.Context, record slog.Record) error {
	var fields []zap.Field
	for attr := range record.Attrs {
		fields = append(fields, zap.Stringer(attr.Key, attr.Value))
	}
	w.client.Load().GetLogger().Warn(record.Message, fields...)
	return nil
}

// WithAttrs implements slog.Handler. The library does not call it.
func (w *Warnings) WithAttrs([]slog.Attr) slog.Handler { return w }

// WithGroup implements slog.Handler. The library does not call it.
func (w *Warnings) WithGroup(string) slog.Handler { return w }
