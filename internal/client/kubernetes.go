package client

import (
	"context"
	"fmt"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Kubernetes returns etcd's Kubernetes client on c.
func Kubernetes(c *clientv3.Client) *kubernetes.Client {
	k := &kubernetes.Client{Client: c}
	k.Kubernetes = listsWithinPrefix{k}
	return k
}

// listsWithinPrefix keeps a wrong Continue from listing the keys of another prefix.
type listsWithinPrefix struct{ kubernetes.Interface }

func (k listsWithinPrefix) List(ctx context.Context, prefix string, opts kubernetes.ListOptions) (kubernetes.ListResponse, error) {
	switch {
	case opts.Continue == "", strings.HasPrefix(opts.Continue, prefix):
	case strings.HasPrefix(prefix, "/") && !strings.HasPrefix(opts.Continue, "/"):
		opts.Continue = prefix + opts.Continue // as in the interface's first version
	default:
		return kubernetes.ListResponse{}, fmt.Errorf("modrev: list %s: %w", fault.Key(prefix), fault.Invalid("Continue %s is outside the prefix", fault.Key(opts.Continue)))
	}
	return k.Interface.List(ctx, prefix, opts)
}
