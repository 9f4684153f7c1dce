package apiserver

import (
	"context"
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// timed adds each call to its request's storage latency, which audit events
// report. The stock tracker wraps KV, which these calls do not go through.
type timed struct{ next kubernetes.Interface }

func track(ctx context.Context, began time.Time) { request.TrackStorageLatency(ctx, time.Since(began)) }

func (t timed) Get(ctx context.Context, key string, opts kubernetes.GetOptions) (kubernetes.GetResponse, error) {
	defer track(ctx, time.Now())
	return t.next.Get(ctx, key, opts)
}

func (t timed) List(ctx context.Context, prefix string, opts kubernetes.ListOptions) (kubernetes.ListResponse, error) {
	defer track(ctx, time.Now())
	return t.next.List(ctx, prefix, opts)
}

func (t timed) Count(ctx context.Context, prefix string, opts kubernetes.CountOptions) (int64, error) {
	defer track(ctx, time.Now())
	return t.next.Count(ctx, prefix, opts)
}

func (t timed) OptimisticPut(ctx context.Context, key string, value []byte, revision int64, opts kubernetes.PutOptions) (kubernetes.PutResponse, error) {
	defer track(ctx, time.Now())
	return t.next.OptimisticPut(ctx, key, value, revision, opts)
}

func (t timed) OptimisticDelete(ctx context.Context, key string, revision int64, opts kubernetes.DeleteOptions) (kubernetes.DeleteResponse, error) {
	defer track(ctx, time.Now())
	return t.next.OptimisticDelete(ctx, key, revision, opts)
}
