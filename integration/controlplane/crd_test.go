package controlplane

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	crdoptions "k8s.io/apiextensions-apiserver/pkg/cmd/server/options"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/modrev-kv/modrev/integration/apiserver"
	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// runCRDServer is the recipe of docs/apiserver.md. It calls ready with the way in.
func runCRDServer(ctx context.Context, o *crdoptions.CustomResourceDefinitionsServerOptions, shareRevisions bool, ready func(*rest.Config)) error {
	config, err := o.Config()
	if err != nil {
		return err
	}
	storage, err := apiserver.Options{
		Etcd:           o.RecommendedOptions.Etcd,
		StoreOptions:   []store.Option{store.WithReceipts("/modrev/receipts/")},
		ShareRevisions: shareRevisions,
	}.Open(ctx)
	if err != nil {
		return err
	}
	defer storage.Close()
	if err := storage.ApplyTo(&config.GenericConfig.Config); err != nil {
		return err
	}
	config.ExtraConfig.CRDRESTOptionsGetter = storage.Wrap(config.ExtraConfig.CRDRESTOptionsGetter)

	s, err := config.Complete().New(server.NewEmptyDelegate())
	if err != nil {
		return err
	}
	ready(rest.CopyConfig(config.GenericConfig.LoopbackClientConfig))
	return s.GenericAPIServer.PrepareRun().RunWithContext(ctx)
}

func startCRDServer(t *testing.T, etcd *etcdtest.Cluster, shareRevisions bool) *rest.Config {
	t.Helper()
	o := crdoptions.NewCustomResourceDefinitionsServerOptions(io.Discard, io.Discard)
	r := o.RecommendedOptions
	r.Etcd.StorageConfig.Transport.ServerList = etcd.Config().Endpoints
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	r.SecureServing.Listener, r.SecureServing.ServerCert.CertDirectory = listener, ""
	o.ServerRunOptions.AdvertiseAddress = net.IPv4(127, 0, 0, 1)

	// It stands alone, but wants a kubeconfig for a core API. That names the server itself.
	r.Authentication, r.Authorization, r.Admission, r.Features.EnablePriorityAndFairness = nil, nil, nil, false
	r.CoreAPI.CoreAPIKubeconfigPath = t.TempDir() + "/kubeconfig"
	require.NoError(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"self": {Server: "https://" + listener.Addr().String(), InsecureSkipTLSVerify: true}},
		Contexts:       map[string]*clientcmdapi.Context{"self": {Cluster: "self"}},
		CurrentContext: "self",
	}, r.CoreAPI.CoreAPIKubeconfigPath))
	require.NoError(t, o.Complete())

	ctx, cancel := context.WithCancel(context.Background())
	access := make(chan *rest.Config, 1)
	var running sync.WaitGroup
	running.Go(func() {
		defer close(access)
		assert.NoError(t, runCRDServer(ctx, o, shareRevisions, func(c *rest.Config) { access <- c }))
	})
	t.Cleanup(func() { cancel(); running.Wait() })
	config := <-access
	require.NotNil(t, config)
	config.QPS, config.ContentType = -1, runtime.ContentTypeJSON
	client := clientset.NewForConfigOrDie(config).RESTClient()
	require.Eventually(t, func() bool { return client.Get().AbsPath("/healthz").Do(ctx).Error() == nil }, patience, 20*time.Millisecond)
	return config
}

// customResource is a client of one, which is cluster-scoped and has no schema.
type customResource struct {
	dynamic.ResourceInterface
	kind, prefix string
}

func defineResources(t *testing.T, config *rest.Config, count int) (defined []customResource) {
	t.Helper()
	for n := range count {
		names := apiextensionsv1.CustomResourceDefinitionNames{Plural: fmt.Sprintf("things%d", n), Kind: fmt.Sprintf("Thing%d", n)}
		anything := &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)}
		_, err := clientset.NewForConfigOrDie(config).ApiextensionsV1().CustomResourceDefinitions().Create(t.Context(), &apiextensionsv1.CustomResourceDefinition{
			ObjectMeta: metav1.ObjectMeta{Name: names.Plural + ".example.com"},
			Spec: apiextensionsv1.CustomResourceDefinitionSpec{
				Group: "example.com", Names: names, Scope: apiextensionsv1.ClusterScoped,
				Versions: []apiextensionsv1.CustomResourceDefinitionVersion{
					{Name: "v1", Served: true, Storage: true, Schema: &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: anything}},
				},
			},
		}, metav1.CreateOptions{})
		require.NoError(t, err)
		client := dynamic.NewForConfigOrDie(config).Resource(schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: names.Plural})
		defined = append(defined, customResource{client, names.Kind, "/registry/apiextensions.kubernetes.io/example.com/" + names.Plural + "/"})
	}
	var serving sync.WaitGroup
	for _, r := range defined {
		serving.Go(func() {
			assert.Eventually(t, func() bool {
				_, err := r.List(t.Context(), metav1.ListOptions{})
				return err == nil
			}, patience, 50*time.Millisecond)
		})
	}
	serving.Wait()
	return defined
}

func (r customResource) create(ctx context.Context, name string) (*unstructured.Unstructured, error) {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(schema.GroupVersionKind{Group: "example.com", Version: "v1", Kind: r.kind})
	object.SetName(name)
	return r.Create(ctx, object, metav1.CreateOptions{})
}

// stockCalls counts the calls that Kubernetes' own etcd clients have made in this process.
func stockCalls(t *testing.T) (calls float64) {
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(t, err)
	for _, family := range families {
		if family.GetName() == "grpc_client_started_total" {
			for _, series := range family.Metric {
				calls += series.GetCounter().GetValue()
			}
		}
	}
	return calls
}

func TestFortyCustomResourcesOnThirtyTwoStreams(t *testing.T) {
	before := stockCalls(t)
	config := startCRDServer(t, etcdtest.New(t, etcdtest.WithFlags("--max-concurrent-streams=32")), false)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var using errgroup.Group
	for _, r := range defineResources(t, config, 40) {
		using.Go(func() error {
			events, err := r.Watch(ctx, metav1.ListOptions{})
			if err != nil {
				return err
			}
			defer events.Stop()
			if _, err := r.create(ctx, "a"); err != nil {
				return err
			}
			assert.Equal(t, watch.Added, (<-events.ResultChan()).Type)
			list, err := r.List(ctx, metav1.ListOptions{})
			if err != nil {
				return err
			}
			assert.Len(t, list.Items, 1)
			return r.Delete(ctx, "a", metav1.DeleteOptions{})
		})
	}
	require.NoError(t, using.Wait())
	client := clientset.NewForConfigOrDie(config).RESTClient()
	for _, path := range []string{"/readyz/etcd", "/readyz/etcd-readiness", "/metrics"} {
		require.NoError(t, client.Get().AbsPath(path).Do(ctx).Error())
	}
	assert.Equal(t, before, stockCalls(t))
}
