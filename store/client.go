package store

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"

	"github.com/modrev-kv/modrev/internal/client"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/write"
)

// NewClient is clientv3.New, on a Store that the client's Close closes. A program that
// calls it instead behaves as before, with the same error values, but fails over from a
// sick member, and its Gets and watches share requests.
//
// With WithSharedRevisionsAcross, small writes share a transaction. With WithReceipts, a
// write whose reply is lost is applied once, and gets the reply that etcd gave.
//
// A shared request has its callers' gRPC metadata, but not the values of their contexts. If
// an interceptor in cfg.DialOptions needs those, use WithoutSharedGets.
//
// Like clientv3.New, it waits for etcd only to sign in, or for RejectOldCluster.
func NewClient(cfg clientv3.Config, opts ...Option) (*clientv3.Client, error) {
	switch {
	case len(cfg.Endpoints) == 0:
		return nil, clientv3.ErrNoAvailableEndpoints
	case cfg.Token != "" && cfg.Username+cfg.Password != "":
		return nil, clientv3.ErrMutuallyExclusiveCfg
	}
	// The client follows the member list by itself, and outlives its Context.
	storeConfig := cfg
	storeConfig.AutoSyncInterval, storeConfig.Context = 0, nil
	if signsIn := cfg.Username != "" && cfg.Password != ""; !signsIn && !cfg.RejectOldCluster {
		opts = append(slices.Clip(opts), WithLazyConnect())
	}
	s, err := Open(client.WithoutGivingUp(cmp.Or(cfg.Context, context.Background())), storeConfig, opts...)
	switch {
	case errors.Is(err, clientv3.ErrOldCluster) && cfg.RejectOldCluster:
		return nil, clientv3.ErrOldCluster
	case errors.Is(err, ErrInvalid):
		return nil, err
	case err != nil:
		return nil, rpctypes.Error(fault.Original(err))
	}
	c, err := client.New(client.Backend{Parts: s.parts, Config: cfg, Sharing: s.sharing(), Open: s.ctx, Close: s.shutDown})
	if err != nil {
		s.shutDown()
	}
	return c, err
}

// Kubernetes returns a new client of etcd's Kubernetes type, which embeds one that is as
// [NewClient] describes, on this Store. Closing it leaves the Store open. Its SetEndpoints
// changes the Store's endpoints.
//
// It behaves as etcd's does, call for call, and so differs from the Store: responses carry
// the header's revision, writes share a revision only across groups, and Continue is a key.
// Errors are etcd's own values, and tell an unknown outcome only under [MarkUnknownOutcomes].
// After an attempt of unknown outcome a write returns success or an error, never a lost
// comparison.
func (s *Store) Kubernetes() (*kubernetes.Client, error) {
	if s.ctx.Err() != nil {
		return nil, annotateCall("kubernetes", ErrClosed)
	}
	cfg := s.cfg
	cfg.Endpoints, cfg.Context, cfg.Logger = s.parts.Cluster.Endpoints(), s.ctx, cmp.Or(cfg.Logger, zap.NewNop())
	if cfg.MaxCallRecvMsgSize > 0 && cfg.MaxCallSendMsgSize > cfg.MaxCallRecvMsgSize {
		cfg.MaxCallSendMsgSize = cfg.MaxCallRecvMsgSize // a Store takes such limits, and clientv3 does not
	}
	// Its writes share a revision only across groups, which no watcher of one group can tell.
	sharing := write.Options{Share: s.settings.group != nil, Group: s.settings.group}
	c, err := client.New(client.Backend{Parts: s.parts, Config: cfg, Sharing: sharing, Open: s.ctx})
	if err != nil {
		return nil, annotateCall("kubernetes", err)
	}
	return client.Kubernetes(c), nil
}

// MarkUnknownOutcomes returns a context for the writes of a client from [NewClient] or
// [Store.Kubernetes]. Under it, the error of a write that may have been applied
// is ErrOutcomeUnknown and wraps etcd's, so compare it with errors.Is.
func MarkUnknownOutcomes(ctx context.Context) context.Context {
	return client.MarkUnknownOutcomes(ctx)
}
