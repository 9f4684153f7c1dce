package storage

import (
	"context"
	"fmt"
	"path"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

type outcome struct {
	txn.Result
	err error
}

func jamWrites(t *testing.T, spy *rig.Spy, s *store.Store) (resume func()) {
	t.Helper()
	var calls atomic.Int64
	return spy.Stall(t, func(ctx context.Context) error {
		// The writes alternate between two groups, because a long run in one group is never queued.
		key := fmt.Sprintf("/app/%d/jam", calls.Add(1)%2)
		return rig.Second(s.OptimisticPut(ctx, key, nil, 1, store.PutOptions{}))
	})
}

// commitTogether queues the requests in order, for the same batch.
func commitTogether(t *testing.T, spy *rig.Spy, s *store.Store, requests ...txn.Request) []outcome {
	t.Helper()
	resume := jamWrites(t, spy, s)
	outcomes := make([]outcome, len(requests))
	var done []<-chan error
	for i, request := range requests {
		done = append(done, rig.Queue(t.Context(), t, func(ctx context.Context) error {
			outcomes[i].Result, outcomes[i].err = s.Commit(ctx, request)
			return nil
		}))
	}
	resume()
	for _, d := range done {
		require.NoError(t, rig.Receive(t, d))
	}
	return outcomes
}

func create(key string, size int) txn.Request {
	return txn.Request{Writes: []txn.Write{{Key: key, Value: make([]byte, size)}}, GetOnFailure: true}
}

func openSharing(t *testing.T, c *etcdtest.Cluster, cfg clientv3.Config) (*rig.Spy, *store.Store) {
	t.Helper()
	rig.NeedsNesting(t, c) // Older versions share no revisions.
	spy, cfg := rig.SpyOn(cfg)
	return spy, rig.Open(t, cfg, store.WithSharedRevisions())
}

func TestWritesShareARevisionOnlyWhenAsked(t *testing.T) {
	c, _ := rig.Start(t)
	plain, err := store.Open(t.Context(), c.Config())
	require.NoError(t, err)
	defer func() { _ = plain.Close() }()
	client := rig.KubernetesClient(t, rig.OpenSharing(t, c, c.Config()))

	keys := rig.Numbered("/k/", 200)
	revisions := make([]int64, len(keys))
	rig.Concurrently(len(keys), func(i int) {
		if i%2 == 0 {
			put, _ := plain.OptimisticPut(t.Context(), keys[i], nil, 0, store.PutOptions{})
			revisions[i] = put.Revision
		} else {
			put, _ := client.Kubernetes.OptimisticPut(t.Context(), keys[i], nil, 0, kubernetes.PutOptions{})
			revisions[i] = put.Revision
		}
	})
	slices.Sort(revisions)
	assert.Len(t, slices.Compact(revisions), len(keys))
}

func TestEachSharedWriteGetsItsOwnVerdict(t *testing.T) {
	c, _ := rig.Start(t)
	spy, s := openSharing(t, c, c.Config())
	taken := rig.Set(t, s, "taken", "winner")
	guarded := create("guarded", 1)
	guarded.Guards = []txn.Guard{{Key: "elsewhere", ModRevision: 1}}

	got := commitTogether(t, spy, s, create("a", 1), create("taken", 1), guarded, create("b", 1))
	assert.Equal(t, outcome{Result: txn.Result{Succeeded: true, Revision: taken + 1}}, got[0])
	assert.Equal(t, got[0], got[3])
	require.NoError(t, got[1].err)
	assert.Equal(t, "winner", string(got[1].Current[0].Value))
	require.ErrorIs(t, got[2].err, store.ErrGuardFailed)
}

func TestSharedWritesNeverSeeStaleState(t *testing.T) {
	c, _ := rig.Start(t)
	spy, s := openSharing(t, c, c.Config())
	// Each may be created only while the other is absent.
	left, right := create("left", 1), create("right", 1)
	left.Guards, right.Guards = []txn.Guard{{Key: "right"}}, []txn.Guard{{Key: "left"}}
	drop := txn.Request{Writes: []txn.Write{{Key: "doomed", Delete: true, ExpectedRevision: rig.Set(t, s, "doomed", "")}, {Key: "tomb"}}}
	dropAgain := txn.Request{Writes: []txn.Write{drop.Writes[0], {Key: "second tomb"}}}

	// A batch for each pair: etcd refuses one that puts a key twice, which would
	// send the others alone.
	for i, pair := range [][]txn.Request{{left, right}, {create("same", 1), create("same", 1)}, {drop, dropAgain}} {
		got := commitTogether(t, spy, s, pair...)
		assert.NotEqual(t, got[0].Succeeded, got[1].Succeeded, "exactly one of pair %d wins", i)
	}

	// A write never shares a revision with one that it guards against, in either order.
	for i, key := range rig.Numbered("guarded/", 2) {
		pair := []txn.Request{create(key, 1), create(key+"/dependent", 1)}
		pair[1].Guards = []txn.Guard{{Key: key}}
		got := commitTogether(t, spy, s, pair[i], pair[1-i])
		writer, dependent := got[i], got[1-i]
		require.True(t, writer.Succeeded)
		if dependent.Succeeded {
			assert.Less(t, dependent.Revision, writer.Revision)
		} else {
			assert.ErrorIs(t, dependent.err, store.ErrGuardFailed)
		}
	}
}

func TestOneBadSharedWriteFailsNoOther(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth(), etcdtest.WithFlags("--max-request-bytes=100000", "--max-txn-ops=16"))
	spy, s := openSharing(t, c, rig.AddUser(t, c, "/app/"))
	deadLease := create("/app/leased", 1)
	deadLease.Writes[0].LeaseID = 1
	for class, bad := range map[error]txn.Request{
		store.ErrLeaseNotFound: deadLease, store.ErrPermission: create("/secret", 1), store.ErrTooLarge: create("/app/huge", 150_000),
	} {
		got := commitTogether(t, spy, s, create("/app/a"+class.Error(), 1), bad, create("/app/b"+class.Error(), 1))
		assert.True(t, got[0].Succeeded && got[2].Succeeded, "%v", got)
		require.ErrorIs(t, got[1].err, class)
		require.NotErrorIs(t, got[1].err, store.ErrOutcomeUnknown)
	}

	// The server's limits are low, and are learnt.
	for _, prefix := range rig.Numbered("/app/many/", 4) {
		var requests []txn.Request
		for _, key := range rig.Numbered(prefix, 40) {
			requests = append(requests, create(key, 4000))
		}
		for _, got := range commitTogether(t, spy, s, requests...) {
			assert.True(t, got.Succeeded, got.err)
		}
	}
	assert.Greater(t, spy.LargestTxn(), 3)
}

