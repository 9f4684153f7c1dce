// Package store is a Kubernetes-style key-value store on etcd's gRPC API.
//
// Keys and values are bytes, and are never cleaned or re-encoded. A prefix is a
// byte prefix; the empty one selects everything. Reads are linearizable.
// Arguments are the caller's again when a call returns, and results are the
// caller's to keep or change. They are protobuf messages, so copy one with
// proto.Clone, and compare two with proto.Equal.
//
// A write compares the key's mod revision and ends in one of four ways:
//
//   - Succeeded: it was applied exactly once, at Revision.
//   - Not Succeeded, and no error: it lost the comparison and was not applied.
//   - An error that is [ErrOutcomeUnknown]: it may have been applied, or may
//     yet be. Test for this first, for it can accompany any other class.
//   - Any other error: it was not applied and never will be.
//
// Calls retry what is safe to retry until their context ends, or for 30 seconds
// if it has no deadline. Watches and waits, once they have made their first
// read, go on until their context ends, and so does a lease's Acquire.
package store

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/client"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/parts"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/internal/transact"
	"github.com/modrev-kv/modrev/internal/watch"
	"github.com/modrev-kv/modrev/internal/write"
)

// Store is a connection to one etcd cluster. It is safe for concurrent use.
type Store struct {
	wiring
	cfg      clientv3.Config
	settings settings
	log      *slog.Logger
	warnings client.Warnings
	metrics  *telemetry.Metrics

	cluster    *conn.Cluster // makes one attempt at each call
	kv         pb.KVClient   // retries a call where that is safe
	getter     *read.Getter
	scanner    *read.Scanner
	watches    *watch.Hub
	leases     *leasing.Leases
	pool       *leasing.Pool
	committer  *write.Committer
	updater    *transact.Updater
	transactor *transact.Transactor

	ctx       context.Context // ends when Close begins
	stop      context.CancelFunc
	unobserve func()
	workers   sync.WaitGroup
	closeOnce sync.Once
}

type wiring = hidden.Field[parts.Store]

// Open connects to the cluster. It returns once a member has shown that it has
// a quorum and has accepted the password, if there is one. It waits until ctx
// ends or cfg.DialTimeout passes, or 10 seconds with neither, and then says
// what was wrong with each endpoint. ctx bounds only the opening; the end of
// cfg.Context closes the Store.
//
// The Store has its own retries and logging, so cfg's Logger, LogConfig,
// MaxUnaryRetries and Backoff fields apply only to the clients that [Store.Client]
// and [Store.Kubernetes] return.
func Open(ctx context.Context, cfg clientv3.Config, opts ...Option) (*Store, error) {
	s, err := newStore(cfg, opts)
	if err == nil {
		err = s.start(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("modrev: open: %w", err)
	}
	if cfg.Context != nil {
		unhook := context.AfterFunc(cfg.Context, s.shutDown)
		context.AfterFunc(s.ctx, func() { unhook() })
	}
	return s, nil
}

// start waits for the cluster, unless the Store connects lazily. After an error the Store is closed.
func (s *Store) start(ctx context.Context) (err error) {
	if !s.settings.lazy {
		if err = s.cluster.Await(ctx); err == nil {
			err = s.checkVersions(ctx)
		}
	}
	if err != nil {
		s.shutDown()
	} else if s.settings.compactEvery > 0 {
		s.workers.Go(s.compactLoop)
	}
	return err
}

func newStore(cfg clientv3.Config, opts []Option) (*Store, error) {
	s := &Store{cfg: cfg}
	for _, opt := range opts {
		if opt.apply == nil {
			continue
		}
		if err := opt.apply(&s.settings); err != nil {
			return nil, err
		}
	}
	if s.settings.sharedRevisions && s.settings.group != nil {
		return nil, fault.Invalid("WithSharedRevisions excludes WithSharedRevisionsAcross")
	}
	s.log = slog.New(&s.warnings)
	if s.settings.log != nil {
		s.log = slog.New(slog.NewMultiHandler(s.settings.log.Handler(), &s.warnings))
	}
	cluster, err := conn.New(cfg, s.settings.login, s.log)
	if err != nil {
		return nil, err
	}
	s.assemble(cluster)
	return s, nil
}

// assemble builds the rest of s on cluster.
func (s *Store) assemble(cluster *conn.Cluster) {
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.cluster, s.kv = cluster, pb.NewKVClient(conn.Retrying{ClientConnInterface: cluster})
	s.metrics = telemetry.New(s.settings.meters)
	s.unobserve = s.metrics.ObserveMembers(cluster.Health)

	reuse := len(s.cfg.DialOptions) == 0 // which are the only way to install an interceptor
	s.getter = read.NewGetter(cluster, s.metrics, read.GetterOptions{Batch: !s.settings.loneGets, Reuse: reuse})
	s.scanner = read.NewScanner(s.kv, cluster.History(), s.cfg.MaxCallRecvMsgSize)
	s.watches = watch.NewHub(cluster, cluster.History(), s.metrics)
	s.leases = leasing.New(cluster, cluster.Proxied, s.ctx.Done())
	s.pool = leasing.NewPool(s.leases, s.metrics)
	s.committer = write.NewCommitter(write.Config{
		Conn: cluster, Nests: cluster.Nests, Leases: s.leases, ReceiptPrefix: s.settings.receiptPrefix, Reuse: reuse, Metrics: s.metrics, Log: s.log,
	})
	s.updater = transact.New(s.getter, s.writeForUpdate, s.ctx.Done())
	s.transactor = &transact.Transactor{
		Getter: s.getter, KV: s.kv, Committer: s.committer, Sharing: s.sharing(), UseLease: s.pool.Use, Nests: cluster.Nests,
	}
	*hidden.Of(s) = parts.Store{Mirror: parts.Mirror{Cluster: cluster, KV: s.kv, Watches: s.watches}, Transactor: s.transactor}
}

// Close removes the Store's receipts and ends its calls, watches, Holds and
// Sessions with ErrClosed. Keys keep their TTLs, and tenures run out. Close may be
// called more than once.
func (s *Store) Close() error {
	s.shutDown()
	return nil
}

func (s *Store) shutDown() {
	s.closeOnce.Do(func() {
		s.stop()
		s.unobserve()
		s.committer.Close()
		s.cluster.Close()
		s.workers.Wait()
	})
}
