//go:build kubeapiserver

package controlplane

import (
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"

	"github.com/modrev-kv/modrev/integration/etcdtest"
)

var (
	stockServer  = flag.String("stock", "kube-apiserver", "the stock kube-apiserver")
	modrevServer = flag.String("modrev", "", "the kube-apiserver on modrev")
)

// kubeAPIServer is a process that serves on loopback.
type kubeAPIServer struct {
	*kubernetes.Clientset
	url, dir string
	stop     func()
}

func startKubeAPIServer(t testing.TB, program string, etcdServers []string, flags ...string) kubeAPIServer {
	t.Helper()
	dir := t.TempDir()
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "key"), key, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "tokens"), []byte("token,admin,1,system:masters\n"), 0o600))
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	require.NoError(t, listener.Close())

	cmd := exec.Command(program, append(flags,
		"--etcd-servers="+strings.Join(etcdServers, ","), "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1",
		fmt.Sprint("--secure-port=", listener.Addr().(*net.TCPAddr).Port), "--endpoint-reconciler-type=none",
		"--cert-dir=.", "--token-auth-file=tokens", "--service-account-issuer=https://localhost",
		"--service-account-key-file=key", "--service-account-signing-key-file=key",
		"--disable-admission-plugins=ServiceAccount")...) // no controller makes any
	var log strings.Builder
	cmd.Dir, cmd.Stderr = dir, &log
	require.NoError(t, cmd.Start())
	s := kubeAPIServer{url: "https://" + listener.Addr().String(), dir: dir, stop: sync.OnceFunc(func() {
		assert.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		assert.NoError(t, cmd.Wait())
		if t.Failed() {
			t.Log(log.String()[max(0, log.Len()-2000):])
		}
	})}
	t.Cleanup(s.stop)

	s.Clientset = kubernetes.NewForConfigOrDie(&rest.Config{Host: s.url, BearerToken: "token", QPS: -1, TLSClientConfig: rest.TLSClientConfig{Insecure: true}})
	require.Eventually(t, func() bool { return s.RESTClient().Get().AbsPath("/readyz").Do(t.Context()).Error() == nil }, patience, 100*time.Millisecond)
	return s
}

func (s kubeAPIServer) kubectl(t *testing.T, input, args string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "kubectl", append(strings.Fields(args),
		"--kubeconfig="+os.DevNull, "--cache-dir="+s.dir, "--server="+s.url, "--token=token", "--insecure-skip-tls-verify")...)
	var complaints strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &complaints
	output, err := cmd.Output()
	require.NoError(t, err, complaints.String())
	return string(output)
}

const (
	definition = `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "widgets.example.com"},
		"spec": {"group": "example.com", "scope": "Namespaced", "names": {"plural": "widgets", "kind": "Widget"}, "versions": [{"name": "v1",
		"served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`
	widget     = `{"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}, "spec": {"size": 3}}`
	everything = "get pods,services,secrets,widgets --all-namespaces --output=json"
)

// Each server in turn reads what the last one stored, and adds to it.
func TestKubectlThroughRestartsAndSwitches(t *testing.T) {
	etcd := etcdtest.New(t)
	var stored string
	for turn, command := range [][]string{{*modrevServer}, {*modrevServer, "--etcd-share-revisions"}, {*stockServer}, {*modrevServer}} {
		s := startKubeAPIServer(t, command[0], etcd.Config().Endpoints, command[1:]...)
		if turn > 0 {
			require.Equal(t, stored, s.kubectl(t, "", everything))
		}
		in := fmt.Sprintf(" --namespace=turn%d", turn)
		s.kubectl(t, definition, "apply --filename=-")
		s.kubectl(t, "", "wait --for=condition=Established crd/widgets.example.com")
		s.kubectl(t, "", fmt.Sprintf("create namespace turn%d", turn))
		s.kubectl(t, "", "run web --image=web"+in)
		s.kubectl(t, "", "run doomed --image=web"+in)
		s.kubectl(t, "", "delete pod doomed"+in)
		s.kubectl(t, "", "label pod web tier=front"+in)
		s.kubectl(t, "", "expose pod web --port=80 --type=NodePort"+in)
		s.kubectl(t, "", "create secret generic s --from-literal=a=b"+in)
		s.kubectl(t, widget, "apply --server-side --filename=-"+in)
		assert.Equal(t, "pod/web\nservice/web\nwidget.example.com/w\n", s.kubectl(t, "", "get pods,services,widgets --output=name"+in))
		stored = s.kubectl(t, "", everything)

		if command[0] == *modrevServer {
			checkGettersAreOnModrev(t, s)
		}
		s.stop()
		etcd.Members()[0].Stop()
		require.NoError(t, etcd.Members()[0].Restart())
	}
}

// checkGettersAreOnModrev looks for the one thing that each getter's storage does
// and nothing else in the server: it watches.
func checkGettersAreOnModrev(t *testing.T, s kubeAPIServer) {
	metrics := s.kubectl(t, "", "get --raw=/metrics")
	assert.Contains(t, metrics, `modrev_operation_duration_seconds_count{operation="put",result="ok",storage_cluster_id="etcd-0"}`)
	stockCalls := regexp.MustCompile(`(?m)^grpc_client_started_total.*`).FindAllString(metrics, -1)
	t.Log(strings.Join(stockCalls, "\n"))
	watches := regexp.MustCompile(`(?m)^grpc_client_started_total\{grpc_method="Watch".* (\d+)$`).FindStringSubmatch(metrics)
	assert.True(t, watches == nil || watches[1] == "1", "only the stock compactor watches: %v", watches)
}
