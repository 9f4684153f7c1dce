// Command service-discovery registers two instances of a service, and follows them with a mirror
// while one instance crashes and etcd goes down. Everything runs in this process, on embedded etcd.
package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

const prefix, ttl = "/services/web/", 3 * time.Second

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	etcd := must(etcdtest.Start())
	defer etcd.Close()

	// Each instance would be a process with a Store of its own. Register is all that it has to call.
	a, b := must(store.Open(ctx, etcd.Config())), must(store.Open(ctx, etcd.Config()))
	defer a.Close()
	registration := must(a.Register(ctx, prefix+"a", []byte("10.0.0.1:80"), ttl))
	must(b.Register(ctx, prefix+"b", []byte("10.0.0.2:80"), ttl))

	// The consumer keeps a copy of the prefix, so a lookup sends no request.
	consumer := must(store.Open(ctx, etcd.Config()))
	defer consumer.Close()
	instances := must(mirror.Open(ctx, consumer, prefix, mirror.Options{}))
	defer func() { check(instances.Close()) }()
	fmt.Println("at the start:", addresses(ctx, instances))

	// Instance b goes away without unregistering, so its key expires.
	check(b.Close())
	awaitCount(ctx, instances, 1)
	fmt.Println("after b has crashed:", addresses(ctx, instances))

	// etcd goes down for longer than the TTL. The consumer still knows what it knew.
	etcd.Members()[0].Stop()
	await(ctx, func() bool { return registration.Err() != nil })
	fmt.Println("while etcd is down:", addresses(ctx, instances))

	// When etcd is back, instance a is registered again without any code of its own.
	check(etcd.Members()[0].Restart())
	await(ctx, func() bool { return registration.Err() == nil })
	awaitCount(ctx, instances, 1)
	fmt.Println("after the outage:", addresses(ctx, instances))

	check(registration.Close(ctx))
	awaitCount(ctx, instances, 0)
	fmt.Println("after a has shut down:", addresses(ctx, instances))
}

func addresses(ctx context.Context, instances *mirror.Mirror) (all []string) {
	for _, kv := range must(instances.List(ctx, prefix, mirror.ReadOptions{})).Kvs {
		all = append(all, string(kv.Value))
	}
	return all
}

// awaitCount follows the mirror's changes until it has n instances.
func awaitCount(ctx context.Context, instances *mirror.Mirror, n int) {
	for _, err := range instances.Watch(ctx, prefix) {
		if check(err); len(addresses(ctx, instances)) == n {
			return
		}
	}
}

func await(ctx context.Context, condition func() bool) {
	for ; !condition(); time.Sleep(10 * time.Millisecond) {
		check(ctx.Err())
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
