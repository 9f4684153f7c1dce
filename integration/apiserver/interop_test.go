//go:build interop

package apiserver

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// startKubeAPIServer runs the kube-apiserver on PATH, on loopback.
func startKubeAPIServer(t *testing.T, etcd *etcdtest.Cluster, flags ...string) coreclient.CoreV1Interface {
	t.Helper()
	dir := t.TempDir()
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "key"), key, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "tokens"), []byte("token,admin,1,system:masters\n"), 0o600))
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	require.NoError(t, listener.Close())

	cmd := exec.CommandContext(t.Context(), "kube-apiserver", append(flags,
		"--etcd-servers="+etcd.Config().Endpoints[0], "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1",
		fmt.Sprint("--secure-port=", listener.Addr().(*net.TCPAddr).Port), "--endpoint-reconciler-type=none",
		"--cert-dir=.", "--token-auth-file=tokens", "--service-account-issuer=https://localhost",
		"--service-account-key-file=key", "--service-account-signing-key-file=key")...)
	var log strings.Builder
	cmd.Dir, cmd.Stderr = dir, &log
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		if _ = cmd.Wait(); t.Failed() {
			t.Log(log.String()[max(0, log.Len()-2000):])
		}
	})

	client := coreclient.NewForConfigOrDie(&rest.Config{
		Host: "https://" + listener.Addr().String(), BearerToken: "token", QPS: -1, TLSClientConfig: rest.TLSClientConfig{Insecure: true},
	})
	require.Eventually(t, func() bool {
		return client.RESTClient().Get().AbsPath("/readyz").Do(t.Context()).Error() == nil
	}, patience, 100*time.Millisecond)
	return client
}

func TestInteropWithKubeAPIServer(t *testing.T) {
	for _, cache := range []string{"--watch-cache=true", "--watch-cache=false"} {
		t.Run(cache, func(t *testing.T) {
			etcd, ctx := etcdtest.New(t), t.Context()
			client := startKubeAPIServer(t, etcd, cache)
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
