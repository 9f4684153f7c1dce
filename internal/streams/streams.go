// Package streams lets all the users of one connection share its long-lived
// streams, although package lease is handed only the connection.
package streams

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/etcdlease"
	"github.com/modrev-kv/modrev/internal/history"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/internal/watch"
)

// Conn is a connection with its watches and its lease renewals.
type Conn struct {
	grpc.ClientConnInterface
	Watches *watch.Hub
	renewer *etcdlease.Renewer
}

// New returns a Conn on conn, whose answers tracker is told of.
func New(conn grpc.ClientConnInterface, tracker *history.Tracker, metrics *telemetry.Metrics) *Conn {
	return &Conn{ClientConnInterface: conn, Watches: watch.NewHub(conn, tracker, metrics), renewer: etcdlease.NewRenewer(conn, nil)}
}

// Of returns conn if that is a Conn, and otherwise a new one on it.
func Of(conn grpc.ClientConnInterface, metrics *telemetry.Metrics) *Conn {
	if shared, ok := conn.(*Conn); ok {
		return shared
	}
	return New(conn, &history.Tracker{}, metrics)
}

// Renewer returns the shared one, unless ctx has gRPC metadata. That can carry
// credentials, which belong to one caller.
func (c *Conn) Renewer(ctx context.Context) *etcdlease.Renewer {
	if md, ok := metadata.FromOutgoingContext(ctx); ok {
		return etcdlease.NewRenewer(c.ClientConnInterface, md)
	}
	return c.renewer
}
