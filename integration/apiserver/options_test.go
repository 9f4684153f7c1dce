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
	s, err := store.Open(t.Context(), etcdtest.New(t).Config())
	require.NoError(t, err)
	defer func() { _ = s.Close() }()
	etcd := options.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", codecs.LegacyCodec(examplev1.SchemeGroupVersion)))
	etcd.WatchCacheSizes = []string{"events#0"}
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
