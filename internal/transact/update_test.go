package transact

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/testkit/model"
	"github.com/modrev-kv/modrev/internal/write"
	"github.com/modrev-kv/modrev/txn"
)

// newUpdater takes the number of seconds in a TTL for the ID of its lease.
func newUpdater(conn model.Conn, receipts string) (*Updater, *write.Committer) {
	c := write.NewCommitter(write.Config{Conn: conn, Nests: func() bool { return true }, Leases: leasing.New(conn, nil, nil), ReceiptPrefix: receipts})
	return New(read.NewGetter(conn, nil, read.GetterOptions{}), func(ctx context.Context, w txn.Write, ttl time.Duration, guards []txn.Guard, veto func() error) (txn.Result, clientv3.LeaseID, error) {
		if ttl != 0 {
			w.LeaseID = clientv3.LeaseID(ttl.Seconds())
		}
		result, err := c.Commit(ctx, txn.Request{Writes: []txn.Write{w}, Guards: guards, GetOnFailure: true}, write.Options{Veto: veto})
		return result, w.LeaseID, err
	}, nil), c
}

func appending(letter string) Change {
	return func(current *mvccpb.KeyValue) (*Edit, error) {
		return &Edit{Value: append(current.GetValue(), letter...)}, nil
	}
}

// line makes calls queue in order behind one that has the turn and writes nothing.
type line struct {
	*Updater
	open     chan struct{}
	outcomes []chan outcome
}

func newLine(ctx context.Context, u *Updater) *line {
	l := &line{Updater: u, open: make(chan struct{})}
	entered := make(chan struct{})
	go func() {
		_, _ = u.Update(ctx, Request{Key: "k", Change: func(*mvccpb.KeyValue) (*Edit, error) {
			close(entered)
			<-l.open
			return nil, nil
		}})
	}()
	<-entered
	return l
}

var errPanicked = errors.New("panicked")

func (l *line) add(ctx context.Context, r Request) {
	done := make(chan outcome, 1)
	l.outcomes = append(l.outcomes, done)
	r.Key = "k"
	go func() {
		o := outcome{err: errPanicked}
		defer func() {
			_ = recover()
			done <- o
		}()
		o.response, o.err = l.Update(ctx, r)
	}()
	synctest.Wait()
}

func (l *line) combine(ctx context.Context, changes ...Change) {
	for _, change := range changes {
		l.add(ctx, Request{Change: change, Combine: true})
	}
}

func (l *line) run() (all []outcome) {
	close(l.open)
	for _, done := range l.outcomes {
		all = append(all, <-done)
	}
	synctest.Wait()
	return all
}

// inLine runs test on a model without faults, and checks that no queue is left.
func inLine(t *testing.T, test func(ctx context.Context, etcd *model.Etcd, l *line)) {
	synctest.Test(t, func(t *testing.T) {
		run := model.NewRun(0, nil)
		u, _ := newUpdater(run.Serve, "")
		test(t.Context(), run.Etcd, newLine(t.Context(), u))
		time.Sleep(time.Second) // for a combination whose callers have all left
		synctest.Wait()
		assert.Empty(t, u.queues)
	})
}

func TestCombinedCallersGetTheirOwnValuesAndOneRevision(t *testing.T) {
	inLine(t, func(ctx context.Context, etcd *model.Etcd, l *line) {
		look := func(*mvccpb.KeyValue) (*Edit, error) { return nil, nil }
		l.combine(ctx, look, appending("a"), look, appending("b"))
		got := l.run()
		assert.Equal(t, outcome{response: Response{Revision: 1}}, got[0])
		for i, want := range []string{"a", "a", "ab"} {
			r := got[i+1].response
			assert.True(t, proto.Equal(&mvccpb.KeyValue{Key: []byte("k"), Value: []byte(want), CreateRevision: 2, ModRevision: r.KV.ModRevision, Version: 1}, r.KV), r.KV)
			assert.Equal(t, want == "a", r.KV.ModRevision < 0, "only the stored value has a real revision")
			assert.Equal(t, Response{KV: r.KV, Changed: i != 1, Revision: 2}, r)
		}
		assert.True(t, proto.Equal(etcd.Get("k"), got[3].response.KV))
	})
}