func TestLargeWinnerCostsNobodyAVerdict(t *testing.T) {
	c, _ := rig.Start(t)
	rig.Fill(t, c, []string{"huge"}, 600_000)
	cfg := c.Config()
	cfg.MaxCallRecvMsgSize = 100_000
	spy, s := openSharing(t, c, cfg)
	got := commitTogether(t, spy, s, create("small", 1), create("huge", 1))
	assert.True(t, got[0].Succeeded, got[0].err)
	require.NoError(t, got[1].err)
	assert.False(t, got[1].Succeeded)
}

func TestCancelledSharedWriteGivesBackItsValue(t *testing.T) {
	c, other := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	spy, s := openSharing(t, c, cfg)
	put := func(key string, value []byte) func(context.Context) error {
		return func(ctx context.Context) error {
			return rig.Second(s.OptimisticPut(ctx, key, value, 0, store.PutOptions{}))
		}
	}
	resume := jamWrites(t, spy, s)
	early, cancelEarly := context.WithCancel(t.Context())
	late, cancelLate := context.WithCancel(t.Context())
	value := []byte("mine")
	queued, sent := rig.Queue(early, t, put("queued", nil)), rig.Queue(late, t, put("sent", value))
	bystander := rig.Queue(t.Context(), t, put("bystander", nil))
	cancelEarly()
	err := rig.Receive(t, queued)
	require.ErrorIs(t, err, context.Canceled)
	require.NotErrorIs(t, err, store.ErrOutcomeUnknown)

	link.Freeze()
	resume() // which hands the queue to a batch, now or in a moment
	cancelLate()
	err = rig.Receive(t, sent)
	copy(value, "else")
	link.Heal()
	require.NoError(t, rig.Receive(t, bystander))
	assert.Nil(t, rig.Get(t, other, "queued"))
	if kv := rig.Get(t, other, "sent"); kv != nil {
		require.ErrorIs(t, err, store.ErrOutcomeUnknown)
		assert.Equal(t, "mine", string(kv.Value))
	}
}

