package apiserver

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/server/options/encryptionconfig"
	encryptionmetrics "k8s.io/apiserver/pkg/server/options/encryptionconfig/metrics"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"
)

// Storage is the open Stores of one API server, which all its Configs and
// RESTOptionsGetters share.
type Storage struct {
	options   Options
	overrides []options.EtcdServerOverride
	clusters  clusters
}

// Close stops the compactors, and closes the Stores that Open opened. Call it
// once the server has shut down. It may be called more than once.
func (s *Storage) Close() { s.clusters.close() }

// Wrap returns a getter that decides all that next does, such as codecs,
// encryption and which resources have a watch cache, but stores through modrev.
// --etcd-servers-overrides places a resource even if next ignores it.
//
// Asking the getter about a resource fails if next puts it on servers that Open
// did not open, names other TLS files for them, or gives it a Decorator other than
// Kubernetes' two. A Decorator dials etcd, so it cannot be kept: put your own
// around what Wrap returns. A cluster has one compactor, so another compaction
// interval is logged and not followed.
func (s *Storage) Wrap(next generic.RESTOptionsGetter) generic.RESTOptionsGetter {
	return &getter{next: next, Storage: s}
}

// ApplyTo wraps c's RESTOptionsGetter, or makes one as Etcd.ApplyTo would if c
// has none. It replaces the health checks of etcd, or adds them, under their
// stock names, and leaves those of KMS plugins in place.
func (s *Storage) ApplyTo(c *server.Config) error {
	if c == nil {
		return annotate(errors.New("the server's Config must not be nil"))
	}
	if c.RESTOptionsGetter == nil {
		if err := s.applyStock(c); err != nil {
			return annotate(err)
		}
	} else if s.options.Etcd.EncryptionProviderConfigFilepath != "" && c.ResourceTransformers == nil {
		return annotate(errors.New("--encryption-provider-config cannot be honoured: the Config has a getter that was made without it"))
	}
	c.RESTOptionsGetter = &getter{next: c.RESTOptionsGetter, Storage: s, ofConfig: true}
	s.setHealthChecks(c)
	metrics.SetStorageMonitorGetter(s.clusters.monitors)
	return nil
}

// applyStock is the stock ApplyTo without its checks of etcd, which would dial
// for themselves. Skipping those skips the KMS checks too, so they are added here.
func (s *Storage) applyStock(c *server.Config) error {
	etcd := *s.options.Etcd
	kmsChecks, err := loadStaticEncryption(etcd, c)
	if err != nil {
		return err
	}
	hadTransformers := c.ResourceTransformers != nil
	etcd.SkipHealthEndpoints = true
	etcd.StorageConfig.StorageObjectCountTracker = cmp.Or(etcd.StorageConfig.StorageObjectCountTracker, c.StorageObjectCountTracker)
	factory := cmp.Or[serverstorage.StorageFactory](s.options.StorageFactory, &options.SimpleStorageFactory{StorageConfig: etcd.StorageConfig})
	if err := etcd.ApplyWithStorageFactoryTo(factory, c); err != nil {
		return err
	}
	if reloading, ok := c.ResourceTransformers.(healthz.HealthChecker); ok && !hadTransformers {
		kmsChecks = append(kmsChecks, reloading)
	}
	if !s.options.Etcd.SkipHealthEndpoints {
		c.HealthzChecks = append(c.HealthzChecks, kmsChecks...)
		c.ReadyzChecks = append(c.ReadyzChecks, kmsChecks...)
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

// setHealthChecks uses the stock checks' names, which probes and alerts rely on.
func (s *Storage) setHealthChecks(c *server.Config) {
	cfg := s.options.Etcd.StorageConfig
	key := path.Join("/", cfg.Prefix, "health")
	set := func(b *Backend, name, group string, timeout time.Duration, lists ...*[]healthz.HealthChecker) {
		check := healthz.NamedGroupedCheck(name, group, b.healthCheck(key, timeout))
		for _, list := range lists {
			*list = slices.Clone(*list) // kube-apiserver's Configs are shallow copies of each other
			if i := slices.IndexFunc(*list, func(old healthz.HealthChecker) bool { return old.Name() == name }); i >= 0 {
				(*list)[i] = check
			} else if !s.options.Etcd.SkipHealthEndpoints {
				*list = append(*list, check)
			}
		}
	}
	setBoth := func(b *Backend, live, ready string) {
		set(b, live, "etcd", cmp.Or(cfg.HealthcheckTimeout, storagebackend.DefaultHealthcheckTimeout), &c.HealthzChecks, &c.LivezChecks, &c.ReadyzChecks)
		set(b, ready, "etcd-readiness", cmp.Or(cfg.ReadycheckTimeout, storagebackend.DefaultReadinessTimeout), &c.ReadyzChecks)
	}
	setBoth(s.clusters[0].Backend, "etcd", "etcd-readiness")
	var numbered [][]string
	for _, override := range s.overrides {
		if !slices.ContainsFunc(numbered, func(servers []string) bool { return sameServers(servers, override.Servers) }) {
			n := len(numbered)
			setBoth(s.clusters.find(override.Servers).Backend, fmt.Sprint("etcd-override-", n), fmt.Sprint("etcd-override-readiness-", n))
			numbered = append(numbered, override.Servers)
		}
	}
}
