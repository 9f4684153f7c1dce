package deadlines

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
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

// writer makes a write that cannot be retried.
type writer func(ctx context.Context, key string) error

func creating(s *store.Store) writer {
	return func(ctx context.Context, key string) error {
		return rig.Second(s.OptimisticPut(ctx, key, nil, 0, store.PutOptions{}))
	}
}

func putting(client *clientv3.Client) writer {
	return func(ctx context.Context, key string) error {
		return rig.Second(client.Put(store.MarkUnknownOutcomes(ctx), key, ""))
	}
}

// These count the writes of a few milliseconds, so they run while no other test does.
func TestWritesRideOutTheLossOfTheLeader(t *testing.T) {
	rig.Slow(t)
	for _, fault := range []struct {
		name    string
		strike  func(*etcdtest.Member)
		allowed int
	}{{"killed", (*etcdtest.Member).Stop, 5}, {"frozen", (*etcdtest.Member).Freeze, 20}} {
		t.Run(fault.name, func(t *testing.T) {
			c, reader := rig.StartThree(t)
			writers := map[string]writer{}
			for name, endpoints := range map[string][]string{"all": c.Config().Endpoints, "followers": c.Config().Endpoints[1:], "one follower": c.Config().Endpoints[2:]} {
				cfg := c.Config()
				cfg.Endpoints = endpoints
				writers["Store, "+name], writers["NewClient, "+name] = creating(rig.Open(t, cfg)), putting(rig.NewClient(t, cfg))
			}
			var mu sync.Mutex
			var running sync.WaitGroup
			results := map[string]map[string]error{}
			for name := range writers {
				results[name] = map[string]error{}
			}
			// A client that has just seen slow writes is rightly slower to suspect the leader. So the fault
			// waits until the last 50 ticks' writes were all prompt, or until it is clear that they never will be.
			const interval, longestWait = 10 * time.Millisecond, 2000
			var pending, calm atomic.Int64
			for i, end, tick := 0, math.MaxInt, time.Tick(interval); i < end; i++ {
				if <-tick; pending.Load() > 0 {
					calm.Store(0)
				}
				if isCalm := calm.Add(1) > 50; end == math.MaxInt && (i >= 100 && isCalm || i == longestWait) {
					end = i + 500
					running.Go(func() { fault.strike(c.Members()[0]) })
				}
				for name, write := range writers {
					pending.Add(1)
					running.Go(func() {
						defer pending.Add(-1)
						key, began := fmt.Sprint("/", name, "/", i), time.Now()
						err := write(rig.Within(t, 8*time.Second), key)
						if time.Since(began) > interval {
							calm.Store(0)
						}
						mu.Lock()
						defer mu.Unlock()
						results[name][key] = err
					})
				}
			}
			running.Wait()
			stored := map[string]bool{}
			for _, key := range rig.KeysOf(rig.Must(reader.List(t.Context(), "/", store.ListOptions{})).Kvs) {
				stored[key] = true
			}
			for name, errs := range results {
				failed := 0
				for key, err := range errs {
					assert.True(t, stored[key] == (err == nil) || errors.Is(err, store.ErrOutcomeUnknown), "%s: %v", key, err)
					if err != nil {
						failed++
					}
				}
				t.Logf("%s: %d of %d failed", name, failed, len(errs))
				assert.LessOrEqual(t, failed, fault.allowed, name)
			}
		})
	}
}

func TestWriteThatIsHeldUntilItsDeadlineIsNotApplied(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c := etcdtest.New(t)
	link, cfg := rig.OwnLink(t, c)
	writers := []writer{creating(rig.Open(t, cfg)), putting(rig.NewClient(t, cfg)), creating(rig.OpenSharing(t, c, cfg))}
	for i, write := range writers {
		require.NoError(t, write(t.Context(), fmt.Sprint("/before/", i)))
	}
	link.Freeze()
	rig.Concurrently(len(writers), func(i int) {
		assert.ErrorIs(t, writers[i](rig.Within(t, time.Second), fmt.Sprint("/overdue/", i)), store.ErrOutcomeUnknown)
		rig.Concurrently(20, func(n int) {
			err := writers[i](rig.Within(t, 300*time.Millisecond), fmt.Sprint("/held/", i, "/", n))
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			assert.NotErrorIs(t, err, store.ErrOutcomeUnknown)
		})
	})
	link.Heal()
	for i, write := range writers {
		require.NoError(t, write(rig.Within(t, rig.Patience), fmt.Sprint("/after/", i)))
	}
	assert.Zero(t, rig.Count(t, rig.Open(t, c.Config()), "/held/"))
}

func TestNewClientDoesNotWaitLongForALearnerThatIsStarting(t *testing.T) {
	rig.Slow(t)
	c := etcdtest.New(t)
	cfg, silent := c.Config(), "http://"+rig.Listen(t).Addr().String()
	require.NoError(t, rig.Second(rig.EtcdClient(t, cfg).MemberAddAsLearner(t.Context(), []string{"http://" + rig.Listen(t).Addr().String()})))
	cfg.Endpoints = append(cfg.Endpoints, silent)
	began := time.Now()
	require.NoError(t, rig.Second(rig.NewClient(t, cfg).Get(rig.Within(t, time.Second), "k")))
	t.Log("the Get took", time.Since(began))
}

func TestSessionOfAClientOutlastsAFrozenLeader(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c, _ := rig.StartThree(t)
	var renewals []<-chan *clientv3.LeaseKeepAliveResponse
	for _, endpoints := range [][]string{c.Config().Endpoints, c.Config().Endpoints[1:]} {
		client := rig.NewClient(t, clientv3.Config{Endpoints: endpoints, Logger: c.Config().Logger})
		renewals = append(renewals, rig.Must(client.KeepAlive(t.Context(), rig.Must(client.Grant(t.Context(), 8)).ID)))
		rig.Receive(t, renewals[len(renewals)-1])
	}
	rig.Lasting(t.Context(), 2400*time.Millisecond) // so that both are about to renew
	c.Members()[0].Freeze()
	for _, answers := range renewals {
		for range 2 {
			assert.NotNil(t, rig.Receive(t, answers))
		}
	}
}
