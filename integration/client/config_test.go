package client

import (
	"context"
	"crypto/x509"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// A new field in a later clientv3 fails this test, until someone has seen to it.
func TestEachFieldOfConfigIsAccountedFor(t *testing.T) {
	page := string(rig.Must(os.ReadFile("../../docs/migrating.md")))
	for field := range reflect.TypeFor[clientv3.Config]().Fields() {
		assert.True(t, strings.Contains(page, "`"+field.Name+"`"), field.Name)
	}
}

func TestClientKeepsItsLimitsOnMessages(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
		rig.Fill(t, c, rig.Numbered("/k/", 3), 3000)
		rig.Fill(t, c, []string{"large"}, 6000)
		cfg := c.Config()
		cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 6000, 5000
		require.ErrorContains(t, rig.Second(connect(cfg)), "must be greater than send limit")
		cfg.MaxCallSendMsgSize = 1000
		client := rig.Must(connect(cfg))
		for i, err := range []error{
			rig.Second(client.Put(ctx, "k", strings.Repeat("v", 1000))), rig.Second(client.Get(ctx, strings.Repeat("k", 1001))),
			rig.Second(client.Get(ctx, "large")), rig.Second(client.Get(ctx, "/k/", clientv3.WithPrefix())),
			rig.Second(client.Get(ctx, "/k/", clientv3.WithPrefix(), clientv3.WithLimit(2))),
		} {
			assert.Equal(t, codes.ResourceExhausted, status.Code(err), i)
		}
		rig.Concurrently(64, func(int) { assert.NoError(t, rig.Second(client.Get(ctx, "/k/000000"))) })
	})
}

func TestClientGivesUpWhenEtcdsDoes(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		var attempts atomic.Int64
		var refusal atomic.Pointer[status.Status]
		cfg := rig.ViaGateway(t, rig.Intercept(etcdtest.New(t).Config(), func(method, _ string, call func() error) error {
			if method != pb.Lease_LeaseLeases_FullMethodName {
				return call()
			}
			attempts.Add(1)
			return refusal.Load().Err()
		}))
		cfg.MaxUnaryRetries = 4
		client, ctx := rig.Must(connect(cfg)), rig.Within(t, rig.Patience)
		for code, want := range map[codes.Code]int64{codes.Unavailable: 4, codes.ResourceExhausted: 1, codes.Internal: 1, codes.PermissionDenied: 1} {
			refusal.Store(status.New(code, "says the gateway"))
			assert.EqualError(t, rig.Second(client.Leases(ctx)), refusal.Load().Err().Error())
			assert.Equal(t, want, attempts.Swap(0), code)
		}
		assert.Equal(t, codes.Internal, status.Code(rig.Second(client.UserGet(ctx, "not UTF-8: \xff"))))
		assert.Equal(t, codes.Internal, status.Code(rig.Second(client.Get(metadata.AppendToOutgoingContext(ctx, "not a name", ""), "k"))))
	})
}

func TestDefaultOfWaitingForReadyDoesNotWaitForALostConnection(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, ctx := etcdtest.New(t), rig.Within(t, 20*time.Second)
		cfg := c.Config()
		cfg.DialOptions = []grpc.DialOption{grpc.WithDefaultCallOptions(grpc.WaitForReady(true))}
		client, s := rig.Must(connect(cfg)), rig.Open(t, cfg)
		for range 3 {
			require.NoError(t, rig.Second(client.Get(ctx, "k")))
			require.NoError(t, rig.Getting(s, "k")(ctx))
			c.Members()[0].Link().Cut()
			c.Members()[0].Link().Heal()
		}
	})
}

func TestStreamsOutlastTheirToken(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, ctx := etcdtest.New(t, etcdtest.WithAuth()), rig.Within(t, rig.Patience)
		// etcd's client signs in with its old token, which 3.4 refuses, and then tries again without end.
		if strings.HasSuffix(t.Name(), "/etcd") && rig.OlderThan(t, c, 5, 0) {
			t.Skip("etcd's client cannot replace a token on this version")
		}
		cfg, root := rig.AddUser(t, c), rig.EtcdClient(t, c.Config())
		require.NoError(t, rig.Second(root.UserGrantRole(ctx, cfg.Username, "root")))
		client := rig.Must(connect(cfg))
		direct, lease := rig.Must(client.Dial(cfg.Endpoints[0])), rig.Must(client.Grant(ctx, 60)).ID
		defer func() { _ = direct.Close() }()
		snapshot := func(m clientv3.Maintenance) error {
			reply, err := m.SnapshotWithVersion(ctx)
			if err == nil {
				_, err = io.Copy(io.Discard, reply.Snapshot)
			}
			return err
		}
		require.NoError(t, snapshot(client), "which also opens the connection for it")
		for i, call := range []func() error{
			func() error { return snapshot(client) },
			func() error {
				return snapshot(clientv3.NewMaintenanceFromMaintenanceClient(pb.NewMaintenanceClient(direct), client))
			},
			func() error { return rig.Second(client.KeepAliveOnce(ctx, lease)) },
		} {
			require.NoError(t, rig.Second(root.UserChangePassword(ctx, cfg.Username, cfg.Password)), "which ends its tokens")
			require.NoError(t, call(), i)
		}
	})
}

