package load

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// Receipts is modrev with WithReceipts. It contends only under faults.
const Receipts Contender = "receipts"

const (
	callEvery    = 20 * time.Millisecond
	callDeadline = 5 * time.Second
	// Calls start for calmCalls before the fault, and for faultCalls from it on.
	calmCalls, faultCalls = 50, 250
)

// Fault is something that goes wrong with a cluster of three.
type Fault struct {
	Name   string
	strike func(c *etcdtest.Cluster, leader, follower *etcdtest.Member)
}

// Faults returns them all. Only the stall ends by itself.
func Faults() []Fault {
	return []Fault{
		{"fault/frozen-follower", func(_ *etcdtest.Cluster, _, follower *etcdtest.Member) { follower.Freeze() }},
		{"fault/frozen-leader", func(_ *etcdtest.Cluster, leader, _ *etcdtest.Member) { leader.Freeze() }},
		{"fault/killed-leader", func(_ *etcdtest.Cluster, leader, _ *etcdtest.Member) { leader.Stop() }},
		{"fault/slow-leader", func(_ *etcdtest.Cluster, leader, _ *etcdtest.Member) {
			leader.Link().SetLatency(300 * time.Millisecond)
		}},
		{"fault/stall-of-all", func(c *etcdtest.Cluster, _, _ *etcdtest.Member) {
			for _, m := range c.Members() {
				m.Link().Freeze()
			}
			time.Sleep(3 * time.Second)
			for _, m := range c.Members() {
				m.Link().Heal()
			}
		}},
	}
}

// Tally is how the calls of one contender went.
type Tally struct {
	Calls   int     `json:"calls"`
	Errors  int     `json:"errors"`
	Slow    int     `json:"slow"` // calls that took over 100 ms, errors included
	Slowest float64 `json:"slowestSeconds"`
}

// Add counts other's calls too.
func (t *Tally) Add(other Tally) {
	t.Calls += other.Calls
	t.Errors += other.Errors
	t.Slow += other.Slow
	t.Slowest = max(t.Slowest, other.Slowest)
}

// Run starts a cluster, and strikes it while all contenders call at a steady
// rate, so that they meet the very same fault.
func (f Fault) Run(ctx context.Context) (_ map[Contender]Tally, err error) {
	c, err := etcdtest.Start(etcdtest.WithMembers(3))
	if err != nil {
		return nil, err
	}
	defer c.Close()
	if err := c.MoveLeader(ctx, c.Members()[0]); err != nil {
		return nil, err
	}
	theirs, err := kubernetes.New(c.Config())
	if err != nil {
		return nil, err
	}
	defer func() { _ = theirs.Close() }()
	ours, err := newClient(c.Config())
	if err != nil {
		return nil, err
	}
	defer func() { _ = ours.Close() }()
	clients := map[Contender]client{Peer: &peer{Client: theirs}, Client: ours}
	for who, opt := range map[Contender]store.Option{Modrev: {}, Receipts: store.WithReceipts("/receipts/")} {
		s, err := store.Open(ctx, c.Config(), opt)
		if err != nil {
			return nil, err
		}
		defer func() { _ = s.Close() }()
		clients[who] = modrev{s}
	}
	// Each contender updates keys of its own, which are made here.
	key := func(who Contender, i int) string { return keyName(fmt.Sprintf("/%s/", who), i) }
	revisions := map[Contender][]int64{}
	for who := range clients {
		b := Bench{peer: &peer{Client: theirs}, value: value}
		revisions[who], err = b.store(ctx, calmCalls+faultCalls, func(i int) string { return key(who, i) })
		if err != nil {
			return nil, err
		}
	}

	var mu sync.Mutex
	var running sync.WaitGroup
	var wrong error
	tallies := map[Contender]Tally{}
	for i, tick := 0, time.Tick(callEvery); i < calmCalls+faultCalls && ctx.Err() == nil; i++ {
		<-tick
		if i == calmCalls {
			running.Go(func() { f.strike(c, c.Members()[0], c.Members()[1]) })
		}
		for who, client := range clients {
			running.Go(func() {
				one, err := timeCall(ctx, client, i, key(who, i), revisions[who][i])
				mu.Lock()
				defer mu.Unlock()
				one.Add(tallies[who])
				tallies[who] = one
				if errors.Is(err, errWrongAnswer) {
					wrong = fmt.Errorf("%s, %s: %w", f.Name, who, err)
				}
			})
		}
	}
	running.Wait()
	return tallies, errors.Join(wrong, ctx.Err())
}

// timeCall makes a Get, an update or a create, in turn.
func timeCall(ctx context.Context, c client, i int, key string, revision int64) (Tally, error) {
	ctx, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	began := time.Now()
	var err error
	if i%3 == 0 {
		kv, failure := c.get(ctx, key)
		err = expect(kv.GetModRevision() == revision, failure)
	} else {
		if i%3 == 2 {
			key, revision = key+"/new", 0
		}
		v, failure := c.put(ctx, key, value, revision)
		err = expect(v.Succeeded, failure)
	}
	t := Tally{Calls: 1, Slowest: time.Since(began).Seconds()}
	if t.Slowest > 0.1 {
		t.Slow = 1
	}
	if err != nil {
		t.Errors = 1
	}
	return t, err
}
