package write

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/telemetry"
)

const (
	// maxSharedBytes is below minServerReceiveLimit, so that a batch that is too
	// large is refused in words that leave no doubt.
	maxSharedBytes = 448 << 10
	// sharedWriteCost is about what etcd spends on one write of a batch.
	sharedWriteCost = 40 * time.Microsecond
)

// sharer sends queued transactions as the children of one. Each child keeps
// its own comparisons, so each caller gets its own verdict. One flat
// transaction would be cheaper to encode, but a single lost comparison would
// fail everyone in it.
type sharer struct {
	queue      batch.Queues[child, *pb.TxnResponse]
	kv         pb.KVClient
	metrics    *telemetry.Metrics
	ops, bytes batch.Limit
	recent     recentGroups
}

// child is a transaction that owns its memory.
type child struct {
	*pb.TxnRequest
	bytes  int
	groups []string
}

func newSharer(kv pb.KVClient, metrics *telemetry.Metrics) *sharer {
	s := &sharer{kv: kv, metrics: metrics}
	s.queue.Plan, s.queue.Send, s.queue.CallCost = s.plan, s.send, sharedWriteCost
	return s
}

// commit makes one attempt at e, in a batch or alone, and takes e over.
func (s *sharer) commit(ctx context.Context, e *encoding, groups []string) (reply *pb.TxnResponse, err error) {
	c := child{&e.TxnRequest, e.size(), groups}
	// Sharing saves next to nothing on a large write, and would delay the small ones.
	if c.bytes >= min(conn.LargeBytes, s.bytes.Get(maxSharedBytes)/2) || len(c.Compare)+2 > s.ops.Get(batch.DefaultOps) {
		return e.send(ctx, s.kv)
	}
	if s.recent.allSame(groups) {
		return e.send(ctx, s.kv) // there is nobody to share with
	}
	queue := s.queue.Enter(ctx)
	if queue.Alone {
		defer func() { queue.Leave(err) }()
		return e.send(ctx, s.kv)
	}
	e.ownValues() // a caller that cancels takes its own back while the batch goes on
	reply, err = queue.Join(ctx, c)
	if errors.Is(err, batch.ErrSendAlone) {
		return e.send(ctx, s.kv)
	}
	if err == nil { // or else the batch may still be reading e
		e.recycle()
	}
	return reply, err
}

func (s *sharer) plan() func(child) batch.Placement {
	maxOps, maxBytes := s.ops.Get(batch.DefaultOps), s.bytes.Get(maxSharedBytes)
	var total batchSize
	var groups []string // that are in the batch
	inBatch := func(group string) bool { return slices.Contains(groups, group) }
	claimed := claims{}
	return func(c child) batch.Placement {
		grown := total.plus(c)
		if grown.ops() > maxOps || grown.bytes > maxBytes || slices.ContainsFunc(c.groups, inBatch) {
			return batch.NextBatch
		}
		if !claimed.admit(c.TxnRequest) {
			return batch.Alone // waiting would let a hot key through one write at a time
		}
		total, groups = grown, append(groups, c.groups...)
		return batch.InBatch
	}
}

func (s *sharer) send(ctx context.Context, children []child) ([]*pb.TxnResponse, error) {
	s.metrics.Batch(ctx, "write", len(children))
	var total batchSize
	parent := &pb.TxnRequest{Success: make([]*pb.RequestOp, len(children))}
	for i, c := range children {
		parent.Success[i], total = rpc.TxnOp(c.TxnRequest), total.plus(c)
	}
	// A reply that was too large for the client would cost everyone their verdict.
	reply, err := s.kv.Txn(ctx, parent, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		failure := fault.Classify(ctx, err)
		switch {
		case !failure.Refused || failure.Transient:
			return nil, failure
		case errors.Is(failure, rpctypes.ErrTooManyOps):
			s.ops.Refused(total.ops())
		case errors.Is(failure, fault.ErrTooLarge):
			s.bytes.Refused(total.bytes)
		}
		return nil, batch.ErrSendAlone // alone, each learns whether it was at fault
	}
	replies := make([]*pb.TxnResponse, 0, len(children))
	for _, r := range reply.Responses {
		if nested := r.GetResponseTxn(); nested != nil {
			nested.Header = reply.Header // its own holds no revision
			replies = append(replies, nested)
		}
	}
	if len(replies) != len(children) {
		return nil, fault.Unavailable("the reply to a shared write is incomplete")
	}
	return replies, nil
}

// recentGroups notices when the writes are all of one group.
type recentGroups struct {
	mu     sync.Mutex
	last   string
	streak int
}

// allSame takes note of a write's groups, and reports whether the last few
// writes all began with the same one.
func (r *recentGroups) allSame(groups []string) bool {
	const few = 16
	if len(groups) == 0 {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if groups[0] != r.last {
		r.last, r.streak = groups[0], 0
	}
	r.streak++
	return r.streak > few
}

// batchSize is what a batch counts against etcd's limits.
type batchSize struct{ children, widest, bytes int }

func (w batchSize) plus(c child) batchSize {
	return batchSize{w.children + 1, max(w.widest, len(c.Compare)), w.bytes + c.bytes}
}

func (w batchSize) ops() int { return w.children + w.widest }

// claims holds the keys that a batch compares, and whether it writes each.
// Every comparison sees the state before the whole batch, so no child may
// write a key that another compares.
type claims map[string]bool

// admit claims t's keys unless they clash. t compares each key that it writes.
func (c claims) admit(t *pb.TxnRequest) bool {
	for _, compare := range t.Compare {
		if c[string(compare.Key)] {
			return false
		}
	}
	for _, o := range t.Success {
		if _, compared := c[string(writtenKey(o))]; compared {
			return false
		}
	}
	for _, compare := range t.Compare {
		c[string(compare.Key)] = false
	}
	for _, o := range t.Success {
		c[string(writtenKey(o))] = true
	}
	return true
}

func writtenKey(o *pb.RequestOp) []byte {
	if put := o.GetRequestPut(); put != nil {
		return put.Key
	}
	return o.GetRequestDeleteRange().Key
}
