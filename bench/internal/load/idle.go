package load

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
	"github.com/modrev-kv/modrev/store"
)

const (
	sessionTTL              = 6 * time.Second
	idleSettle              = 3 * time.Second
	agentTTL, agentGetEvery = 15 * time.Second, 2 * time.Second
)

// Idle is a crowd of things that only wait. Each function starts the ith of
// them, to last until ctx ends.
type Idle struct {
	Name    string
	Members int
	n       int
	idling  time.Duration // that is measured
	apart   bool          // each has a client of its own
	theirs  func(ctx context.Context, c *clientv3.Client, i int) error
	ours    func(ctx context.Context, s *store.Store, i int) error
}

// Idles returns them all.
func Idles() []Idle {
	return []Idle{
		{"idle/10000-waits", 1, 10_000, 6 * time.Second, false, peerWait, modrevWait},
		{"idle/150-agents", 3, 150, 45 * time.Second, true, peerAgent, modrevAgent},
		{"idle/2000-sessions", 1, 2000, 6 * time.Second, false, func(ctx context.Context, c *clientv3.Client, _ int) error {
			_, err := concurrency.NewSession(c, concurrency.WithContext(ctx), concurrency.WithTTL(int(sessionTTL.Seconds())))
			return err
		}, func(ctx context.Context, s *store.Store, _ int) error {
			_, err := s.NewSession(ctx, sessionTTL)
			return err
		}},
	}
}

func peerWait(ctx context.Context, c *clientv3.Client, i int) error {
	reply, err := c.Get(ctx, keyName("/", i))
	if err == nil {
		events := c.Watch(ctx, keyName("/", i), clientv3.WithRev(reply.Header.Revision+1))
		go func() { <-events }()
	}
	return err
}

func modrevWait(ctx context.Context, s *store.Store, i int) error {
	started := make(chan error, 2)
	go func() {
		_, err := s.WaitFor(ctx, keyName("/", i), func(*mvccpb.KeyValue) (bool, error) {
			started <- nil
			return false, nil
		})
		started <- err
	}()
	return <-started
}

// An agent has a watch and a session, and makes a Get now and then.
func peerAgent(ctx context.Context, c *clientv3.Client, i int) error {
	go poll(ctx, func() { _, _ = c.Get(ctx, keyName("/", i)) })
	if _, err := concurrency.NewSession(c, concurrency.WithContext(ctx), concurrency.WithTTL(int(agentTTL.Seconds()))); err != nil {
		return err
	}
	return peerWait(ctx, c, i)
}

func modrevAgent(ctx context.Context, s *store.Store, i int) error {
	go poll(ctx, func() { _, _ = s.Get(ctx, keyName("/", i), store.GetOptions{}) })
	go s.Watch(ctx, keyName("/", i), store.WatchOptions{})(func(store.Changes, error) bool { return true })
	_, err := s.NewSession(ctx, agentTTL)
	return err
}

func poll(ctx context.Context, get func()) {
	time.Sleep(rand.N(agentGetEvery))
	for ticks := time.Tick(agentGetEvery); ctx.Err() == nil; <-ticks {
		get()
	}
}

// Cost is what an idle crowd takes, beyond what was in use before it came.
type Cost struct {
	EtcdCores    float64 `json:"etcdCores"` // with etcd's own idling
	EtcdRequests float64 `json:"etcdRequestsPerSecond"`
	EtcdBytes    float64 `json:"etcdResidentBytes"`
	ClientBytes  float64 `json:"clientHeapAndStackBytes"`
}

// Run measures the crowd of one contender, on an etcd of its own.
func (d Idle) Run(ctx context.Context, program string, who Contender) (Cost, error) {
	etcd, err := benchetcd.Start(ctx, program, d.Members, 0)
	if err != nil {
		return Cost{}, err
	}
	defer etcd.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	etcd.Config.Context = ctx // closes either client
	connect := func() (start func(i int) error, _ error) {
		if who == Modrev {
			s, err := store.Open(ctx, etcd.Config)
			return func(i int) error { return d.ours(ctx, s, i) }, err
		}
		c, err := clientv3.New(etcd.Config)
		if err == nil {
			context.AfterFunc(ctx, func() { _ = c.Close() })
		}
		return func(i int) error { return d.theirs(ctx, c, i) }, err
	}

	var start func(i int) error
	empty, own := etcd.Usage(ctx), ownBytes()
	var starting errgroup.Group
	starting.SetLimit(16)
	for i := range d.n {
		if i == 0 || d.apart {
			if start, err = connect(); err != nil {
				return Cost{}, err
			}
		}
		start := start
		starting.Go(func() error { return start(i) })
	}
	if err := starting.Wait(); err != nil {
		return Cost{}, fmt.Errorf("%s, %s: %w", d.Name, who, err)
	}
	time.Sleep(idleSettle)
	before := etcd.Usage(ctx)
	time.Sleep(d.idling)
	after := etcd.Usage(ctx)
	return Cost{
		EtcdCores: (after.CPU - before.CPU) / d.idling.Seconds(), EtcdRequests: (after.Requests - before.Requests) / d.idling.Seconds(),
		EtcdBytes: after.Resident - empty.Resident, ClientBytes: ownBytes() - own,
	}, ctx.Err()
}

func ownBytes() float64 {
	runtime.GC()
	runtime.GC() // stacks shrink by halves
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse)
}
