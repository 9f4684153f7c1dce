package mirror_test

import (
	"context"
	"fmt"
	"log"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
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

func ExampleNewView() {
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
	type pod struct{ Node string }
	pods, err := resource.New(s, resource.Config[pod]{Resource: "pods"})
	if err != nil {
		log.Fatal(err)
	}
	m, err := mirror.Open(ctx, s, pods.Prefix(), mirror.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = m.Close() }()
	view, err := mirror.NewView(m, pods, mirror.Indexes[pod]{
		"node": func(p resource.Object[pod]) []string { return []string{p.Value.Node} },
	})
	if err != nil {
		log.Fatal(err)
	}

	for name, node := range map[string]string{"web": "a", "db": "a", "cache": "b"} {
		if _, err := pods.Create(ctx, resource.Ref{Name: name}, pod{node}, resource.WriteOptions{}); err != nil {
			log.Fatal(err)
		}
	}
	snapshot, err := view.Read(ctx, mirror.ReadOptions{Consistent: true})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(snapshot.ByIndex("node", "a"))
	// Output: [default/db default/web] <nil>
}

func ExampleView_Watch() {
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
	type pod struct{ Node string }
	pods, err := resource.New(s, resource.Config[pod]{Resource: "pods"})
	if err != nil {
		log.Fatal(err)
	}
	for name, node := range map[string]string{"web": "a", "cache": "b"} {
		if _, err := pods.Create(ctx, resource.Ref{Name: name}, pod{node}, resource.WriteOptions{}); err != nil {
			log.Fatal(err)
		}
	}
	m, err := mirror.Open(ctx, s, pods.Prefix(), mirror.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = m.Close() }()
	view, err := mirror.NewView(m, pods, nil)
	if err != nil {
		log.Fatal(err)
	}

	onA := func(p resource.Object[pod]) bool { return p.Value.Node == "a" }
	for changes, err := range view.Watch(ctx, mirror.WatchOptions[pod]{Filter: onA}) {
		if err != nil {
			log.Fatal(err)
		}
		event := changes.Events[0]
		if fmt.Println(event.Type, event.Object.Ref); event.Type == resource.Deleted {
			break
		}
		if _, err := pods.MergePatch(ctx, event.Object.Ref, []byte(`{"Node":"b"}`), resource.WriteOptions{}); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// ADDED default/web
	// DELETED default/web
}
