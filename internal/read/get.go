// Package read reads keys: one, many, or a range of them by pages.
package read

import (
	"context"
	"errors"
	"hash/maphash"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

const (
	// sharedGetCost is about what etcd spends on one key of a shared read.
	sharedGetCost = 15 * time.Microsecond
	// maxSharedBytes bounds the reply that a shared read is expected to have.
	maxSharedBytes = 256 << 10
)

// Entry is what a read of one key found.
type Entry struct {
	KV       *mvccpb.KeyValue // nil if the key is absent
	Revision int64            // the cluster's, also if the read was pinned
}

// Getter reads single keys, several to a read-only transaction where it can.
// It is safe for concurrent use.
type Getter struct {
	kv      pb.KVClient // makes one attempt
	metrics *telemetry.Metrics
	share   bool
	queue   batch.Queue[string, Entry]
	limit   batch.Limit // of keys in a transaction
	sizes   sizes
}

// NewGetter returns a Getter on conn. Without share, each Get has a request of its own.
func NewGetter(conn grpc.ClientConnInterface, metrics *telemetry.Metrics, share bool) *Getter {
	g := &Getter{kv: pb.NewKVClient(conn), metrics: metrics, share: share}
	g.queue.Plan, g.queue.Send, g.queue.CallCost = g.plan, g.send, sharedGetCost
	g.sizes.seed = maphash.MakeSeed()
	return g
}

func (g *Getter) maxKeys() int { return g.limit.Get(batch.DefaultOps) }

// Get reads key at revision, or at the newest if that is 0.
func (g *Getter) Get(ctx context.Context, key string, revision int64) (entry Entry, err error) {
	// Sharing saves next to nothing on a large value, and would delay the small ones.
	share := g.share && revision == 0 && g.maxKeys() > 1 && g.sizes.expect(key) < rpc.LargeBytes && batch.Shareable(ctx)
	err = rpc.Bounded.Do(ctx, func() error {
		if share {
			entry, err = g.readShared(ctx, key)
		} else {
			entry, err = g.readOne(ctx, key, revision)
		}
		return err
	})
	return entry, err
}

func (g *Getter) readShared(ctx context.Context, key string) (entry Entry, err error) {
	if sent, alone := g.queue.Enter(); alone {
		defer func() { g.queue.Leave(sent, err) }()
		return g.readOne(ctx, key, 0)
	}
	entry, err = g.queue.Join(ctx, key)
	if errors.Is(err, batch.ErrSendAlone) {
		return g.readOne(ctx, key, 0)
	}
	return entry, err
}

func (g *Getter) plan() func(string) batch.Placement {
	keys, bytes := g.maxKeys(), maxSharedBytes
	return func(key string) batch.Placement {
		size := g.sizes.expect(key)
		if keys == 0 || size > bytes {
			return batch.NextBatch
		}
		keys, bytes = keys-1, bytes-size
		return batch.InBatch
	}
}

func (g *Getter) send(ctx context.Context, keys []string) ([]Entry, error) {
	g.metrics.Batch(ctx, "get", len(keys))
	entries, err := g.read(ctx, keys, 0)
	if err != nil && !fault.Classify(ctx, err).Transient {
		return nil, batch.ErrSendAlone // alone, each learns whether it was at fault
	}
	return entries, err
}

var largeReply = []grpc.CallOption{rpc.LargeReply}

func (g *Getter) readOne(ctx context.Context, key string, revision int64) (Entry, error) {
	var opts []grpc.CallOption
	// The first reads might all be large, so they are spread as if they were.
	if size := g.sizes.expect(key); size == 0 || size >= rpc.LargeBytes {
		opts = largeReply
	}
	reply, err := g.kv.Range(ctx, &pb.RangeRequest{Key: []byte(key), Revision: revision}, opts...)
	if err != nil {
		return Entry{}, err
	}
	entry := Entry{KV: rpc.Found(reply), Revision: reply.Header.GetRevision()}
	g.sizes.note(key, entry.KV.GetValue())
	return entry, nil
}

// read makes one attempt at keys, and learns from a refusal.
func (g *Getter) read(ctx context.Context, keys []string, revision int64, opts ...grpc.CallOption) ([]Entry, error) {
	if len(keys) == 1 {
		entry, err := g.readOne(ctx, keys[0], revision)
		return []Entry{entry}, err
	}
	request := &pb.TxnRequest{Success: make([]*pb.RequestOp, len(keys))}
	for i, key := range keys {
		request.Success[i] = rpc.RangeOp(&pb.RangeRequest{Key: []byte(key), Revision: revision})
	}
	reply, err := g.kv.Txn(ctx, request, opts...)
	if err == nil && len(reply.Responses) != len(keys) {
		err = &fault.Error{Class: fault.ErrInvalid, Cause: errors.New("the reply is incomplete")}
	}
	switch {
	case errors.Is(err, rpctypes.ErrTooManyOps):
		g.limit.Refused(len(keys))
	case errors.Is(err, fault.ErrInvalid):
		g.limit.Refused(1) // this server does not take reads in a transaction
	}
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, len(keys))
	for i, r := range reply.Responses {
		entries[i] = Entry{KV: rpc.Found(r.GetResponseRange()), Revision: reply.Header.GetRevision()}
		g.sizes.note(keys[i], entries[i].KV.GetValue())
	}
	return entries, nil
}
