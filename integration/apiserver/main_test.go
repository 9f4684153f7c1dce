package apiserver

import (
	"errors"
	"flag"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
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
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/klog/v2"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

const patience = time.Minute

// warnings has what is logged through klog at that level or above.
var warnings lines

type lines struct{ sync.Map }

func (l *lines) Write(line []byte) (int, error) {
	l.Store(string(line), true)
	return len(line), nil
}

func TestMain(m *testing.M) {
	flags := flag.NewFlagSet("klog", flag.PanicOnError)
	klog.InitFlags(flags)
	_ = flags.Parse([]string{"-logtostderr=false", "-stderrthreshold=FATAL"}) // it panics
	klog.SetOutput(io.Discard)
	klog.SetOutputBySeverity("WARNING", &warnings)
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

func etcdOptions(c *etcdtest.Cluster, overrides ...string) *options.EtcdOptions {
	etcd := options.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", codecs.LegacyCodec(examplev1.SchemeGroupVersion)))
	etcd.StorageConfig.Transport.ServerList, etcd.EtcdServersOverrides = c.Config().Endpoints, overrides
	return etcd
}

func openStore(t *testing.T, c *etcdtest.Cluster) *store.Store {
	t.Helper()
	s, err := store.Open(t.Context(), c.Config())
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func opened(t *testing.T, o Options) *Storage {
	t.Helper()
	s, err := o.Open(t.Context())
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s
}

func applied(t *testing.T, o Options) *server.Config {
	t.Helper()
	cfg := server.NewConfig(codecs)
	stop, err := o.ApplyTo(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(stop)
	return cfg
}

// podsAs returns a storage of pods that is called resource, and has that key prefix.
func podsAs(t *testing.T, getter generic.RESTOptionsGetter, resource string) storage.Interface {
	t.Helper()
	opts, err := getter.GetRESTOptions(schema.GroupResource{Resource: resource}, newPod())
	require.NoError(t, err)
	key := func(o runtime.Object) (string, error) { return storage.NoNamespaceKeyFunc("/"+resource+"/", o) }
	s, destroy, err := opts.Decorator(opts.StorageConfig, "/"+resource, key, newPod, newPodList, storage.DefaultClusterScopedAttr, nil, nil)
	require.NoError(t, err)
	t.Cleanup(destroy)
	return s
}

// create returns the new pod's resource version.
func create(t *testing.T, s storage.Interface, resource, name string) (string, error) {
	var out example.Pod
	err := s.Create(t.Context(), "/"+resource+"/"+name, &example.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}}, &out, 0)
	return out.ResourceVersion, err
}
