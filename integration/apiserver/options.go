package apiserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/server/options/encryptionconfig"
	encryptionmetrics "k8s.io/apiserver/pkg/server/options/encryptionconfig/metrics"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/modrev-kv/modrev/store"
)

// Options put a generic API server on modrev.
type Options struct {
	// Etcd holds the server's --etcd-*, watch cache and encryption flags.
	Etcd *options.EtcdOptions
	// StorageFactory is what you would pass to Etcd.ApplyWithStorageFactoryTo.
	// It may be nil. Its settings for a cluster outrank the flags, and it must
	// itself place resources as --etcd-servers-overrides says.
	StorageFactory serverstorage.StorageFactory
	// Store, if not nil, takes the place of --etcd-servers. It stays yours to close.
	Store *store.Store
	// StoreOptions are for the Stores that ApplyTo opens.
	StoreOptions []store.Option
}

// ApplyTo takes the place of Etcd.ApplyTo. It opens a Store for --etcd-servers
// and for each cluster in --etcd-servers-overrides, starts their compactors, and
// gives c its RESTOptionsGetter and health checks. A setting that it cannot
// honour is refused by name.
//
// ctx bounds only the opening. Call stop once the server has shut down.
func (o Options) ApplyTo(ctx context.Context, c *server.Config) (stop func(), err error) {
	opened := &clusters{}
	if err := o.applyTo(ctx, c, opened); err != nil {
		opened.close()
		return nil, fmt.Errorf("modrev storage: %w", err)
	}
	return sync.OnceFunc(opened.close), nil
}

func (o Options) applyTo(ctx context.Context, c *server.Config, opened *clusters) error {
	if o.Etcd == nil || c == nil {
		return errors.New("Options.Etcd and the server's Config must not be nil")
	}
	etcd := *o.Etcd
	overrides, _ := options.ParseEtcdServersOverrides(etcd.EtcdServersOverrides) // newGetter reports a bad one
	g, err := o.newGetter(overrides, opened)
	if err != nil {
		return err
	}
	etcd.StorageConfig.StorageObjectCountTracker = cmp.Or(etcd.StorageConfig.StorageObjectCountTracker, c.StorageObjectCountTracker)
	factory := cmp.Or[serverstorage.StorageFactory](o.StorageFactory, &options.SimpleStorageFactory{StorageConfig: etcd.StorageConfig})
	if err := o.open(ctx, factory, overrides, opened); err != nil {
		return err
	}

	// The stock checks would dial etcd for themselves. Skipping them skips the
	// KMS checks too, so those are added here.
	kmsChecks, err := loadStaticEncryption(etcd, c)
	if err != nil {
		return err
	}
	hadTransformers := c.ResourceTransformers != nil
	etcd.SkipHealthEndpoints = true
	if err := etcd.ApplyWithStorageFactoryTo(factory, c); err != nil {
		return err
	}
	if reloading, ok := c.ResourceTransformers.(healthz.HealthChecker); ok && !hadTransformers {
		kmsChecks = append(kmsChecks, reloading)
	}
	if !o.Etcd.SkipHealthEndpoints {
		c.HealthzChecks, c.ReadyzChecks = append(c.HealthzChecks, kmsChecks...), append(c.ReadyzChecks, kmsChecks...)
		addHealthChecks(c, etcd.StorageConfig, overrides, opened)
	}
	metrics.SetStorageMonitorGetter(opened.monitors)
	g.stock, c.RESTOptionsGetter = c.RESTOptionsGetter, g
	return nil
}

