package write

import (
	"context"
	"fmt"
	"math"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/txn"
)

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
	if err := checkGuards(guards); err != nil {
		return txn.Result{}, 0, err
	}
	start, end := rpc.PrefixRange(prefix)
	d := &prefixDelete{start: []byte(start), end: []byte(end), unchangedSince: unchangedSince}
	// It does not apply at most once: a second copy would delete what was created since.
	w := write{Committer: c, request: txn.Request{Guards: guards}, prefix: d, state: state{onlyDeletes: true, receipt: c.slots != nil}}
	result, err := w.run(ctx)
	if result.Succeeded {
		deleted, err = d.count(ctx, c.kv, result.Revision)
	}
	if err != nil {
		result = txn.Result{}
	}
	c.count(ctx, result, err)
	return result, deleted, err
}

type prefixDelete struct {
	start, end     []byte
	unchangedSince int64
	reply          *pb.DeleteRangeResponse // nil unless an attempt was answered with success
}

// send makes one attempt, with the guards and the receipt that are in e.
func (d *prefixDelete) send(ctx context.Context, kv pb.KVClient, e *encoding) (*pb.TxnResponse, error) {
	if d.unchangedSince != 0 && d.unchangedSince != math.MaxInt64 {
		unchanged := rpc.ModRevisionIs(d.start, d.unchangedSince+1)
		unchanged.Result, unchanged.RangeEnd = pb.Compare_LESS, d.end
		e.Compare = append(e.Compare, unchanged)
	}
	remove := rpc.DeleteOp(d.start)
	remove.GetRequestDeleteRange().RangeEnd = d.end
	e.Success = append(e.Success, remove)
	reply, err := e.send(ctx, kv)
	if responses := reply.GetResponses(); reply.GetSucceeded() && len(responses) > 0 {
		d.reply = responses[len(responses)-1].GetResponseDeleteRange()
	}
	return reply, err
}

// count returns the number of keys that went at revision. A receipt does not
// tell it, but nothing else was written at that revision, so they are those that
// the one before had.
func (d *prefixDelete) count(ctx context.Context, kv pb.KVClient, revision int64) (deleted int64, _ error) {
	if d.reply != nil {
		return d.reply.Deleted, nil
	}
	err := conn.Bounded.Do(ctx, func() error {
		before, err := kv.Range(ctx, &pb.RangeRequest{Key: d.start, RangeEnd: d.end, Revision: revision - 1, CountOnly: true})
		deleted = before.GetCount()
		return err
	})
	if err != nil {
		// Of the four outcomes, this is the one that is true without a number.
		return 0, fault.Unknown(fmt.Errorf("it was applied at revision %d, but its keys could not be counted: %w", revision, err))
	}
	return deleted, nil
}
