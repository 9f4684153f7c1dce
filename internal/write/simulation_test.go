package write

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/testkit/model"
	"github.com/modrev-kv/modrev/txn"
)

// scenario is one write of the key "k". at is the revision of "old" and "guard",
// and of "k" if that exists.
type scenario struct {
	exists   bool
	rivalKey string
	request  func(at int64) txn.Request // nil: a delete of the prefix "k", under a guard
	since    bool                       // that delete has an unchangedSince
}

var scenarios = map[string]scenario{
	"create": {rivalKey: "k", request: func(int64) txn.Request { return txn.Request{Writes: []txn.Write{{Key: "k"}}, GetOnFailure: true} }},
	"update": {exists: true, rivalKey: "k", request: func(at int64) txn.Request { return txn.Request{Writes: []txn.Write{{Key: "k", ExpectedRevision: at}}} }},
	"delete": {exists: true, rivalKey: "k", request: func(at int64) txn.Request {
		return txn.Request{Writes: []txn.Write{{Key: "k", Delete: true, ExpectedRevision: at}}}
	}},
	"guarded commit": {rivalKey: "guard", request: func(at int64) txn.Request {
		return txn.Request{Writes: []txn.Write{{Key: "k"}, {Key: "old", Delete: true, ExpectedRevision: at}}, Guards: []txn.Guard{{Key: "guard", ModRevision: at}}}
	}},
	"prefix delete":           {exists: true, rivalKey: "k2"},
	"unchanged prefix delete": {exists: true, rivalKey: "k2", since: true},
}

type setting struct {
	receipts, shared bool
	// mistake sends every request again, as if it applied at most once.
	mistake bool
}

// simulate makes the scenario's write in run, and says what is wrong with its verdict.
func simulate(ctx context.Context, run *model.Run, sc scenario, how setting) error {
	var receipts string
	if how.receipts {
		receipts = "/receipts/"
	}
	c := NewCommitter(Config{Conn: model.Conn(run.Serve), Nests: func() bool { return true }, Leases: leasing.New(model.Conn(run.Serve), nil, nil), ReceiptPrefix: receipts})
	defer c.Close()
	if how.shared {
		// Each write goes in a batch, beside one that succeeds and one that loses.
		for _, s := range []*batcher{c.puts, c.deletes} {
			s.queue.SendAlone = func(ctx context.Context, w *child) (answer, error) {
				sibling := func(key string, revision int64) *child {
					return &child{body: &encode(txn.Request{Writes: []txn.Write{{Key: key, Delete: true, ExpectedRevision: revision}}}).TxnRequest}
				}
				answers, err := s.sendBatch(ctx, []*child{sibling("absent", 0), w, sibling("other", 1)})
				if errors.Is(err, batch.ErrSendAlone) {
					return s.sendAlone(ctx, w)
				} else if err != nil {
					return answer{}, err
				}
				return answers[1], nil
			}
		}
	}
	setUp := txn.Request{Writes: []txn.Write{{Key: "old"}, {Key: "guard"}, {Key: "k", Delete: !sc.exists}}}
	before, err := c.Commit(ctx, setUp, Options{Share: how.shared})
	if err != nil {
		return err
	}

	var result txn.Result
	var wrong string
	if ctx := run.Strike(ctx, "k", sc.rivalKey); sc.request == nil {
		var since, deleted int64
		if sc.since {
			since = before.Revision
		}
		result, deleted, err = c.DeletePrefix(ctx, "k", since, []txn.Guard{{Key: "guard", ModRevision: txn.AnyRevision}})
		if deleted != run.Deleted(result.Revision) && result.Succeeded {
			wrong = fmt.Sprint("it did not delete ", deleted, " keys")
		}
	} else {
		r := sc.request(before.Revision)
		result, err = c.Commit(ctx, r, Options{Share: how.shared})
		if how.mistake && errors.Is(err, fault.ErrOutcomeUnknown) {
			if again, _ := c.Commit(ctx, r, Options{}); again.Succeeded {
				result, err = again, nil
			}
		}
	}
	unknown := errors.Is(err, fault.ErrOutcomeUnknown)
	for _, applied := range run.End() {
		switch {
		case len(applied) > 1:
			wrong = "it was applied twice"
		case result.Succeeded && (len(applied) == 0 || applied[0] != result.Revision):
			wrong = "it was not applied at that revision"
		case !result.Succeeded && !unknown && len(applied) > 0:
			wrong = "it was applied"
		}
	}
	switch lost := err == nil && !result.Succeeded || errors.Is(err, fault.ErrGuardFailed); {
	case lost && !run.Met(model.RivalWrites, model.RivalDeletes):
		wrong = "nobody else wrote"
	case unknown && !run.Met(model.Unanswered, model.Cancelled, model.NoSpace, model.NoSpaceAfter):
		wrong = "no attempt was left unanswered"
	case err != nil && !lost && how.receipts && !run.Met(model.Cancelled, model.HeldToTheEnd, model.LeaseExpires, model.NoSpace, model.NoSpaceAfter):
		wrong = "a receipt could have settled it"
	}
	if wrong != "" {
		return fmt.Errorf("after %q the verdict is %+v, %q, but %s", run.Steps, result, fmt.Sprint(err), wrong)
	}
	return nil
}

