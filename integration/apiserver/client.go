package apiserver

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/modrev-kv/modrev/store"
)

// serverClient fits a Store's client to an API server. It adds each call to its
// request's storage latency, which audit events report: the stock tracker wraps
// KV, which these calls do not go through. And it tells of unknown outcomes.
type serverClient struct {
	next   kubernetes.Interface
	groups *prefixGroups
}

func track(ctx context.Context, began time.Time) { request.TrackStorageLatency(ctx, time.Since(began)) }

func (c serverClient) Get(ctx context.Context, key string, opts kubernetes.GetOptions) (kubernetes.GetResponse, error) {
	defer track(ctx, time.Now())
	return c.next.Get(ctx, key, opts)
}

func (c serverClient) List(ctx context.Context, prefix string, opts kubernetes.ListOptions) (kubernetes.ListResponse, error) {
	defer track(ctx, time.Now())
	return c.next.List(ctx, prefix, opts)
}

func (c serverClient) Count(ctx context.Context, prefix string, opts kubernetes.CountOptions) (int64, error) {
	defer track(ctx, time.Now())
	return c.next.Count(ctx, prefix, opts)
}

func (c serverClient) OptimisticPut(ctx context.Context, key string, value []byte, revision int64, opts kubernetes.PutOptions) (kubernetes.PutResponse, error) {
	defer track(ctx, time.Now())
	defer c.groups.pin()()
	response, err := c.next.OptimisticPut(store.MarkUnknownOutcomes(ctx), key, value, revision, opts)
	return response, asStatus(err)
}

func (c serverClient) OptimisticDelete(ctx context.Context, key string, revision int64, opts kubernetes.DeleteOptions) (kubernetes.DeleteResponse, error) {
	defer track(ctx, time.Now())
	defer c.groups.pin()()
	response, err := c.next.OptimisticDelete(store.MarkUnknownOutcomes(ctx), key, revision, opts)
	return response, asStatus(err)
}

// asStatus makes a Timeout of an unknown outcome, which is the one reason in the
// Kubernetes API that allows for a request to have taken effect. It has no
// Retry-After, on which client-go would send the write again.
func asStatus(err error) error {
	if !errors.Is(err, store.ErrOutcomeUnknown) {
		return err
	}
	return unknownOutcome{apierrors.NewTimeoutError("the write may have been applied, or may yet be: "+err.Error(), 0), err}
}

type unknownOutcome struct {
	*apierrors.StatusError
	cause error
}

func (e unknownOutcome) Unwrap() []error { return []error{e.StatusError, e.cause} }
