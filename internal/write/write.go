package write

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/txn"
)

// write is one call to commit. It does the I/O that decide asks for.
type write struct {
	*Committer
	request txn.Request
	prefix  *prefixDelete // what it deletes in place of request.Writes, if not nil
	Options
	groups   []string // of the keys that it writes
	state    state
	slot     *slot // of the last attempt, while that is unsettled
	attempts int
}

func (w *write) run(ctx context.Context) (txn.Result, error) {
	var next decision
	err := conn.Bounded.Repeat(ctx, func() (bool, error) {
		w.state, next = decide(w.state, w.attempt(ctx))
		if next.action == settle {
			w.state, next = decide(w.state, w.settle(ctx))
		}
		return next.action == resend, next.err
	})
	if next.action == resend {
		_, next = decide(w.state, event{kind: gaveUp, err: err})
	}
	return next.result, next.err
}

// attempt sends the request once, with a receipt if the state says so.
func (w *write) attempt(ctx context.Context) event {
	if w.Veto != nil && !w.state.doubt.MayHaveApplied() {
		if err := w.Veto(); err != nil {
			return event{kind: gaveUp, err: err}
		}
	}
	var s *slot
	if w.state.receipt {
		var err error
		s, err = w.slots.take(ctx)
		if err != nil {
			return event{kind: notSent, err: err}
		}
	}
	reply, failure := w.send(ctx, s)
	e := event{kind: failed, failure: failure}
	if failure == nil {
		e = event{kind: answered}
		e.result, e.err = decode(w.request, s, reply)
	}
	if s == nil {
		return e
	}
	if failure != nil && !failure.Refused {
		w.slot = s // the attempt may have been applied, which only its slot can tell
	} else {
		w.slots.giveBack(s, e.result, e.err)
	}
	return e
}

func (w *write) settle(ctx context.Context) event {
	result, err := w.slots.settle(ctx, w.slot)
	return event{kind: settled, result: result, err: err}
}

const (
	// minServerReceiveLimit is the least that etcd's gRPC server accepts.
	minServerReceiveLimit = 512 << 10
	// The reply to a write that succeeded has a header, and a revision for each key.
	maxHeaderBytes, maxBytesPerWrite = 64, 18
)

func (w *write) send(ctx context.Context, s *slot) (*pb.TxnResponse, *fault.Error) {
	w.attempts++
	if w.attempts > 1 {
		w.metrics.Count(ctx, telemetry.Resend)
	}
	var reply *pb.TxnResponse
	var err error
	switch e := encode(w.request, s); {
	case w.prefix != nil:
		reply, err = w.prefix.send(ctx, w.kv, e)
	case !w.Share:
		reply, err = e.send(ctx, w.kv)
	case s == nil && w.state.onlyDeletes:
		reply, err = w.deletes.commit(ctx, e, w.groups)
	default:
		reply, err = w.puts.commit(ctx, e, w.groups)
	}
	if err == nil {
		return reply, nil
	}
	failure := fault.Classify(ctx, err)
	largestSuccess := max(minServerReceiveLimit, maxHeaderBytes+maxBytesPerWrite*(len(w.request.Writes)+1))
	if size, _ := failure.OversizedMessage(); size > largestSuccess {
		// Either the request was refused, or the reply carried the values
		// that only a lost comparison reads.
		return nil, failure.Unsent()
	}
	return nil, failure
}
