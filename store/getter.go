package store

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/op"
	"github.com/modrev-kv/modrev/internal/retry"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

// getter reads single keys, several to a read-only transaction where it can.
// Its responses carry the header's revision, also when pinned.
type getter struct {
	queue   batch.Queue[string, GetResponse]
	kv      pb.KVClient // makes one attempt
	metrics *telemetry.Metrics
	share   bool
	limit   batch.Limit
}

func newGetter(kv pb.KVClient, metrics *telemetry.Metrics, share bool) *getter {
	g := &getter{kv: kv, metrics: metrics, share: share}
	g.queue.Plan, g.queue.Send = g.plan, g.send
	return g
}

func (g *getter) maxKeys() int { return g.limit.Get(batch.DefaultOps) }

func (g *getter) get(ctx context.Context, key string, revision int64) (response GetResponse, err error) {
	share := g.share && revision == 0 && g.maxKeys() > 1 && batch.Shareable(ctx)
	err = retry.Do(ctx, func() error {
		switch {
		case !share:
		case g.queue.Enter():
			defer g.queue.Leave()
		default:
			shared, err := g.queue.Join(ctx, key)
			if shared != nil {
				response = *shared
			}
			if shared != nil || err != nil {
				return err
			}
		}
		response, err = g.readOne(ctx, key, revision)
		return err
	})
	return response, err
}

func (g *getter) plan() func(string) batch.Placement {
	room := g.maxKeys()
	return func(string) batch.Placement {
		if room--; room < 0 {
			return batch.NextBatch
		}
		return batch.InBatch
	}
}

func (g *getter) send(ctx context.Context, keys []string) ([]*GetResponse, error) {
	g.metrics.Batch(ctx, "get", len(keys))
	responses, err := g.read(ctx, keys, 0)
	if err != nil && !fault.Classify(ctx, err).Transient {
		return nil, nil // alone, each learns whether it was at fault
	}
	return responses, err
}

func (g *getter) readOne(ctx context.Context, key string, revision int64) (GetResponse, error) {
	reply, err := g.kv.Range(ctx, &pb.RangeRequest{Key: []byte(key), Revision: revision})
	return GetResponse{KV: op.Found(reply), Revision: reply.GetHeader().GetRevision()}, err
}

// read makes one attempt at keys, and learns from a refusal.
func (g *getter) read(ctx context.Context, keys []string, revision int64) ([]*GetResponse, error) {
	if len(keys) == 1 {
		response, err := g.readOne(ctx, keys[0], revision)
		if err != nil {
			return nil, err
		}
		return []*GetResponse{&response}, nil
	}
	request := &pb.TxnRequest{Success: make([]*pb.RequestOp, len(keys))}
	for i, key := range keys {
		request.Success[i] = op.Range(&pb.RangeRequest{Key: []byte(key), Revision: revision})
	}
	reply, err := g.kv.Txn(ctx, request)
	if err == nil && len(reply.Responses) != len(keys) {
		err = &fault.Error{Class: ErrInvalid, Cause: errors.New("the reply is incomplete")}
	}
	switch {
	case errors.Is(err, rpctypes.ErrTooManyOps):
		g.limit.Refused(len(keys))
	case errors.Is(err, ErrInvalid):
		g.limit.Refused(1) // this server does not take reads in a transaction
	}
	if err != nil {
		return nil, err
	}
	slab, responses := make([]GetResponse, len(keys)), make([]*GetResponse, len(keys))
	for i, r := range reply.Responses {
		slab[i] = GetResponse{KV: op.Found(r.GetResponseRange()), Revision: reply.Header.GetRevision()}
		responses[i] = &slab[i]
	}
	return responses, nil
}

// blamesContent reports whether a request with fewer keys might not meet err.
func blamesContent(err error) bool {
	return errors.Is(err, ErrTooLarge) || errors.Is(err, ErrInvalid) || errors.Is(err, ErrPermission)
}
