package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

const megabit = 1_000_000

func eachLink(c *etcdtest.Cluster, do func(*etcdtest.Link)) {
	for _, m := range c.Members() {
		do(m.Link())
	}
}

// dialWith sends each of cfg's connections through dial.
func dialWith(cfg clientv3.Config, dial func(ctx context.Context, address string) (net.Conn, error)) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(dial))
	return cfg
}

func dialTCP(ctx context.Context, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

type countingConn struct {
	net.Conn
	received *atomic.Int64
}

func (c countingConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	c.received.Add(int64(n))
	return n, err
}

// countBytes returns c's configuration, and what it receives from each member.
func countBytes(c *etcdtest.Cluster) (clientv3.Config, []*atomic.Int64) {
	var counts []*atomic.Int64
	byAddress := map[string]*atomic.Int64{}
	for _, m := range c.Members() {
		byAddress[address(m)] = new(atomic.Int64)
		counts = append(counts, byAddress[address(m)])
	}
	return dialWith(c.Config(), func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := dialTCP(ctx, address)
		return countingConn{conn, byAddress[address]}, err
	}), counts
}

// createUntil starts a create every 20 ms until ctx ends, and returns their errors.
func createUntil(ctx context.Context, s *store.Store) error {
	var mu sync.Mutex
	var errs error
	var creating sync.WaitGroup
	for i := 0; ctx.Err() == nil; i++ {
		creating.Go(func() {
			_, err := s.OptimisticPut(context.Background(), fmt.Sprint("/k/", i), nil, 0, store.PutOptions{})
			mu.Lock()
			defer mu.Unlock()
			errs = errors.Join(errs, err)
		})
		lasting(ctx, 20*time.Millisecond)
	}
	creating.Wait()
	return errs
}

func TestStallOfAllLinksFailsNoWrite(t *testing.T) {
	slow(t)
	t.Parallel()
	c, s := startThree(t)
	ctx, stop := context.WithCancel(t.Context())
	creating := background(func() error { return createUntil(ctx, s) })
	for range 2 {
		lasting(ctx, 500*time.Millisecond)
		eachLink(c, (*etcdtest.Link).Freeze)
		lasting(ctx, 3*time.Second)
		eachLink(c, (*etcdtest.Link).Heal)
	}
	stop()
	require.NoError(t, receive(t, creating))
}

func TestStoppedProcessFailsNoWrite(t *testing.T) {
	const variable = "MODREV_TEST_ENDPOINTS"
	if endpoints := os.Getenv(variable); endpoints != "" { // this is the process that is stopped
		s := open(t, clientv3.Config{Endpoints: strings.Split(endpoints, ",")})
		ctx, stop := context.WithCancel(t.Context())
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			stop()
		}()
		require.NoError(t, createUntil(ctx, s))
		return
	}
	slow(t)
	t.Parallel()
	c, s := startThree(t)
	eachLink(c, func(l *etcdtest.Link) { l.SetLatency(100 * time.Millisecond) }) // so that writes are in flight
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	var output strings.Builder
	child.Env, child.Stdout = append(os.Environ(), variable+"="+strings.Join(c.Config().Endpoints, ",")), &output
	input, err := child.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	eventually(t, "it writes", func() bool { return count(t, s, "/k/") > 20 })
	require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	lasting(t.Context(), 8*time.Second)
	before := count(t, s, "/k/")
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	eventually(t, "it writes again", func() bool { return count(t, s, "/k/") > before+20 })
	require.NoError(t, input.Close())
	err = child.Wait()
	require.NoError(t, err, output.String())
}

