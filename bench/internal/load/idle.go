package load

import (
	"context"
	"fmt"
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
	sessionTTL         = 6 * time.Second
	idleSettle, idling = 3 * time.Second, 6 * time.Second
)

// Idle is a crowd of things that only wait. Each function starts the ith of
// them, to last until ctx ends.
type Idle struct {
	Name   string
	n      int
	theirs func(ctx context.Context, c *clientv3.Client, i int) error
	ours   func(ctx context.Context, s *store.Store, i int) error
}

// Idles returns them all.
func Idles() []Idle {
	return []Idle{
		{"idle/10000-waits", 10_000, peerWait, modrevWait},
		{"idle/2000-sessions", 2000, func(ctx context.Context, c *clientv3.Client, _ int) error {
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

// Cost is what an idle crowd takes, beyond what was in use before it came.
type Cost struct {
	EtcdCores   float64 `json:"etcdCores"` // with etcd's own idling
	EtcdBytes   float64 `json:"etcdResidentBytes"`
	ClientBytes float64 `json:"clientHeapAndStackBytes"`
}

// Run measures the crowd of one contender, on an etcd of its own.
func (d Idle) Run(ctx context.Context, program string, who Contender) (Cost, error) {
	etcd, err := benchetcd.Start(ctx, program, 1, 0)
	if err != nil {
		return Cost{}, err
	}
	defer etcd.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	etcd.Config.Context = ctx // closes either client
	var start func(i int) error
	if who == Peer {
		c, err := clientv3.New(etcd.Config)
		if err != nil {
			return Cost{}, err
		}
		defer func() { _ = c.Close() }()
		start = func(i int) error { return d.theirs(ctx, c, i) }
	} else {
		s, err := store.Open(ctx, etcd.Config)
		if err != nil {
			return Cost{}, err
		}
		start = func(i int) error { return d.ours(ctx, s, i) }
	}

	empty, own := etcd.Usage(ctx), ownBytes()
	var starting errgroup.Group
	starting.SetLimit(16)
	for i := range d.n {
		starting.Go(func() error { return start(i) })
	}
	if err := starting.Wait(); err != nil {
		return Cost{}, fmt.Errorf("%s, %s: %w", d.Name, who, err)
	}
	time.Sleep(idleSettle)
	before := etcd.Usage(ctx)
	time.Sleep(idling)
	after := etcd.Usage(ctx)
	return Cost{
		EtcdCores: (after.CPU - before.CPU) / idling.Seconds(), EtcdBytes: after.Resident - empty.Resident, ClientBytes: ownBytes() - own,
	}, ctx.Err()
}

func ownBytes() float64 {
	runtime.GC()
	runtime.GC() // stacks shrink by halves
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse)
}
