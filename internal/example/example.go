// Package example spares the packages' Examples their set-up.
package example

import (
	"context"
	"log"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

// Open returns a Store on a new embedded etcd, and a function that ends both.
func Open() (ctx context.Context, s *store.Store, done func()) {
	ctx, etcd := context.Background(), Must(etcdtest.Start())
	s = Must(store.Open(ctx, etcd.Config()))
	return ctx, s, func() {
		_ = s.Close()
		etcd.Close()
	}
}

// Must ends the program on an error.
func Must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
