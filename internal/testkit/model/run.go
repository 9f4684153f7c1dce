package model

import (
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Step is what happens when the client sends a write.
type Step string

// The steps. After those that leave the write alone, another is chosen for it.
const (
	Passes    Step = "passes"
	Delivered Step = "the late request arrives"

	Refused Step = "refused"
	// Held is package conn keeping the write back while the leader is in doubt. With HeldToTheEnd,
	// the caller's context ends meanwhile.
	Held         Step = "held back"
	HeldToTheEnd Step = "held back until the context ends"
	// Unanswered is three faults that the client cannot tell apart. Its request is
	// Delivered at once and the reply is lost, or is Delivered late, or never is.
	Unanswered   Step = "unanswered"
	RivalWrites  Step = "a rival writes"
	RivalDeletes Step = "a rival deletes"
	LeaseExpires Step = "the leases expire"
	NoSpace      Step = "no space"
	NoSpaceAfter Step = "no space, after writing"
	Cancelled    Step = "cancelled in flight"
)

var (
	faults  = []Step{Refused, Held, HeldToTheEnd, Unanswered, RivalWrites, RivalDeletes, LeaseExpires, NoSpace, NoSpaceAfter, Cancelled}
	errLost = status.Error(codes.Unavailable, "the connection broke")
)

// Run is one sequence of faults, on an Etcd of its own.
type Run struct {
	*Etcd
	// Check, if not nil, is shown each request that the Etcd serves.
	Check func(request, reply proto.Message, err error)
	// StrikePuts extends the faults from transactions to the puts that prepare receipts.
	StrikePuts bool
	Steps      []Step // so far

	choose func(options int) int

	mu         sync.Mutex
	faultsLeft int
	key, rival string // the client's key, and the one that rivals change; empty until Strike
	cancel     context.CancelFunc
	late       []proto.Message
	applied    []int64
}

// NewRun returns a Run with up to faults faults. choose picks each step.
func NewRun(faults int, choose func(options int) int) *Run {
	return &Run{Etcd: New(), faultsLeft: faults, choose: choose}
}

// Explore calls test once for each sequence of up to faults faults, wherever they
// can strike, until it returns false. test must be deterministic.
func Explore(faults int, test func(*Run) bool) (runs int) {
	type choice struct{ taken, options int }
	var path []choice
	for {
		depth := 0
		runs++
		more := test(NewRun(faults, func(options int) int {
			if depth == len(path) {
				path = append(path, choice{0, options})
			}
			depth++
			return path[depth-1].taken
		}))
		for len(path) > 0 && path[len(path)-1].taken == path[len(path)-1].options-1 {
			path = path[:len(path)-1]
		}
		if !more || len(path) == 0 {
			return runs
		}
		path[len(path)-1].taken++
	}
}

// Strike starts the faults, and returns the context that Cancelled ends. It
// records when the client changes key. Rivals change rivalKey.
func (r *Run) Strike(ctx context.Context, key, rivalKey string) context.Context {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.key, r.rival = key, rivalKey
	ctx, r.cancel = context.WithCancel(ctx)
	return ctx
}

// Met reports whether any of steps has happened.
func (r *Run) Met(steps ...Step) bool {
	return slices.ContainsFunc(r.Steps, func(s Step) bool { return slices.Contains(steps, s) })
}

// Serve is the client's Conn. Each call takes a millisecond.
func (r *Run) Serve(ctx context.Context, request proto.Message) (proto.Message, error) {
	time.Sleep(time.Millisecond)
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, fault.Classify(ctx, err).AsNotApplied()
	}
	_, isTxn := request.(*pb.TxnRequest)
	_, isPut := request.(*pb.PutRequest)
	if struck := isTxn || isPut && r.StrikePuts; r.key == "" || !struck {
		return r.apply(request)
	}
	for {
		switch step := r.nextStep(); step {
		case Passes:
			return r.applyOwn(request)
		case Refused:
			return nil, rpctypes.ErrGRPCNoLeader
		case Held, HeldToTheEnd:
			held, released := fault.Unavailable("the write was held back").AsNotApplied(), make(chan struct{})
			if held.Ready = released; step == Held {
				close(released)
			} else {
				r.cancel()
			}
			return nil, held
		case Unanswered:
			r.late = append(r.late, proto.Clone(request))
			return nil, errLost
		case NoSpace:
			return nil, rpctypes.ErrGRPCNoSpace
		case NoSpaceAfter:
			_, _ = r.applyOwn(request)
			return nil, rpctypes.ErrGRPCNoSpace
		case Cancelled:
			r.late = append(r.late, proto.Clone(request))
			r.cancel()
			return nil, status.FromContextError(context.Canceled).Err()
		default:
			r.meanwhile(step)
		}
	}
}