func TestAssignedCredentialsAreUsedAtTheNextSignIn(t *testing.T) {
	onBothOfOurs(t, func(t *testing.T, connect func(clientv3.Config, ...store.Option) *clientv3.Client) {
		c, ctx := etcdtest.New(t, etcdtest.WithAuth()), rig.Within(t, rig.Patience)
		cfg, root := rig.AddUser(t, c, "/app/"), rig.EtcdClient(t, c.Config())
		byPassword := connect(cfg)
		cfg.Username, cfg.Password, cfg.Token = "", "", rig.Must(root.Authenticate(ctx, cfg.Username, cfg.Password)).Token
		byToken := connect(cfg)
		get := func(client *clientv3.Client) error { return rig.Second(client.Get(ctx, "/app/k")) }
		require.NoError(t, get(byPassword))
		require.NoError(t, get(byToken))

		require.NoError(t, rig.Second(root.UserChangePassword(ctx, "app", "rotated")))
		assert.Equal(t, rpctypes.ErrAuthFailed, get(byPassword))
		assert.Equal(t, rpctypes.ErrInvalidAuthToken, get(byToken))
		byPassword.Password, byToken.Token = "rotated", rig.Must(root.Authenticate(ctx, "app", "rotated")).Token
		require.NoError(t, get(byPassword))
		require.NoError(t, get(byToken))
	})
}

func TestClientLogsWhyItCannotConnect(t *testing.T) {
	onBothOfOurs(t, func(t *testing.T, connect func(clientv3.Config, ...store.Option) *clientv3.Client) {
		secure := etcdtest.New(t, etcdtest.WithTLS())
		stale := rig.Must(net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(filepath.Dir(secure.Members()[0].DataDir()), "stale")}))
		stale.SetUnlinkOnClose(false)
		require.NoError(t, stale.Close())
		for cause, change := range map[string]func(*clientv3.Config){
			"connection refused": func(cfg *clientv3.Config) { cfg.Endpoints = []string{"unix://" + stale.Addr().String()} },
			"unknown authority":  func(cfg *clientv3.Config) { cfg.TLS.RootCAs = x509.NewCertPool() },
			"connection error":   func(cfg *clientv3.Config) { cfg.Endpoints[0] = strings.Replace(cfg.Endpoints[0], "https", "http", 1) },
		} {
			cfg := secure.Config()
			change(&cfg)
			core, logged := observer.New(zap.WarnLevel)
			cfg.Logger = zap.New(core)
			client, began := connect(cfg), time.Now()
			for range 20 {
				assert.Equal(t, context.DeadlineExceeded, rig.Second(client.Get(rig.Within(t, 10*time.Millisecond), "k")))
			}
			rig.Eventually(t, "it is logged", func() bool { return logged.Len() > 0 })
			assert.Equal(t, cfg.Endpoints[0], logged.All()[0].ContextMap()["endpoint"])
			assert.Contains(t, logged.All()[0].ContextMap()["reason"], cause)
			assert.LessOrEqual(t, logged.Len(), 2+int(time.Since(began).Seconds()/5))
		}
	})
}

func TestClientThatCannotSignInLogsWhyAsLogConfigSays(t *testing.T) {
	t.Parallel()
	cfg, file := etcdtest.New(t, etcdtest.WithTLS(), etcdtest.WithAuth()).Config(), filepath.Join(t.TempDir(), "log")
	cfg.Logger, cfg.LogConfig = nil, new(zap.NewProductionConfig())
	cfg.TLS.RootCAs, cfg.LogConfig.OutputPaths = x509.NewCertPool(), []string{file}
	ctx, cancel := context.WithCancel(t.Context())
	cfg.Context = ctx
	connecting := rig.Background(func() error { return rig.Second(store.NewClient(cfg)) })
	rig.Eventually(t, "it is logged", func() bool {
		text, _ := os.ReadFile(file)
		return strings.Contains(string(text), "unknown authority")
	})
	cancel()
	assert.Equal(t, context.Canceled, rig.Receive(t, connecting))
}

func TestValueThatIsKeptDoesNotKeepItsList(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c := etcdtest.New(t)
		rig.Fill(t, c, rig.Numbered("/k/", 20), 8<<10)
		client := rig.Must(connect(c.Config()))
		for _, limit := range []int64{0, 10} {
			list := rig.Must(client.Get(t.Context(), "/k/", clientv3.WithPrefix(), clientv3.WithLimit(limit)))
			kept, other := list.Kvs[0], weak.Make(&list.Kvs[1].Value[0])
			rig.Eventually(t, "the other values are collected", func() bool {
				runtime.GC()
				return other.Value() == nil
			})
			runtime.KeepAlive(kept)
		}
	})
}
