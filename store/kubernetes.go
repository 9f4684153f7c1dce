package store

import (
	"context"
	"math"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/scan"
	"github.com/modrev-kv/modrev/txn"
)

// Kubernetes returns a new client of etcd's own type, all of whose traffic goes
// through the Store. Closing it leaves the Store open.
//
// Its Kubernetes field behaves as etcd's does, call for call, and so differs
// from the Store: responses carry the header's revision, errors are etcd's own
// values and do not say whether an outcome is unknown, writes never share a
// revision, and Continue is a key. After an attempt of unknown outcome a write
// returns success or an error, never a lost comparison.
//
// Call through that field. The methods of the same names on the client itself
// are etcd's: they get the Store's failover, but not its speed or its receipts.
func (s *Store) Kubernetes() (*kubernetes.Client, error) {
	client, err := s.bridgedClient()
	if err != nil {
		return nil, annotateCall("kubernetes", err)
	}
	return &kubernetes.Client{Client: client, Kubernetes: &adapter{s, client.Ctx()}}, nil
}

// adapter implements kubernetes.Interface.
type adapter struct {
	store  *Store
	client context.Context // ends when the client is closed
}

// admit fails a call that etcd's client would refuse.
func (a *adapter) admit(key string) error {
	switch {
	case a.client.Err() != nil:
		return errClientClosed
	case key == "":
		return rpctypes.ErrEmptyKey
	default:
		return nil
	}
}

func (a *adapter) Get(ctx context.Context, key string, opts kubernetes.GetOptions) (kubernetes.GetResponse, error) {
	if err := a.admit(key); err != nil {
		return kubernetes.GetResponse{}, err
	}
	call := a.store.metrics.Begin("get")
	var entry read.Entry
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		entry, err = a.store.getter.Get(ctx, key, max(opts.Revision, 0))
		call.End(ctx, err)
		return err
	})
	return kubernetes.GetResponse(entry), rpctypes.Error(err)
}

func (a *adapter) List(ctx context.Context, prefix string, opts kubernetes.ListOptions) (kubernetes.ListResponse, error) {
	query := scan.Query{Start: opts.Continue, End: clientv3.GetPrefixRangeEnd(prefix), Revision: max(opts.Revision, 0)}
	switch {
	case opts.Continue == "":
		query.Start = prefix
	case strings.HasPrefix(opts.Continue, prefix):
	case strings.HasPrefix(prefix, "/") && !strings.HasPrefix(opts.Continue, "/"):
		query.Start = prefix + opts.Continue // as in the interface's first version
	default:
		return kubernetes.ListResponse{}, annotate("list", prefix, fault.Invalid("Continue %s is outside the prefix", fault.Key(opts.Continue)))
	}
	if err := a.admit(query.Start); err != nil {
		return kubernetes.ListResponse{}, err
	}
	call := a.store.metrics.Begin("list")
	var page scan.Page
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		page, err = a.store.scanner.Page(ctx, query, max(opts.Limit, 0))
		call.End(ctx, err)
		return err
	})
	return kubernetes.ListResponse{Kvs: page.Kvs, Count: page.Count, Revision: page.Header.GetRevision()}, rpctypes.Error(err)
}

func (a *adapter) Count(ctx context.Context, prefix string, _ kubernetes.CountOptions) (int64, error) {
	if a.client.Err() != nil {
		return 0, errClientClosed
	}
	var count int64
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		count, err = a.store.Count(ctx, prefix, CountOptions{})
		return err
	})
	return count, rpctypes.Error(err)
}

func (a *adapter) OptimisticPut(ctx context.Context, key string, value []byte, expectedRevision int64, opts kubernetes.PutOptions) (kubernetes.PutResponse, error) {
	return a.write(ctx, "put", txn.Write{Key: key, Value: value, ExpectedRevision: expectedRevision, LeaseID: opts.LeaseID}, opts.GetOnFailure)
}

func (a *adapter) OptimisticDelete(ctx context.Context, key string, expectedRevision int64, opts kubernetes.DeleteOptions) (kubernetes.DeleteResponse, error) {
	response, err := a.write(ctx, "delete", txn.Write{Key: key, Delete: true, ExpectedRevision: expectedRevision}, opts.GetOnFailure)
	return kubernetes.DeleteResponse(response), err
}

func (a *adapter) write(ctx context.Context, verb string, w txn.Write, getOnFailure bool) (kubernetes.PutResponse, error) {
	if err := a.admit(w.Key); err != nil {
		return kubernetes.PutResponse{}, err
	}
	if w.ExpectedRevision < 0 {
		w.ExpectedRevision = math.MaxInt64 // in etcd's client it loses the comparison
	}
	call := a.store.metrics.Begin(verb)
	var result txn.Result
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		result, err = a.store.committer.Commit(ctx, txn.Request{Writes: []txn.Write{w}, GetOnFailure: getOnFailure})
		call.EndWrite(ctx, result.Succeeded, err)
		return err
	})
	return kubernetes.PutResponse{KV: winner(result), Succeeded: result.Succeeded, Revision: result.Revision}, rpctypes.Error(err)
}
