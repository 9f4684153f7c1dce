package store_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

func ExampleOpen() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config(), store.WithReceipts("/receipts/"))
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	got, err := s.Get(ctx, "/pods/web", store.GetOptions{})
	fmt.Println(got.KV == nil, err)
	// Output: true <nil>
}

func ExampleStore_OptimisticPut() {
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
	old, err := s.OptimisticPut(ctx, "/old", []byte("v"), 0, store.PutOptions{})
	if err != nil {
		log.Fatal(err)
	}

	renamed, err := s.Commit(ctx, txn.Request{Writes: []txn.Write{
		{Key: "/old", Delete: true, ExpectedRevision: old.Revision},
		{Key: "/new", Value: []byte("v")},
	}})
	fmt.Println(renamed.Succeeded, err)
	// Output: true <nil>
}

func ExampleStore_Pages() {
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
	for _, key := range []string{"/pods/a", "/pods/b", "/pods/c"} {
		if _, err := s.OptimisticPut(ctx, key, nil, 0, store.PutOptions{}); err != nil {
			log.Fatal(err)
		}
	}

	for page, err := range s.Pages(ctx, "/pods/", store.ListOptions{Limit: 2}) {
		fmt.Println(len(page.Kvs), "of", page.Count, err)
	}
	// Output:
	// 2 of 3 <nil>
	// 1 of 1 <nil>
}

func ExampleStore_Update() {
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
	listed, err := s.List(ctx, "/pods/", store.ListOptions{})
	if err != nil {
		log.Fatal(err)
	}
	if _, err := s.OptimisticPut(ctx, "/pods/web", nil, 0, store.PutOptions{}); err != nil {
		log.Fatal(err)
	}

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
	go func() { _, _ = s.OptimisticPut(ctx, "/pods/web", []byte("ready"), 0, store.PutOptions{}) }()

	ready, err := s.WaitFor(ctx, "/pods/web", func(kv *mvccpb.KeyValue) (bool, error) {
		return string(kv.GetValue()) == "ready", nil
	})
	fmt.Println(ready.KV.GetModRevision(), err)
	// Output: 2 <nil>
}

func ExampleStore_Kubernetes() {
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

	client, err := s.Kubernetes() // in place of kubernetes.New(cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = client.Close() }()
	put, err := client.Kubernetes.OptimisticPut(ctx, "/pods/web", nil, 0, kubernetes.PutOptions{})
	fmt.Println(put.Succeeded, err)
	// Output: true <nil>
}

func ExampleStore_NewSession() {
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
	register := func(*mvccpb.KeyValue) (*store.Edit, error) { return &store.Edit{LeaseID: session.ID()}, nil }
	if _, err := s.Update(ctx, "/nodes/a", register, store.UpdateOptions{}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(session.Close(ctx))
	fmt.Println(s.Count(ctx, "/nodes/", store.CountOptions{}))
	// Output:
	// <nil>
	// 0 <nil>
}

func ExampleStore_Transact() {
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
	if _, err := s.OptimisticPut(ctx, "/queued/a", []byte("job"), 0, store.PutOptions{}); err != nil {
		log.Fatal(err)
	}

	for range 2 {
		fmt.Println(s.Transact(ctx, func(tx *store.Tx) error {
			job, err := tx.Get("/queued/a")
			if err != nil || job == nil {
				return err
			}
			return errors.Join(
				tx.Write("/queued/a", store.Edit{Delete: true}),
				tx.Write("/running/a", store.Edit{Value: job.Value}))
		}, store.TransactOptions{}))
	}
	// Output:
	// {true 3} <nil>
	// {false 3} <nil>
}

func ExampleStore_DeletePrefix() {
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
	written, err := s.Commit(ctx, txn.Request{Writes: []txn.Write{{Key: "/red/a"}, {Key: "/red/b"}, {Key: "/blue/a"}}})
	if err != nil {
		log.Fatal(err)
	}

	deleted, err := s.DeletePrefix(ctx, "/red/", store.DeletePrefixOptions{UnchangedSince: written.Revision})
	fmt.Println(deleted.Succeeded, deleted.Deleted, err)
	// Output: true 2 <nil>
}

func ExampleNewClient() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	cfg := etcd.Config()

	client, err := store.NewClient(cfg) // in place of clientv3.New(cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = client.Close() }()
	if _, err := client.Put(ctx, "/pods/web", "v1"); err != nil {
		log.Fatal(err)
	}
	got, err := client.Get(ctx, "/pods/web")
	fmt.Println(string(got.Kvs[0].Value), err)
	// Output: v1 <nil>
}

func ExampleTx_Count() {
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

	for _, name := range []string{"a", "b", "c"} {
		_, err := s.Transact(ctx, func(tx *store.Tx) error {
			if n, err := tx.Count("/jobs/red/"); err != nil || n >= 2 {
				return cmp.Or(err, errors.New("over quota"))
			}
			return tx.Write("/jobs/red/"+name, store.Edit{})
		}, store.TransactOptions{})
		fmt.Println(err)
	}
	// Output:
	// <nil>
	// <nil>
	// modrev: transact: over quota
}

func ExampleTx_List() {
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

	_, err = s.Transact(ctx, func(tx *store.Tx) error {
		if err := tx.Write("/jobs/red/a", store.Edit{}); err != nil {
			return err
		}
		jobs, err := tx.List("/jobs/")
		for _, kv := range jobs {
			fmt.Println(string(kv.Key))
		}
		return err
	}, store.TransactOptions{})
	fmt.Println(err)
	// Output:
	// /jobs/red/a
	// <nil>
}

func ExampleStore_Client() {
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

	client, err := s.Client() // for the code that is written against clientv3
	if err != nil {
		log.Fatal(err)
	}
	if _, err := client.Put(ctx, "/pods/web", "v1"); err != nil {
		log.Fatal(err)
	}
	got, err := s.Get(ctx, "/pods/web", store.GetOptions{})
	fmt.Println(string(got.KV.GetValue()), err)
	// Output: v1 <nil>
}

func ExampleStore_Register() {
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

	registration, err := s.Register(ctx, "/services/web/a", []byte("10.0.0.1:80"), time.Minute)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(registration.Err())
	fmt.Println(registration.Close(ctx))
	fmt.Println(s.Count(ctx, "/services/web/", store.CountOptions{}))
	// Output:
	// <nil>
	// <nil>
	// 0 <nil>
}