func TestTransferOnAThinLinkIsMadeOnce(t *testing.T) {
	slow(t)
	t.Parallel()
	for name, transfer := range map[string]func(context.Context, *store.Store) error{
		"get": func(ctx context.Context, s *store.Store) error { return getting(s, "large")(ctx) },
		"list": func(ctx context.Context, s *store.Store) error {
			return second(s.List(ctx, "/p/", store.ListOptions{}))
		},
		"put": func(ctx context.Context, s *store.Store) error {
			return second(s.OptimisticPut(ctx, "new", make([]byte, 1_400_000), 0, store.PutOptions{}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, _ := start(t, etcdtest.WithMembers(3))
			fill(t, c, []string{"large"}, 1_400_000)
			fill(t, c, numbered("/p/", 1400), 1000)
			cfg, received := countBytes(c)
			s := open(t, cfg)
			eachLink(c, func(l *etcdtest.Link) { l.SetBandwidth(1.3 * megabit) }) // it takes 9 s
			require.NoError(t, transfer(within(t, patience), s))
			assert.Less(t, received[0].Load()+received[1].Load()+received[2].Load(), int64(1_700_000))
		})
	}
}

func TestLargeGetsUseEveryLink(t *testing.T) {
	slow(t)
	c, _ := start(t, etcdtest.WithMembers(3))
	keys := numbered("/k/", 128)
	fill(t, c, keys, 100_000)
	cfg, received := countBytes(c)
	s := open(t, cfg)
	eventually(t, "all are healthy", func() bool { return healthy(t, s) == 3 })
	eachLink(c, func(l *etcdtest.Link) { l.SetBandwidth(100 * megabit) })
	concurrently(len(keys), func(i int) {
		for range 3 {
			assert.NoError(t, getting(s, keys[i])(within(t, patience)))
		}
	})
	for _, bytes := range received {
		assert.Greater(t, bytes.Load(), int64(3*128*100_000/10))
	}
}

func TestSmallGetDoesNotWaitBehindLargeOnes(t *testing.T) {
	c, _ := start(t)
	fill(t, c, []string{"large"}, 1<<20)
	cfg, received := countBytes(c)
	s := open(t, cfg)
	get(t, s, "small")
	for range 10 { // it learns the size, and dials for it
		get(t, s, "large")
	}
	c.Members()[0].Link().SetBandwidth(megabit)
	before := received[0].Load()
	for range 16 {
		background(func() error { return getting(s, "large")(t.Context()) })
	}
	eventually(t, "the large ones flow", func() bool { return received[0].Load() > before+50_000 })
	for range 10 {
		get(t, s, "small")
	}
	assert.Less(t, received[0].Load(), before+4<<20)
}

func TestCallsAvoidALeaderThatIsFarAway(t *testing.T) {
	slow(t)
	c, _ := startThree(t)
	var streak atomic.Int64
	s := open(t, intercept(c.Config(), func(method, target string, call func() error) error {
		if method == pb.KV_Range_FullMethodName && streak.Add(1) > 0 && strings.HasSuffix(target, address(c.Members()[0])) {
			streak.Store(0)
		}
		return call()
	}))
	c.Members()[0].Link().SetLatency(300 * time.Millisecond)
	eventually(t, "Gets go to the followers", func() bool {
		get(t, s, "k")
		return streak.Load() >= 200
	})
}

// peakInFlight returns cfg, and the most calls of method that it has had open at once.
func peakInFlight(cfg clientv3.Config, method string) (clientv3.Config, func() int) {
	var mu sync.Mutex
	var open, peak int
	add := func(n int) int {
		mu.Lock()
		defer mu.Unlock()
		open += n
		peak = max(peak, open)
		return peak
	}
	return intercept(cfg, func(called, _ string, call func() error) error {
		if called == method {
			add(1)
			defer add(-1)
		}
		return call()
	}), func() int { return add(0) }
}

func TestFarAwayManyRequestsAreInFlight(t *testing.T) {
	c, _ := start(t)
	keys := numbered("/k/", 2000)
	fill(t, c, keys, 1)
	c.Members()[0].Link().SetLatency(300 * time.Millisecond)
	each := func(call func(s *store.Store, key string) error) func(*store.Store) {
		return func(s *store.Store) {
			assert.NoError(t, call(s, "first"))
			concurrently(16, func(i int) { assert.NoError(t, call(s, keys[i])) })
		}
	}
	for name, tc := range map[string]struct {
		method string
		work   func(*store.Store)
	}{
		"Gets": {pb.KV_Range_FullMethodName, each(func(s *store.Store, key string) error { return getting(s, key)(t.Context()) })},
		"shared writes": {pb.KV_Txn_FullMethodName, each(func(s *store.Store, key string) error {
			return second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{}))
		})},
		"GetMany": {pb.KV_Txn_FullMethodName, func(s *store.Store) {
			many, err := s.GetMany(t.Context(), keys, store.GetOptions{})
			assert.NoError(t, err)
			assert.Equal(t, keys, keysOf(many.Kvs))
		}},
	} {
		cfg, peak := peakInFlight(c.Config(), tc.method)
		tc.work(open(t, cfg, store.WithSharedRevisions()))
		assert.Greater(t, peak(), 8, name)
	}
}

func TestStreamLimitStarvesNoCall(t *testing.T) {
	t.Parallel()
	for name, opt := range map[string]etcdtest.Option{"plain": {}, "TLS": etcdtest.WithTLS()} {
		t.Run(name, func(t *testing.T) {
			_, s := start(t, opt, etcdtest.WithFlags("--max-concurrent-streams=8"))
			var watches []clientv3.WatchChan
			for range 40 { // as an API server has a client for each resource
				events := kubernetesClient(t, s).Watch(within(t, patience), "k", clientv3.WithCreatedNotify())
				require.True(t, receive(t, events).Created)
				watches = append(watches, events)
			}
			concurrently(50, func(int) { assert.NoError(t, second(s.Count(within(t, patience), "", store.CountOptions{}))) })
			set(t, s, "k", "v")
			for _, events := range watches {
				assert.Len(t, receive(t, events).Events, 1)
			}
		})
	}
}

func TestMemberThatTakesOneConnectionServesEverything(t *testing.T) {
	c, _ := start(t)
	var dialled atomic.Bool
	s := open(t, dialWith(c.Config(), func(ctx context.Context, address string) (net.Conn, error) {
		if dialled.Swap(true) {
			return nil, syscall.ECONNREFUSED
		}
		return dialTCP(ctx, address)
	}))
	w := watchInBackground(t, s, "k", store.WatchOptions{})
	assert.Equal(t, set(t, s, "k", strings.Repeat("v", 100_000)), w.next(t).Revision)
}
