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
	parts      *parts.Parts // those in wiring
	cfg        clientv3.Config
	settings   settings
	updater    *transact.Updater
	transactor *transact.Transactor
	pool       *leasing.Pool
	warnings   client.Warnings

	ctx       context.Context // ends when Close begins
	stop      context.CancelFunc
	unobserve func()
	workers   sync.WaitGroup
	closeOnce sync.Once
}

type wiring = hidden.Field[parts.Parts]

// Open connects to the cluster. It returns once a member has shown that it has
// a quorum and has accepted the password, if there is one. It waits until ctx
// ends or cfg.DialTimeout passes, or 10 seconds with neither, and then says
// what was wrong with each endpoint. ctx bounds only the opening; the end of
// cfg.Context closes the Store.
//
// The Store has its own retries and logging, so cfg's Logger, LogConfig,
// MaxUnaryRetries and Backoff fields apply only to the client of Kubernetes.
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
		if err = s.parts.Cluster.Await(ctx); err == nil {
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
	log := slog.New(&s.warnings)
	if s.settings.log != nil {
		log = slog.New(slog.NewMultiHandler(s.settings.log.Handler(), &s.warnings))
	}
	cluster, err := conn.New(cfg, s.settings.login, log)
	if err != nil {
		return nil, err
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	p := hidden.Of(s)
	p.Cluster, p.Log, p.Metrics = cluster, log, telemetry.New(s.settings.meters)
	p.KV = pb.NewKVClient(conn.Retrying{ClientConnInterface: cluster})
	p.Getter = read.NewGetter(cluster, p.Metrics, !s.settings.loneGets)
	p.Scanner = read.NewScanner(p.KV, cluster.History(), cfg.MaxCallRecvMsgSize)
	p.Watches = watch.NewHub(cluster, cluster.History(), p.Metrics)
	p.Leases = leasing.New(cluster, cluster.Proxied, s.ctx.Done())
	p.Committer = write.NewCommitter(write.Config{
		Conn: cluster, Nests: cluster.Nests, Leases: p.Leases, ReceiptPrefix: s.settings.receiptPrefix, Metrics: p.Metrics, Log: log,
	})
	s.parts, s.unobserve = p, p.Metrics.ObserveMembers(cluster.Health)
	s.pool, s.updater = leasing.NewPool(p.Leases, p.Metrics), transact.New(p.Getter, s.writeForUpdate, s.ctx.Done())
	s.transactor = &transact.Transactor{Parts: p, Sharing: s.sharing(), UseLease: s.pool.Use, Nests: cluster.Nests}
	return s, nil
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
		s.parts.Committer.Close()
		s.parts.Cluster.Close()
		s.workers.Wait()
	})
}
