package storage

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/store"
)

func TestRangeInATransactionHasItsOwnWrites(t *testing.T) {
	c, s := rig.Start(t)
	rig.Fill(t, c, []string{"/a/1", "/a/2", "/a/3", "/b/1"}, 1)
	require.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
		require.NoError(t, errors.Join(
			tx.Write("/a/0", store.Edit{}), tx.Write("/a/2", store.Edit{Delete: true}), tx.Write("/a/3", store.Edit{Value: []byte("new")})))
		assert.EqualValues(t, 3, rig.Must(tx.Count("/a/")))
		kvs := rig.Must(tx.List("/a/"))
		assert.Equal(t, []string{"/a/0", "/a/1", "/a/3"}, rig.KeysOf(kvs))
		assert.Equal(t, "v new", string(kvs[1].Value)+" "+string(kvs[2].Value))
		return nil
	})))
}

func TestAnyChangeToARangeRunsItsTransactionAgain(t *testing.T) {
	rig.Slow(t)
	c, s := rig.Start(t)
	for _, size := range []int{3, 33, 1000, 4095} {
		prefix := fmt.Sprint("/", size, "/")
		keys := rig.Numbered(prefix, size)
		rig.Fill(t, c, keys, 1)
		for what, meddle := range map[string]func(){
			"create":    func() { rig.Set(t, s, prefix+"new", "") },
			"change":    func() { rig.Set(t, s, keys[0], "") },
			"delete":    func() { rig.Remove(t, s, keys[size-1]) },
			"replace":   func() { rig.Remove(t, s, keys[1]); rig.Set(t, s, keys[1], "") },
			"elsewhere": func() { rig.Set(t, s, "/elsewhere", "") },
		} {
			runs := 0
			require.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
				n, err := tx.Count(prefix)
				if runs++; runs == 1 {
					meddle()
				}
				return errors.Join(err, tx.Write("/count", store.Edit{Value: fmt.Append(nil, n)}))
			})))
			assert.Equal(t, what != "elsewhere", runs == 2, "%s among %d", what, size)
			assert.Equal(t, fmt.Sprint(rig.Count(t, s, prefix)), string(rig.Get(t, s, "/count").Value))
		}
	}
	_, err := rig.Transact(t, s, func(tx *store.Tx) error {
		_, _ = tx.List("/")
		return tx.Write("/unwritten", store.Edit{})
	})
	require.ErrorIs(t, err, store.ErrTooLarge)
	assert.Nil(t, rig.Get(t, s, "/unwritten"))
}

// Each transaction writes under one prefix what it saw under both. Replaying etcd's history
// then shows whether that was the state just before its commit, as a serial run would see it.
func TestTransactionsOnRangesAreSerializable(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		t.Parallel()
		c := etcdtest.New(t)
		rig.Fill(t, c, rig.Numbered("/r/a/", 30), 1) // so that the ranges grow and shrink past what is compared key by key
		stores := []*store.Store{rig.Open(t, c.Config(), opt), rig.Open(t, c.Config(), opt), rig.Open(t, c.Config(), opt)}
		var verdicts sync.Map
		rig.Concurrently(9, func(i int) {
			random := rand.New(rand.NewPCG(7, uint64(i)))
			for n := range rig.Bulk(40) {
				if id := fmt.Sprint(i, ".", n); random.IntN(10) == 0 {
					c.Members()[0].Link().DropReply()
				} else {
					_, err := rig.Transact(t, stores[i%3], func(tx *store.Tx) error {
						as, _ := tx.List("/r/a/") // the Tx remembers an error
						bs, _ := tx.Count("/r/b/")
						_ = tx.Write("/r/log/"+id, store.Edit{Value: fmt.Append(nil, len(as), bs)})
						if len(as) > 0 && random.IntN(5) < 2 {
							return tx.Write(string(as[random.IntN(len(as))].Key), store.Edit{Delete: true})
						}
						return tx.Write([]string{"/r/a/", "/r/a/", "/r/b/"}[random.IntN(3)]+id, store.Edit{})
					})
					verdicts.Store("/r/log/"+id, rig.VerdictOf(true, err))
					assert.True(t, err == nil || !receipts && errors.Is(err, store.ErrOutcomeUnknown), err)
				}
			}
		})
		c.Members()[0].Link().Heal()
		var sizes, before [2]int
		var revision int64
		for _, event := range rig.EtcdEvents(t, c, "/r/") {
			if event.Kv.ModRevision != revision {
				revision, before = event.Kv.ModRevision, sizes
			}
			switch key := string(event.Kv.Key); {
			case strings.HasPrefix(key, "/r/log/"):
				require.Equal(t, fmt.Sprint(before[0], before[1]), string(event.Kv.Value), "at revision %d", revision)
				require.EqualValues(t, 1, event.Kv.Version)
				verdicts.Delete(key)
			case event.Type == mvccpb.Event_DELETE:
				sizes[0]--
			default:
				sizes[key[len("/r/")]-'a']++
			}
		}
		for key, v := range verdicts.Range {
			assert.Equal(t, rig.Maybe, v, key)
		}
	})
}

// countRequests returns a Store, and the number of its reads and writes.
func countRequests(t *testing.T, c *etcdtest.Cluster) (s *store.Store, reads, writes *atomic.Int64) {
	reads, writes = new(atomic.Int64), new(atomic.Int64)
	_, cfg := rig.MeterOn(c.Config(), func(m proto.Message) int {
		if txn, ok := m.(*pb.TxnRequest); ok && !rpc.ReadOnly(txn) {
			writes.Add(1)
		} else if _, isRange := m.(*pb.RangeRequest); ok || isRange && !rig.IsProbe(m) {
			reads.Add(1)
		}
		return 0
	})
	return rig.Open(t, cfg), reads, writes
}

