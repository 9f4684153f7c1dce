package apiserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc/filters"
	"google.golang.org/grpc"
	"k8s.io/apiserver/pkg/server/egressselector"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/component-base/tracing"

	"github.com/modrev-kv/modrev/store"
)

// As kube-apiserver has them.
const dialTimeout, keepAliveTime, keepAliveTimeout = 20 * time.Second, 30 * time.Second, 10 * time.Second

// clusters has a Backend for each set of servers. The first is the default.
type clusters struct{ all []cluster }

type cluster struct {
	*Backend
	servers  []string
	borrowed bool // its Store is the caller's to close
}

func sameServers(a, b []string) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

func (c *clusters) find(servers []string) *Backend {
	for _, known := range c.all {
		if sameServers(known.servers, servers) {
			return known.Backend
		}
	}
	return nil
}

// add serves cfg's servers from s, or from a new Store if s is nil.
func (c *clusters) add(ctx context.Context, cfg storagebackend.Config, s *store.Store, opts []store.Option) error {
	if c.find(cfg.Transport.ServerList) != nil {
		return nil
	}
	added := cluster{servers: cfg.Transport.ServerList, borrowed: s != nil}
	if s == nil {
		clientConfig, err := clientConfig(cfg.Transport)
		if err != nil {
			return err
		}
		s, err = store.Open(ctx, clientConfig, opts...)
		if err != nil {
			return err
		}
	}
	var err error
	added.Backend, err = NewBackend(s, cfg.CompactionInterval)
	if err == nil {
		c.all = append(c.all, added)
	} else if !added.borrowed {
		err = errors.Join(err, s.Close())
	}
	return err
}

func (c *clusters) close() {
	for _, known := range c.all {
		known.Close()
		if !known.borrowed {
			_ = known.store.Close() // it has no error to report
		}
	}
}

func clientConfig(t storagebackend.TransportConfig) (cfg clientv3.Config, err error) {
	cfg = clientv3.Config{Endpoints: t.ServerList, DialTimeout: dialTimeout, DialKeepAliveTime: keepAliveTime, DialKeepAliveTimeout: keepAliveTimeout}
	if t.CertFile != "" || t.KeyFile != "" || t.TrustedCAFile != "" {
		files := transport.TLSInfo{CertFile: t.CertFile, KeyFile: t.KeyFile, TrustedCAFile: t.TrustedCAFile}
		cfg.TLS, err = files.ClientConfig()
		if err != nil {
			return cfg, fmt.Errorf("--etcd-cafile, --etcd-certfile or --etcd-keyfile: %w", err)
		}
	}
	if t.TracerProvider != nil {
		probes := filters.Any(filters.MethodName("MemberList"), filters.MethodName("Status"))
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(otelgrpc.NewClientHandler(
			otelgrpc.WithTracerProvider(t.TracerProvider), otelgrpc.WithPropagators(tracing.Propagators()), otelgrpc.WithFilter(filters.Not(probes)))))
	}
	if t.EgressLookup == nil {
		return cfg, nil
	}
	dial, err := t.EgressLookup(egressselector.Etcd.AsNetworkContext())
	if dial != nil {
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return dial(ctx, "tcp", address)
		}))
	}
	return cfg, err
}

func (c *clusters) monitors() ([]metrics.Monitor, error) {
	monitors := make([]metrics.Monitor, len(c.all))
	for i, known := range c.all {
		monitors[i] = sizeMonitor{known.store}
	}
	return monitors, nil
}

// sizeMonitor feeds apiserver_storage_size_bytes.
type sizeMonitor struct{ store *store.Store }

func (m sizeMonitor) Monitor(ctx context.Context) (metrics.StorageMetrics, error) {
	status, err := m.store.Status(ctx)
	for _, member := range status.Members {
		if member.DBSize > 0 {
			return metrics.StorageMetrics{Size: member.DBSize}, nil
		}
		err = errors.Join(err, member.Err)
	}
	return metrics.StorageMetrics{}, err
}

func (sizeMonitor) Close() error { return nil }