func (r *Run) nextStep() Step {
	options := []Step{Passes}
	var deliverable []int // one that would change nothing now may as well come later
	for i, request := range r.late {
		trial := r.Clone()
		_, _ = trial.Apply(request)
		if trial.changed {
			options, deliverable = append(options, Delivered), append(deliverable, i)
		}
	}
	harmless := len(options)
	if r.faultsLeft > 0 {
		options = append(options, slices.DeleteFunc(slices.Clone(faults), r.changesNothing)...)
	}
	i := r.choose(len(options))
	switch {
	case i >= harmless:
		r.faultsLeft--
	case options[i] == Delivered:
		next := deliverable[i-1]
		r.late[0], r.late[next] = r.late[next], r.late[0]
	}
	r.Steps = append(r.Steps, options[i])
	return options[i]
}

// changesNothing reports whether a sequence with step next is the same to the
// client as the shorter one without it, which is run too.
func (r *Run) changesNothing(step Step) bool {
	switch rival := r.Get(r.rival); step {
	case RivalWrites:
		return len(r.Steps) > 0 && r.Steps[len(r.Steps)-1] == RivalWrites
	case Held: // the client goes on as after a refusal, so once is enough
		return r.Met(Held, Refused)
	case RivalDeletes:
		return rival == nil
	case LeaseExpires:
		return len(r.Leases()) == 0
	default:
		return false
	}
}

func (r *Run) meanwhile(step Step) {
	switch step {
	case Delivered:
		_, _ = r.applyOwn(r.late[0])
		r.late = r.late[1:]
	case RivalWrites:
		_, _ = r.apply(&pb.PutRequest{Key: []byte(r.rival), Value: []byte("rival")})
	case RivalDeletes:
		_, _ = r.apply(&pb.DeleteRangeRequest{Key: []byte(r.rival)})
	case LeaseExpires:
		for _, id := range r.Leases() {
			_, _ = r.apply(&pb.LeaseRevokeRequest{ID: id})
		}
	}
}

func (r *Run) apply(request proto.Message) (proto.Message, error) {
	reply, err := r.Apply(request)
	if r.Check != nil {
		r.Check(request, reply, err)
	}
	return reply, err
}

func (r *Run) applyOwn(request proto.Message) (proto.Message, error) {
	before := r.Get(r.key)
	reply, err := r.apply(request)
	if r.Get(r.key) != before {
		r.applied = append(r.applied, reply.(*pb.TxnResponse).Header.Revision)
	}
	return reply, err
}

// End stops the faults. It returns the revisions at which the client changed its
// key, in three futures: the late requests arrive now, or after a rival's delete,
// or never.
func (r *Run) End() (futures [3][]int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	futures[2] = slices.Clone(r.applied)
	for i := range 2 {
		future := &Run{Etcd: r.Clone(), key: r.key, rival: r.rival, late: r.late, applied: slices.Clone(r.applied)}
		if i == 1 {
			future.meanwhile(RivalDeletes)
		}
		for len(future.late) > 0 {
			future.meanwhile(Delivered)
		}
		futures[i] = future.applied
	}
	r.key = ""
	r.cancel()
	return futures
}
