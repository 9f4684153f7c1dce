package apiserver

import (
	"errors"
	"fmt"
	"reflect"
	goruntime "runtime"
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
)

// getter keeps all that next decides, and replaces the one part that dials: the
// Decorator.
type getter struct {
	next generic.RESTOptionsGetter
	*Storage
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

	// Only the Decorator tells whether a resource is to have a watch cache. It is a
	// closure, whose code differs wherever its maker was inlined, but not its name.
	switch name := goruntime.FuncForPC(reflect.ValueOf(opts.Decorator).Pointer()).Name(); {
	case strings.Contains(name, ".StorageWithCacher."), strings.HasSuffix(name, ".storageWithCacher-fm"):
		opts.Decorator = backend.storageWithCacher
	case strings.HasSuffix(name, "/generic.UndecoratedStorage"), strings.HasSuffix(name, ".undecoratedStorage-fm"):
		opts.Decorator = backend.undecoratedStorage
	default:
		return fmt.Errorf("its Decorator %q cannot be put on modrev; add it after Storage.Wrap", name)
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
