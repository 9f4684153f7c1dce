package transact

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/txn"
)

const (
	// flatKeys is how many keys from its ranges a transaction compares one by one. With more, it uses
	// allExist.
	flatKeys = 32
	// fanOut is the width of the tree that allExist builds. A tree of MaxRangeKeys keys then costs 32 of
	// etcd's 128 operations.
	fanOut = 8
)

// request is a transaction in etcd's terms.
type request struct {
	txn.Request                 // has the writes to keys that were read, and guards for the keys that were only read
	blind       []txn.Write     // the writes to keys that were not read, which are made whatever the keys hold
	compares    []*pb.Compare   // check that no key in its ranges was created or changed
	ops         []*pb.RequestOp // check that no key in its ranges was deleted, if there are more than flatKeys
}

// commit writes tx's edits. If it returns errStale, the function must run again. tx.snapshot is then either
// newer, or has no revision and must be read afresh.
func (c *call) commit(ctx context.Context, tx *Tx) (Result, error) {
	written := slices.Sorted(maps.Keys(tx.edits))
	for blind := c.Nests(); ; {
		// A key that was written without being read must keep its lease. blindOp does that with a
		// nested transaction. Where nesting is not safe or not possible, the key is read instead.
		if !blind {
			if err := tx.snapshot.load(ctx, c.Getter, written...); err != nil {
				return Result{}, err
			}
		}
		r, changes := tx.request(written, c.guards)
		if !changes && len(r.blind) == 0 {
			return c.check(ctx, tx)
		}
		result, changed, err := c.commitWithTTLs(ctx, tx, r)
		failed, _ := errors.AsType[*txn.GuardError](err)
		ours := failed != nil && !slices.Contains(c.guards, txn.Guard{Key: failed.Key, ModRevision: failed.Expected})
		switch unknown := errors.Is(err, fault.ErrOutcomeUnknown); {
		case ours && unknown: // we added this guard for a key that was read, so the caller must not get a GuardError
			return Result{}, fault.Unknown(fmt.Errorf("%w: an attempt got no answer, and then %s changed", fault.ErrUnavailable, fault.Key(failed.Key)))
		case unknown:
			return Result{}, err
		case errors.Is(err, rpctypes.ErrTooManyOps) && len(r.blind) > 0:
			blind = false // read the keys, which saves the nested transactions' operations
			continue
		}
		c.claims.finished.Add(1)
		switch {
		case ours, errors.Is(err, fault.ErrFutureRevision) && len(r.ops) > 0, err == nil && !result.Succeeded && len(r.compares) > 0:
			tx.snapshot.revision = 0
			return Result{}, errStale
		case err != nil || result.Succeeded:
			return Result{Changed: result.Succeeded && (changes || changed), Revision: result.Revision}, err
		case tx.advance(r.Writes, result):
			return Result{}, errStale
		}
	}
}

// request translates tx for etcd, and reports whether committing it is sure to change something. The
// caller's guards come first, so that if several guards fail, one of the caller's is reported.
func (tx *Tx) request(written []string, guards []txn.Guard) (r request, changes bool) {
	r.Request = txn.Request{Guards: slices.Clone(guards), GetOnFailure: true}
	read, inRanges := map[string]int64{}, maps.Clone(tx.inRanges)
	for key := range tx.read {
		read[key] = tx.snapshot.kvs[key].GetModRevision()
		delete(inRanges, key)
	}
	for _, key := range written {
		known := tx.snapshot.knows(key)
		edit, stored := tx.edits[key], tx.snapshot.kvs[key]
		if changes = changes || stored != nil || !edit.Delete; !known {
			r.blind = append(r.blind, edit.write(key, nil))
			continue
		}
		r.Writes = append(r.Writes, edit.write(key, stored))
		delete(read, key)
		delete(inRanges, key)
	}
	// A comparison of a range sees the keys that were created or changed. Those that were
	// deleted take a comparison each.
	for s := range tx.scanned {
		r.compares = append(r.compares, rpc.UnchangedSince(s.prefix, tx.snapshot.revision))
	}
	if len(inRanges) <= flatKeys {
		maps.Copy(read, inRanges)
	} else {
		r.ops = append(r.ops, allExist(slices.Sorted(maps.Keys(inRanges))))
	}
	for _, key := range slices.Sorted(maps.Keys(read)) {
		r.Guards = append(r.Guards, txn.Guard{Key: key, ModRevision: read[key]})
	}
	return r, changes
}

