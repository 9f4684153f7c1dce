package apiserver

import (
	"errors"
	"fmt"
	"reflect"
	goruntime "runtime"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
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

	// Only the Decorator tells whether a resource is to have a watch cache.
	switch given := opts.Decorator; {
	case sameFunction(given, registry.StorageWithCacher()), sameFunction(given, backend.storageWithCacher):
		opts.Decorator = backend.storageWithCacher
	case sameFunction(given, generic.UndecoratedStorage), sameFunction(given, backend.undecoratedStorage):
		opts.Decorator = backend.undecoratedStorage
	default:
		return fmt.Errorf("its Decorator %q cannot be put on modrev; add it after Storage.Wrap", codeOf(given).Name())
	}
	return nil
}

func codeOf(d generic.StorageDecorator) *goruntime.Func {
	return goruntime.FuncForPC(reflect.ValueOf(d).Pointer())
}

// sameFunction reports whether a and b were written as one function. A closure has other
// code wherever its maker was inlined, so two closures are compared by where their source
// begins. Both positions come from this binary, so it does not matter what they are.
func sameFunction(a, b generic.StorageDecorator) bool {
	x, y := codeOf(a), codeOf(b)
	if x == nil || x.Entry() == y.Entry() {
		return x != nil
	}
	xFile, xLine := x.FileLine(x.Entry())
	yFile, yLine := y.FileLine(y.Entry())
	return xFile == yFile && xLine == yLine && xLine > 1 // the compiler's own wrappers are all on line 1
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
