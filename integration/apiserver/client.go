package apiserver

import (
	"context"
	"errors"

	"go.etcd.io/etcd/client/v3/kubernetes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/modrev-kv/modrev/store"
)

// serverClient makes a Store's client tell an API server of unknown outcomes.
type serverClient struct {
	kubernetes.Interface
	groups *prefixGroups
}

func (c serverClient) OptimisticPut(ctx context.Context, key string, value []byte, revision int64, opts kubernetes.PutOptions) (kubernetes.PutResponse, error) {
	defer c.groups.pin()()
	response, err := c.Interface.OptimisticPut(store.MarkUnknownOutcomes(ctx), key, value, revision, opts)
	return response, asStatus(err)
}

func (c serverClient) OptimisticDelete(ctx context.Context, key string, revision int64, opts kubernetes.DeleteOptions) (kubernetes.DeleteResponse, error) {
	defer c.groups.pin()()
	response, err := c.Interface.OptimisticDelete(store.MarkUnknownOutcomes(ctx), key, revision, opts)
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
