package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"

	"github.com/modrev-kv/modrev/internal/client"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/write"
)

// NewClient is clientv3.New, on a Store that the client's Close closes. A program that
// calls it instead gets the same replies and errors as before, but it fails over from a
// sick member, and its concurrent Gets are sent in batches.
//
// With WithSharedRevisionsAcross, small writes share a transaction. With WithReceipts, a
// write whose reply is lost is applied once, and gets the reply that etcd gave.
//
// The interceptors in cfg.DialOptions see each call once, with its caller's context.
// Warnings, such as why an endpoint cannot be reached, go to cfg.Logger. Without that or
// WithLogger, they go where etcd's client logs by default.
//
// Like clientv3.New, it waits for etcd only to sign in, or for RejectOldCluster.
func NewClient(cfg clientv3.Config, opts ...Option) (*clientv3.Client, error) {
	switch {
	case len(cfg.Endpoints) == 0:
		return nil, clientv3.ErrNoAvailableEndpoints
	case cfg.Token != "" && cfg.Username+cfg.Password != "":
		return nil, clientv3.ErrMutuallyExclusiveCfg
	}
	if signsIn := cfg.Username != "" && cfg.Password != ""; !signsIn && !cfg.RejectOldCluster {
		opts = append(slices.Clip(opts), WithLazyConnect())
	}
	s, err := newStore(cfg, opts)
	if err != nil {
		return nil, fmt.Errorf("modrev: open: %w", err)
	}
	c, err := s.newClient(client.Backend{Config: cfg, Sharing: s.sharing(), Close: s.shutDown})
	if err != nil {
		s.shutDown()
		return nil, err
	}
	if err = s.start(new(conn.ClientCall).Mark(cmp.Or(cfg.Context, context.Background()))); err == nil {
		return c, nil
	}
	_ = c.Close()
	switch {
	case errors.Is(err, clientv3.ErrOldCluster) && cfg.RejectOldCluster:
		return nil, clientv3.ErrOldCluster
	case errors.Is(err, ErrInvalid):
		return nil, fmt.Errorf("modrev: open: %w", err)
	default:
		return nil, rpctypes.Error(fault.Original(err))
	}
}

// newClient makes a client on s, and sends the Store's warnings to its logger.
func (s *Store) newClient(backend client.Backend) (*clientv3.Client, error) {
	backend.Cluster, backend.Metrics, backend.Open = s.cluster, s.metrics, s.ctx
	backend.Getter, backend.Scanner, backend.Committer, backend.Watches = s.getter, s.scanner, s.committer, s.watches
	if cfg := &backend.Config; s.settings.log != nil && cfg.Logger == nil && cfg.LogConfig == nil {
		cfg.Logger = zap.NewNop() // the program has said where it wants its warnings
	}
	c, err := client.New(backend)
	if err == nil && s.warnings.SendTo(c) {
		s.cluster.WarnAgain()
	}
	return c, err
}

// Client returns a new client as [NewClient] makes one, on this Store, so that a program can keep its
// existing code and adopt the Store's calls one at a time. The two share their connections, their
// options and their batches.
//
// Closing the client leaves the Store open, and closing the Store closes the client. The client's
// SetEndpoints changes the Store's endpoints.
func (s *Store) Client() (*clientv3.Client, error) {
	c, err := s.attachClient(s.sharing())
	return c, annotateCall("client", err)
}

// attachClient makes a client that does not own s.
func (s *Store) attachClient(sharing write.Options) (*clientv3.Client, error) {
	if s.ctx.Err() != nil {
		return nil, ErrClosed
	}
	cfg := s.cfg
	cfg.Endpoints, cfg.Context = s.cluster.Endpoints(), s.ctx
	if cfg.MaxCallRecvMsgSize > 0 && cfg.MaxCallSendMsgSize > cfg.MaxCallRecvMsgSize {
		cfg.MaxCallSendMsgSize = cfg.MaxCallRecvMsgSize // a Store takes such limits, and clientv3 does not
	}
	return s.newClient(client.Backend{Config: cfg, Sharing: sharing})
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
	// Its writes share a revision only across groups, which no watcher of one group can tell.
	c, err := s.attachClient(write.Options{Share: s.settings.group != nil, Group: s.settings.group})
	if err != nil {
		return nil, annotateCall("kubernetes", err)
	}
	return client.Kubernetes(c), nil
}

// MarkUnknownOutcomes returns a context for the writes of a client from [NewClient],
// [Store.Client] or [Store.Kubernetes]. Under it, the error of a write that may have been applied
// is ErrOutcomeUnknown and wraps etcd's, so compare it with errors.Is.
func MarkUnknownOutcomes(ctx context.Context) context.Context {
	return client.MarkUnknownOutcomes(ctx)
}
