// Command demo does what a storage layer does: it stores pods, loses a conflict
// and retries, pages, counts, deletes, and lets a key expire.
//
// It runs on embedded etcd, or with -endpoints on yours, under a fresh prefix
// that it removes.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

const pods, writers = 3000, 64

func main() {
	endpoints := flag.String("endpoints", "", "etcd to use, comma-separated; embedded if empty")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *endpoints, os.Stdout)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, endpoints string, out io.Writer) (err error) {
	cfg := clientv3.Config{Endpoints: strings.Split(endpoints, ",")}
	if endpoints == "" {
		etcd, err := etcdtest.Start()
		if err != nil {
			return err
		}
		defer etcd.Close()
		cfg = etcd.Config()
	}
	s, err := store.Open(ctx, cfg)
	if err != nil {
		return err
	}
	d := demo{s, "/modrev-demo-" + rand.Text()[:8] + "/", out}
	defer func() { err = errors.Join(err, d.deleteAll(context.WithoutCancel(ctx)), s.Close()) }()
	for _, step := range []func(context.Context) error{d.create, d.conflict, d.page, d.expire} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

type demo struct {
	store  *store.Store
	prefix string
	out    io.Writer
}

func (d demo) podKey(i int) string { return fmt.Sprintf("%spods/team-%d/pod-%04d", d.prefix, i%3, i) }

func pod(i int, phase string) []byte {
	return fmt.Appendf(nil, `{"kind":"Pod","metadata":{"name":"pod-%04d"},"status":{"phase":%q}}`, i, phase)
}

func (d demo) create(ctx context.Context) error {
	began := time.Now()
	var puts errgroup.Group
	puts.SetLimit(writers)
	for i := 0; i < pods && ctx.Err() == nil; i++ {
		puts.Go(func() error {
			// A cancelled write could land after the clean-up, so let it finish.
			_, err := d.store.OptimisticPut(context.WithoutCancel(ctx), d.podKey(i), pod(i, "Pending"), 0, store.PutOptions{})
			return err
		})
	}
	if err := errors.Join(puts.Wait(), ctx.Err()); err != nil {
		return err
	}
	fmt.Fprintf(d.out, "stored %d pods under %s in %v\n", pods, d.prefix, time.Since(began).Round(time.Millisecond))
	return nil
}

func (d demo) conflict(ctx context.Context) error {
	key := d.podKey(0)
	read, err := d.store.Get(ctx, key, store.GetOptions{})
	if err != nil {
		return err
	}
	// Someone else gets there first.
	if _, err := d.store.OptimisticPut(ctx, key, pod(0, "Scheduled"), read.KV.GetModRevision(), store.PutOptions{}); err != nil {
		return err
	}
	for known := read.KV; ; {
		put, err := d.store.OptimisticPut(ctx, key, pod(0, "Running"), known.GetModRevision(), store.PutOptions{GetOnFailure: true})
		if err != nil {
			return err
		}
		if put.Succeeded {
			fmt.Fprintf(d.out, "retried against the winner, and wrote revision %d\n", put.Revision)
			return nil
		}
		fmt.Fprintf(d.out, "lost a conflict: expected revision %d, found %d\n", known.GetModRevision(), put.KV.GetModRevision())
		known = put.KV
	}
}

func (d demo) page(ctx context.Context) error {
	for opts := (store.ListOptions{Limit: 1000}); ; {
		page, err := d.store.List(ctx, d.prefix+"pods/", opts)
		if err != nil {
			return err
		}
		fmt.Fprintf(d.out, "listed %d of %d remaining pods at revision %d\n", len(page.Kvs), page.Count, page.Revision)
		opts.Continue = page.Continue
		if page.Continue == "" {
			break
		}
	}
	count, err := d.store.Count(ctx, d.prefix+"pods/team-1/", store.CountOptions{})
	if err == nil {
		fmt.Fprintf(d.out, "counted %d pods in team-1\n", count)
	}
	return err
}

func (d demo) expire(ctx context.Context) error {
	key, began := d.prefix+"events/started", time.Now()
	if _, err := d.store.OptimisticPut(ctx, key, []byte("{}"), 0, store.PutOptions{TTL: time.Second}); err != nil {
		return err
	}
	_, err := d.store.WaitFor(ctx, key, func(kv *mvccpb.KeyValue) (bool, error) { return kv == nil, nil })
	if err == nil {
		fmt.Fprintf(d.out, "an event with a TTL of 1s expired after %v\n", time.Since(began).Round(100*time.Millisecond))
	}
	return err
}

func (d demo) deleteAll(ctx context.Context) error {
	all, err := d.store.List(ctx, d.prefix, store.ListOptions{KeysOnly: true})
	var deletes errgroup.Group
	deletes.SetLimit(writers)
	for _, kv := range all.Kvs {
		deletes.Go(func() error {
			_, err := d.store.OptimisticDelete(ctx, string(kv.Key), kv.ModRevision, store.DeleteOptions{})
			return err
		})
	}
	if err := errors.Join(err, deletes.Wait()); err != nil {
		return fmt.Errorf("removing %s: %w", d.prefix, err)
	}
	fmt.Fprintf(d.out, "deleted %d keys\n", len(all.Kvs))
	return nil
}