func TestChangeThatFailsPanicsOrIsCancelledIsLeftOut(t *testing.T) {
	inLine(t, func(ctx context.Context, etcd *model.Etcd, l *line) {
		refusal := errors.New("no")
		doomed, cancel := context.WithCancel(ctx)
		l.combine(ctx, appending("a"),
			func(*mvccpb.KeyValue) (*Edit, error) { return &Edit{Value: []byte("x")}, refusal },
			func(*mvccpb.KeyValue) (*Edit, error) { panic("in change") },
			func(*mvccpb.KeyValue) (*Edit, error) { return &Edit{TTL: -1}, nil })
		l.combine(doomed, appending("x"))
		l.combine(ctx, func(current *mvccpb.KeyValue) (*Edit, error) {
			cancel() // after this has been given what the cancelled one computed
			return appending("b")(current)
		})
		got := l.run()
		for i, want := range []error{nil, refusal, errPanicked, fault.ErrInvalid, context.Canceled, nil} {
			require.ErrorIs(t, got[i].err, want, i)
			require.NotErrorIs(t, got[i].err, fault.ErrOutcomeUnknown)
		}
		assert.Equal(t, "ab", string(got[5].response.KV.Value))
		assert.Equal(t, "ab", string(etcd.Get("k").Value))
	})
}

func TestOnlyLikeCallersAreCombined(t *testing.T) {
	inLine(t, func(ctx context.Context, etcd *model.Etcd, l *line) {
		_, err := etcd.Apply(&pb.LeaseGrantRequest{ID: 60})
		require.NoError(t, err)
		leased := func(current *mvccpb.KeyValue) (*Edit, error) {
			return &Edit{Value: append(current.Value, 't'), TTL: time.Minute}, nil
		}
		l.combine(ctx, appending("a"), appending("b"), leased, leased)
		l.add(ctx, Request{Change: appending("g"), Combine: true, Guards: []txn.Guard{{Key: "g"}}})
		l.add(ctx, Request{Change: appending("p")})
		var got []string
		for _, o := range l.run() {
			got = append(got, fmt.Sprintf("%s@%d/%d", o.response.KV.Value, o.response.Revision, o.response.KV.Lease))
		}
		assert.Equal(t, []string{"a@2/0", "ab@2/0", "abt@3/60", "abtt@3/60", "abttg@4/60", "abttgp@5/60"}, got)
	})
}

func TestCombinedDeleteDropsTheLease(t *testing.T) {
	inLine(t, func(ctx context.Context, etcd *model.Etcd, l *line) {
		_, _ = etcd.Apply(&pb.LeaseGrantRequest{ID: 60})
		_, _ = etcd.Apply(&pb.PutRequest{Key: []byte("k"), Value: []byte("old"), Lease: 60})
		l.combine(ctx, appending("a"), func(*mvccpb.KeyValue) (*Edit, error) { return &Edit{Delete: true}, nil }, appending("b"))
		got := l.run()
		assert.Equal(t, "olda", string(got[0].response.KV.Value), "the guess was stale, so all ran again")
		assert.Nil(t, got[1].response.KV)
		assert.Equal(t, "b", string(etcd.Get("k").Value))
		assert.Zero(t, etcd.Get("k").Lease)
	})
}

func TestCallerWithOtherCredentialsReadsForItself(t *testing.T) {
	inLine(t, func(ctx context.Context, etcd *model.Etcd, l *line) {
		_, _ = etcd.Apply(&pb.PutRequest{Key: []byte("k"), Value: []byte("fresh")})
		l.combine(metadata.AppendToOutgoingContext(ctx, "token", "other"), func(current *mvccpb.KeyValue) (*Edit, error) {
			assert.NotNil(t, current, "it was handed what the first caller had read")
			return appending("a")(current)
		})
		l.combine(ctx, appending("b"))
		got := l.run()
		assert.Less(t, got[0].response.Revision, got[1].response.Revision)
	})
}

func TestSlowChangesAreCombinedInParts(t *testing.T) {
	inLine(t, func(ctx context.Context, etcd *model.Etcd, l *line) {
		ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
		defer cancel()
		for range 64 {
			l.combine(ctx, func(current *mvccpb.KeyValue) (*Edit, error) {
				time.Sleep(10 * time.Millisecond)
				return appending("a")(current)
			})
		}
		l.run()
		assert.Greater(t, len(etcd.Get("k").GetValue()), 40)
	})
}

