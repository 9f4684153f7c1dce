package connection

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestCertificateUserWritesWhileRolesChange(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithTLS(), etcdtest.WithAuth())
	root, cfg := rig.EtcdClient(t, c.Config()), c.Config()
	require.NoError(t, rig.Second(root.UserAdd(t.Context(), "etcdtest", "unused")))
	require.NoError(t, rig.Second(root.UserGrantRole(t.Context(), "etcdtest", "root")))
	cfg.Username, cfg.Password = "", ""
	s := rig.Open(t, cfg)
	var done atomic.Bool
	rig.Concurrently(9, func(worker int) {
		for i := 0; !done.Load(); i++ {
			if worker == 0 {
				assert.NoError(t, rig.Second(root.RoleAdd(t.Context(), fmt.Sprint("role", i))))
				done.Store(i == 50)
			} else {
				assert.NoError(t, rig.Second(s.OptimisticPut(t.Context(), fmt.Sprint(worker, "/", i), nil, 0, store.PutOptions{})))
			}
		}
	})
}

func TestStoresTokenOutranksTheCallers(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth())
	spy, cfg := rig.SpyOn(c.Config())
	ctx := metadata.AppendToOutgoingContext(t.Context(), "token", "for another service")
	require.NoError(t, rig.Getting(rig.Open(t, cfg), "k")(ctx))
	assert.Equal(t, 1, spy.Count("Authenticate"))
}

func TestDirectCallRenewsTheToken(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth())
	// Probes would notice the dropped token first, so they are kept from etcd.
	var deaf atomic.Bool
	cfg := rig.AddUser(t, c)
	root := rig.EtcdClient(t, c.Config())
	require.NoError(t, rig.Second(root.UserGrantRole(t.Context(), cfg.Username, "root")))
	client := rig.KubernetesClient(t, rig.Open(t, rig.Intercept(cfg, func(method, _ string, call func() error) error {
		if method == pb.Cluster_MemberList_FullMethodName && deaf.Load() {
			<-t.Context().Done()
		}
		return call()
	})))
	deaf.Store(true)
	require.NoError(t, rig.Second(root.UserChangePassword(t.Context(), cfg.Username, cfg.Password)))
	require.NoError(t, rig.Second(client.Status(t.Context(), client.Endpoints()[0])))
}

func TestCallIsNotRefusedForALoginThatWasReplacedBeforeItBegan(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth())
	root, cfg := rig.EtcdClient(t, c.Config()), rig.AddUser(t, c, "/app/")
	old, calls := store.Login{Username: cfg.Username, Password: cfg.Password}, 0
	asked, answer := make(chan struct{}), make(chan struct{})
	cfg.Username, cfg.Password = "", ""
	s := rig.Open(t, cfg, store.WithLogin(func(context.Context) (store.Login, error) {
		switch calls++; calls {
		case 1:
			return old, nil
		case 2:
			close(asked)
			<-answer
			return old, nil
		default:
			return store.Login{Username: "app", Password: "new"}, nil
		}
	}))
	require.NoError(t, rig.Second(root.UserChangePassword(t.Context(), "app", "new")))
	early := rig.Background(func() error { return rig.Getting(s, "/app/k")(t.Context()) })
	rig.Receive(t, asked)
	late := rig.Queue(t.Context(), t, rig.Getting(s, "/app/k"))
	close(answer)
	require.NoError(t, rig.Receive(t, late))
	_ = rig.Receive(t, early) // it began before the change, so either result is right
}

func TestLoginChangesWithoutReopening(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth())
	root, cfg := rig.EtcdClient(t, c.Config()), rig.AddUser(t, c, "/app/")
	var login atomic.Pointer[store.Login]
	var asked atomic.Int64
	login.Store(&store.Login{Username: cfg.Username, Password: cfg.Password})
	option := store.WithLogin(func(context.Context) (store.Login, error) {
		if asked.Add(1) == 1 {
			return store.Login{}, errors.New("the vault is sealed")
		}
		return *login.Load(), nil
	})
	require.ErrorIs(t, rig.Second(store.Open(t.Context(), cfg, option)), store.ErrInvalid)
	cfg.Username, cfg.Password = "", ""
	s := rig.Open(t, cfg, option)
	w := rig.WatchInBackground(t, s, "/app/", store.WatchOptions{})
	rotate := func(password string) {
		require.NoError(t, rig.Second(root.UserChangePassword(t.Context(), "app", password)))
	}

	login.Store(&store.Login{Username: "app", Password: "second"})
	rotate("second")
	assert.Equal(t, rig.Set(t, s, "/app/k", "v"), w.Next(t).Revision)

	rotate("third")
	reply, err := root.Authenticate(t.Context(), "app", "third")
	require.NoError(t, err)
	login.Store(&store.Login{Token: reply.Token})
	assert.NotNil(t, rig.Get(t, s, "/app/k"))
	status, err := s.Status(t.Context())
	require.NoError(t, err)
	assert.Equal(t, store.CredentialToken, status.Credential)

	rotate("fourth")
	err = rig.Getting(s, "/app/k")(t.Context())
	require.ErrorIs(t, err, rpctypes.ErrInvalidAuthToken)
	require.ErrorIs(t, err, store.ErrPermission)
	login.Store(&store.Login{Username: "app"})
	require.ErrorIs(t, rig.Getting(s, "/app/k")(t.Context()), store.ErrInvalid)
}