func TestSharedWritesTakeTTLsAndReceipts(t *testing.T) {
	for name, open := range map[string]func(*testing.T, clientv3.Config, ...store.Option) *store.Store{
		"across": rig.OpenAcross,
		"all": func(t *testing.T, cfg clientv3.Config, opts ...store.Option) *store.Store {
			opts = append(opts, store.WithSharedRevisions())
			return rig.Open(t, cfg, opts...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, other := rig.Start(t)
			rig.NeedsNesting(t, c) // Older versions share no revisions.
			link, cfg := rig.OwnLink(t, c)
			spy, cfg := rig.SpyOn(cfg)
			s, expiring := open(t, cfg, store.WithReceipts(rig.ReceiptPrefix)), store.PutOptions{TTL: time.Hour}
			require.NoError(t, rig.Second(s.OptimisticPut(t.Context(), "/first", nil, 0, expiring)), "it fills the pool")

			// together makes eight writes in one batch, and returns how many revisions they got.
			together := func(round string, fault func()) int {
				key := func(i int) string { return fmt.Sprint("/", i%4, round, i) } // two in each group
				resume, revisions := jamWrites(t, spy, s), map[int64]bool{}
				var puts [8]store.PutResponse
				var done []<-chan error
				for i := range puts {
					done = append(done, rig.Queue(t.Context(), t, func(ctx context.Context) (err error) {
						puts[i], err = s.OptimisticPut(ctx, key(i), nil, 0, expiring)
						return err
					}))
				}
				fault()
				resume()
				for i := range puts {
					require.NoError(t, rig.Receive(t, done[i]))
					stored := rig.Get(t, other, key(i))
					assert.Equal(t, store.PutResponse{Succeeded: true, Revision: stored.ModRevision}, puts[i])
					assert.NotZero(t, stored.Lease)
					if name == "across" && i >= 4 {
						assert.NotEqual(t, puts[i-4].Revision, puts[i].Revision, "they are of one group")
					}
					revisions[stored.ModRevision] = true
				}
				return len(revisions)
			}
			assert.Less(t, together("/answered", func() {}), 8)
			var dropped <-chan struct{}
			together("/unanswered", func() { dropped = link.DropReply() })
			rig.Receive(t, dropped)
		})
	}
}

func TestWritesShareARevisionOnlyAcrossGroups(t *testing.T) {
	c, _ := rig.Start(t)
	rig.NeedsNesting(t, c) // Older versions share no revisions.
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.OpenAcross(t, cfg)
	guarded, both := create("/nodes/a", 1), create("/events/a", 1)
	guarded.Guards = []txn.Guard{{Key: "/pods/leader"}}
	both.Writes = append(both.Writes, txn.Write{Key: "/pods/c"})
	got := commitTogether(t, spy, s, create("/pods/a", 1), create("/pods/b", 1), both, guarded)
	assert.Equal(t, got[0], got[3], "a guard claims no group")
	revisions := []int64{got[0].Revision, got[1].Revision, got[2].Revision}
	slices.Sort(revisions)
	assert.Len(t, slices.Compact(revisions), 3)

	client := rig.KubernetesClient(t, rig.OpenAcross(t, rig.ViaGateway(t, cfg)))
	require.NoError(t, rig.Second(client.Put(t.Context(), "/first", "")))
	resume := spy.Jam(t, func(i int) { _, _ = client.Put(t.Context(), fmt.Sprint("/", i, "/jam"), "") })
	// Each pair of puts goes as two requests, until the Store takes etcd for stalled and queues them.
	var lastPair *[2]kubernetes.PutResponse
	var done []<-chan error
	rig.Eventually(t, "two puts share a request", func() bool {
		pair, sent := new([2]kubernetes.PutResponse), spy.Count("Txn")
		for i, group := range []string{"/pods/k", "/nodes/k"} {
			key := fmt.Sprint(group, len(done))
			done = append(done, rig.Background(func() (err error) {
				pair[i], err = client.Kubernetes.OptimisticPut(t.Context(), key, nil, 0, kubernetes.PutOptions{})
				return err
			}))
		}
		shared := func() bool { return spy.Read(func() int { return spy.LastTxn }) == 2 }
		rig.Eventually(t, "both are sent", func() bool { return shared() || spy.Count("Txn") == sent+2 })
		lastPair = pair
		return shared()
	})
	resume()
	for _, put := range done {
		require.NoError(t, rig.Receive(t, put))
	}
	assert.Equal(t, lastPair[0], lastPair[1])

	for _, opts := range [][]store.Option{
		{store.WithSharedRevisionsAcross(nil)},
		{store.WithSharedRevisionsAcross(path.Dir), store.WithSharedRevisions()},
		{store.WithSharedRevisionsAcross(path.Dir), store.WithSharedRevisionsAcross(path.Base)},
	} {
		require.ErrorIs(t, rig.Second(store.Open(t.Context(), cfg, opts...)), store.ErrInvalid)
	}
}