// refusing runs test on a model that answers a transaction with refuse's error, if it has one.
func refusing(t *testing.T, refuse func(*pb.TxnRequest) error, test func(ctx context.Context, l *line)) {
	synctest.Test(t, func(t *testing.T) {
		etcd := model.New()
		u, _ := newUpdater(func(_ context.Context, request proto.Message) (proto.Message, error) {
			if r, ok := request.(*pb.TxnRequest); ok && refuse(r) != nil {
				return nil, refuse(r)
			}
			return etcd.Apply(request)
		}, "")
		test(t.Context(), newLine(t.Context(), u))
	})
}

func TestCallerWhoLeavesWhileTheWriteIsRefusedIsLeftOut(t *testing.T) {
	var healed time.Time
	refusing(t, func(*pb.TxnRequest) error {
		if time.Now().Before(healed) {
			return rpctypes.ErrGRPCNoLeader
		}
		return nil
	}, func(ctx context.Context, l *line) {
		healed = time.Now().Add(45 * time.Second)
		for i, timeout := range []time.Duration{2 * time.Second, time.Hour, time.Hour} {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			l.combine(ctx, appending(fmt.Sprint(i)))
		}
		assert.Equal(t, "12", string(l.run()[2].response.KV.GetValue()))
	})
}

func TestOversizedEditFailsNoOther(t *testing.T) {
	refusing(t, func(r *pb.TxnRequest) error {
		if len(r.Success[0].GetRequestPut().Value) > 5 {
			return rpctypes.ErrGRPCRequestTooLarge
		}
		return nil
	}, func(ctx context.Context, l *line) {
		l.combine(ctx, appending("a"), appending("too large"), appending("b"))
		got := l.run()
		require.ErrorIs(t, got[1].err, fault.ErrTooLarge)
		assert.Equal(t, "ab", string(got[2].response.KV.GetValue()))
	})
}

func TestWaiterWithoutADeadlineGivesUpOnlyInAnOutage(t *testing.T) {
	inLine(t, func(ctx context.Context, _ *model.Etcd, l *line) {
		l.add(ctx, Request{Change: appending("a")})
		time.Sleep(10 * time.Minute)
		require.NoError(t, l.run()[0].err)
	})
	synctest.Test(t, func(t *testing.T) {
		u, _ := newUpdater(func(context.Context, proto.Message) (proto.Message, error) { return nil, fault.Unavailable("down") }, "")
		patient, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		go func() { _, _ = u.Update(patient, Request{Key: "k", Change: appending("a")}) }()
		synctest.Wait()
		began := time.Now()
		_, err := u.Update(t.Context(), Request{Key: "k", Change: appending("b")})
		require.ErrorIs(t, err, fault.ErrUnavailable)
		assert.Equal(t, 30*time.Second, time.Since(began))
	})
}

func TestNoSequenceOfFaultsMisleadsACombinedCaller(t *testing.T) {
	for _, receipts := range []string{"", "/receipts/"} {
		t.Run(fmt.Sprintf("receipts=%v", receipts != ""), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				t.Log(model.Explore(faults(), func(run *model.Run) bool { return simulate(t, run, receipts) }), "sequences")
			})
		})
	}
}

func simulate(t *testing.T, run *model.Run, receipts string) bool {
	u, committer := newUpdater(run.Serve, receipts)
	defer committer.Close()
	_, err := u.Update(t.Context(), Request{Key: "k", Change: appending("0")})
	require.NoError(t, err)
	l := newLine(t.Context(), u)
	// Cancelled strikes only the first, since the others keep the write going.
	l.combine(run.Strike(t.Context(), "k", "k"), appending("x"))
	l.combine(t.Context(), appending("y"), appending("z"))
	got := l.run()
	for _, applied := range run.End() {
		for i, o := range got {
			var right bool
			switch {
			case len(applied) > 1:
			case o.err == nil:
				right = len(applied) == 1 && applied[0] == o.response.Revision && strings.HasSuffix(string(o.response.KV.Value), "xyz"[i:i+1])
			default:
				// A caller that was cancelled may have been left out of a later write.
				right = errors.Is(o.err, fault.ErrOutcomeUnknown) || len(applied) == 0 ||
					i == 0 && run.Met(model.Cancelled, model.HeldToTheEnd) && !strings.Contains(string(run.Get("k").GetValue()), "x")
			}
			if !right {
				return assert.Fail(t, "wrong verdict", "after %q, applied at %v, caller %d got %+v", run.Steps, applied, i, o)
			}
		}
	}
	return assert.Equal(t, got[1].err, got[2].err, "after %q they share one outcome", run.Steps)
}
