package apiserver

import (
	"errors"
	"fmt"
	"reflect"
	goruntime "runtime"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// getter keeps all that next decides, and replaces the one part that dials: the
// Decorator.
type getter struct {
	next generic.RESTOptionsGetter
	*Storage
	ofConfig bool // next is a Config's own, which Options.StorageFactory would have made
}

func (g *getter) GetRESTOptions(resource schema.GroupResource, example runtime.Object) (generic.RESTOptions, error) {
	if g.next == nil {
		return generic.RESTOptions{}, annotate(errors.New("the wrapped RESTOptionsGetter is nil"))
	}
	opts, err := g.next.GetRESTOptions(resource, example)
	if err != nil {
		return opts, err
	}
	if err := g.redirect(resource, &opts); err != nil {
		return generic.RESTOptions{}, annotate(fmt.Errorf("%s: %w", resource, err))
	}
	return opts, nil
}

func (g *getter) redirect(resource schema.GroupResource, opts *generic.RESTOptions) error {
	if opts.StorageConfig == nil {
		return errors.New("its RESTOptions have no StorageConfig")
	}
	cfg := *opts.StorageConfig // next may give out the same one again
	opts.StorageConfig = &cfg
	backend := g.clusters.find(cfg.Transport.ServerList)
	if servers := g.overrideOf(resource); servers != nil && g.clusters.find(servers) != backend {
		// A factory alone knows which resources must live together.
		if g.options.StorageFactory != nil {
			return fmt.Errorf("--etcd-servers-overrides puts it on %q, and Options.StorageFactory does not", servers)
		}
		cfg.Transport.ServerList, backend = servers, g.clusters.find(servers)
	}
	if backend == nil {
		return fmt.Errorf("its servers %q are named by neither the flags nor the Configs of Options.StorageFactory", cfg.Transport.ServerList)
	}
	if err := g.checkSettings(resource, cfg.Config, backend); err != nil {
		return err
	}

	// Only the Decorator tells whether a resource is to have a watch cache. It is a
	// closure, whose code differs wherever its maker was inlined, but not its source.
	decorator := goruntime.FuncForPC(reflect.ValueOf(opts.Decorator).Pointer())
	var file string
	if decorator != nil {
		file, _ = decorator.FileLine(decorator.Entry())
	}
	switch name := decorator.Name(); {
	case strings.HasSuffix(file, "/registry/generic/registry/storage_factory.go"), strings.HasSuffix(name, "apiserver.(*Backend).storageWithCacher-fm"):
		opts.Decorator = backend.storageWithCacher
	case strings.HasSuffix(name, "/generic.UndecoratedStorage"), strings.HasSuffix(name, "apiserver.(*Backend).undecoratedStorage-fm"):
		opts.Decorator = backend.undecoratedStorage
	default:
		return fmt.Errorf("its Decorator %q cannot be put on modrev; add it after Storage.Wrap", name)
	}
	return nil
}

// checkSettings finds what a getter has decided otherwise than Open was told.
func (g *getter) checkSettings(resource schema.GroupResource, cfg storagebackend.Config, c *cluster) error {
	files := func(t storagebackend.TransportConfig) [3]string {
		return [3]string{t.TrustedCAFile, t.CertFile, t.KeyFile}
	}
	if wanted := files(cfg.Transport); !c.borrowed && wanted != [3]string{} && wanted != files(c.config.Transport) {
		return fmt.Errorf("its TLS files %q are not those that its servers were opened with", wanted)
	}
	if factory := g.options.StorageFactory; g.ofConfig && factory != nil {
		if configs := factory.Configs(); len(configs) > 0 && !slices.ContainsFunc(configs, func(c storagebackend.Config) bool { return c.Prefix == cfg.Prefix }) {
			return fmt.Errorf("the Config's getter puts it under %q, and Options.StorageFactory under %q", cfg.Prefix, configs[0].Prefix)
		}
	}
	if cfg.CompactionInterval != c.config.CompactionInterval {
		klog.Warningf("modrev storage: %s asks for a compaction interval of %v, but its cluster has %v", resource, cfg.CompactionInterval, c.config.CompactionInterval)
	}
	return nil
}

// overrideOf returns the servers that --etcd-servers-overrides has for resource, if any.
func (s *Storage) overrideOf(resource schema.GroupResource) (servers []string) {
	for _, override := range s.overrides {
		switch override.GroupResource {
		case resource:
			return override.Servers
		case schema.GroupResource{Group: resource.Group, Resource: serverstorage.AllResources}:
			servers = override.Servers
		}
	}
	return servers
}

func (b *Backend) undecoratedStorage(cfg *storagebackend.ConfigForResource, prefix string, _ func(runtime.Object) (string, error),
	newObject, newList func() runtime.Object, _ storage.AttrFunc, _ storage.IndexerFuncs, _ *cache.Indexers,
) (storage.Interface, factory.DestroyFunc, error) {
	return b.NewStorage(*cfg, newObject, newList, prefix)
}

func (b *Backend) storageWithCacher(cfg *storagebackend.ConfigForResource, prefix string, key func(runtime.Object) (string, error),
	newObject, newList func() runtime.Object, attributes storage.AttrFunc, triggers storage.IndexerFuncs, indexers *cache.Indexers,
) (storage.Interface, factory.DestroyFunc, error) {
	direct, destroy, err := b.NewStorage(*cfg, newObject, newList, prefix)
	if err != nil {
		return nil, nil, err
	}
	watchCache, err := cacher.NewCacherFromConfig(cacher.Config{
		Storage: direct, Versioner: direct.Versioner(), Codec: cfg.Codec,
		GroupResource: cfg.GroupResource, ResourcePrefix: prefix, EventsHistoryWindow: cfg.EventsHistoryWindow,
		KeyFunc: key, NewFunc: newObject, NewListFunc: newList,
		GetAttrsFunc: attributes, IndexerFuncs: triggers, Indexers: indexers,
	})
	if err != nil {
		destroy()
		return nil, nil, err
	}
	both := cacher.NewCacheDelegator(watchCache, direct)
	return both, sync.OnceFunc(func() {
		both.Stop()
		watchCache.Stop()
		destroy()
	}), nil
}
