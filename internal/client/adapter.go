package client

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/txn"
)

// adapter implements kubernetes.Interface.
type adapter struct {
	*Backend
	client context.Context // ends when the client is closed
	stock  *kubernetes.Client
	kv     clientv3.KV // that stock was made with
}

// wrapped reports whether the user has put something around the client's KV, as the
// namespace package does. Calls must then go through that, as they do in etcd's client.
func (a *adapter) wrapped() bool { return a.stock.KV != a.kv }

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
	if a.wrapped() {
		return a.stock.Get(ctx, key, opts)
	}
	if err := a.admit(key); err != nil {
		return kubernetes.GetResponse{}, err
	}
	call := a.Metrics.Begin("get")
	var entry read.Entry
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		entry, err = a.Getter.Get(ctx, key, max(opts.Revision, 0))
		call.End(ctx, err)
		return err
	})
	return kubernetes.GetResponse{KV: entry.KV, Revision: entry.Header.GetRevision()}, rpctypes.Error(err)
}

func (a *adapter) List(ctx context.Context, prefix string, opts kubernetes.ListOptions) (kubernetes.ListResponse, error) {
	if a.wrapped() {
		return a.stock.List(ctx, prefix, opts)
	}
	query := read.Query{Start: opts.Continue, End: clientv3.GetPrefixRangeEnd(prefix), Revision: max(opts.Revision, 0)}
	switch {
	case opts.Continue == "":
		query.Start = prefix
	case strings.HasPrefix(opts.Continue, prefix):
	case strings.HasPrefix(prefix, "/") && !strings.HasPrefix(opts.Continue, "/"):
		query.Start = prefix + opts.Continue // as in the interface's first version
	default:
		return kubernetes.ListResponse{}, fmt.Errorf("modrev: list %s: %w", fault.Key(prefix), fault.Invalid("Continue %s is outside the prefix", fault.Key(opts.Continue)))
	}
	if err := a.admit(query.Start); err != nil {
		return kubernetes.ListResponse{}, err
	}
	call := a.Metrics.Begin("list")
	var page read.Page
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		page, err = a.Scanner.Page(ctx, query, max(opts.Limit, 0))
		call.End(ctx, err)
		return err
	})
	return kubernetes.ListResponse{Kvs: page.Kvs, Count: page.Count, Revision: page.Header.GetRevision()}, rpctypes.Error(err)
}

func (a *adapter) Count(ctx context.Context, prefix string, opts kubernetes.CountOptions) (int64, error) {
	if a.wrapped() {
		return a.stock.Count(ctx, prefix, opts)
	}
	if a.client.Err() != nil {
		return 0, errClientClosed
	}
	var count int64
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		call := a.Metrics.Begin("count")
		count, err = a.Scanner.Count(ctx, prefix, 0)
		call.End(ctx, err)
		return err
	})
	return count, rpctypes.Error(err)
}

func (a *adapter) OptimisticPut(ctx context.Context, key string, value []byte, expectedRevision int64, opts kubernetes.PutOptions) (kubernetes.PutResponse, error) {
	if a.wrapped() {
		return a.stock.OptimisticPut(ctx, key, value, expectedRevision, opts)
	}
	return a.write(ctx, "put", txn.Write{Key: key, Value: value, ExpectedRevision: expectedRevision, LeaseID: opts.LeaseID}, opts.GetOnFailure)
}

func (a *adapter) OptimisticDelete(ctx context.Context, key string, expectedRevision int64, opts kubernetes.DeleteOptions) (kubernetes.DeleteResponse, error) {
	if a.wrapped() {
		return a.stock.OptimisticDelete(ctx, key, expectedRevision, opts)
	}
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
	call := a.Metrics.Begin(verb)
	var result txn.Result
	var unknown bool
	err := whileOpen(ctx, a.client, func(ctx context.Context) (err error) {
		result, err = a.Committer.Commit(ctx, txn.Request{Writes: []txn.Write{w}, GetOnFailure: getOnFailure}, a.Sharing)
		call.EndWrite(ctx, result.Succeeded, err)
		unknown = errors.Is(err, fault.ErrOutcomeUnknown)
		return err
	})
	if unknown && ctx.Value(markUnknownKey{}) != nil {
		return kubernetes.PutResponse{}, fault.Unknown(rpctypes.Error(err))
	}
	response := kubernetes.PutResponse{Succeeded: result.Succeeded, Revision: result.Revision}
	if len(result.Current) > 0 {
		response.KV = result.Current[0]
	}
	return response, rpctypes.Error(err)
}

type markUnknownKey struct{}

// MarkUnknownOutcomes makes writes under the context report ErrOutcomeUnknown.
// They do not by default, because users of etcd's client compare errors with ==.
func MarkUnknownOutcomes(ctx context.Context) context.Context {
	return context.WithValue(ctx, markUnknownKey{}, true)
}
