// Package streams lets all the users of one connection share its long-lived
// streams, although package lease is handed only the connection.
package streams

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/history"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/internal/watch"
)

// Conn is a connection with its watches and its lease renewals.
type Conn struct {
	grpc.ClientConnInterface
	Watches *watch.Hub
	renewer *rpc.Renewer
}

// New returns a Conn on conn, whose answers tracker is told of.
func New(conn grpc.ClientConnInterface, tracker *history.Tracker, metrics *telemetry.Metrics) *Conn {
	return &Conn{ClientConnInterface: conn, Watches: watch.NewHub(conn, tracker, metrics), renewer: rpc.NewRenewer(conn, nil)}
}

// Of returns conn if that is a Conn, and otherwise a new one on it.
func Of(conn grpc.ClientConnInterface, metrics *telemetry.Metrics) *Conn {
	if shared, ok := conn.(*Conn); ok {
		return shared
	}
	return New(conn, &history.Tracker{}, metrics)
}

// Renewer returns the shared one, or a new one if ctx has gRPC metadata. That can
// carry credentials, which belong to one caller. Renewals always wait for a leader.
func (c *Conn) Renewer(ctx context.Context) *rpc.Renewer {
	md, _ := metadata.FromOutgoingContext(ctx)
	delete(md, rpctypes.MetadataRequireLeaderKey)
	if len(md) > 0 {
		return rpc.NewRenewer(c.ClientConnInterface, md)
	}
	return c.renewer
}

// Proxied reports whether the connection is known to go through grpc-proxy.
func (c *Conn) Proxied() bool {
	p, ok := c.ClientConnInterface.(interface{ Proxied() bool })
	return ok && p.Proxied()
}
