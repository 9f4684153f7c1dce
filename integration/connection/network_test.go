package connection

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
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

const megabit = 1_000_000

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
		rig.Lasting(ctx, 20*time.Millisecond)
	}
	creating.Wait()
	return errs
}

func TestStallOfAllLinksFailsNoWrite(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c, s := rig.StartThree(t)
	ctx, stop := context.WithCancel(t.Context())
	creating := rig.Background(func() error { return createUntil(ctx, s) })
	for range 2 {
		rig.Lasting(ctx, 500*time.Millisecond)
		rig.EachLink(c, (*etcdtest.Link).Freeze)
		rig.Lasting(ctx, 3*time.Second)
		rig.EachLink(c, (*etcdtest.Link).Heal)
	}
	stop()
	require.NoError(t, rig.Receive(t, creating))
}

func TestStoppedProcessFailsNoWrite(t *testing.T) {
	const variable = "MODREV_TEST_ENDPOINTS"
	if endpoints := os.Getenv(variable); endpoints != "" { // this is the process that is stopped
		s := rig.Open(t, clientv3.Config{Endpoints: strings.Split(endpoints, ",")})
		ctx, stop := context.WithCancel(t.Context())
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			stop()
		}()
		require.NoError(t, createUntil(ctx, s))
		return
	}
	rig.Slow(t)
	t.Parallel()
	c, s := rig.StartThree(t)
	rig.EachLink(c, func(l *etcdtest.Link) { l.SetLatency(100 * time.Millisecond) }) // so that writes are in flight
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	var output strings.Builder
	child.Env, child.Stdout = append(os.Environ(), variable+"="+strings.Join(c.Config().Endpoints, ",")), &output
	input, err := child.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	rig.Eventually(t, "it writes", func() bool { return rig.Count(t, s, "/k/") > 20 })
	require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	rig.Lasting(t.Context(), 8*time.Second)
	before := rig.Count(t, s, "/k/")
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	rig.Eventually(t, "it writes again", func() bool { return rig.Count(t, s, "/k/") > before+20 })
	require.NoError(t, input.Close())
	err = child.Wait()
	require.NoError(t, err, output.String())
}

func TestTransferOnAThinLinkIsMadeOnce(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	for name, transfer := range map[string]func(context.Context, *store.Store) error{
		"get": func(ctx context.Context, s *store.Store) error { return rig.Getting(s, "large")(ctx) },
		"list": func(ctx context.Context, s *store.Store) error {
			return rig.Second(s.List(ctx, "/p/", store.ListOptions{}))
		},
		"put": func(ctx context.Context, s *store.Store) error {
			return rig.Second(s.OptimisticPut(ctx, "new", make([]byte, 1_400_000), 0, store.PutOptions{}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, _ := rig.Start(t, etcdtest.WithMembers(3))
			rig.Fill(t, c, []string{"large"}, 1_400_000)
			rig.Fill(t, c, rig.Numbered("/p/", 1400), 1000)
			cfg, received := rig.CountBytes(c)
			s := rig.Open(t, cfg)
			rig.EachLink(c, func(l *etcdtest.Link) { l.SetBandwidth(1.3 * megabit) }) // it takes 9 s
			require.NoError(t, transfer(rig.Within(t, rig.Patience), s))
			assert.Less(t, received[0].Load()+received[1].Load()+received[2].Load(), int64(1_700_000))
		})
	}
}

func TestLargeGetsUseEveryLink(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t, etcdtest.WithMembers(3))
	keys := rig.Numbered("/k/", 128)
	rig.Fill(t, c, keys, 100_000)
	cfg, received := rig.CountBytes(c)
	s := rig.Open(t, cfg)
	rig.Eventually(t, "all are healthy", func() bool { return rig.Healthy(t, s) == 3 })
	rig.EachLink(c, func(l *etcdtest.Link) { l.SetBandwidth(100 * megabit) })
	rig.Concurrently(len(keys), func(i int) {
		for range 3 {
			assert.NoError(t, rig.Getting(s, keys[i])(rig.Within(t, rig.Patience)))
		}
	})
	for _, bytes := range received {
		assert.Greater(t, bytes.Load(), int64(3*128*100_000/10))
	}
}

