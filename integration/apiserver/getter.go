package apiserver

import (
	"fmt"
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

// getter keeps all that the stock getter decides, and replaces the one part
// that dials: the Decorator.
type getter struct {
	stock     generic.RESTOptionsGetter
	clusters  *clusters
	overrides map[schema.GroupResource][]string
	// factoryPlaces is set with the caller's own factory, which alone knows
	// which resources must live together.
	factoryPlaces bool
	cached        func(schema.GroupResource) bool
}

func (g *getter) GetRESTOptions(resource schema.GroupResource, example runtime.Object) (generic.RESTOptions, error) {
	opts, err := g.stock.GetRESTOptions(resource, example)
	if err != nil {
		return opts, err
	}
	servers := g.overrides[resource]
	if servers == nil {
		servers = g.overrides[schema.GroupResource{Group: resource.Group, Resource: serverstorage.AllResources}]
	}
	if servers != nil && !sameServers(servers, opts.StorageConfig.Transport.ServerList) {
		if g.factoryPlaces {
			return opts, fmt.Errorf("--etcd-servers-overrides puts %s on %q, and Options.StorageFactory does not", resource, servers)
		}
		opts.StorageConfig.Transport.ServerList = servers
	}
	backend := g.clusters.find(opts.StorageConfig.Transport.ServerList)
	if backend == nil {
		return opts, fmt.Errorf("the storage factory puts %s on %q, which is not among its Configs", resource, opts.StorageConfig.Transport.ServerList)
	}
	opts.Decorator = backend.decorator(g.cached(resource))
	return opts, nil
}

func (b *Backend) decorator(cached bool) generic.StorageDecorator {
	return func(cfg *storagebackend.ConfigForResource, prefix string, key func(runtime.Object) (string, error),
		newObject, newList func() runtime.Object, attributes storage.AttrFunc, triggers storage.IndexerFuncs, indexers *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		direct, destroy, err := b.NewStorage(*cfg, newObject, newList, prefix)
		if err != nil || !cached {
			return direct, destroy, err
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
}
