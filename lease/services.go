package lease

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/etcdlease"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/streams"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// services is what Holds and Sessions need of a connection and a Config.
type services struct {
	conn    *streams.Conn
	leases  etcdlease.Client
	closed  <-chan struct{}
	log     *slog.Logger
	metrics *telemetry.Metrics
}

func newServices(conn grpc.ClientConnInterface, cfg Config) *services {
	metrics := telemetry.New(cfg.MeterProvider)
	return &services{
		conn: streams.Of(conn, metrics), leases: etcdlease.New(conn), closed: cfg.Closed,
		log: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)), metrics: metrics,
	}
}

// renewLease restarts an etcd lease, which then lasts at least d from sent, or
// fails with ErrLost. failed is told of each attempt that does not succeed.
func (s *services) renewLease(ctx context.Context, id clientv3.LeaseID, d time.Duration, failed func(error)) (sent time.Time, err error) {
	sent, err = s.conn.Renewer(ctx).Renew(ctx, id, d, failed)
	if errors.Is(err, fault.ErrLeaseNotFound) {
		return time.Time{}, ErrLost
	}
	return sent, err
}
