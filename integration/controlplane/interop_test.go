//go:build kubeapiserver

package controlplane

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func TestInteropWithKubeAPIServer(t *testing.T) {
	for _, cache := range []string{"--watch-cache=true", "--watch-cache=false"} {
		t.Run(cache, func(t *testing.T) {
			etcd, ctx := etcdtest.New(t), t.Context()
			client := startKubeAPIServer(t, *stockServer, etcd.Config().Endpoints, cache).CoreV1()
			s, err := store.Open(ctx, etcd.Config())
			require.NoError(t, err)
			defer func() { _ = s.Close() }()
			nameIn := func(value []byte) string {
				object, err := runtime.Decode(scheme.Codecs.UniversalDeserializer(), value)
				require.NoError(t, err)
				return object.(*corev1.ConfigMap).Name
			}

			const prefix = "/registry/configmaps/interop/"
			_, err = client.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "interop"}}, metav1.CreateOptions{})
			require.NoError(t, err)
			maps, changes := client.ConfigMaps("interop"), s.Watch(ctx, prefix, store.WatchOptions{})
			want := strings.Fields("a a-b a.b b c d e f g h i")
			for _, name := range want {
				_, err := maps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
				require.NoError(t, err)
			}
			var watched []string
			for c, err := range changes {
				require.NoError(t, err)
				for _, event := range c.Events {
					watched = append(watched, nameIn(event.Kv.Value))
				}
				if len(watched) == len(want) {
					break
				}
			}
			assert.Equal(t, want, watched)

			// The two take turns, each with the other's token. Either may begin.
			for first := range 2 {
				var listed []string
				for turn, token := first, ""; turn == first || token != ""; turn++ {
					if turn%2 == 0 {
						page, err := maps.List(ctx, metav1.ListOptions{Limit: 2, Continue: token})
						require.NoError(t, err)
						for _, item := range page.Items {
							listed = append(listed, item.Name)
						}
						token = page.Continue
						continue
					}
					page, err := s.List(ctx, prefix, store.ListOptions{Limit: 2, Continue: token})
					require.NoError(t, err)
					for _, kv := range page.Kvs {
						listed = append(listed, nameIn(kv.Value))
					}
					token = page.Continue
				}
				assert.Equal(t, want, listed)
			}
		})
	}
}
