package lease

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/streams"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// services is what Holds and Sessions need of a connection and a Config.
type services struct {
	conn    *streams.Conn
	leases  rpc.Leases
	closed  <-chan struct{}
	log     *slog.Logger
	metrics *telemetry.Metrics
}

func newServices(conn grpc.ClientConnInterface, cfg Config) *services {
	metrics := telemetry.New(cfg.MeterProvider)
	return &services{
		conn: streams.Of(conn, metrics), leases: rpc.NewLeases(conn), closed: cfg.Closed,
		log: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)), metrics: metrics,
	}
}

// renewOnce restarts an etcd lease for a caller who is waiting. It then lasts at
// least d from the time returned.
func (s *services) renewOnce(ctx context.Context, id clientv3.LeaseID, d time.Duration) (time.Time, error) {
	left, sent, err := s.leases.RenewOnce(ctx, id)
	if err == nil && left < d {
		err = rpc.NotRenewed(left, d)
	}
	return s.confirm(ctx, id, d, sent, err)
}

// confirm takes the result of a renewal. It returns the time from which the lease
// lasts at least d, or ErrLost.
//
// grpc-proxy renews on a schedule of its own, and passes on the next answer that
// it gets, which etcd may have given long before we asked. So behind it, only the
// time that etcd says is left counts.
func (s *services) confirm(ctx context.Context, id clientv3.LeaseID, d time.Duration, sent time.Time, err error) (time.Time, error) {
	if err == nil && s.conn.Proxied() {
		asked := time.Now()
		var left time.Duration
		left, err = s.leases.TimeToLive(ctx, id)
		sent = asked.Add(min(left-d, 0))
	}
	if errors.Is(err, fault.ErrLeaseNotFound) {
		return time.Time{}, ErrLost
	}
	return sent, err
}