func TestTransactionsThatConflictTakeTurns(t *testing.T) {
	const callers = 128
	for name, change := range map[string]func(tx *store.Tx, i int) error{
		"key": func(tx *store.Tx, _ int) error {
			return tx.Write("n", store.Edit{Value: []byte(strconv.Itoa(balance(tx, "n") + 1))})
		},
		"prefix": func(tx *store.Tx, i int) error {
			n, _ := tx.Count("/quota/")
			return errors.Join(tx.Write(fmt.Sprint("/quota/", i), store.Edit{}), tx.Write("n", store.Edit{Value: fmt.Append(nil, n+1)}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Slow(t)
			c := etcdtest.New(t)
			s, reads, writes := countRequests(t, c)
			rig.Concurrently(callers, func(i int) {
				assert.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) error { return change(tx, i) })))
			})
			t.Log(reads.Load(), "reads and", writes.Load(), "writes")
			allowedReads := int64(2 * callers)
			if name == "prefix" && !rig.Nests(t, c) { // Without nesting, each caller also reads the key that it creates.
				allowedReads += callers
			}
			assert.LessOrEqual(t, reads.Load(), allowedReads)
			assert.LessOrEqual(t, writes.Load(), int64(2*callers))
			assert.Equal(t, fmt.Sprint(callers), string(rig.Get(t, s, "n").Value))
		})
	}
}

func TestQuotaHoldsAcrossStores(t *testing.T) {
	c, s := rig.Start(t)
	stores := []*store.Store{s, rig.Open(t, c.Config()), rig.Open(t, c.Config())}
	rig.Concurrently(64, func(i int) {
		assert.NoError(t, rig.Second(rig.Transact(t, stores[i%3], func(tx *store.Tx) error {
			if n, err := tx.Count("/quota/"); err != nil || n >= 5 {
				return err
			}
			return tx.Write(fmt.Sprint("/quota/", i), store.Edit{})
		})))
	})
	assert.Equal(t, 5, rig.Count(t, s, "/quota/"))
}

func TestSlowTransactionHoldsUpNobodyAndNoneDeadlock(t *testing.T) {
	c, s := rig.Start(t)
	rival, stuck, release := rig.Open(t, c.Config()), make(chan struct{}), make(chan struct{})
	add := func(tx *store.Tx, keys ...string) (err error) {
		for _, key := range keys {
			err = tx.Write(key, store.Edit{Value: []byte(strconv.Itoa(balance(tx, key) + 1))}) // the Tx remembers an error
		}
		return err
	}
	runs := 0
	slowOne := rig.Background(func() error {
		return rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
			_ = add(tx, "a", "b")
			if runs++; runs == 1 {
				rig.Set(t, rival, "a", "0") // so that the second run has its turn
			} else if runs == 2 {
				close(stuck)
				<-release
			}
			return nil
		}))
	})
	rig.Receive(t, stuck)
	rig.Concurrently(16, func(i int) {
		assert.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
			if i%4 == 0 { // one inside another, in the other order
				assert.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) error { return add(tx, "d", "c") })))
			}
			return add(tx, [][]string{{"a", "b"}, {"b", "a"}}[i%2]...)
		})))
	})
	close(release)
	require.NoError(t, rig.Receive(t, slowOne))
	assert.Equal(t, "17", string(rig.Get(t, s, "b").Value))
}

func TestBlindTransactionTakesOneRequestAndKeepsLeases(t *testing.T) {
	c, plain := rig.Start(t)
	lease := rig.Must(plain.Grant(t.Context(), time.Hour))
	require.NoError(t, rig.Second(rig.EtcdClient(t, c.Config()).Put(t.Context(), "leased", "", clientv3.WithLease(lease))))
	s, reads, writes := countRequests(t, c)
	require.NoError(t, rig.Second(s.Transact(context.Background(), func(tx *store.Tx) error {
		return errors.Join(tx.Write("leased", store.Edit{Value: []byte("v")}), tx.Write("new", store.Edit{}), tx.Write("absent", store.Edit{Delete: true}))
	}, store.TransactOptions{})))
	want := [2]int64{0, 1}
	if !rig.Nests(t, c) { // Without nesting, the keys are read first to learn their leases.
		want[0] = 1
	}
	assert.Equal(t, want, [2]int64{reads.Load(), writes.Load()})
	assert.EqualValues(t, lease, rig.Get(t, s, "leased").Lease)
	assert.NotNil(t, rig.Get(t, s, "new"))
}

func TestKeyBeyondARangeThatHasGrownTooLargeIsStillFound(t *testing.T) {
	c, s := rig.Start(t)
	keys, runs := rig.Numbered("/k/", 4200), 0
	rig.Fill(t, c, keys[:10], 1)
	require.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
		if runs++; runs == 1 {
			assert.EqualValues(t, 10, rig.Must(tx.Count("/k/")))
			rig.Fill(t, c, keys[10:], 1)
		} else {
			assert.NotNil(t, rig.Must(tx.Get(keys[len(keys)-1])))
		}
		return tx.Write("/written", store.Edit{})
	})))
	assert.Equal(t, 2, runs)
}
