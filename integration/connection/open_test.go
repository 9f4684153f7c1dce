package connection

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestEndpointsAsPeopleTypeThem(t *testing.T) {
	c, s := rig.Start(t)
	rig.Set(t, s, "k", "v")
	address := strings.TrimPrefix(c.Config().Endpoints[0], "http://")
	socket := c.Members()[0].DataDir() + ":1"
	for _, endpoint := range []string{
		address, "HTTP://" + address, "  http://" + address + "/ \n", address + "/",
		strings.Replace(address, "127.0.0.1", "localhost", 1), "unix://" + socket, "UNIX:" + socket,
	} {
		typed := rig.Open(t, clientv3.Config{Endpoints: []string{endpoint}})
		assert.NotNil(t, rig.Get(t, typed, "k"), endpoint)
		client, err := typed.Kubernetes()
		require.NoError(t, err)
		_, err = client.Status(rig.Within(t, rig.Patience), client.Endpoints()[0])
		require.NoError(t, err, endpoint)
		require.NoError(t, client.Close())
	}
	for endpoint, cause := range map[string]string{
		"": "empty", "127.0.0.1": "2379", "ftp://" + address: "scheme", address + "," + address: "its own entry",
		"http://" + address + "/v3": "path", "127.0.0.1:99999": "port", "http://root:hunter2@" + address: "Config.Password", "unix://": "socket",
	} {
		_, err := store.Open(t.Context(), clientv3.Config{Endpoints: []string{endpoint}})
		require.ErrorIs(t, err, store.ErrInvalid, endpoint)
		require.ErrorContains(t, err, cause)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	_, err := store.Open(t.Context(), clientv3.Config{})
	require.ErrorIs(t, err, store.ErrInvalid)
}

func TestOpenSaysWhyItCannotConnect(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithTLS(), etcdtest.WithAuth())
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(filepath.Dir(c.Members()[0].DataDir()), "stale")})
	require.NoError(t, err)
	stale.SetUnlinkOnClose(false)
	require.NoError(t, stale.Close())

	for _, tc := range []struct {
		cause  string
		class  error
		change func(*clientv3.Config)
	}{
		{"unknown authority", store.ErrUnavailable, func(cfg *clientv3.Config) { cfg.TLS.RootCAs = x509.NewCertPool() }},
		{"certificate", store.ErrUnavailable, func(cfg *clientv3.Config) { cfg.TLS.Certificates = nil }},
		{"invalid user ID or password", store.ErrPermission, func(cfg *clientv3.Config) { cfg.Password = "hunter2" }},
		{"connection refused", store.ErrUnavailable, func(cfg *clientv3.Config) {
			cfg.Endpoints, cfg.DialTimeout = []string{"unix://" + stale.Addr().String()}, time.Second
		}},
		{"no answer", store.ErrUnavailable, func(cfg *clientv3.Config) {
			cfg.Endpoints, cfg.DialTimeout = []string{listener.Addr().String()}, 200*time.Millisecond
		}},
	} {
		cfg := c.Config()
		tc.change(&cfg)
		_, err := store.Open(rig.Within(t, rig.Patience), cfg)
		require.ErrorIs(t, err, tc.class)
		require.ErrorContains(t, err, tc.cause)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestStoppedMemberIsNamed(t *testing.T) {
	c, s := rig.Start(t)
	c.Members()[0].Stop()
	_, err := s.Get(rig.Within(t, time.Second), "k", store.GetOptions{})
	require.ErrorIs(t, err, store.ErrUnavailable)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, c.Config().Endpoints[0])

	_, err = s.OptimisticPut(rig.Within(t, 100*time.Millisecond), "k", nil, 0, store.PutOptions{})
	require.ErrorIs(t, err, store.ErrUnavailable)
	require.NotErrorIs(t, err, store.ErrOutcomeUnknown, "it was never sent")
}

func TestLazyConnectOpensWithoutEtcd(t *testing.T) {
	c, _ := rig.Start(t)
	c.Members()[0].Stop()
	s := rig.Open(t, c.Config(), store.WithLazyConnect())
	require.NoError(t, c.Members()[0].Restart())
	assert.Positive(t, rig.Set(t, s, "k", "v"))
}

func TestClosedStoreRefusesEverything(t *testing.T) {
	c, _ := rig.Start(t)
	ctx, cfg := t.Context(), c.Config()
	var closeByContext context.CancelFunc
	cfg.Context, closeByContext = context.WithCancel(ctx)
	s := rig.Open(t, cfg, store.WithReceipts("/receipts/"))
	watching := rig.WatchInBackground(t, s, "/w/", store.WatchOptions{})
	rig.Receive(t, watching.Changes)
	closeByContext()
	require.ErrorIs(t, rig.Receive(t, watching.Ended), store.ErrClosed)
	require.NoError(t, s.Close())

	for i, err := range []error{
		rig.Second(s.Get(ctx, "k", store.GetOptions{})),
		rig.Second(s.GetMany(ctx, []string{"a", "b"}, store.GetOptions{})),
		rig.Second(s.List(ctx, "", store.ListOptions{})),
		rig.Second(s.Count(ctx, "", store.CountOptions{})),
		rig.Second(s.OptimisticPut(ctx, "k", nil, 0, store.PutOptions{})),
		rig.Second(s.OptimisticPut(ctx, "k", nil, 0, store.PutOptions{TTL: time.Minute})),
		rig.Second(s.Update(ctx, "k", rig.Increment, store.UpdateOptions{})),
		rig.Second(s.Leases("/l/").Acquire(ctx, "n", "h", time.Minute)),
		rig.Second(s.Status(ctx)),
		rig.Second(s.Kubernetes()),
	} {
		require.ErrorIs(t, err, store.ErrClosed, i)
		require.NotErrorIs(t, err, store.ErrOutcomeUnknown, i)
	}
}

