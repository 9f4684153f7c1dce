package apiserver

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc/filters"
	"google.golang.org/grpc"
	"k8s.io/apiserver/pkg/server/egressselector"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/component-base/tracing"

	"github.com/modrev-kv/modrev/store"
)

// As kube-apiserver has them.
const dialTimeout, keepAliveTime, keepAliveTimeout = 20 * time.Second, 30 * time.Second, 10 * time.Second

// clusters has a Backend for each set of servers. The first is the default.
type clusters []cluster

type cluster struct {
	*Backend
	config storagebackend.Config // that it was opened with
	// borrowed is set for Options.Store, which is the caller's to close.
	borrowed bool
}

func sameServers(a, b []string) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

func (c cluster) serves(servers []string) bool {
	if !c.borrowed {
		return sameServers(c.config.Transport.ServerList, servers)
	}
	// It takes the place of an empty --etcd-servers, and may know only some members.
	return len(servers) == 0 || slices.ContainsFunc(servers, func(server string) bool {
		return slices.ContainsFunc(c.config.Transport.ServerList, func(own string) bool { return address(own) == address(server) })
	})
}

func address(server string) string {
	return strings.TrimPrefix(strings.TrimPrefix(server, "http://"), "https://")
}

func (cs clusters) find(servers []string) *cluster {
	for i, c := range cs {
		if c.serves(servers) {
			return &cs[i]
		}
	}
	return nil
}

// borrow adds the cluster that s is open on.
func (cs *clusters) borrow(s *store.Store, compactionInterval time.Duration) error {
	client, err := s.Kubernetes()
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	cfg := storagebackend.Config{Transport: storagebackend.TransportConfig{ServerList: client.Endpoints()}, CompactionInterval: compactionInterval}
	return cs.add(cluster{Backend: &Backend{store: s}, config: cfg, borrowed: true})
}

// open adds the cluster of cfg's servers, unless it is there.
func (cs *clusters) open(ctx context.Context, cfg storagebackend.Config, o Options) error {
	if cs.find(cfg.Transport.ServerList) != nil {
		return nil
	}
	client, err := clientConfig(cfg.Transport)
	if err != nil {
		return err
	}
	opts, err := serverTelemetry(len(*cs))
	if err != nil {
		return err
	}
	b := &Backend{}
	if o.ShareRevisions {
		b.groups = newPrefixGroups()
		opts = append(opts, store.WithSharedRevisionsAcross(b.groups.of))
	}
	b.store, err = store.Open(ctx, client, append(opts, o.StoreOptions...)...)
	if err != nil {
		return err
	}
	return cs.add(cluster{Backend: b, config: cfg})
}

func (cs *clusters) add(c cluster) error {
	*cs = append(*cs, c)
	return c.startCompactor(c.config.CompactionInterval)
}

func (cs clusters) close() {
	for _, c := range cs {
		c.Close()
		if !c.borrowed {
			_ = c.store.Close() // it has no error to report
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
