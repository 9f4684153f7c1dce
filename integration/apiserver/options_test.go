package apiserver

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func TestOwnStoreAndWatchCacheByResource(t *testing.T) {
	c := etcdtest.New(t)
	s, err := store.Open(t.Context(), c.Config())
	require.NoError(t, err)
	defer func() { _ = s.Close() }()
	etcd := etcdOptions(c)
	etcd.StorageConfig.Transport.ServerList, etcd.WatchCacheSizes = nil, []string{"events#0"}
	cfg := server.NewConfig(codecs)
	stop, err := Options{Etcd: etcd, Store: s}.ApplyTo(t.Context(), cfg)
	require.NoError(t, err)

	for name, wantCache := range map[string]bool{"pods": true, "events": false} {
		opts, err := cfg.RESTOptionsGetter.GetRESTOptions(schema.GroupResource{Resource: name}, newPod())
		require.NoError(t, err)
		key := func(o runtime.Object) (string, error) { return storage.NamespaceKeyFunc("/"+name, o) }
		decorated, destroy, err := opts.Decorator(opts.StorageConfig, "/"+name, key, newPod, newPodList, storage.DefaultNamespaceScopedAttr, nil, nil)
		require.NoError(t, err)
		_, cached := decorated.(*cacher.CacheDelegator)
		assert.Equal(t, wantCache, cached, name)
		destroy()
	}
	stop()
	_, err = s.Revision(t.Context())
	require.NoError(t, err, "the Store is still its owner's")

	etcd.StorageConfig.Transport.ServerList = []string{"127.0.0.1:1"}
	_, err = Options{Etcd: etcd, Store: s}.ApplyTo(t.Context(), cfg)
	require.ErrorContains(t, err, "--etcd-servers")
}

func etcdOptions(c *etcdtest.Cluster, overrides ...string) *options.EtcdOptions {
	etcd := options.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", codecs.LegacyCodec(examplev1.SchemeGroupVersion)))
	etcd.StorageConfig.Transport.ServerList, etcd.EtcdServersOverrides = c.Config().Endpoints, overrides
	return etcd
}

func applied(t *testing.T, o Options) *server.Config {
	t.Helper()
	cfg := server.NewConfig(codecs)
	stop, err := o.ApplyTo(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(stop)
	return cfg
}

func TestOverridesPlaceResourcesAndNumberTheirChecks(t *testing.T) {
	c := etcdtest.New(t)
	main, other := c.Config().Endpoints, etcdtest.New(t).Config().Endpoints
	cfg := applied(t, Options{Etcd: etcdOptions(c, "example.com/gadgets#"+main[0], "example.com/*#"+other[0], "/events#"+other[0])})
	for name, want := range map[string][]string{"pods": main, "events": other, "gadgets.example.com": main, "widgets.example.com": other} {
		opts, err := cfg.RESTOptionsGetter.GetRESTOptions(schema.ParseGroupResource(name), newPod())
		require.NoError(t, err)
		assert.Equal(t, want, opts.StorageConfig.Transport.ServerList, name)
	}
	var checks []string
	for _, check := range cfg.LivezChecks {
		checks = append(checks, check.Name())
	}
	assert.Equal(t, []string{"ping", "log", "etcd", "etcd-override-0", "etcd-override-1"}, checks)
}

func TestStorageFactoryOutranksTheFlags(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithTLS())
	etcd := etcdOptions(c, "/events#"+etcdtest.New(t).Config().Endpoints[0])
	factory := &options.SimpleStorageFactory{StorageConfig: etcd.StorageConfig}
	files := &factory.StorageConfig.Transport
	files.TrustedCAFile, files.CertFile, files.KeyFile = c.TLSFiles()

	cfg := applied(t, Options{Etcd: etcd, StorageFactory: factory}) // only the factory has the certificate
	_, err := cfg.RESTOptionsGetter.GetRESTOptions(schema.GroupResource{Resource: "events"}, newPod())
	require.ErrorContains(t, err, "--etcd-servers-overrides")
}
