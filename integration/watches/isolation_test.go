package watches

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestWatchThatLostItsLeaderCostsALaterOneNoEvent(t *testing.T) {
	t.Parallel()
	c, writer := rig.StartThree(t)
	written := rig.Set(t, writer, "k", "")
	for _, m := range c.Members() { // so that the watch is confirmed at that revision
		rig.Must(rig.EtcdClient(t, clientv3.Config{Endpoints: []string{m.Link().Endpoint()}}).Get(t.Context(), "k"))
	}
	client, ctx := rig.NewClient(t, c.Config()), clientv3.WithRequireLeader(rig.Within(t, rig.Patience))
	first := client.Watch(ctx, "k")
	for _, m := range c.Members() {
		m.Isolate()
	}
	last := rig.Receive(t, first)
	require.ErrorIs(t, last.Err(), rpctypes.ErrNoLeader)
	for _, m := range c.Members() {
		m.Heal()
	}
	rig.Eventually(t, "there is a leader", func() bool { return rig.Second(client.Put(ctx, "k", "")) == nil })
	later := rig.Receive(t, client.Watch(ctx, "k", clientv3.WithRev(written)))
	require.NotEmpty(t, later.Events, "%v", later.Err())
	assert.Equal(t, written, later.Events[0].Kv.ModRevision)
}

func TestFirstWatchOfAClientIsKeptApartFromOneInTheFuture(t *testing.T) {
	c, writer := rig.Start(t)
	rig.NeedsProgress(t, c)
	var written int64
	for range 40 {
		written = rig.Set(t, writer, "other", "")
	}
	mark, cfg := highestMark(c.Config())
	client := rig.NewClient(t, cfg)
	client.Watch(t.Context(), "k", clientv3.WithRev(written))
	future := client.Watch(t.Context(), "future", clientv3.WithRev(written+30))
	written = rig.Set(t, writer, "other", "")
	rig.Eventually(t, "a mark has come", func() bool { return mark.Load() == written })
	for range 29 {
		written = rig.Set(t, writer, "future", "")
	}
	assert.Equal(t, written, rig.Receive(t, future).Events[0].Kv.ModRevision)
}

func TestNewWatchBehindAProxyOutlastsTheTokenOfAnyOther(t *testing.T) {
	t.Parallel()
	rig.Slow(t)
	c := etcdtest.New(t, etcdtest.WithAuth(), rig.ShortJWT(t))
	traffic, cfg := rig.CountTraffic(rig.ViaProxy(t, c))
	client, ctx := rig.NewClient(t, cfg), rig.Within(t, rig.Patience)
	require.True(t, rig.Receive(t, client.Watch(ctx, "old", clientv3.WithCreatedNotify())).Created)
	signIns := traffic.Count(pb.Auth_Authenticate_FullMethodName)
	rig.Eventually(t, "the token has expired", func() bool {
		return rig.Second(client.Put(ctx, "k", "")) == nil && traffic.Count(pb.Auth_Authenticate_FullMethodName) > signIns
	})
	assert.True(t, rig.Receive(t, client.Watch(rig.WithOwnScope(ctx), "new", clientv3.WithCreatedNotify())).Created)
}
