package docs

import (
	"context"
	"fmt"
	"log"
	"strconv"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

// This file has the code of migrating.md, before and after each step.

var _ = func(cfg clientv3.Config) (*clientv3.Client, error) {
	client, err := clientv3.New(cfg)
	return client, err
}

var _ = func(cfg clientv3.Config) (*clientv3.Client, error) {
	client, err := store.NewClient(cfg)
	return client, err
}

var _ = func(cfg clientv3.Config) error {
	client, err := store.NewClient(cfg)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	return nil
}

var _ = func(ctx context.Context, cfg clientv3.Config) error {
	s, err := store.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer s.Close() // this closes the client too
	client, err := s.Client()
	if err != nil {
		return err
	}
	_ = client
	return nil
}

type table interface {
	Replace([]*mvccpb.KeyValue)
	Apply([]*mvccpb.Event)
}

var _ = func(ctx context.Context, client *clientv3.Client, cache table) {
	for ctx.Err() == nil {
		list, err := client.Get(ctx, "/services/", clientv3.WithPrefix())
		if err != nil {
			time.Sleep(time.Second)
			continue
		}
		cache.Replace(list.Kvs)
		watchCtx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
		for response := range client.Watch(watchCtx, "/services/", clientv3.WithPrefix(), clientv3.WithRev(list.Header.Revision+1)) {
			if response.Err() != nil {
				break // compacted, or the member has lost its leader
			}
			cache.Apply(response.Events)
		}
		cancel()
	}
}

var _ = func(ctx context.Context, s *store.Store) error {
	services, err := mirror.Open(ctx, s, "/services/", mirror.Options{})
	if err != nil {
		return err
	}
	defer func() { _ = services.Close() }()

	// The mirror is the cache, so this read sends no request.
	web, err := services.List(ctx, "/services/web/", mirror.ReadOptions{})
	if err != nil {
		return err
	}
	fmt.Println(len(web.Kvs), "instances")

	// If you need to act on changes, follow the mirror. The first item has every key.
	for changes, err := range services.Watch(ctx, "/services/") {
		if err != nil {
			return err
		}
		fmt.Println(len(changes.Events), "keys have changed")
	}
	return nil
}

var _ = func(ctx context.Context, client *clientv3.Client, key, address string) {
	for ; ctx.Err() == nil; time.Sleep(time.Second) {
		grant, err := client.Grant(ctx, 15)
		if err != nil {
			continue
		}
		if _, err := client.Put(ctx, key, address, clientv3.WithLease(grant.ID)); err != nil {
			continue
		}
		renewals, err := client.KeepAlive(ctx, grant.ID)
		if err != nil {
			continue
		}
		for range renewals { // the channel is closed when the lease is lost
		}
		log.Println("registering again")
	}
}

var _ = func(ctx context.Context, s *store.Store, key, address string) error {
	registration, err := s.Register(ctx, key, []byte(address), 15*time.Second)
	if err != nil {
		return err
	}
	defer func() { _ = registration.Close(ctx) }() // this removes the key, even if ctx has ended
	return nil
}

var _ = func(ctx context.Context, client *clientv3.Client) error {
	for {
		got, err := client.Get(ctx, "/counter")
		if err != nil {
			return err
		}
		count, revision := 0, int64(0)
		if len(got.Kvs) > 0 {
			revision = got.Kvs[0].ModRevision
			if count, err = strconv.Atoi(string(got.Kvs[0].Value)); err != nil {
				return err
			}
		}
		reply, err := client.Txn(ctx).
			If(clientv3.Compare(clientv3.ModRevision("/counter"), "=", revision)).
			Then(clientv3.OpPut("/counter", strconv.Itoa(count+1))).
			Commit()
		if err != nil || reply.Succeeded {
			return err
		}
	}
}

var _ = func(ctx context.Context, s *store.Store) error {
	_, err := s.Update(ctx, "/counter", func(current *mvccpb.KeyValue) (edit *store.Edit, err error) {
		count := 0
		if current != nil {
			if count, err = strconv.Atoi(string(current.Value)); err != nil {
				return nil, err
			}
		}
		return &store.Edit{Value: []byte(strconv.Itoa(count + 1))}, nil
	}, store.UpdateOptions{})
	return err
}

// These are the fixes for etcd's client 3.7 that the page gives in a table.
var _ = func(kv clientv3.KV, cmp clientv3.Cmp, response clientv3.WatchResponse) {
	_, _, _ = kv.GetStream, response.Header.GetRevision(), clientv3.FromCompare(cmp.GetCompare())
	_, _ = cmp.KeyBytes(), cmp.ValueBytes()
}
