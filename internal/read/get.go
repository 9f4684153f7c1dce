// Package read reads keys: one, many, or a range of them by pages.
package read

import (
	"context"
	"errors"
	"hash/maphash"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

const (
	// batchedGetCost is about what etcd spends on one key of a shared read.
	batchedGetCost = 15 * time.Microsecond
	// maxBatchBytes bounds the reply that a shared read is expected to have.
	maxBatchBytes = 256 << 10
)

// Entry is what a read of one key found.
type Entry struct {
	KV *mvccpb.KeyValue // nil if the key is absent
	// Header has the cluster's current revision, even if the read was of a past one. The Entries of
	// a batch share it, so it must not be changed.
	Header *pb.ResponseHeader
}

// Getter reads single keys, several to a read-only transaction where it can.
// It is safe for concurrent use.
type Getter struct {
	kv      pb.KVClient // makes one attempt
	metrics *telemetry.Metrics
	options GetterOptions
	queue   batch.Queues[lookup, Entry]
	limit   batch.Limit // of keys in a transaction
	sizes   sizes       // predicts the size of a key's value from earlier reads
}

// GetterOptions say how a Getter makes its requests.
type GetterOptions struct {
	Batch bool // concurrent Gets may share a request
	Reuse bool // no interceptor can keep or change a request, so its memory may be used again
}

// NewGetter returns a Getter on cc, which must make one attempt at each call.
func NewGetter(cc grpc.ClientConnInterface, metrics *telemetry.Metrics, options GetterOptions) *Getter {
	g := &Getter{kv: pb.NewKVClient(cc), metrics: metrics, options: options}
	g.queue.Plan, g.queue.Send, g.queue.CallCost = g.plan, g.send, batchedGetCost
	g.queue.SendAlone, g.queue.Touches = g.readOne, func(l lookup) []string { return []string{l.key} }
	g.sizes.seed = maphash.MakeSeed()
	return g
}

func (g *Getter) maxKeys() int { return g.limit.Get(batch.DefaultOps) }

// lookup is a read of one key.
type lookup struct {
	key      string
	revision int64 // 0: the newest
	local    bool  // serializable: the member answers without asking the leader
}

func (l lookup) request() *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(l.key), Revision: l.revision, Serializable: l.local}
}

// Get reads key at revision, or at the newest if that is 0.
func (g *Getter) Get(ctx context.Context, key string, revision int64) (Entry, error) {
	// A caller's revision may be compacted or still to come, which would fail a whole batch.
	return g.get(ctx, lookup{key: key, revision: revision}, revision == 0)
}

// GetAgain is Get at a revision that a read has just returned. The past does not change, so any
// member that has reached the revision can answer serializably. If the member has not, GetAgain
// falls back to a linearizable read.
func (g *Getter) GetAgain(ctx context.Context, key string, revision int64) (Entry, error) {
	entry, err := g.get(ctx, lookup{key: key, revision: revision, local: true}, true)
	if errors.Is(err, fault.ErrFutureRevision) {
		return g.Get(ctx, key, revision)
	}
	return entry, err
}

// get reads one key, in a batch if share allows that, and retries after transient failures.
func (g *Getter) get(ctx context.Context, l lookup, share bool) (entry Entry, err error) {
	// Sharing saves next to nothing on a large value, and would delay the small ones.
	share = share && g.options.Batch && g.maxKeys() > 1 && g.sizes.expect(l.key) < conn.LargeBytes
	err = conn.Bounded.Do(ctx, func() error {
		if share {
			entry, err = g.queue.Do(ctx, l)
		} else {
			entry, err = g.readOne(ctx, l)
		}
		return err
	})
	return entry, err
}

// plan returns the function that fills one batch, up to the limits on keys and on expected bytes.
func (g *Getter) plan() func(lookup) batch.Placement {
	keys, bytes := g.maxKeys(), maxBatchBytes
	return func(l lookup) batch.Placement {
		size := g.sizes.expect(l.key)
		if keys == 0 || size > bytes {
			return batch.NextBatch
		}
		keys, bytes = keys-1, bytes-size
		return batch.InBatch
	}
}

