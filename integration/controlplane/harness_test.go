package controlplane

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/klog/v2"

	"github.com/modrev-kv/modrev/integration/apiserver"
	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
	"github.com/modrev-kv/modrev/store"
)

const (
	patience    = time.Minute
	valuePrefix = "test!"
)

func TestMain(m *testing.M) {
	benchetcd.BecomeEtcdIfChild()
	klog.SetLogger(logr.Discard())
	m.Run()
}

var codecs = func() serializer.CodecFactory {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	utilruntime.Must(errors.Join(example.AddToScheme(scheme), examplev1.AddToScheme(scheme)))
	return serializer.NewCodecFactory(scheme)
}()

func newPod() runtime.Object     { return &example.Pod{} }
func newPodList() runtime.Object { return &example.PodList{} }

// onModrev returns the getter that a server with these options has.
func onModrev(t testing.TB, o apiserver.Options) generic.RESTOptionsGetter {
	t.Helper()
	cfg := server.NewConfig(codecs)
	stop, err := o.ApplyTo(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(stop)
	return cfg.RESTOptionsGetter
}

// podsAs returns a storage of pods that is called resource, and has that key prefix.
func podsAs(t testing.TB, getter generic.RESTOptionsGetter, resource string) storage.Interface {
	t.Helper()
	opts, err := getter.GetRESTOptions(schema.GroupResource{Resource: resource}, newPod())
	require.NoError(t, err)
	key := func(o runtime.Object) (string, error) { return storage.NamespaceKeyFunc("/"+resource+"/", o) }
	s, destroy, err := opts.Decorator(opts.StorageConfig, "/"+resource+"/", key, newPod, newPodList, storage.DefaultNamespaceScopedAttr, nil, nil)
	require.NoError(t, err)
	t.Cleanup(destroy)
	require.Eventually(t, func() bool { return s.ReadinessCheck() == nil }, patience, time.Millisecond)
	return s
}

// harness is a pod storage on modrev, with the hooks that Kubernetes' suite asks for.
type harness struct {
	storage.Interface
	options apiserver.Options
	client  *clientv3.Client // etcd's own
	codec   breakableCodec

	prefixer    *suite.PrefixTransformer
	transformer swappableTransformer
}

func newHarness(t *testing.T, shareRevisions bool) *harness {
	t.Helper()
	h := &harness{prefixer: suite.NewPrefixTransformer([]byte(valuePrefix), false)}
	h.codec.Codec = apitesting.TestCodec(codecs, examplev1.SchemeGroupVersion)
	h.transformer.swap(h.prefixer)

	etcd := etcdtest.New(t, etcdtest.WithFlags("--watch-progress-notify-interval=1s"))
	h.client = etcdClient(t, etcd.Config())
	cfg := storagebackend.NewDefaultConfig("", &h.codec)
	cfg.Transport.ServerList, cfg.Transformer, cfg.LeaseManagerConfig.ReuseDurationSeconds = etcd.Config().Endpoints, &h.transformer, 1
	h.options = apiserver.Options{Etcd: options.NewEtcdOptions(cfg), ShareRevisions: shareRevisions}
	h.options.Etcd.EnableWatchCache = false
	h.Interface = podsAs(t, onModrev(t, h.options), "pods")
	return h
}

// cached returns the same pods behind a watch cache.
func (h *harness) cached(t *testing.T) storage.Interface {
	h.options.Etcd.EnableWatchCache = true
	return podsAs(t, onModrev(t, h.options), "pods")
}

// withBareTransformer returns the same pods from a storage for unsafe deletion
// that, unlike a server's, does not take each error of its transformer for corruption.
func (h *harness) withBareTransformer(t *testing.T) storage.Interface {
	s, err := store.Open(t.Context(), clientv3.Config{Endpoints: h.client.Endpoints()})
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	client, err := s.Kubernetes()
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	pods, versioner := schema.GroupResource{Resource: "pods"}, storage.APIObjectVersioner{}
	bare, err := etcd3.New(client, nil, &h.codec, newPod, newPodList, "", "/pods/", pods,
		&h.transformer, etcd3.NewDefaultLeaseManagerConfig(), etcd3.NewDefaultDecoder(&h.codec, versioner), versioner)
	require.NoError(t, err)
	t.Cleanup(bare.Close)
	return etcd3.NewStoreWithUnsafeCorruptObjectDeletion(bare, pods)
}

func etcdClient(t testing.TB, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func (h *harness) UpdatePrefixTransformer(modify suite.PrefixTransformerModifier) func() {
	scratch := *h.prefixer
	return h.transformer.swap(modify(&scratch))
}

func (h *harness) UpdateTransformer(modify suite.TransformerModifier) func() {
	return h.transformer.swap(modify(h.prefixer))
}

func (h *harness) checkKey(ctx context.Context, t *testing.T, key string) {
	response, err := h.client.Get(ctx, key)
	require.NoError(t, err)
	require.Len(t, response.Kvs, 1)
	pod, err := runtime.Decode(&h.codec, response.Kvs[0].Value[len(valuePrefix):])
	require.NoError(t, err)
	assert.Empty(t, pod.(*example.Pod).ResourceVersion, "the revision is not part of the value")
}

func (h *harness) advance(ctx context.Context, t *testing.T) int64 {
	response, err := h.client.Put(ctx, "elsewhere", "")
	require.NoError(t, err)
	return response.Header.Revision
}

// compact takes a compactor's turn, and waits until the storage has heard.
func (h *harness) compact(ctx context.Context, t *testing.T, resourceVersion string) {
	revision, err := strconv.ParseInt(resourceVersion, 10, 64)
	require.NoError(t, err)
	turns, err := h.client.Get(ctx, "compact_rev_key")
	require.NoError(t, err)
	var version int64
	for _, kv := range turns.Kvs {
		version = kv.Version
	}
	_, _, compacted, err := etcd3.Compact(ctx, h.client, version, revision)
	require.NoError(t, err)
	require.Equal(t, revision, compacted)
	require.Eventually(t, func() bool { return h.CompactRevision() == revision }, patience, time.Millisecond)
}

// checkCalls wants each object decoded once.
func (h *harness) checkCalls(t *testing.T, _, objects uint64) {
	assert.Equal(t, objects, h.prefixer.GetReadsAndReset())
}

var errBroken = errors.New("broken on purpose")

type breakableCodec struct {
	runtime.Codec
	broken atomic.Bool
}

func (c *breakableCodec) Decode(data []byte, kind *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	if c.broken.Load() {
		return nil, nil, errBroken
	}
	return c.Codec.Decode(data, kind, into)
}

type swappableTransformer struct {
	current atomic.Pointer[value.Transformer]
}

func (s *swappableTransformer) swap(next value.Transformer) (undo func()) {
	previous := s.current.Swap(&next)
	return func() { s.current.Store(previous) }
}

func (s *swappableTransformer) TransformFromStorage(ctx context.Context, data []byte, c value.Context) ([]byte, bool, error) {
	return (*s.current.Load()).TransformFromStorage(ctx, data, c)
}

func (s *swappableTransformer) TransformToStorage(ctx context.Context, data []byte, c value.Context) ([]byte, error) {
	return (*s.current.Load()).TransformToStorage(ctx, data, c)
}

// corruption returns the error with which Kubernetes marks an unreadable object.
func corruption(ctx context.Context) error {
	marking := etcd3.WithCorruptObjErrorHandlingTransformer(suite.NewPrefixTransformer([]byte(valuePrefix), false))
	_, _, err := marking.TransformFromStorage(ctx, []byte("no prefix"), value.DefaultContext(nil))
	return err
}
