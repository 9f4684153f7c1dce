package lease_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func ExampleRegistry_Acquire() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	hold, err := s.Leases("/leases/").Acquire(ctx, "scheduler", "node-1", 15*time.Second)
	if err != nil {
		log.Fatal(err)
	}
	guarded := store.PutOptions{Guards: []txn.Guard{hold.Lease().Guard()}}
	_, err = s.OptimisticPut(hold.Context(), "/plans/1", nil, 0, guarded)
	fmt.Println(err)

	fmt.Println(hold.Release(ctx), errors.Is(context.Cause(hold.Context()), lease.ErrReleased))
	_, err = s.OptimisticPut(ctx, "/plans/2", nil, 0, guarded)
	fmt.Println(err)
	// Output:
	// <nil>
	// <nil> true
	// modrev: put "/plans/2": guard failed: "/leases/scheduler/tenure" is at revision 0, not 2
}

func ExampleSession_Valid() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	session, err := s.NewSession(ctx, 15*time.Second)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(session.Valid(), session.Close(ctx), session.Valid())
	// Output: true <nil> false
}
