package rig

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// ShortJWT gives a cluster tokens that last 2 s.
func ShortJWT(t *testing.T) etcdtest.Option {
	secret := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(secret, []byte("0123456789abcdef0123456789abcdef"), 0o600))
	return etcdtest.WithFlags("--auth-token=jwt,sign-method=HS256,ttl=2s,priv-key=" + secret)
}

// Open returns a Store that is closed when the test ends.
func Open(t *testing.T, cfg clientv3.Config, opts ...store.Option) *store.Store {
	t.Helper()
	if *Shared {
		opts = append(opts, store.WithSharedRevisions())
	}
	s, err := store.Open(Within(t, Patience), cfg, opts...)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

// Start runs the test in parallel, on a cluster of its own.
func Start(t *testing.T, opts ...etcdtest.Option) (*etcdtest.Cluster, *store.Store) {
	t.Helper()
	t.Parallel()
	c := etcdtest.New(t, opts...)
	return c, Open(t, c.Config())
}

// EtcdClient returns etcd's own client, which is closed when the test ends.
func EtcdClient(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// OwnLink returns a configuration that reaches one member by a link of its own.
func OwnLink(t *testing.T, c *etcdtest.Cluster) (*etcdtest.Link, clientv3.Config) {
	t.Helper()
	link, err := c.Members()[0].NewLink()
	require.NoError(t, err)
	cfg := c.Config()
	cfg.Endpoints = []string{link.Endpoint()}
	return link, cfg
}

// AddUser makes a user who may read and write only under the prefixes.
func AddUser(t *testing.T, c *etcdtest.Cluster, prefixes ...string) clientv3.Config {
	t.Helper()
	root, cfg, ctx := EtcdClient(t, c.Config()), c.Config(), t.Context()
	cfg.Username, cfg.Password = "app", "app-secret"
	_, err := root.UserAdd(ctx, cfg.Username, cfg.Password)
	require.NoError(t, err)
	_, err = root.RoleAdd(ctx, "app")
	require.NoError(t, err)
	for _, prefix := range prefixes {
		_, err = root.RoleGrantPermission(ctx, "app", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite))
		require.NoError(t, err)
	}
	_, err = root.UserGrantRole(ctx, cfg.Username, "app")
	require.NoError(t, err)
	return cfg
}

// NewClient is store.NewClient, for a client that is closed when the test ends.
func NewClient(t *testing.T, cfg clientv3.Config, opts ...store.Option) *clientv3.Client {
	t.Helper()
	client, err := store.NewClient(cfg, opts...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// KubernetesClient is s.Kubernetes, for a client that is closed when the test ends.
func KubernetesClient(t *testing.T, s *store.Store) *kubernetes.Client {
	t.Helper()
	client, err := s.Kubernetes()
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// Healthy counts the members that s takes for healthy.
func Healthy(t *testing.T, s *store.Store) (n int) {
	t.Helper()
	status, err := s.Status(t.Context())
	require.NoError(t, err)
	for _, m := range status.Members {
		if m.Healthy {
			n++
		}
	}
	return n
}

// StartThree returns a cluster that its first member leads, and a Store that knows it.
func StartThree(t *testing.T, opts ...store.Option) (*etcdtest.Cluster, *store.Store) {
	t.Helper()
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[0]))
	s := Open(t, c.Config(), opts...)
	Eventually(t, "all are healthy", func() bool { return Healthy(t, s) == 3 })
	return c, s
}

// OpenAcross returns a Store on which each directory is a group.
func OpenAcross(t *testing.T, cfg clientv3.Config, opts ...store.Option) *store.Store {
	t.Helper()
	s, err := store.Open(Within(t, Patience), cfg, append(opts, store.WithSharedRevisionsAcross(path.Dir))...)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

// BackUp copies m's data, and returns a function that puts the copy back.
func BackUp(t *testing.T, m *etcdtest.Member) (restore func()) {
	backup := t.TempDir()
	m.Stop()
	require.NoError(t, os.CopyFS(backup, os.DirFS(m.DataDir())))
	require.NoError(t, m.Restart())
	return func() {
		m.Stop()
		require.NoError(t, os.RemoveAll(m.DataDir()))
		require.NoError(t, os.CopyFS(m.DataDir(), os.DirFS(backup)))
		require.NoError(t, m.Restart())
	}
}

// ReceiptPrefix is where the tests keep receipts.
const ReceiptPrefix = "/receipts/"

// WithAndWithoutReceipts runs test twice, in parallel.
func WithAndWithoutReceipts(t *testing.T, test func(t *testing.T, receipts bool, opt store.Option)) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) { test(t, false, store.Option{}) })
	t.Run("receipts", func(t *testing.T) { test(t, true, store.WithReceipts(ReceiptPrefix)) })
}

// OlderThan reports whether the cluster runs an etcd before 3.minor.patch, as it may under make compat.
func OlderThan(t *testing.T, c *etcdtest.Cluster, minor, patch int) bool {
	t.Helper()
	var has [2]int
	status := Must(EtcdClient(t, c.Config()).Status(Within(t, Patience), c.Config().Endpoints[0]))
	require.NoError(t, Second(fmt.Sscanf(status.Version, "3.%d.%d", &has[0], &has[1])))
	return slices.Compare(has[:], []int{minor, patch}) < 0
}

// TellsProgress is false for the versions that modrev does not ask for a watch's progress.
func TellsProgress(t *testing.T, c *etcdtest.Cluster) bool {
	t.Helper()
	return !OlderThan(t, c, 5, 22)
}

// Nests is false for the versions that are too old for shared revisions and nested writes.
func Nests(t *testing.T, c *etcdtest.Cluster) bool {
	t.Helper()
	return !OlderThan(t, c, 5, 33)
}

// NeedsProgress skips a test on the versions that modrev does not ask for a watch's progress.
func NeedsProgress(t *testing.T, c *etcdtest.Cluster) {
	t.Helper()
	if !TellsProgress(t, c) {
		t.Skip("this version is not asked for progress")
	}
}

// NeedsNesting skips a test on the versions that are too old for shared revisions and nested writes.
func NeedsNesting(t *testing.T, c *etcdtest.Cluster) {
	t.Helper()
	if !Nests(t, c) {
		t.Skip("this version is not sent nested writes")
	}
}

// OpenSharing returns a Store that shares revisions, if the cluster's version allows that.
func OpenSharing(t *testing.T, c *etcdtest.Cluster, cfg clientv3.Config) *store.Store {
	t.Helper()
	if !Nests(t, c) {
		return Open(t, cfg)
	}
	return Open(t, cfg, store.WithSharedRevisions())
}