func (g *Getter) send(ctx context.Context, lookups []lookup) ([]Entry, error) {
	g.metrics.Batch(ctx, "get", len(lookups))
	entries, err := g.read(ctx, lookups)
	if err != nil && !fault.Classify(ctx, err).Transient {
		return nil, batch.ErrSendAlone // alone, each learns whether it was at fault
	}
	return entries, err
}

// replySize returns the call option that routes a read whose reply is large, or of unknown size
// (0), away from the small calls. A small reply is the default, so it gets no option, which saves
// an allocation.
func replySize(bytes int) []grpc.CallOption {
	if bytes == 0 || bytes >= conn.LargeBytes {
		return []grpc.CallOption{conn.ReplySize{Bytes: bytes}}
	}
	return nil
}

func (g *Getter) readOne(ctx context.Context, l lookup) (Entry, error) {
	opts := replySize(g.sizes.expect(l.key))
	// grpc-proxy would answer a serializable Range from its cache, which all users share
	// and which outlives a restore. It passes a transaction on.
	if l.local {
		entries, err := g.readInTxn(ctx, []lookup{l}, opts...)
		if err != nil {
			return Entry{}, err
		}
		return entries[0], nil
	}
	reply, err := g.kv.Range(ctx, l.request(), opts...)
	if err != nil {
		return Entry{}, err
	}
	entry := Entry{KV: rpc.Found(reply), Header: reply.Header}
	g.sizes.note(l.key, len(entry.KV.GetValue()))
	return entry, nil
}

// read makes one attempt at lookups: a plain read for one, and a transaction for several.
func (g *Getter) read(ctx context.Context, lookups []lookup, opts ...grpc.CallOption) ([]Entry, error) {
	if len(lookups) == 1 {
		entry, err := g.readOne(ctx, lookups[0])
		return []Entry{entry}, err
	}
	return g.readInTxn(ctx, lookups, opts...)
}

// reads is a read-only transaction in reusable memory. Made afresh, it would be a fifth of all that a
// batched Get allocates.
type reads struct {
	pb.TxnRequest
	ops []struct {
		op      pb.RequestOp
		kind    pb.RequestOp_RequestRange
		request pb.RangeRequest
	}
	keys []byte
}

var spareReads = sync.Pool{New: func() any { return &reads{} }}

// set makes r the transaction that reads lookups.
func (r *reads) set(lookups []lookup) {
	r.Success, r.ops, r.keys = slices.Grow(r.Success[:0], len(lookups)), slices.Grow(r.ops[:0], len(lookups))[:len(lookups)], r.keys[:0]
	for i, l := range lookups {
		o, start := &r.ops[i], len(r.keys)
		r.keys = append(r.keys, l.key...)
		o.request = pb.RangeRequest{Key: slices.Clip(r.keys[start:]), Revision: l.revision, Serializable: l.local}
		o.kind.RequestRange, o.op.Request, r.Success = &o.request, &o.kind, append(r.Success, &o.op)
	}
}

// readInTxn reads lookups in one transaction. If the server refuses its size or its form, readInTxn
// lowers the limit on keys for later ones.
func (g *Getter) readInTxn(ctx context.Context, lookups []lookup, opts ...grpc.CallOption) ([]Entry, error) {
	request := spareReads.Get().(*reads)
	request.set(lookups)
	reply, err := g.kv.Txn(ctx, &request.TxnRequest, opts...)
	if err == nil && len(reply.Responses) != len(lookups) {
		err = &fault.Error{Class: fault.ErrInvalid, Cause: errors.New("the reply is incomplete")}
	}
	switch {
	case errors.Is(err, rpctypes.ErrTooManyOps):
		g.limit.Refused(len(lookups))
	case errors.Is(err, fault.ErrInvalid):
		g.limit.Refused(1) // this server does not take reads in a transaction
	}
	if err != nil {
		return nil, err
	}
	if g.options.Reuse {
		spareReads.Put(request)
	}
	entries := make([]Entry, len(lookups))
	for i, r := range reply.Responses {
		entries[i] = Entry{KV: rpc.Found(r.GetResponseRange()), Header: reply.Header}
		g.sizes.note(lookups[i].key, len(entries[i].KV.GetValue()))
	}
	return entries, nil
}
