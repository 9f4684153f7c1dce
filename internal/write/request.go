package write

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/txn"
)

// Commit applies r.
func (c *Committer) Commit(ctx context.Context, r txn.Request, opts Options) (txn.Result, error) {
	if len(r.Writes) == 0 {
		return txn.Result{}, fault.Invalid("no writes")
	}
	result, _, err := c.CommitWith(ctx, r, nil, nil, opts)
	return result, err
}

// CommitWith is Commit with extra comparisons, and extra operations for the success branch. It
// returns the responses to ops only if one of them is a delete and the transaction succeeded.
func (c *Committer) CommitWith(ctx context.Context, r txn.Request, compares []*pb.Compare, ops []*pb.RequestOp, opts Options) (txn.Result, []*pb.ResponseOp, error) {
	if err := check(r); err != nil {
		return txn.Result{}, nil, err
	}
	e := encode(r)
	opts.verdictOnly = !slices.ContainsFunc(ops, func(op *pb.RequestOp) bool { return op.GetRequestDeleteRange() != nil })
	e.Compare, e.Success = append(e.Compare, compares...), append(e.Success, ops...)
	reply, err := c.Do(ctx, &e.TxnRequest, opts)
	if err != nil {
		if errors.Is(err, errLostOnRetry) { // also name the guard that failed, if one did
			if _, failed := decode(r, reply); failed != nil {
				err = fmt.Errorf("%w; %w", err, failed)
			}
		}
		return txn.Result{}, nil, err // a batch may still be reading e
	}
	if c.reuse {
		e.recycle()
	}
	result, err := decode(r, reply)
	if !result.Succeeded || opts.verdictOnly {
		return result, nil, err
	}
	return result, reply.Responses[len(r.Writes):], nil
}

// DeletePrefix deletes every key under prefix, at a revision of its own. If
// unchangedSince is not 0, it loses its comparison to any of those keys that was
// written after that revision.
func (c *Committer) DeletePrefix(ctx context.Context, prefix string, unchangedSince int64, guards []txn.Guard) (_ txn.Result, deleted int64, _ error) {
	switch {
	case prefix == "":
		return txn.Result{}, 0, fault.Invalid("the empty prefix would delete everything")
	case c.slots != nil && (strings.HasPrefix(prefix, c.slots.prefix) || strings.HasPrefix(c.slots.prefix, prefix)):
		return txn.Result{}, 0, fault.Invalid("the prefix overlaps that of the receipts, %s", fault.Key(c.slots.prefix))
	case unchangedSince < 0:
		return txn.Result{}, 0, fault.CheckRevision(unchangedSince)
	}
	var compares []*pb.Compare
	if unchangedSince != 0 && unchangedSince != math.MaxInt64 {
		compares = append(compares, rpc.UnchangedSince(prefix, unchangedSince))
	}
	start, end := rpc.PrefixRange(prefix)
	remove := rpc.DeleteOp([]byte(start))
	remove.GetRequestDeleteRange().RangeEnd = []byte(end)
	result, responses, err := c.CommitWith(ctx, txn.Request{Guards: guards}, compares, []*pb.RequestOp{remove}, Options{})
	if result.Succeeded {
		deleted = responses[0].GetResponseDeleteRange().GetDeleted()
	}
	return result, deleted, err
}

// check refuses a malformed request with ErrInvalid, before anything is sent.
func check(r txn.Request) error {
	written := make(map[string]bool)
	for _, w := range r.Writes {
		switch {
		case w.Key == "":
			return fault.Invalid("empty key")
		case w.ExpectedRevision < 0:
			return fmt.Errorf("the write of %s: %w", fault.Key(w.Key), fault.CheckRevision(w.ExpectedRevision))
		case w.Delete && (len(w.Value) > 0 || w.LeaseID != 0):
			return fault.Invalid("the delete of %s has a value or a lease", fault.Key(w.Key))
		case written[w.Key]:
			return fault.Invalid("%s is written twice", fault.Key(w.Key))
		}
		written[w.Key] = true
	}
	for _, g := range r.Guards {
		if err := g.Check(nil); errors.Is(err, fault.ErrInvalid) {
			return err
		}
	}
	return nil
}

func onlyDeletes(t *pb.TxnRequest) bool {
	return rpc.EachOp(t, func(op *pb.RequestOp) bool { return op.GetRequestPut() == nil })
}
