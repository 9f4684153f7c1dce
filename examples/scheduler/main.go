// Command scheduler binds jobs to nodes, on embedded etcd. Nodes live on sessions.
// A leader picks jobs from an indexed view, and takes capacity in the same fenced
// transaction that binds them. Then a tenant is deleted, and a node is lost.
package main

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	etcd, err := etcdtest.Start()
	if err != nil {
		return err
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config(), store.WithReceipts("/receipts/"))
	if err != nil {
		return err
	}
	defer func() { _ = s.Close() }()
	c, err := newCluster(s)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() error { return c.schedule(ctx, "scheduler") })
	both.Go(func() error {
		defer stop()
		return c.demonstrate(ctx)
	})
	return both.Wait()
}

func (c cluster) demonstrate(ctx context.Context) error {
	first, err := c.join(ctx, "first", 4)
	if err != nil {
		return err
	}
	train, serve := resource.Ref{Namespace: "red", Name: "train"}, resource.Ref{Namespace: "blue", Name: "serve"}
	if _, err := c.jobs.Create(ctx, train, job{Size: 3}, resource.WriteOptions{}); err != nil {
		return err
	}
	if err := c.await(ctx, train, "first"); err != nil {
		return err
	}
	if _, err := c.jobs.Create(ctx, serve, job{Size: 2}, resource.WriteOptions{}); err != nil {
		return err
	}

	fmt.Println("the tenant red is deleted")
	if _, err := c.jobs.DeleteNamespace(ctx, "red", store.DeletePrefixOptions{}); err != nil {
		return err
	}
	if err := c.await(ctx, serve, "first"); err != nil {
		return err
	}

	fmt.Println("the node first is replaced")
	if _, err := c.join(ctx, "second", 2); err != nil {
		return err
	}
	if err := first.Close(ctx); err != nil {
		return err
	}
	return c.await(ctx, serve, "second")
}

func (c cluster) await(ctx context.Context, ref resource.Ref, node string) error {
	_, err := c.jobs.WaitFor(ctx, ref, func(j *resource.Object[job]) (bool, error) { return j != nil && j.Value.Node == node, nil })
	if err == nil {
		fmt.Println(ref, "runs on", node)
	}
	return err
}