// newGetter checks the flags.
func (o Options) newGetter(overrides []options.EtcdServerOverride, opened *clusters) (*getter, error) {
	etcd := *o.Etcd
	t := &etcd.StorageConfig.Transport
	if o.Store != nil {
		if len(t.ServerList) > 0 {
			return nil, errors.New("--etcd-servers cannot be honoured together with Options.Store")
		}
		t.ServerList = []string{"Options.Store"} // for Validate, which wants some
	}
	if (t.CertFile == "") != (t.KeyFile == "") {
		return nil, errors.New("--etcd-certfile and --etcd-keyfile must be given together")
	}
	if err := errors.Join(etcd.Validate()...); err != nil {
		return nil, err
	}
	sizes, err := options.ParseWatchCacheSizes(etcd.WatchCacheSizes)
	if err != nil {
		return nil, fmt.Errorf("--watch-cache-sizes: %w", err)
	}
	g := &getter{clusters: opened, overrides: map[schema.GroupResource][]string{}, factoryPlaces: o.StorageFactory != nil}
	g.cached = func(r schema.GroupResource) bool {
		size, listed := sizes[r]
		return etcd.EnableWatchCache && (!listed || size > 0)
	}
	for _, override := range overrides {
		if g.overrides[override.GroupResource] != nil {
			return nil, fmt.Errorf("--etcd-servers-overrides names %s twice", override.GroupResource)
		}
		g.overrides[override.GroupResource] = override.Servers
	}
	return g, nil
}

func (o Options) open(ctx context.Context, factory serverstorage.StorageFactory, overrides []options.EtcdServerOverride, opened *clusters) error {
	configs := factory.Configs()
	configOf := func(servers []string) storagebackend.Config {
		for _, cfg := range configs {
			if sameServers(cfg.Transport.ServerList, servers) {
				return cfg
			}
		}
		cfg := o.Etcd.StorageConfig
		cfg.Transport.ServerList = servers
		return cfg
	}
	if err := opened.add(ctx, configOf(o.Etcd.StorageConfig.Transport.ServerList), o.Store, o.StoreOptions); err != nil {
		return fmt.Errorf("--etcd-servers: %w", err)
	}
	for _, override := range overrides {
		if err := opened.add(ctx, configOf(override.Servers), nil, o.StoreOptions); err != nil {
			return fmt.Errorf("--etcd-servers-overrides for %s: %w", override.GroupResource, err)
		}
	}
	for _, cfg := range configs {
		if err := opened.add(ctx, cfg, nil, o.StoreOptions); err != nil {
			return fmt.Errorf("the storage factory's servers: %w", err)
		}
	}
	return nil
}

// loadStaticEncryption returns the health checks of the KMS plugins. A
// configuration that reloads is left to the stock code.
func loadStaticEncryption(etcd options.EtcdOptions, c *server.Config) ([]healthz.HealthChecker, error) {
	if c.ResourceTransformers != nil || etcd.EncryptionProviderConfigFilepath == "" || etcd.EncryptionProviderConfigAutomaticReload {
		return nil, nil
	}
	loaded, err := encryptionconfig.LoadEncryptionConfig(wait.ContextForChannel(c.DrainedNotify()), etcd.EncryptionProviderConfigFilepath, false, c.APIServerID)
	if err != nil {
		return nil, fmt.Errorf("--encryption-provider-config: %w", err)
	}
	encryptionmetrics.RecordEncryptionConfigLastConfigInfo(c.APIServerID, loaded.EncryptionFileContentHash)
	c.ResourceTransformers = encryptionconfig.StaticTransformers(loaded.Transformers)
	return loaded.HealthChecks, nil
}

// addHealthChecks uses the stock checks' names, which probes and alerts rely on.
func addHealthChecks(c *server.Config, cfg storagebackend.Config, overrides []options.EtcdServerOverride, opened *clusters) {
	key := path.Join("/", cfg.Prefix, "health")
	add := func(b *Backend, live, ready string) {
		c.AddHealthChecks(healthz.NamedGroupedCheck(live, "etcd", func(r *http.Request) error {
			return b.check(r.Context(), key, cmp.Or(cfg.HealthcheckTimeout, storagebackend.DefaultHealthcheckTimeout))
		}))
		c.AddReadyzChecks(healthz.NamedGroupedCheck(ready, "etcd-readiness", func(r *http.Request) error {
			return b.check(r.Context(), key, cmp.Or(cfg.ReadycheckTimeout, storagebackend.DefaultReadinessTimeout))
		}))
	}
	add(opened.find(cfg.Transport.ServerList), "etcd", "etcd-readiness")
	var numbered []*Backend
	for _, override := range overrides {
		if b := opened.find(override.Servers); !slices.Contains(numbered, b) {
			add(b, fmt.Sprint("etcd-override-", len(numbered)), fmt.Sprint("etcd-override-readiness-", len(numbered)))
			numbered = append(numbered, b)
		}
	}
}
