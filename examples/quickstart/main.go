// Command quickstart is the README's program.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func main() {
	ctx := context.Background()
	etcd, err := etcdtest.Start() // embedded; for your own, pass a clientv3.Config to Open
	check(err)
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	check(err)
	defer func() { check(s.Close()) }()

	created, err := s.OptimisticPut(ctx, "/pods/web", []byte("v1"), 0, store.PutOptions{})
	check(err)
	again, err := s.OptimisticPut(ctx, "/pods/web", []byte("v2"), 0, store.PutOptions{GetOnFailure: true})
	check(err)
	fmt.Println(created.Succeeded, again.Succeeded, string(again.KV.Value)) // true false v1
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