func TestSmallGetDoesNotWaitBehindLargeOnes(t *testing.T) {
	c, _ := rig.Start(t)
	rig.Fill(t, c, []string{"large"}, 1<<20)
	cfg, received := rig.CountBytes(c)
	var last atomic.Pointer[grpc.ClientConn] // of a Get
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if strings.Contains(method, ".KV/") && !rig.IsProbe(request) {
				last.Store(cc)
			}
			return next(ctx, method, request, reply, cc, opts...)
		}))
	s := rig.Open(t, cfg)
	rig.Get(t, s, "small")
	small := last.Load()
	rig.Eventually(t, "it has learned the size, and has a connection for it", func() bool {
		rig.Get(t, s, "large")
		return last.Load() != small
	})
	c.Members()[0].Link().SetBandwidth(megabit)
	before := received[0].Load()
	for range 16 {
		rig.Background(func() error { return rig.Getting(s, "large")(t.Context()) })
	}
	rig.Eventually(t, "the large ones flow", func() bool { return received[0].Load() > before+50_000 })
	for range 10 {
		rig.Get(t, s, "small")
	}
	assert.Less(t, received[0].Load(), before+4<<20)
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
	return rig.Intercept(cfg, func(called, _ string, call func() error) error {
		if called == method {
			add(1)
			defer add(-1)
		}
		return call()
	}), func() int { return add(0) }
}

func TestFarAwayManyRequestsAreInFlight(t *testing.T) {
	c, _ := rig.Start(t)
	keys := rig.Numbered("/k/", 2000)
	rig.Fill(t, c, keys, 1)
	c.Members()[0].Link().SetLatency(300 * time.Millisecond)
	each := func(call func(s *store.Store, key string) error) func(*store.Store) {
		return func(s *store.Store) {
			assert.NoError(t, call(s, "first"))
			rig.Concurrently(16, func(i int) { assert.NoError(t, call(s, keys[i])) })
		}
	}
	for name, tc := range map[string]struct {
		method string
		work   func(*store.Store)
	}{
		"Gets": {pb.KV_Range_FullMethodName, each(func(s *store.Store, key string) error { return rig.Getting(s, key)(t.Context()) })},
		"shared writes": {pb.KV_Txn_FullMethodName, each(func(s *store.Store, key string) error {
			return rig.Second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{}))
		})},
		"GetMany": {pb.KV_Txn_FullMethodName, func(s *store.Store) {
			many, err := s.GetMany(t.Context(), keys, store.GetOptions{})
			assert.NoError(t, err)
			assert.Equal(t, keys, rig.KeysOf(many.Kvs))
		}},
	} {
		cfg, peak := peakInFlight(c.Config(), tc.method)
		tc.work(rig.OpenSharing(t, c, cfg))
		assert.Greater(t, peak(), 8, name)
	}
}

func TestStreamLimitStarvesNoCall(t *testing.T) {
	t.Parallel()
	for name, opt := range map[string]etcdtest.Option{"plain": {}, "TLS": etcdtest.WithTLS()} {
		t.Run(name, func(t *testing.T) {
			_, s := rig.Start(t, opt, etcdtest.WithFlags("--max-concurrent-streams=8"))
			var watches []clientv3.WatchChan
			for range 40 { // as an API server has a client for each resource
				events := rig.KubernetesClient(t, s).Watch(rig.Within(t, rig.Patience), "k", clientv3.WithCreatedNotify())
				require.True(t, rig.Receive(t, events).Created)
				watches = append(watches, events)
			}
			rig.Concurrently(50, func(int) {
				assert.NoError(t, rig.Second(s.Count(rig.Within(t, rig.Patience), "", store.CountOptions{})))
			})
			rig.Set(t, s, "k", "v")
			for _, events := range watches {
				assert.Len(t, rig.Receive(t, events).Events, 1)
			}
		})
	}
}

func TestMemberThatTakesOneConnectionServesEverything(t *testing.T) {
	c, _ := rig.Start(t)
	var dialled atomic.Bool
	s := rig.Open(t, rig.DialWith(c.Config(), func(ctx context.Context, address string) (net.Conn, error) {
		if dialled.Swap(true) {
			return nil, syscall.ECONNREFUSED
		}
		return rig.DialTCP(ctx, address)
	}))
	w := rig.WatchInBackground(t, s, "k", store.WatchOptions{})
	assert.Equal(t, rig.Set(t, s, "k", strings.Repeat("v", 100_000)), w.Next(t).Revision)
}
