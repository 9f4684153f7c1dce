package load

import (
	"context"
	"errors"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/store"
)

func (m modrev) watch(ctx context.Context, prefix string, after int64, more func([]*mvccpb.Event) bool) error {
	for changes, err := range m.Watch(ctx, prefix, store.WatchOptions{AfterRevision: after}) {
		if err != nil || len(changes.Events) > 0 && !more(changes.Events) {
			return err
		}
	}
	return nil
}

func (p *peer) watch(ctx context.Context, prefix string, after int64, more func([]*mvccpb.Event) bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for response := range p.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(after+1)) {
		if err := response.Err(); err != nil || !more(response.Events) {
			return err
		}
	}
	return ctx.Err()
}

// follow starts n watches of the round's prefix, and returns once each has seen
// a write. finish waits until each has seen so many more events, in order.
func (r round) follow(ctx context.Context, n, events int) (finish func() error, _ error) {
	first := r.prefix + "~first"
	revisions, err := r.store(ctx, 1, func(int) string { return first })
	if err != nil {
		return nil, err
	}
	var started sync.WaitGroup
	var watches errgroup.Group
	for range n {
		started.Add(1)
		start := sync.OnceFunc(started.Done)
		watches.Go(func() error {
			defer start()
			left, last, ordered := events+2, int64(0), true // with the put and the delete of ~first
			err := r.client.watch(ctx, r.prefix, revisions[0]-1, func(batch []*mvccpb.Event) bool {
				for _, event := range batch {
					ordered, last = ordered && event.Kv.ModRevision >= last, event.Kv.ModRevision
				}
				left -= len(batch)
				if left <= events {
					start()
				}
				return left > 0
			})
			return expect(ordered && left == 0, err)
		})
	}
	if _, err := r.peer.Delete(ctx, first); err != nil {
		return nil, err
	}
	started.Wait()
	return watches.Wait, nil
}

// watching times creates, by etcd's client, until n watches have seen them all.
func watching(n int) workload {
	return func(ctx context.Context, r round) (work, error) {
		writer := r
		writer.client = r.peer
		w, err := create(ctx, writer)
		if err == nil {
			w.finish, err = r.follow(ctx, n, r.ops)
		}
		return w, err
	}
}

// backlog times a watch that starts before the scenario's events.
func backlog(ctx context.Context, r round) (work, error) {
	_, revisions, err := r.stored(ctx, r.scenario.Events)
	return work{
		do: func(ctx context.Context, _, _ int) error {
			left := len(revisions)
			err := r.client.watch(ctx, r.prefix, slices.Min(revisions)-1, func(events []*mvccpb.Event) bool {
				left -= len(events)
				return left > 0
			})
			return expect(left == 0, err)
		},
		check: r.at(revisions, func() int { return len(revisions) }),
	}, err
}

// massDelete times one delete of the scenario's keys, until a watch has seen it.
func massDelete(ctx context.Context, r round) (work, error) {
	_, _, stored := r.stored(ctx, r.scenario.Events)
	finish, err := r.follow(ctx, 1, r.scenario.Events)
	return work{
		do: func(ctx context.Context, _, _ int) error {
			_, err := r.peer.Delete(ctx, r.prefix, clientv3.WithPrefix())
			return err
		},
		finish: finish,
		check:  func(kvs []*mvccpb.KeyValue) bool { return len(kvs) == 0 },
	}, errors.Join(stored, err)
}
