package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

const patience = time.Minute

func TestMain(m *testing.M) {
	klog.SetOutput(io.Discard)
	klog.SetLogger(logr.Discard())
	m.Run()
}

type running struct {
	dynamic.ResourceInterface
	http rest.Interface
	stop func()
}

func servers(c *etcdtest.Cluster) string {
	return "--etcd-servers=" + strings.Join(c.Config().Endpoints, ",")
}

func serve(t *testing.T, args ...string) running {
	t.Helper()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	ctx, cancel := context.WithCancel(context.Background())
	var ended sync.WaitGroup
	ended.Go(func() { assert.NoError(t, run(ctx, append(args, "--write-kubeconfig="+kubeconfig))) })
	r := running{stop: func() { cancel(); ended.Wait() }}
	t.Cleanup(r.stop)

	require.Eventually(t, func() bool {
		cfg, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
		if err != nil {
			return t.Failed()
		}
		cfg.QPS = -1
		r.ResourceInterface = dynamic.NewForConfigOrDie(cfg).Resource(widgets).Namespace("default")
		r.http = discovery.NewDiscoveryClientForConfigOrDie(cfg).RESTClient()
		_, err = r.List(ctx, metav1.ListOptions{})
		return err == nil && r.probe(ctx, "/readyz") == nil
	}, patience, 20*time.Millisecond)
	require.False(t, t.Failed())
	return r
}

func (r running) probe(ctx context.Context, path string) error {
	return r.http.Get().AbsPath(path).Do(ctx).Error()
}

func (r running) create(t *testing.T, name string) *unstructured.Unstructured {
	t.Helper()
	widget := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"colour": "ultramarine"}}}
	widget.SetGroupVersionKind(groupVersion.WithKind("Widget"))
	widget.SetName(name)
	created, err := r.Create(t.Context(), widget, metav1.CreateOptions{})
	require.NoError(t, err)
	return created
}

func (r running) names(ctx context.Context, t *testing.T) (names []string) {
	t.Helper()
	for opts := (metav1.ListOptions{Limit: 2}); ; {
		page, err := r.List(ctx, opts)
		require.NoError(t, err)
		require.LessOrEqual(t, len(page.Items), 2)
		for _, item := range page.Items {
			names = append(names, item.GetName())
		}
		if opts.Continue = page.GetContinue(); opts.Continue == "" {
			return names
		}
	}
}

func stored(t *testing.T, c *etcdtest.Cluster, key string) string {
	t.Helper()
	s, err := store.Open(t.Context(), c.Config())
	require.NoError(t, err)
	defer func() { _ = s.Close() }()
	response, err := s.Get(t.Context(), key, store.GetOptions{})
	require.NoError(t, err)
	return string(response.KV.GetValue())
}

func TestWidgetsOverHTTP(t *testing.T) {
	for _, cache := range []string{"--watch-cache=true", "--watch-cache=false"} {
		t.Run(cache, func(t *testing.T) {
			c, ctx := etcdtest.New(t), t.Context()
			r := serve(t, servers(c), cache)
			first := r.create(t, "a")
			events, err := r.Watch(ctx, metav1.ListOptions{ResourceVersion: first.GetResourceVersion()})
			require.NoError(t, err)

			first.SetLabels(map[string]string{"n": "1"})
			_, err = r.Update(ctx, first, metav1.UpdateOptions{})
			require.NoError(t, err)
			first.SetLabels(map[string]string{"n": "2"})
			_, err = r.Update(ctx, first, metav1.UpdateOptions{})
			assert.True(t, apierrors.IsConflict(err), err)
			require.NoError(t, r.Delete(ctx, "a", metav1.DeleteOptions{}))
			want := []string{"b", "c", "d", "e", "f"}
			for _, name := range want {
				r.create(t, name)
			}
			for _, kind := range []watch.EventType{watch.Modified, watch.Deleted, watch.Added} {
				assert.Equal(t, kind, (<-events.ResultChan()).Type)
			}
			events.Stop()
			assert.Equal(t, want, r.names(ctx, t))

			r.stop()
			c.Members()[0].Stop()
			require.NoError(t, c.Members()[0].Restart())
			assert.Equal(t, want, serve(t, servers(c), cache).names(ctx, t))
		})
	}
}