// explore returns the first wrong verdict, among all sequences of faults.
func explore(t *testing.T, faults int, sc scenario, how setting) (wrong error) {
	synctest.Test(t, func(t *testing.T) {
		batches := 0
		runs := model.Explore(faults, func(run *model.Run) bool {
			run.StrikePuts = faults <= 2
			run.Check = func(request, _ proto.Message, _ error) {
				if r, ok := request.(*pb.TxnRequest); ok && len(run.Steps) > 0 && r.Success[0].GetRequestTxn() != nil {
					batches++
				}
			}
			wrong = simulate(t.Context(), run, sc, how)
			return wrong == nil
		})
		t.Log(runs, "sequences")
		assert.Equal(t, how.shared, batches > 0)
	})
	return wrong
}

func TestNoSequenceOfFaultsMakesAVerdictWrong(t *testing.T) {
	for name, sc := range scenarios {
		for _, how := range []setting{{}, {receipts: true}, {shared: true}, {receipts: true, shared: true}} {
			if how.shared && sc.request == nil {
				continue // it never shares
			}
			t.Run(fmt.Sprintf("%s/receipts=%v/shared=%v", name, how.receipts, how.shared), func(t *testing.T) {
				t.Parallel()
				require.NoError(t, explore(t, 2, sc, how))
				if !testing.Short() {
					require.NoError(t, explore(t, 4, sc, how))
				}
			})
		}
	}
}

func TestSimulationCatchesAWrongResend(t *testing.T) {
	require.ErrorContains(t, explore(t, 2, scenarios["create"], setting{mistake: true}), "applied twice")
}

