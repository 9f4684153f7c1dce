package apiserver

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func stockGetter(etcd *options.EtcdOptions) generic.RESTOptionsGetter {
	return etcd.CreateRESTOptionsGetter(&options.SimpleStorageFactory{StorageConfig: etcd.StorageConfig}, nil)
}

func TestWrapKeepsTheGettersOwnWatchCacheSettings(t *testing.T) {
	c := etcdtest.New(t)
	flags, own := etcdOptions(c), etcdOptions(c)
	flags.WatchCacheSizes, own.WatchCacheSizes = []string{"pods#0"}, []string{"events#0"}
	s := opened(t, Options{Etcd: flags})
	for _, getter := range []generic.RESTOptionsGetter{s.Wrap(stockGetter(own)), s.Wrap(s.Wrap(stockGetter(own)))} {
		for name, want := range map[string]bool{"pods": true, "events": false} {
			_, cached := podsAs(t, getter, name).(*cacher.CacheDelegator)
			assert.Equal(t, want, cached, name)
		}
	}
}

// StorageWithCacher is a user's own, under the name of Kubernetes'.
func StorageWithCacher() generic.StorageDecorator {
	return func(*storagebackend.ConfigForResource, string, func(runtime.Object) (string, error), func() runtime.Object, func() runtime.Object,
		storage.AttrFunc, storage.IndexerFuncs, *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		return nil, nil, errors.ErrUnsupported
	}
}

func TestAConfigsGetterMustAgreeWithTheOptions(t *testing.T) {
	etcd := etcdOptions(etcdtest.New(t))
	c, other := server.NewConfig(codecs), &options.SimpleStorageFactory{StorageConfig: etcd.StorageConfig}
	c.RESTOptionsGetter, other.StorageConfig.Prefix = stockGetter(etcd), "/other"
	require.NoError(t, opened(t, Options{Etcd: etcd, StorageFactory: other}).ApplyTo(c))
	_, err := c.RESTOptionsGetter.GetRESTOptions(schema.GroupResource{Resource: "pods"}, newPod())
	require.ErrorContains(t, err, `"/other"`)

	etcd.EncryptionProviderConfigFilepath = "encryption.json"
	require.ErrorContains(t, opened(t, Options{Etcd: etcd}).ApplyTo(c), "--encryption-provider-config")
}

func TestAHealthCheckLetsASuccessStand(t *testing.T) {
	s := openStore(t, etcdtest.New(t))
	b, err := NewBackend(s, 0)
	require.NoError(t, err)
	assert.Nil(t, b.compactor)
	check, request := b.healthCheck("/health", time.Hour), httptest.NewRequest(http.MethodGet, "/readyz", nil)
	require.NoError(t, check(request))
	require.NoError(t, s.Close())
	require.NoError(t, check(request))
}

func TestWrapRefusesWhatItCannotKeep(t *testing.T) {
	etcd, pods := etcdOptions(etcdtest.New(t)), schema.GroupResource{Resource: "pods"}
	s := opened(t, Options{Etcd: etcd})
	elsewhere := etcd.StorageConfig.ForResource(pods)
	elsewhere.Transport.ServerList = []string{"127.0.0.1:1"}
	encrypted := etcd.StorageConfig.ForResource(pods)
	encrypted.Transport.TrustedCAFile = "ca.pem"
	for cause, getter := range map[string]generic.RESTOptionsGetter{
		"nil":               nil,
		"StorageConfig":     generic.RESTOptions{},
		"Decorator":         generic.RESTOptions{StorageConfig: etcd.StorageConfig.ForResource(pods)},
		"ca.pem":            generic.RESTOptions{StorageConfig: encrypted, Decorator: generic.UndecoratedStorage},
		"StorageWithCacher": generic.RESTOptions{StorageConfig: etcd.StorageConfig.ForResource(pods), Decorator: StorageWithCacher()},
		"127.0.0.1:1":       generic.RESTOptions{StorageConfig: elsewhere, Decorator: generic.UndecoratedStorage},
	} {
		_, err := s.Wrap(getter).GetRESTOptions(pods, newPod())
		require.ErrorContains(t, err, cause)
	}
}

func TestHealthChecksAreTheSameAfterTheStockApplyTo(t *testing.T) {
	etcd := etcdOptions(etcdtest.New(t), "/events#"+etcdtest.New(t).Config().Endpoints[0])
	dir := t.TempDir()
	etcd.EncryptionProviderConfigFilepath = filepath.Join(dir, "encryption.json")
	require.NoError(t, os.WriteFile(etcd.EncryptionProviderConfigFilepath, fmt.Appendf(nil, `{
		"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [{"resources": ["secrets"],
		"providers": [{"kms": {"apiVersion": "v2", "name": "k", "timeout": "10ms", "endpoint": "unix://%s/kms"}}]}]}`, dir), 0o600))
	names := func(c *server.Config) (all [3][]string) {
		for i, checks := range [][]healthz.HealthChecker{c.HealthzChecks, c.LivezChecks, c.ReadyzChecks} {
			for _, check := range checks {
				all[i] = append(all[i], check.Name())
			}
		}
		return all
	}
	afterStock, fresh := server.NewConfig(codecs), server.NewConfig(codecs)
	require.NoError(t, etcd.ApplyTo(afterStock))
	want := names(afterStock)
	require.Contains(t, want[2], "kms-providers")

	s := opened(t, Options{Etcd: etcd})
	for _, c := range []*server.Config{afterStock, fresh} {
		require.NoError(t, s.ApplyTo(c))
		for i, got := range names(c) {
			assert.ElementsMatch(t, want[i], got)
		}
	}
	s.Close()
	for _, check := range afterStock.ReadyzChecks {
		if strings.HasPrefix(check.Name(), "etcd") {
			require.ErrorIs(t, check.Check(httptest.NewRequest(http.MethodGet, "/readyz", nil)), store.ErrClosed)
		}
	}
}

