// Command scheduler binds jobs to nodes, on embedded etcd. Tenants submit jobs under a
// quota, nodes live on sessions, a leader places the jobs, and each node watches its own
// over HTTP. Then a tenant is deleted, and a node is replaced.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"sync"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

func main() {
	ctx, stop := context.WithCancel(context.Background())
	etcd := must(etcdtest.Start())
	defer etcd.Close()
	s := must(store.Open(ctx, etcd.Config(), store.WithReceipts("/receipts/")))
	defer func() { check(s.Close()) }()
	c := must(openCluster(ctx, s))
	server := httptest.NewServer(http.HandlerFunc(c.watchJobs))
	defer server.Close()
	var scheduling sync.WaitGroup
	scheduling.Go(func() { c.schedule(ctx, "scheduler") })
	defer scheduling.Wait()
	defer stop()

	// show prints a node's next change. It connects anew each time, as after a broken connection.
	after := must(s.Revision(ctx))
	show := func(node string) {
		response := must(http.Get(fmt.Sprintf("%s/?node=%s&after=%d", server.URL, node, after)))
		var changes resource.Changes[job]
		check(json.NewDecoder(response.Body).Decode(&changes))
		check(response.Body.Close())
		for _, event := range changes.Events {
			fmt.Println(node, event.Type, event.Object.Ref)
		}
		after = changes.Revision
	}

	first := must(c.join(ctx, "first", 4))
	for _, name := range []string{"test", "train"} {
		check(c.submit(ctx, resource.Ref{Namespace: "red", Name: name}, 2))
		show("first")
	}
	check(c.submit(ctx, resource.Ref{Namespace: "blue", Name: "serve"}, 2))
	must(c.jobs.DeleteNamespace(ctx, "red", store.DeletePrefixOptions{}))
	show("first")
	show("first")
	must(c.join(ctx, "second", 2))
	check(first.Close(ctx))
	show("second")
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