func TestModelAgreesWithEtcd(t *testing.T) {
	client, err := clientv3.New(etcdtest.New(t).Config())
	require.NoError(t, err)
	defer func() { _ = client.Close() }()

	// The requests of seeded runs go to one model and one etcd, side by side.
	var requests [][]proto.Message
	random := rand.New(rand.NewPCG(12, 12))
	synctest.Test(t, func(t *testing.T) {
		names := slices.Sorted(maps.Keys(scenarios))
		for i := range 200 {
			run, sc := model.NewRun(4, random.IntN), scenarios[names[i%len(names)]]
			run.StrikePuts = true
			requests = append(requests, nil)
			run.Check = func(request, reply proto.Message, _ error) {
				if grant, ok := reply.(*pb.LeaseGrantResponse); ok {
					request = &pb.LeaseGrantRequest{ID: grant.ID, TTL: grant.TTL}
				}
				requests[i] = append(requests[i], proto.Clone(request))
			}
			require.NoError(t, simulate(t.Context(), run, sc, setting{receipts: i/len(names)%2 == 0, shared: i/len(names)%4 < 2}))
		}
	})
	etcd, verdicts := model.New(), map[bool]int{}
	for _, run := range requests {
		// Each run began on an empty model, at revision 1.
		wipe, err := client.Delete(t.Context(), "", clientv3.WithPrefix())
		require.NoError(t, err)
		for _, id := range etcd.Leases() {
			_, err = client.Revoke(t.Context(), clientv3.LeaseID(id))
			require.NoError(t, err)
		}
		etcd = model.New()
		for _, request := range run {
			want, wantErr := etcd.Apply(request)
			got, gotErr := callEtcd(t.Context(), client, request, wipe.Header.Revision-1)
			require.Equal(t, fmt.Sprint(wantErr), fmt.Sprint(gotErr), "%v", request)
			require.True(t, wantErr != nil || proto.Equal(want, got), "%v\nmodel: %v\netcd: %v", request, want, got)
			if reply, ok := want.(*pb.TxnResponse); ok {
				verdicts[reply.Succeeded]++
			}
		}
	}
	assert.Greater(t, min(verdicts[true], verdicts[false]), 20)
}

// callEtcd sends request to an etcd whose revisions are ahead by offset, and
// returns the reply in the model's terms.
func callEtcd(ctx context.Context, client *clientv3.Client, request proto.Message, offset int64) (reply proto.Message, err error) {
	kv, leases := pb.NewKVClient(client.ActiveConnection()), pb.NewLeaseClient(client.ActiveConnection())
	switch r := proto.Clone(request).(type) {
	case *pb.TxnRequest:
		shiftRequest(r, offset)
		var t *pb.TxnResponse
		t, err = kv.Txn(ctx, r)
		shiftReply(t, offset)
		reply = t
	case *pb.RangeRequest:
		r.Revision += offset
		var found *pb.RangeResponse
		found, err = kv.Range(ctx, r)
		for _, kv := range found.GetKvs() {
			kv.CreateRevision, kv.ModRevision = kv.CreateRevision-offset, kv.ModRevision-offset
		}
		reply = found
	case *pb.PutRequest:
		reply, err = kv.Put(ctx, r)
	case *pb.DeleteRangeRequest:
		reply, err = kv.DeleteRange(ctx, r)
	case *pb.LeaseGrantRequest:
		reply, err = leases.LeaseGrant(ctx, r)
	case *pb.LeaseRevokeRequest:
		reply, err = leases.LeaseRevoke(ctx, r)
	}
	if header := reply.(interface{ GetHeader() *pb.ResponseHeader }).GetHeader(); header != nil {
		*header = pb.ResponseHeader{Revision: header.Revision - offset}
	}
	return reply, err
}

func shiftRequest(r *pb.TxnRequest, offset int64) {
	for _, c := range r.GetCompare() {
		if c.GetModRevision() != 0 {
			c.TargetUnion = &pb.Compare_ModRevision{ModRevision: c.GetModRevision() + offset}
		}
	}
	for _, op := range r.GetSuccess() {
		shiftRequest(op.GetRequestTxn(), offset)
	}
}

// shiftReply also drops the inner headers, which nothing reads.
func shiftReply(r *pb.TxnResponse, offset int64) {
	for _, op := range r.GetResponses() {
		switch inner := op.Response.(type) {
		case *pb.ResponseOp_ResponseRange:
			inner.ResponseRange.Header = nil
			for _, kv := range inner.ResponseRange.Kvs {
				kv.CreateRevision, kv.ModRevision = kv.CreateRevision-offset, kv.ModRevision-offset
			}
		case *pb.ResponseOp_ResponsePut:
			inner.ResponsePut.Header = nil
		case *pb.ResponseOp_ResponseDeleteRange:
			inner.ResponseDeleteRange.Header = nil
		case *pb.ResponseOp_ResponseTxn:
			inner.ResponseTxn.Header = nil
			shiftReply(inner.ResponseTxn, offset)
		}
	}
}
