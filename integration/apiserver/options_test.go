package apiserver

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func TestOwnStoreServesEverythingAndStaysOpen(t *testing.T) {
	c := etcdtest.New(t)
	s := openStore(t, c)
	etcd, withServers := etcdOptions(c), etcdOptions(c)
	etcd.StorageConfig.Transport.ServerList = nil
	for _, o := range []Options{
		{Etcd: etcd, Store: s},
		{Etcd: etcd, Store: s, StorageFactory: &options.SimpleStorageFactory{StorageConfig: etcd.StorageConfig}},
		{Etcd: etcd, Store: s, StorageFactory: &options.SimpleStorageFactory{StorageConfig: withServers.StorageConfig}},
	} {
		storage, cfg := opened(t, o), server.NewConfig(codecs)
		require.NoError(t, storage.ApplyTo(cfg))
		_, err := cfg.RESTOptionsGetter.GetRESTOptions(schema.GroupResource{Resource: "pods"}, newPod())
		require.NoError(t, err)
		assert.Len(t, storage.clusters, 1)
		storage.Close()
		_, err = s.Revision(t.Context())
		require.NoError(t, err)
	}
}

func TestWhatAnOwnStoreWouldBypassIsRefused(t *testing.T) {
	c := etcdtest.New(t)
	s := openStore(t, c)
	etcd, elsewhere := etcdOptions(c), etcdOptions(c)
	etcd.StorageConfig.Transport.ServerList, elsewhere.StorageConfig.Transport.ServerList = nil, []string{"127.0.0.1:1"}
	for setting, o := range map[string]Options{
		"--etcd-servers":           {Etcd: elsewhere, Store: s},
		"ShareRevisions":           {Etcd: etcd, Store: s, ShareRevisions: true},
		"StorageFactory":           {Etcd: etcd, Store: s, StorageFactory: &options.SimpleStorageFactory{StorageConfig: elsewhere.StorageConfig}},
		"WithSharedRevisions":      {Etcd: etcdOptions(c), ShareRevisions: true, StoreOptions: []store.Option{store.WithSharedRevisions()}},
		"Options.Etcd must not be": {},
	} {
		_, err := o.Open(t.Context())
		require.ErrorContains(t, err, setting)
	}
}

func TestNoCompactorWithoutAnInterval(t *testing.T) {
	etcd := etcdOptions(etcdtest.New(t))
	assert.NotNil(t, opened(t, Options{Etcd: etcd}).clusters[0].compactor)
	etcd.StorageConfig.CompactionInterval, etcd.EnableWatchCache = 0, false
	assert.Nil(t, opened(t, Options{Etcd: etcd}).clusters[0].compactor)
	assert.Zero(t, podsAs(t, applied(t, Options{Etcd: etcd}).RESTOptionsGetter, "pods").CompactRevision())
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