// allExist returns an operation that fails its whole transaction, before anything is written,
// unless all of keys exist. etcd limits the operations along one path through nested
// transactions, and not their sum, so a tree has room for thousands. A nested comparison that
// is lost does not stop its parent, but the read of a future revision which then follows does.
func allExist(keys []string) *pb.RequestOp {
	node := &pb.TxnRequest{}
	if len(keys) > fanOut {
		for part := range slices.Chunk(keys, (len(keys)+fanOut-1)/fanOut) {
			node.Success = append(node.Success, allExist(part))
		}
		return rpc.TxnOp(node)
	}
	for _, key := range keys {
		node.Compare = append(node.Compare, exists([]byte(key)))
	}
	node.Failure = []*pb.RequestOp{rpc.RangeOp(&pb.RangeRequest{Key: []byte(keys[0]), Revision: math.MaxInt64})}
	return rpc.TxnOp(node)
}

func exists(key []byte) *pb.Compare {
	c := rpc.ModRevisionIs(key, 0)
	c.Result = pb.Compare_GREATER
	return c
}

// blindOp returns the operation for a key that was not read. A put with IgnoreLease keeps the key's
// lease, but etcd refuses it if the key is absent. So with keepLease, a nested transaction chooses
// between that and a plain put.
func blindOp(w txn.Write, keepLease bool) *pb.RequestOp {
	key := []byte(w.Key)
	put := rpc.PutOp(&pb.PutRequest{Key: key, Value: w.Value, Lease: int64(w.LeaseID)})
	switch {
	case w.Delete:
		return rpc.DeleteOp(key)
	case keepLease:
		keep := rpc.PutOp(&pb.PutRequest{Key: key, Value: w.Value, IgnoreLease: true})
		return rpc.TxnOp(&pb.TxnRequest{Compare: []*pb.Compare{exists(key)}, Success: []*pb.RequestOp{keep}, Failure: []*pb.RequestOp{put}})
	default:
		return put
	}
}

// advance moves the snapshot to where a comparison was lost, and reports whether
// a key that was read has changed. That needs no request: the guards held, and
// the result has the other keys.
func (tx *Tx) advance(writes []txn.Write, lost txn.Result) (stale bool) {
	tx.snapshot.revision = lost.Revision
	clear(tx.snapshot.ranges)
	maps.DeleteFunc(tx.snapshot.kvs, func(key string, _ *mvccpb.KeyValue) bool { return !tx.read[key] })
	for i, w := range writes {
		tx.snapshot.kvs[w.Key] = lost.Current[i]
		stale = stale || tx.read[w.Key] && lost.Current[i].GetModRevision() != w.ExpectedRevision
	}
	return stale
}

// commitWithTTLs puts each write that has a TTL on a pooled lease, and commits r. If a lease turns out to
// be gone, etcd does not say which, so all of them are replaced. deleted says whether a blind delete found
// its key.
func (c *call) commitWithTTLs(ctx context.Context, tx *Tx, r request) (_ txn.Result, deleted bool, _ error) {
	const maxReplacements = 2
	var suspect []clientv3.LeaseID
	for replaced := 0; ; replaced++ {
		var used []clientv3.LeaseID
		for _, writes := range [][]txn.Write{r.Writes, r.blind} {
			for i := range writes {
				if err := c.setLease(ctx, &writes[i], tx.edits[writes[i].Key].TTL, suspect, &used); err != nil {
					return txn.Result{}, false, err
				}
			}
		}
		ops := slices.Clone(r.ops)
		for _, w := range r.blind {
			ops = append(ops, blindOp(w, new(tx.edits[w.Key]).leaseChoices() == 0))
		}
		result, responses, err := c.Committer.CommitWith(ctx, r.Request, r.compares, ops, c.Sharing)
		if !errors.Is(err, fault.ErrLeaseNotFound) || errors.Is(err, fault.ErrOutcomeUnknown) || len(used) == 0 || replaced == maxReplacements {
			return result, slices.ContainsFunc(responses, func(r *pb.ResponseOp) bool { return r.GetResponseDeleteRange().GetDeleted() > 0 }), err
		}
		suspect = append(suspect, used...)
	}
}

// setLease gives w a pooled lease if ttl is set, and adds it to used. It reports a suspect lease to
// the pool as gone, so that the pool replaces it.
func (c *call) setLease(ctx context.Context, w *txn.Write, ttl time.Duration, suspect []clientv3.LeaseID, used *[]clientv3.LeaseID) error {
	if ttl == 0 {
		return nil
	}
	return c.UseLease(ctx, ttl, func(id clientv3.LeaseID) error {
		if slices.Contains(suspect, id) {
			return fault.ErrLeaseNotFound
		}
		w.LeaseID, *used = id, append(*used, id)
		return nil
	})
}
