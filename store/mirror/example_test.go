package mirror_test

import (
	"fmt"

	"github.com/modrev-kv/modrev/internal/example"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

func ExampleOpen() {
	ctx, s, done := example.Open()
	defer done()
	pods := example.Must(mirror.Open(ctx, s, "/pods/", mirror.Options{}))
	defer func() { _ = pods.Close() }()

	put := example.Must(s.OptimisticPut(ctx, "/pods/web", []byte("v1"), 0, store.PutOptions{}))
	got := example.Must(pods.Get(ctx, "/pods/web", mirror.ReadOptions{MinRevision: put.Revision}))
	fmt.Println(string(got.KV.Value), got.Revision)
	// Output: v1 2
}