func TestExpiredTokenIsRenewed(t *testing.T) {
	c, s := rig.Start(t, etcdtest.WithAuth(), rig.ShortJWT(t))
	after := rig.Set(t, s, "k", "1")
	// On older versions, etcd's client cannot sign in again once its own token has expired.
	anonymous := rig.EtcdClient(t, clientv3.Config{Endpoints: c.Config().Endpoints})
	// A token that is made after the Store's expires after it.
	awaitExpiry := func() {
		cfg := c.Config()
		reply, err := anonymous.Authenticate(t.Context(), cfg.Username, cfg.Password)
		require.NoError(t, err)
		cfg.Username, cfg.Password, cfg.Token = "", "", reply.Token
		fixed := rig.Open(t, cfg)
		rig.Eventually(t, "the token expires", func() bool {
			_, err = fixed.Get(t.Context(), "k", store.GetOptions{})
			return err != nil
		})
		require.ErrorIs(t, err, store.ErrPermission)
		require.ErrorIs(t, err, rpctypes.ErrInvalidAuthToken)
	}

	awaitExpiry()
	w := rig.WatchInBackground(t, s, "k", store.WatchOptions{AfterRevision: after - 1})
	assert.Equal(t, after, w.Next(t).Revision)
	awaitExpiry()
	c.Members()[0].Link().Cut()
	c.Members()[0].Link().Heal()
	written := rig.Set(t, s, "k", "2")
	assert.Equal(t, written, w.Next(t).Revision)
}

func TestChangedPasswordFailsWithoutLooping(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth())
	spy, cfg := rig.SpyOn(rig.AddUser(t, c, "/app/"))
	s, root := rig.Open(t, cfg), rig.EtcdClient(t, c.Config())

	// Setting the same password drops the token, which a watch meets in band.
	after := rig.Set(t, s, "/app/k", "v")
	_, err := root.UserChangePassword(t.Context(), cfg.Username, cfg.Password)
	require.NoError(t, err)
	for changes, err := range s.Watch(t.Context(), "/app/", store.WatchOptions{AfterRevision: after - 1}) {
		require.NoError(t, err)
		assert.Equal(t, after, changes.Revision)
		break // a watch that went on could sign in too, and be counted below
	}

	_, err = root.UserChangePassword(t.Context(), cfg.Username, "another")
	require.NoError(t, err)
	before := spy.Count("Authenticate")
	_, err = s.OptimisticPut(t.Context(), "/app/new", nil, 0, store.PutOptions{})
	require.ErrorIs(t, err, store.ErrPermission)
	require.NotErrorIs(t, err, store.ErrOutcomeUnknown)
	assert.Equal(t, before+1, spy.Count("Authenticate"))
}

func TestRestrictedUserNeedsOnlyItsPrefix(t *testing.T) {
	c, root := rig.Start(t, etcdtest.WithAuth())
	s := rig.Open(t, rig.AddUser(t, c, "/app/"), store.WithReceipts("/app/receipts/"))
	put, err := s.OptimisticPut(t.Context(), "/app/k", nil, 0, store.PutOptions{TTL: time.Hour})
	require.NoError(t, err)
	assert.True(t, put.Succeeded)
	hold, err := s.Leases("/app/leases/").Acquire(t.Context(), "n", "h", time.Minute)
	require.NoError(t, err)
	require.NoError(t, hold.Release(t.Context()))

	latest := rig.Set(t, root, "/other", "v")
	revision, err := s.Revision(t.Context())
	require.NoError(t, err)
	assert.Equal(t, latest, revision)
	require.ErrorIs(t, rig.Receive(t, rig.WatchInBackground(t, s, "/other", store.WatchOptions{AfterRevision: 1}).Ended), store.ErrPermission)
}

func TestStatusDescribesEachMember(t *testing.T) {
	c, s := rig.Start(t, etcdtest.WithMembers(3), etcdtest.WithTLS(), etcdtest.WithAuth())
	require.NoError(t, c.MoveLeader(t.Context(), c.Members()[0]))
	c.Members()[2].Stop()
	var status store.Status
	rig.Eventually(t, "two members are healthy", func() bool {
		var err error
		status, err = s.Status(t.Context())
		require.NoError(t, err)
		return status.Members[0].Healthy && status.Members[1].Healthy && status.Members[0].Role == store.RoleLeader
	})
	assert.Equal(t, store.CredentialPassword, status.Credential)
	assert.NotZero(t, status.ClusterID)
	assert.NotContains(t, fmt.Sprintf("%+v", status), c.Config().Password)
	follower, stopped := status.Members[1], status.Members[2]
	assert.Equal(t, c.Config().Endpoints[1], follower.Endpoint)
	assert.Equal(t, store.RoleFollower, follower.Role)
	assert.Regexp(t, `^3\.[4567]\.`, follower.Version)
	assert.Positive(t, follower.DBSize)
	assert.False(t, stopped.Healthy)
	require.ErrorIs(t, stopped.Err, store.ErrUnavailable)
}