func TestUnknownOutcomeIsATimeoutWithoutRetryAfter(t *testing.T) {
	c := etcdtest.New(t)
	etcd := etcdOptions(c)
	etcd.EnableWatchCache, etcd.StorageConfig.CompactionInterval = false, 0
	pods := podsAs(t, applied(t, Options{Etcd: etcd}).RESTOptionsGetter, "pods")
	c.Members()[0].Link().DropReply()
	_, err := create(t, pods, "pods", "a")
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)

	status := responsewriters.ErrorToAPIStatus(err)
	assert.Equal(t, metav1.StatusReasonTimeout, status.Reason)
	assert.Contains(t, status.Message, "may have been applied")
	assert.Zero(t, status.Details.RetryAfterSeconds)
}

func TestStoresWarningsReachKlogAsWarnings(t *testing.T) {
	c := etcdtest.New(t)
	opened(t, Options{Etcd: etcdOptions(c)})
	c.Members()[0].Stop()
	require.Eventually(t, func() bool {
		for line := range warnings.Range {
			if strings.Contains(line.(string), "storage_cluster_id=etcd-0 endpoint="+c.Config().Endpoints[0]) {
				return true
			}
		}
		return false
	}, patience, time.Millisecond)
}

func TestScrapeTellsClustersApartAndAsksNoFrozenFollower(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[0]))
	s := opened(t, Options{Etcd: etcdOptions(c, "/events#"+etcdtest.New(t).Config().Endpoints[0])})
	_, err := s.clusters[0].store.Status(t.Context())
	require.NoError(t, err)
	c.Members()[1].Freeze()
	for range 6 {
		ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond) // less than it takes to give up on a member
		size, err := sizeMonitor{s.clusters[0].store}.Monitor(ctx)
		require.NoError(t, errors.Join(err, ctx.Err()))
		assert.Positive(t, size.Size)
		cancel()
	}
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(t, err)
	for _, id := range []string{"etcd-0", "etcd-1"} {
		assert.Regexp(t, `modrev_write_conflicts_total[^\]]*`+id, fmt.Sprint(families))
	}
}

func TestRevisionsAreSharedOnlyAcrossPrefixes(t *testing.T) {
	etcd := etcdOptions(etcdtest.New(t))
	etcd.EnableWatchCache = false
	getter := applied(t, Options{Etcd: etcd, ShareRevisions: true}).RESTOptionsGetter
	storages := map[string]storage.Interface{}
	for _, resource := range []string{"a/inner", "a/other", "a", "ab", "b", "c"} {
		storages[resource] = podsAs(t, getter, resource)
	}
	var mu sync.Mutex
	groupsAt := map[string][]string{} // by revision
	var writing sync.WaitGroup
	const callers, writes = 32, 10
	for caller := range callers {
		for resource, s := range storages {
			writing.Go(func() {
				for n := range writes {
					revision, err := create(t, s, resource, fmt.Sprint(caller, "-", n))
					assert.NoError(t, err)
					group, _, _ := strings.Cut(resource, "/")
					mu.Lock()
					assert.NotContains(t, groupsAt[revision], group)
					groupsAt[revision] = append(groupsAt[revision], group)
					mu.Unlock()
				}
			})
		}
	}
	writing.Wait()
	assert.Less(t, len(groupsAt), callers*writes*len(storages), "some writes share")
}

func TestAPrefixThatMergesGroupsWaitsForWrites(t *testing.T) {
	g := newPrefixGroups()
	g.add("/r/a/x/")
	unpin := g.pin()
	g.add("/r/b") // merges nothing, so does not wait
	var adding sync.WaitGroup
	adding.Go(func() { g.add("/r/a") })
	require.Eventually(t, func() bool {
		free := g.writes.TryRLock()
		if free {
			g.writes.RUnlock()
		}
		return !free
	}, patience, time.Millisecond)
	assert.Equal(t, "/r/a/x", g.of("/r/a/x/1"))
	unpin()
	adding.Wait()
	for key, want := range map[string]string{"/r/a/x/1": "/r/a", "/r/a": "/r/a", "/r/b/1": "/r/b", "/r/ab/1": ""} {
		assert.Equal(t, want, g.of(key), key)
	}
}
