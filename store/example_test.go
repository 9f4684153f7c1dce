package store_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/internal/example"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func ExampleOpen() {
	etcd := example.Must(etcdtest.Start())
	defer etcd.Close()

	ctx := context.Background()
	s, err := store.Open(ctx, etcd.Config(), store.WithReceipts("/receipts/"))
	if err != nil {
		fmt.Println(err)
		return
	}
	defer func() { _ = s.Close() }()

	got, err := s.Get(ctx, "/pods/web", store.GetOptions{})
	fmt.Println(got.KV == nil, err)
	// Output: true <nil>
}

func ExampleStore_OptimisticPut() {
	ctx, s, done := example.Open()
	defer done()

	for _, value := range []string{"first", "second"} {
		put, err := s.OptimisticPut(ctx, "/pods/web", []byte(value), 0, store.PutOptions{GetOnFailure: true})
		switch {
		case errors.Is(err, store.ErrOutcomeUnknown):
			log.Println("may have been applied:", err)
		case err != nil:
			log.Println("not applied:", err)
		case put.Succeeded:
			fmt.Println("applied at revision", put.Revision)
		default:
			fmt.Printf("lost to %q\n", put.KV.Value)
		}
	}
	// Output:
	// applied at revision 2
	// lost to "first"
}

func ExampleStore_Commit() {
	ctx, s, done := example.Open()
	defer done()
	old := example.Must(s.OptimisticPut(ctx, "/old", []byte("v"), 0, store.PutOptions{}))

	renamed, err := s.Commit(ctx, txn.Request{Writes: []txn.Write{
		{Key: "/old", Delete: true, ExpectedRevision: old.Revision},
		{Key: "/new", Value: []byte("v")},
	}})
	fmt.Println(renamed.Succeeded, err)
	// Output: true <nil>
}

func ExampleStore_Pages() {
	ctx, s, done := example.Open()
	defer done()
	for _, key := range []string{"/pods/a", "/pods/b", "/pods/c"} {
		example.Must(s.OptimisticPut(ctx, key, nil, 0, store.PutOptions{}))
	}

	for page, err := range s.Pages(ctx, "/pods/", store.ListOptions{Limit: 2}) {
		fmt.Println(len(page.Kvs), "of", page.Count, err)
	}
	// Output:
	// 2 of 3 <nil>
	// 1 of 1 <nil>
}

func ExampleStore_Update() {
	ctx, s, done := example.Open()
	defer done()

	for range 2 {
		updated, err := s.Update(ctx, "/tally", func(current *mvccpb.KeyValue) (*store.Edit, error) {
			return &store.Edit{Value: append(current.GetValue(), '|')}, nil
		}, store.UpdateOptions{})
		fmt.Println(string(updated.KV.GetValue()), err)
	}
	// Output:
	// | <nil>
	// || <nil>
}

func ExampleStore_Watch() {
	ctx, s, done := example.Open()
	defer done()
	listed := example.Must(s.List(ctx, "/pods/", store.ListOptions{}))
	example.Must(s.OptimisticPut(ctx, "/pods/web", nil, 0, store.PutOptions{}))

	for changes, err := range s.Watch(ctx, "/pods/", store.WatchOptions{AfterRevision: listed.Revision}) {
		for _, event := range changes.Events {
			fmt.Println(changes.Revision, event.Type, string(event.Kv.Key))
		}
		if err != nil || len(changes.Events) > 0 {
			break
		}
	}
	// Output: 2 PUT /pods/web
}

func ExampleStore_WaitFor() {
	ctx, s, done := example.Open()
	defer done()
	go func() { _, _ = s.OptimisticPut(ctx, "/pods/web", []byte("ready"), 0, store.PutOptions{}) }()

	ready, err := s.WaitFor(ctx, "/pods/web", func(kv *mvccpb.KeyValue) (bool, error) {
		return string(kv.GetValue()) == "ready", nil
	})
	fmt.Println(ready.KV.GetModRevision(), err)
	// Output: 2 <nil>
}

func ExampleStore_Kubernetes() {
	ctx, s, done := example.Open()
	defer done()

	client := example.Must(s.Kubernetes()) // in place of kubernetes.New(cfg)
	defer func() { _ = client.Close() }()
	put, err := client.Kubernetes.OptimisticPut(ctx, "/pods/web", nil, 0, kubernetes.PutOptions{})
	fmt.Println(put.Succeeded, err)
	// Output: true <nil>
}
