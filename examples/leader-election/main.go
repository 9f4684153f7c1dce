// Command leader-election elects a leader on embedded etcd, cuts it off, and
// shows that its successor takes over and that its late write is refused.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	etcd, err := etcdtest.Start()
	if err != nil {
		return err
	}
	defer etcd.Close()
	link, err := etcd.Members()[0].NewLink()
	if err != nil {
		return err
	}
	a, err := store.Open(ctx, clientv3.Config{Endpoints: []string{link.Endpoint()}})
	if err != nil {
		return err
	}
	defer func() { _ = a.Close() }()
	b, err := store.Open(ctx, etcd.Config())
	if err != nil {
		return err
	}
	defer func() { _ = b.Close() }()

	first, err := lead(ctx, a, "a")
	if err != nil {
		return err
	}
	link.Cut()
	second, err := lead(ctx, b, "b") // waits until a's tenure has run out
	if err != nil {
		return err
	}
	fmt.Println("a had stopped, being unable to renew:", errors.Is(context.Cause(first.Context()), lease.ErrUnavailable))

	link.Heal()
	fmt.Println("a's late write is refused:", errors.Is(schedule(ctx, a, first.Lease()), store.ErrGuardFailed))
	return second.Release(ctx)
}

// lead waits for the leadership, and does some work with it.
func lead(ctx context.Context, s *store.Store, name string) (*lease.Hold, error) {
	hold, err := s.Leases("/leases/").Acquire(ctx, "scheduler", name, 3*time.Second)
	if err != nil {
		return nil, err
	}
	fmt.Printf("%s leads, after %d changes of holder\n", name, hold.Lease().Transitions)
	return hold, schedule(hold.Context(), s, hold.Lease())
}

// schedule writes only while l's tenure stands, whatever this process believes.
func schedule(ctx context.Context, s *store.Store, l lease.Lease) error {
	_, err := s.Update(ctx, "/plan", func(*mvccpb.KeyValue) (*store.Edit, error) {
		return &store.Edit{Value: []byte("made by " + l.Holder)}, nil
	}, store.UpdateOptions{Guards: []txn.Guard{l.Guard()}})
	return err
}
