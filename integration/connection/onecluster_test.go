package connection

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestClientStaysWithItsClusterWhenItsEndpointBecomesAnother(t *testing.T) {
	t.Parallel()
	c, writer := rig.StartThree(t)
	rig.Set(t, writer, "k", "v")
	empty, gone := etcdtest.New(t), c.Members()[2]
	var replaced atomic.Bool
	cfg := rig.DialWith(c.Config(), func(ctx context.Context, to string) (net.Conn, error) {
		if replaced.Load() && to == rig.Address(gone) {
			to = rig.Address(empty.Members()[0])
		}
		return rig.DialTCP(ctx, to)
	})
	cfg.Endpoints, cfg.AutoSyncInterval = cfg.Endpoints[2:], 50*time.Millisecond
	s, client := rig.Open(t, cfg), rig.NewClient(t, cfg)
	rig.Eventually(t, "both have found the others", func() bool { return rig.Healthy(t, s) == 3 && len(client.Endpoints()) == 3 })
	gone.Stop()
	replaced.Store(true)
	for range 150 {
		require.NotNil(t, rig.Get(t, s, "k"))
		require.Len(t, rig.Must(client.Get(rig.Within(t, rig.Patience), "k")).Kvs, 1)
		rig.Lasting(t.Context(), 20*time.Millisecond)
	}
	status := rig.Must(s.Status(t.Context()))
	assert.False(t, status.Members[0].Healthy)
}

func TestSetEndpointsAlwaysLeadsToTheClusterThatItNames(t *testing.T) {
	t.Parallel()
	for name, opt := range map[string]etcdtest.Option{"plain": {}, "auth": etcdtest.WithAuth()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			clusters := []*etcdtest.Cluster{etcdtest.New(t, opt), etcdtest.New(t, opt)}
			cfg := clusters[0].Config()
			cfg.AutoSyncInterval = 5 * time.Millisecond
			client, ctx := rig.NewClient(t, cfg), rig.Within(t, 15*time.Second)
			for round := range 4 {
				c := clusters[round%2]
				client.SetEndpoints(c.Config().Endpoints...)
				want := rig.Must(rig.EtcdClient(t, c.Config()).Get(ctx, "k")).Header.ClusterId
				for range 10 {
					put, err := client.Put(ctx, "k", "")
					require.NoError(t, err)
					require.Equal(t, want, put.Header.ClusterId)
					rig.Lasting(ctx, 5*time.Millisecond)
				}
				assert.Equal(t, c.Config().Endpoints, client.Endpoints())
			}
		})
	}
}

func TestFirstWriteAfterARestoreGetsItsResultBehindAProxy(t *testing.T) {
	c, direct := rig.Start(t)
	restore, cfg := rig.BackUp(t, c.Members()[0]), rig.ViaProxy(t, c)
	cfg.Endpoints = append(cfg.Endpoints, rig.ViaProxy(t, c).Endpoints...)
	s := rig.Open(t, cfg)
	for range 5 {
		rig.Set(t, s, "lost", "")
	}
	restore()
	for _, endpoint := range cfg.Endpoints { // until both proxies are connected again
		through := rig.EtcdClient(t, clientv3.Config{Endpoints: []string{endpoint}, Logger: cfg.Logger})
		require.NoError(t, rig.Second(through.Get(rig.Within(t, rig.Patience), "k")))
	}
	put, err := s.OptimisticPut(rig.Within(t, rig.Patience), "k", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	assert.Equal(t, store.PutResponse{Succeeded: true, Revision: rig.Get(t, direct, "k").ModRevision}, put)
}
