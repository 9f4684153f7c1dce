package integration

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// shortJWT gives a cluster tokens that last 2 s.
func shortJWT(t *testing.T) etcdtest.Option {
	secret := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(secret, []byte("0123456789abcdef0123456789abcdef"), 0o600))
	return etcdtest.WithFlags("--auth-token=jwt,sign-method=HS256,ttl=2s,priv-key=" + secret)
}

func TestCertificateUserWritesWhileRolesChange(t *testing.T) {
	c, _ := start(t, etcdtest.WithTLS(), etcdtest.WithAuth())
	root, cfg := etcdClient(t, c.Config()), c.Config()
	require.NoError(t, second(root.UserAdd(t.Context(), "etcdtest", "unused")))
	require.NoError(t, second(root.UserGrantRole(t.Context(), "etcdtest", "root")))
	cfg.Username, cfg.Password = "", ""
	s := open(t, cfg)
	var done atomic.Bool
	concurrently(9, func(worker int) {
		for i := 0; !done.Load(); i++ {
			if worker == 0 {
				assert.NoError(t, second(root.RoleAdd(t.Context(), fmt.Sprint("role", i))))
				done.Store(i == 50)
			} else {
				assert.NoError(t, second(s.OptimisticPut(t.Context(), fmt.Sprint(worker, "/", i), nil, 0, store.PutOptions{})))
			}
		}
	})
}

func TestStoresTokenOutranksTheCallers(t *testing.T) {
	c, _ := start(t, etcdtest.WithAuth())
	spy, cfg := spyOn(c.Config())
	ctx := metadata.AppendToOutgoingContext(t.Context(), "token", "for another service")
	require.NoError(t, getting(open(t, cfg), "k")(ctx))
	assert.Equal(t, 1, spy.count("Authenticate"))
}

func TestDirectCallRenewsTheToken(t *testing.T) {
	c, _ := start(t, etcdtest.WithAuth())
	// Probes would notice the dropped token first, so they are kept from etcd.
	var deaf atomic.Bool
	cfg := addUser(t, c)
	root := etcdClient(t, c.Config())
	require.NoError(t, second(root.UserGrantRole(t.Context(), cfg.Username, "root")))
	client := kubernetesClient(t, open(t, intercept(cfg, func(method, _ string, call func() error) error {
		if method == pb.Cluster_MemberList_FullMethodName && deaf.Load() {
			<-t.Context().Done()
		}
		return call()
	})))
	deaf.Store(true)
	require.NoError(t, second(root.UserChangePassword(t.Context(), cfg.Username, cfg.Password)))
	require.NoError(t, second(client.Status(t.Context(), client.Endpoints()[0])))
}

func TestLoginChangesWithoutReopening(t *testing.T) {
	c, _ := start(t, etcdtest.WithAuth())
	root, cfg := etcdClient(t, c.Config()), addUser(t, c, "/app/")
	var login atomic.Pointer[store.Login]
	var asked atomic.Int64
	login.Store(&store.Login{Username: cfg.Username, Password: cfg.Password})
	option := store.WithLogin(func(context.Context) (store.Login, error) {
		if asked.Add(1) == 1 {
			return store.Login{}, errors.New("the vault is sealed")
		}
		return *login.Load(), nil
	})
	require.ErrorIs(t, second(store.Open(t.Context(), cfg, option)), store.ErrInvalid)
	cfg.Username, cfg.Password = "", ""
	s := open(t, cfg, option)
	w := watchInBackground(t, s, "/app/", store.WatchOptions{})
	rotate := func(password string) {
		require.NoError(t, second(root.UserChangePassword(t.Context(), "app", password)))
	}

	login.Store(&store.Login{Username: "app", Password: "second"})
	rotate("second")
	assert.Equal(t, set(t, s, "/app/k", "v"), w.next(t).Revision)

	rotate("third")
	reply, err := root.Authenticate(t.Context(), "app", "third")
	require.NoError(t, err)
	login.Store(&store.Login{Token: reply.Token})
	assert.NotNil(t, get(t, s, "/app/k"))
	status, err := s.Status(t.Context())
	require.NoError(t, err)
	assert.Equal(t, store.CredentialToken, status.Credential)

	rotate("fourth")
	err = getting(s, "/app/k")(t.Context())
	require.ErrorIs(t, err, rpctypes.ErrInvalidAuthToken)
	require.ErrorIs(t, err, store.ErrPermission)
	login.Store(&store.Login{Username: "app"})
	require.ErrorIs(t, getting(s, "/app/k")(t.Context()), store.ErrInvalid)
}
