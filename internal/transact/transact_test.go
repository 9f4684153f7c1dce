package transact

import (
	"errors"
	"flag"
	"fmt"
	"testing"
	"testing/synctest"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	connection "github.com/modrev-kv/modrev/internal/conn"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/testkit/model"
	"github.com/modrev-kv/modrev/internal/write"
	"github.com/modrev-kv/modrev/txn"
)

var longest = flag.Int("faults", 3, "in the longest sequence that is simulated; with -short, one fewer")

func faults() int {
	if testing.Short() {
		return *longest - 1
	}
	return *longest
}

// copying is a transaction that makes the key "k" a copy of "from".
type copying struct {
	exists, readsK bool // "k" does, and the function reads it
	rivalKey       string
	nests          bool // an unread key is written blindly
	beside         int  // with some, it finds "from" in a range that has this many more keys
}

func TestNoSequenceOfFaultsMisleadsATransaction(t *testing.T) {
	for _, sc := range []copying{
		{true, true, "k", true, 0}, {false, true, "from", true, 0}, {true, false, "from", true, 0}, {false, false, "k", false, 0},
		{true, true, "from", true, 1}, {false, false, "from", true, flatKeys + 1},
	} {
		for _, receipts := range []string{"", "/receipts/"} {
			t.Run(fmt.Sprintf("%+v/receipts=%v", sc, receipts != ""), func(t *testing.T) {
				t.Parallel()
				synctest.Test(t, func(t *testing.T) {
					t.Log(model.Explore(faults()-min(sc.beside, faults()/4), func(run *model.Run) bool { return sc.simulate(t, run, receipts) }), "sequences")
				})
			})
		}
	}
}

func (sc copying) simulate(t *testing.T, run *model.Run, receipts string) bool {
	conn := model.Conn(run.Serve)
	committer := write.NewCommitter(write.Config{Conn: conn, Nests: func() bool { return true }, Leases: leasing.New(conn, nil, nil), ReceiptPrefix: receipts})
	defer committer.Close()
	_, err := committer.Commit(t.Context(), txn.Request{Writes: []txn.Write{{Key: "from"}, {Key: "k", Delete: !sc.exists}}}, write.Options{})
	require.NoError(t, err)

	for i := range sc.beside {
		_, err = run.Apply(&pb.PutRequest{Key: fmt.Append(nil, "from/", i)})
		require.NoError(t, err)
	}

	runs, copied := 0, int64(0)
	transactor := Transactor{
		Getter: read.NewGetter(conn, nil, read.GetterOptions{}), KV: pb.NewKVClient(connection.Retrying{ClientConnInterface: conn}), Committer: committer,
		Nests: func() bool { return sc.nests },
	}
	response, err := transactor.Transact(run.Strike(t.Context(), "k", sc.rivalKey), func(tx *Tx) error {
		runs++
		var from *mvccpb.KeyValue
		if sc.beside == 0 {
			from, _ = tx.Get("from")
		} else if kvs, _ := tx.List("from"); len(kvs) > sc.beside {
			from = kvs[0]
		}
		if copied = from.GetModRevision(); sc.readsK {
			_, _ = tx.Get("k")
		}
		return tx.Write("k", Edit{Value: from.GetValue()})
	}, Options{})

	var wrong string
	futures := run.End()
	for i, applied := range futures {
		var from int64 // its revision when the transaction was applied
		if afterItsDelete := i == 1 && len(futures[2]) == 0 && sc.rivalKey == "from"; len(applied) > 0 && !afterItsDelete {
			from = run.At(applied[0], "from").GetModRevision()
		}
		switch {
		case len(applied) > 1:
			wrong = "it was applied twice"
		case err == nil && (len(applied) == 0 || applied[0] != response.Revision):
			wrong = "it was not applied at that revision"
		case err != nil && !errors.Is(err, fault.ErrOutcomeUnknown) && len(applied) > 0:
			wrong = "it was applied"
		case len(applied) == 1 && from != copied:
			wrong = "what its last run read had changed"
		}
	}
	readHasChanged := (sc.readsK || sc.rivalKey == "from") && run.Met(model.RivalWrites, model.RivalDeletes)
	switch {
	case errors.Is(err, fault.ErrGuardFailed):
		wrong = "it had no guards"
	case runs > 1 && !readHasChanged:
		wrong = "nothing that it read changed"
	case err != nil && receipts != "" && !run.Met(model.Cancelled, model.HeldToTheEnd, model.LeaseExpires, model.NoSpace, model.NoSpaceAfter):
		wrong = "a receipt could have settled it"
	}
	return assert.Empty(t, wrong, "after %q and %d runs the verdict is %+v, %v", run.Steps, runs, response, err)
}
