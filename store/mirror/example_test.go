package mirror_test

import (
	"context"
	"fmt"
	"log"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

func ExampleOpen() {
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
	pods, err := mirror.Open(ctx, s, "/pods/", mirror.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = pods.Close() }()

	put, err := s.OptimisticPut(ctx, "/pods/web", []byte("v1"), 0, store.PutOptions{})
	if err != nil {
		log.Fatal(err)
	}
	got, err := pods.Get(ctx, "/pods/web", mirror.ReadOptions{MinRevision: put.Revision})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(got.KV.Value), got.Revision)
	// Output: v1 2
}
