package transact

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/txn"
)

// A transaction reads at one revision, keeps its writes in memory, and commits
// them in a request that compares every key that it touched. If all comparisons
// hold, it is as if the function had run at the moment of the commit.
//
// Reading each key at the newest revision would be as safe for the writes, and
// would never meet a compaction. But the function could then see a state that
// never was, and fail or loop on it before any comparison had said so.

// Transactor runs transactions. It is safe for concurrent use.
type Transactor struct {
	Getter   *read.Getter
	Commit   func(context.Context, txn.Request) (txn.Result, error)
	UseLease func(ctx context.Context, ttl time.Duration, put func(clientv3.LeaseID) error) error // leasing.Pool.Use
}

// TransactOptions is store.TransactOptions.
type TransactOptions struct {
	Guards   []txn.Guard
	Prefetch []string
}

// TransactResponse is store.TransactResponse.
type TransactResponse struct {
	Changed  bool
	Revision int64
}

// errStale means that nothing was written, because something that was read has changed.
var errStale = errors.New("a key that was read has changed")

// Transact implements Store.Transact. The revision is 0 if nothing was read or written.
func (t Transactor) Transact(ctx context.Context, change func(*Tx) error, opts TransactOptions) (TransactResponse, error) {
	for _, g := range opts.Guards {
		if err := g.Check(nil); errors.Is(err, fault.ErrInvalid) {
			return TransactResponse{}, err
		}
	}
	known, prefetch := snapshot{}, opts.Prefetch
	for {
		if known.revision == 0 {
			known.kvs = map[string]*mvccpb.KeyValue{}
			if err := known.load(ctx, t.Getter, prefetch...); err != nil {
				return TransactResponse{}, err
			}
		}
		tx := &Tx{ctx: ctx, getter: t.Getter, placeholder: fault.Placeholder(), snapshot: known, read: map[string]bool{}, edits: map[string]Edit{}}
		if err := tx.run(change); err != nil && !errors.Is(tx.failure, fault.ErrCompacted) {
			return TransactResponse{}, err
		}
		response, err := TransactResponse{}, tx.failure
		if err == nil {
			response, err = t.finish(ctx, tx, opts.Guards)
		}
		if errors.Is(err, fault.ErrCompacted) && !errors.Is(err, fault.ErrOutcomeUnknown) {
			tx.snapshot.revision = 0
		} else if !errors.Is(err, errStale) {
			return response, err
		}
		// The next run will probably want the same keys.
		known, prefetch = tx.snapshot, slices.AppendSeq(slices.Collect(maps.Keys(tx.read)), maps.Keys(tx.edits))
	}
}

// finish commits tx's edits. With errStale, it leaves in tx.snapshot a newer one,
// or one without a revision.
func (t Transactor) finish(ctx context.Context, tx *Tx, guards []txn.Guard) (TransactResponse, error) {
	// A key that was written without being read still has a lease to keep.
	written := slices.Sorted(maps.Keys(tx.edits))
	if err := tx.snapshot.load(ctx, t.Getter, written...); err != nil {
		return TransactResponse{}, err
	}
	for {
		request, ttls, changes := tx.request(written, guards)
		if !changes {
			return t.check(ctx, tx, guards)
		}
		result, err := t.commitWithTTLs(ctx, request, ttls)
		if failed, ok := errors.AsType[*txn.GuardError](err); ok && !slices.Contains(guards, txn.Guard{Key: failed.Key, ModRevision: failed.Expected}) {
			if errors.Is(err, fault.ErrOutcomeUnknown) { // the guard is ours, so the caller is not told of it
				return TransactResponse{}, fault.Unknown(fmt.Errorf("%w: an attempt got no answer, and then %s changed", fault.ErrUnavailable, fault.Key(failed.Key)))
			}
			tx.snapshot.revision = 0
			return TransactResponse{}, errStale
		}
		if err != nil || result.Succeeded {
			return TransactResponse{Changed: result.Succeeded, Revision: result.Revision}, err
		}
		if tx.advance(written, result) {
			return TransactResponse{}, errStale
		}
	}
}

// request returns tx as a request, with the TTL of each write. The caller's
// guards come first, so that they are the ones to be reported.
func (tx *Tx) request(written []string, guards []txn.Guard) (r txn.Request, ttls []time.Duration, changes bool) {
	r = txn.Request{Guards: slices.Clone(guards), GetOnFailure: true}
	for _, key := range written {
		edit, stored := tx.edits[key], tx.snapshot.kvs[key]
		r.Writes, ttls = append(r.Writes, edit.write(key, stored)), append(ttls, edit.TTL)
		changes = changes || stored != nil || !edit.Delete
	}
	for _, key := range slices.Sorted(maps.Keys(tx.read)) {
		if _, compared := tx.edits[key]; !compared {
			r.Guards = append(r.Guards, txn.Guard{Key: key, ModRevision: tx.snapshot.kvs[key].GetModRevision()})
		}
	}
	return r, ttls, changes
}

// advance moves the snapshot to where a comparison was lost, and reports whether
// a key that was read has changed. That needs no request: the guards held, and
// the result has the other keys.
func (tx *Tx) advance(written []string, lost txn.Result) (stale bool) {
	tx.snapshot.revision = lost.Revision
	old := maps.Clone(tx.snapshot.kvs)
	maps.DeleteFunc(tx.snapshot.kvs, func(key string, _ *mvccpb.KeyValue) bool { return !tx.read[key] })
	for i, key := range written {
		tx.snapshot.kvs[key] = lost.Current[i]
		stale = stale || tx.read[key] && lost.Current[i].GetModRevision() != old[key].GetModRevision()
	}
	return stale
}

// check checks the guards of a transaction that writes nothing, at its revision.
func (t Transactor) check(ctx context.Context, tx *Tx, guards []txn.Guard) (TransactResponse, error) {
	keys := make([]string, len(guards))
	for i, g := range guards {
		keys[i] = g.Key
	}
	if err := tx.snapshot.load(ctx, t.Getter, keys...); err != nil {
		return TransactResponse{}, err
	}
	for _, g := range guards {
		if err := g.Check(tx.snapshot.kvs[g.Key]); err != nil {
			return TransactResponse{}, err
		}
	}
	return TransactResponse{Revision: tx.snapshot.revision}, nil
}

// commitWithTTLs gives pooled leases to the writes that have a TTL. etcd does not
// say which lease it could not find, so then all of them are replaced.
func (t Transactor) commitWithTTLs(ctx context.Context, r txn.Request, ttls []time.Duration) (txn.Result, error) {
	const maxReplacements = 2
	var doubted []clientv3.LeaseID
	for replaced := 0; ; replaced++ {
		var used []clientv3.LeaseID
		for i, ttl := range ttls {
			if ttl == 0 {
				continue
			}
			err := t.UseLease(ctx, ttl, func(id clientv3.LeaseID) error {
				if slices.Contains(doubted, id) {
					return fault.ErrLeaseNotFound
				}
				r.Writes[i].LeaseID, used = id, append(used, id)
				return nil
			})
			if err != nil {
				return txn.Result{}, err
			}
		}
		result, err := t.Commit(ctx, r)
		if !errors.Is(err, fault.ErrLeaseNotFound) || errors.Is(err, fault.ErrOutcomeUnknown) || len(used) == 0 || replaced == maxReplacements {
			return result, err
		}
		doubted = append(doubted, used...)
	}
}