func TestServesWhileAMemberIsFrozen(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[0]))
	r := serve(t, servers(c))
	var want []string
	for _, follower := range c.Members()[1:] {
		follower.Freeze()
		for range 6 {
			// Under etcd's own client, a third of these would never end.
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			want = append(want, r.create(t, fmt.Sprintf("w%02d", len(want))).GetName())
			assert.Equal(t, want, r.names(ctx, t))
			require.NoError(t, r.probe(ctx, "/readyz/etcd"))
			cancel()
		}
		follower.Heal()
	}
}

func TestReceiptsSettleALostReply(t *testing.T) {
	c := etcdtest.New(t)
	r := serve(t, servers(c))
	r.create(t, "a") // makes the receipt's slot
	dropped := c.Members()[0].Link().DropReply()
	r.create(t, "b")
	<-dropped
}

func TestTLSEncryptionOverridesAndHealth(t *testing.T) {
	main, other := etcdtest.New(t, etcdtest.WithTLS()), etcdtest.New(t)
	ca, cert, key := main.TLSFiles()
	encryption := filepath.Join(t.TempDir(), "encryption.json")
	require.NoError(t, os.WriteFile(encryption, []byte(`{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
		"resources": [{"resources": ["widgets.example.com"],
		"providers": [{"aesgcm": {"keys": [{"name": "k", "secret": "MDEyMzQ1Njc4OWFiY2RlZg=="}]}}]}]}`), 0o600))
	r := serve(t, servers(main), "--etcd-cafile="+ca, "--etcd-certfile="+cert, "--etcd-keyfile="+key, "--etcd-prefix=/mine",
		"--etcd-servers-overrides=example.com/widgets#"+other.Config().Endpoints[0], "--encryption-provider-config="+encryption,
		"--etcd-compaction-interval=100ms", "--etcd-healthcheck-timeout=1s")

	r.create(t, "a")
	const objectKey = "/mine/example.com/widgets/default/a"
	assert.Empty(t, stored(t, main, objectKey))
	assert.True(t, strings.HasPrefix(stored(t, other, objectKey), "k8s:enc:aesgcm:v1:k:"))
	assert.NotContains(t, stored(t, other, objectKey), "ultramarine")
	assert.Equal(t, []string{"a"}, r.names(t.Context(), t))
	require.Eventually(t, func() bool { return strings.Trim(stored(t, other, "compact_rev_key"), "0") != "" }, patience, 20*time.Millisecond)
	metrics, err := r.http.Get().AbsPath("/metrics").DoRaw(t.Context())
	require.NoError(t, err)
	assert.Contains(t, string(metrics), `apiserver_storage_size_bytes{storage_cluster_id="etcd-1"}`)
	assert.Contains(t, string(metrics), `modrev_operation_duration_seconds_count{operation="put",result="ok",storage_cluster_id="etcd-0"}`)
	assert.Regexp(t, "(?m)^apiserver_encryption_config_controller_last_config_info", string(metrics))

	other.Members()[0].Stop()
	require.NoError(t, r.probe(t.Context(), "/healthz/etcd"))
	// An earlier success stands for a moment.
	require.Eventually(t, func() bool { return r.probe(t.Context(), "/healthz/etcd-override-0") != nil }, patience, 20*time.Millisecond)
}

func TestSettingsThatCannotBeHonouredAreNamed(t *testing.T) {
	c := etcdtest.New(t)
	for _, flag := range []string{
		"--storage-backend=etcd2", "--etcd-certfile=alone.pem", "--etcd-cafile=missing.pem", "--watch-cache-sizes=widgets",
		"--etcd-servers-overrides=/a#ftp://127.0.0.1:1", "--etcd-servers-overrides=/a#127.0.0.1:1,/a#127.0.0.1:2",
		"--encryption-provider-config=missing.yaml",
	} {
		name, _, _ := strings.Cut(flag, "=")
		require.ErrorContains(t, run(t.Context(), []string{servers(c), flag}), name)
	}
}
