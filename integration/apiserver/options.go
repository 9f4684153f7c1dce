package apiserver

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/klog/v2"

	"github.com/modrev-kv/modrev/store"
)

// Options put an API server on modrev.
type Options struct {
	// Etcd holds the server's --etcd-*, watch cache and encryption flags.
	Etcd *options.EtcdOptions
	// StorageFactory is what you would pass to Etcd.ApplyWithStorageFactoryTo.
	// It may be nil. Its settings for a cluster outrank the flags, and it must
	// itself place resources as --etcd-servers-overrides says.
	StorageFactory serverstorage.StorageFactory
	// Store, if not nil, takes the place of --etcd-servers, and serves whatever
	// names one of its endpoints. It stays yours to close.
	Store *store.Store
	// StoreOptions are for the Stores that Open opens. Unless they say otherwise,
	// those log through klog and put their metrics on the server's /metrics.
	StoreOptions []store.Option
	// ShareRevisions sends concurrent writes to different resources in one
	// transaction. It excludes Store, and needs the etcd that
	// store.WithSharedRevisions does.
	ShareRevisions bool
}

// ApplyTo takes the place of Etcd.ApplyTo, for a server that has one
// RESTOptionsGetter. It is Open and then [Storage.ApplyTo], and replaces any
// getter that c has. A server that serves custom resources has a second getter,
// which this would leave on the stock client: use Open.
//
// ctx bounds only the opening. Call stop once the server has shut down.
func (o Options) ApplyTo(ctx context.Context, c *server.Config) (stop func(), err error) {
	s, err := o.Open(ctx)
	if err != nil {
		return nil, err
	}
	if c != nil {
		c.RESTOptionsGetter = nil
	}
	if err := s.ApplyTo(c); err != nil {
		s.Close()
		return nil, err
	}
	return s.Close, nil
}

// Open opens a Store for --etcd-servers and for each other cluster that
// --etcd-servers-overrides or the StorageFactory names, and starts their
// compactors. A setting that it cannot honour is refused by name.
//
// ctx bounds only the opening.
func (o Options) Open(ctx context.Context) (*Storage, error) {
	overrides, err := o.check()
	if err != nil {
		return nil, annotate(err)
	}
	etcd := *o.Etcd // later changes to the flags must not count for only some
	o.Etcd = &etcd
	s := &Storage{options: o, overrides: overrides}
	if err := s.open(ctx); err != nil {
		s.Close()
		return nil, annotate(err)
	}
	return s, nil
}

func annotate(err error) error { return fmt.Errorf("modrev storage: %w", err) }

// check returns the parsed --etcd-servers-overrides.
func (o Options) check() ([]options.EtcdServerOverride, error) {
	if o.Etcd == nil {
		return nil, errors.New("Options.Etcd must not be nil")
	}
	etcd := *o.Etcd
	t := &etcd.StorageConfig.Transport
	switch {
	case (t.CertFile == "") != (t.KeyFile == ""):
		return nil, errors.New("--etcd-certfile and --etcd-keyfile must be given together")
	case o.Store == nil:
	case len(t.ServerList) > 0:
		return nil, errors.New("--etcd-servers cannot be honoured together with Options.Store")
	case o.ShareRevisions:
		return nil, errors.New("Options.ShareRevisions cannot be honoured together with Options.Store")
	default:
		t.ServerList = []string{"Options.Store"} // for Validate, which wants some
	}
	if err := errors.Join(etcd.Validate()...); err != nil {
		return nil, err
	}
	if _, err := options.ParseWatchCacheSizes(etcd.WatchCacheSizes); err != nil {
		return nil, fmt.Errorf("--watch-cache-sizes: %w", err)
	}
	overrides, err := options.ParseEtcdServersOverrides(etcd.EtcdServersOverrides)
	named := map[schema.GroupResource]bool{}
	for _, override := range overrides {
		if named[override.GroupResource] {
			return nil, fmt.Errorf("--etcd-servers-overrides names %s twice", override.GroupResource)
		}
		named[override.GroupResource] = true
	}
	return overrides, err
}

func (s *Storage) open(ctx context.Context) error {
	o, flags := s.options, s.options.Etcd.StorageConfig
	var configs []storagebackend.Config // the first is the factory's default
	if o.StorageFactory != nil {
		configs = o.StorageFactory.Configs()
	}
	configOf := func(servers []string) storagebackend.Config {
		if i := slices.IndexFunc(configs, func(c storagebackend.Config) bool { return sameServers(c.Transport.ServerList, servers) }); i >= 0 {
			return configs[i]
		}
		cfg := flags
		cfg.Transport.ServerList = servers
		return cfg
	}

	if o.Store != nil {
		cfg := append(configs, flags)[0]
		if err := s.clusters.borrow(o.Store, cfg.CompactionInterval); err != nil {
			return fmt.Errorf("Options.Store: %w", err)
		}
		if s.clusters.find(cfg.Transport.ServerList) == nil {
			return fmt.Errorf("Options.StorageFactory has the servers %q, none of which is an endpoint of Options.Store", cfg.Transport.ServerList)
		}
	} else if err := s.clusters.open(ctx, configOf(flags.Transport.ServerList), o); err != nil {
		return fmt.Errorf("--etcd-servers: %w", err)
	}
	for _, override := range s.overrides {
		if err := s.clusters.open(ctx, configOf(override.Servers), o); err != nil {
			return fmt.Errorf("--etcd-servers-overrides for %s: %w", override.GroupResource, err)
		}
	}
	for _, cfg := range configs {
		if err := s.clusters.open(ctx, cfg, o); err != nil {
			return fmt.Errorf("the storage factory's servers: %w", err)
		}
	}

	t := flags.Transport
	if o.Store != nil && (len(o.StoreOptions) > 0 || t.CertFile != "" || t.TrustedCAFile != "" || t.EgressLookup != nil) {
		klog.Warning("modrev storage: Options.StoreOptions, the --etcd-* TLS files and the egress selector do not apply to Options.Store")
	}
	return nil
}
