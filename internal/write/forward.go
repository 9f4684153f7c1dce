package write

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// refusalLasts is how long writes go without a receipt once etcd has refused the user one. It also
// limits the rate of the warning.
const refusalLasts = 10 * time.Second

// Forward commits a transaction that a program has made with etcd's client types. It is Do, except
// that it neither changes body nor reads it after returning, and that a receipt never changes what
// etcd does with the transaction. If one would, the transaction goes without.
func (c *Committer) Forward(ctx context.Context, body *pb.TxnRequest, opts Options) (*pb.TxnResponse, error) {
	opts.borrowed, opts.AwaitReply = true, true
	var refusal error
	if c.slots != nil && c.takesReceipt(body) {
		reply, err := c.Do(ctx, body, opts)
		// The receipt may be what made the transaction too large, or what the user may not write.
		mayBeTheReceipt := errors.Is(err, fault.ErrTooLarge) || errors.Is(err, rpctypes.ErrPermissionDenied)
		if !mayBeTheReceipt || errors.Is(err, fault.ErrOutcomeUnknown) {
			return reply, err
		}
		refusal = err
	}
	opts.NoReceipt = c.slots != nil
	reply, err := c.Do(ctx, body, opts)
	if err == nil && errors.Is(refusal, rpctypes.ErrPermissionDenied) && !c.refusedLately() {
		c.receiptsRefused.Store(new(time.Now()))
		c.log.LogAttrs(ctx, slog.LevelWarn, "writes go without receipts, because the user may not read and write their prefix",
			slog.String("prefix", c.slots.prefix))
	}
	return reply, err
}

func (c *Committer) refusedLately() bool {
	refused := c.receiptsRefused.Load()
	return refused != nil && time.Since(*refused) < refusalLasts
}

// takesReceipt reports whether a receipt is worth trying with body.
func (c *Committer) takesReceipt(body *pb.TxnRequest) bool {
	// If the failure branch writes, send has to nest the transaction.
	if c.refusedLately() || slices.ContainsFunc(body.Failure, rpc.Writes) && !c.nests() {
		return false
	}
	start, end := rpc.PrefixRange(c.slots.prefix)
	receipts := &pb.RangeRequest{Key: []byte(start), RangeEnd: []byte(end)}
	return rpc.EachOp(body, func(op *pb.RequestOp) bool {
		return op.GetRequestDeleteRange() == nil || !overlap(spanOf(op), receipts)
	})
}
