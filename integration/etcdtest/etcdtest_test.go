package etcdtest_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/modrev-kv/modrev/integration/etcdtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func connect(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func count(t *testing.T, client *clientv3.Client, key string) int64 {
	t.Helper()
	reply, err := client.Get(t.Context(), key)
	require.NoError(t, err)
	return reply.Count
}

func TestClustersStartSideBySideAndLeaveNothing(t *testing.T) {
	dirs := make([]string, 6)
	var starting sync.WaitGroup
	for i := range dirs {
		starting.Go(func() {
			c, err := etcdtest.Start()
			if assert.NoError(t, err) {
				dirs[i] = filepath.Dir(c.Members()[0].DataDir())
				assert.DirExists(t, dirs[i])
				c.Close()
			}
		})
	}
	starting.Wait()
	for _, dir := range dirs {
		assert.NoDirExists(t, dir)
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	_, err := etcdtest.Start(etcdtest.WithMembers(0))
	require.ErrorContains(t, err, "0 members")
	_, err = etcdtest.Start(etcdtest.WithFlags("--no-such-flag"))
	require.ErrorContains(t, err, "no-such-flag")
	_, err = etcdtest.Start(etcdtest.WithFlags("--cipher-suites=none"))
	require.ErrorContains(t, err, "cipher-suites")
}

func TestStreamLimitIsHeeded(t *testing.T) {
	client := connect(t, etcdtest.New(t, etcdtest.WithFlags("--max-concurrent-streams=2")).Config())
	count(t, client, "k")
	for range 2 {
		_, err := pb.NewWatchClient(client.ActiveConnection()).Watch(t.Context())
		require.NoError(t, err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := client.Get(ctx, "k")
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestLinksTakeTheirTime(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithTLS())
	link, client := c.Members()[0].Link(), connect(t, c.Config())
	_, err := client.Put(t.Context(), "large", string(make([]byte, 100_000)))
	require.NoError(t, err)

	link.SetLatency(200 * time.Millisecond)
	began := time.Now()
	count(t, client, "absent")
	assert.GreaterOrEqual(t, time.Since(began), 200*time.Millisecond)

	link.SetLatency(0)
	link.SetBandwidth(4_000_000)
	other := connect(t, c.Config())
	began = time.Now()
	var reading sync.WaitGroup
	reading.Go(func() { _, _ = other.Get(t.Context(), "large") })
	assert.EqualValues(t, 1, count(t, client, "large"))
	reading.Wait()
	assert.GreaterOrEqual(t, time.Since(began), 380*time.Millisecond, "connections share the bandwidth")
}

func TestTLSAndAuthAreEnforced(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithTLS(), etcdtest.WithAuth())
	assert.Zero(t, count(t, connect(t, c.Config()), "k"))

	cfg := c.Config()
	cfg.Username, cfg.Password = "", ""
	_, err := connect(t, cfg).Get(t.Context(), "k")
	require.ErrorIs(t, err, rpctypes.ErrPermissionDenied)
	_, cert, _ := c.TLSFiles()
	_, err = os.Stat(cert)
	require.NoError(t, err)
}

func TestTrapsCatchWritesOnly(t *testing.T) {
	t.Run("plain", func(t *testing.T) { checkTraps(t, etcdtest.New(t)) })
	t.Run("TLS", func(t *testing.T) { checkTraps(t, etcdtest.New(t, etcdtest.WithTLS())) })
	t.Run("far", func(t *testing.T) {
		c := etcdtest.New(t)
		c.Members()[0].Link().SetLatency(20 * time.Millisecond)
		checkTraps(t, c)
	})
}

func checkTraps(t *testing.T, c *etcdtest.Cluster) {
	link, client := c.Members()[0].Link(), connect(t, c.Config())
	put := func(key string) error {
		_, err := client.Txn(t.Context()).Then(clientv3.OpPut(key, string(make([]byte, 100_000)))).Commit()
		return err
	}

	dropped := link.DropReply()
	assert.Zero(t, count(t, client, "dropped"))
	require.Error(t, put("dropped"))
	<-dropped
	assert.EqualValues(t, 1, count(t, client, "dropped"))

	held := link.HoldRequest()
	require.Error(t, put("held"))
	<-held.Caught()
	assert.Zero(t, count(t, client, "held"))
	held.Deliver()
	assert.EqualValues(t, 1, count(t, client, "held"))
}

func TestLeadershipFollowsTheFaults(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	first := c.Members()[0]
	awaitAnother := func() {
		for leader := first; leader == first; {
			var err error
			leader, err = c.Leader(t.Context())
			require.NoError(t, err)
		}
	}
	for _, fault := range []func(){first.Isolate, first.Freeze, first.Stop} {
		require.NoError(t, c.MoveLeader(t.Context(), first))
		fault()
		awaitAnother()
		first.Heal()
		require.NoError(t, first.Restart())
	}
}

func ExampleStart() {
	cluster, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	leader, err := cluster.Leader(context.Background())
	fmt.Println(leader == cluster.Members()[0], err)
	// Output: true <nil>
}

func BenchmarkStart(b *testing.B) {
	for b.Loop() {
		c, err := etcdtest.Start()
		require.NoError(b, err)
		b.StopTimer()
		c.Close()
		b.StartTimer()
	}
}
