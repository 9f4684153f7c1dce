package apiserver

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
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/klog/v2"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
	"github.com/modrev-kv/modrev/store"
)

const (
	patience    = time.Minute
	valuePrefix = "test!"
	podPrefix   = "/pods/"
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

func podConfig(codec runtime.Codec) storagebackend.ConfigForResource {
	return *storagebackend.NewDefaultConfig("", codec).ForResource(schema.GroupResource{Resource: "pods"})
}

// harness is a pod storage on a Store, with the hooks that Kubernetes' suite asks for.
type harness struct {
	storage.Interface
	store    *store.Store
	backend  *Backend
	client   *kubernetes.Client
	recorder *suite.KubernetesRecorder
	codec    breakableCodec

	prefixer    *suite.PrefixTransformer
	transformer swappableTransformer
}

func newHarness(t *testing.T) *harness {
	t.Helper()
	h := &harness{prefixer: suite.NewPrefixTransformer([]byte(valuePrefix), false)}
	h.codec.Codec = apitesting.TestCodec(codecs, examplev1.SchemeGroupVersion)
	h.transformer.swap(h.prefixer)

	var err error
	h.store, err = store.Open(t.Context(), etcdtest.New(t, etcdtest.WithFlags("--watch-progress-notify-interval=1s")).Config())
	require.NoError(t, err)
	t.Cleanup(func() { _ = h.store.Close() })
	h.backend, err = NewBackend(h.store, 0)
	require.NoError(t, err)
	t.Cleanup(h.backend.Close)

	h.client, err = h.store.Kubernetes()
	require.NoError(t, err)
	h.recorder = suite.NewKubernetesRecorder(h.client.Kubernetes)
	h.client.Kubernetes, h.client.KV = h.recorder, suite.NewKVRecorder(h.client.KV, h.recorder)
	pods := resource{h.config(), newPod, newPodList, podPrefix}
	var destroy func()
	h.Interface, destroy, err = h.backend.open(h.client, pods, etcd3.NewDefaultDecoder(&h.codec, storage.APIObjectVersioner{}))
	require.NoError(t, err)
	t.Cleanup(destroy)
	return h
}

func (h *harness) config() storagebackend.ConfigForResource {
	cfg := podConfig(&h.codec)
	cfg.Transformer, cfg.LeaseManagerConfig.ReuseDurationSeconds = &h.transformer, 1
	return cfg
}

// decorated returns the same pods as a server would get them.
func (h *harness) decorated(t *testing.T, cached bool) storage.Interface {
	t.Helper()
	cfg := h.config()
	key := func(o runtime.Object) (string, error) { return storage.NamespaceKeyFunc("/pods", o) }
	s, destroy, err := h.backend.decorator(cached)(&cfg, podPrefix, key, newPod, newPodList, storage.DefaultNamespaceScopedAttr, nil, nil)
	require.NoError(t, err)
	t.Cleanup(destroy)
	require.Eventually(t, func() bool { return s.ReadinessCheck() == nil }, patience, time.Millisecond)
	return s
}

func (h *harness) UpdatePrefixTransformer(modify suite.PrefixTransformerModifier) func() {
	scratch := *h.prefixer
	return h.transformer.swap(modify(&scratch))
}

func (h *harness) UpdateTransformer(modify suite.TransformerModifier) func() {
	return h.transformer.swap(modify(h.prefixer))
}

func (h *harness) checkKey(ctx context.Context, t *testing.T, key string) {
	response, err := h.store.Get(ctx, key, store.GetOptions{})
	require.NoError(t, err)
	require.NotNil(t, response.KV)
	pod, err := runtime.Decode(&h.codec, response.KV.Value[len(valuePrefix):])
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
	turn, err := h.store.Get(ctx, "compact_rev_key", store.GetOptions{})
	require.NoError(t, err)
	_, _, compacted, err := etcd3.Compact(ctx, h.client.Client, turn.KV.GetVersion(), revision)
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
