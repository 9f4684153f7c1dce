package faults

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

var (
	soak      = flag.Duration("soak", 0, "repeat each fault test, with the following seeds, for this long")
	artifacts = flag.String("failures", os.TempDir(), "where to save the seed and picture of a failure")
)

// rounds runs test once, or with -soak until the time is up or a round fails.
func rounds(t *testing.T, test func(t *testing.T, seed uint64)) {
	for seed, began := rig.Seed(), time.Now(); ; seed++ {
		if !t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { test(t, seed) }) {
			note := fmt.Sprintf("go test ./integration/faults -run '%s' -seed=%d -shared=%v\n", t.Name(), seed, *rig.Shared)
			assert.NoError(t, os.WriteFile(failureFile(t, seed, "txt"), []byte(note), 0o600))
			return
		}
		if time.Since(began) >= *soak {
			return
		}
	}
}

func failureFile(t *testing.T, seed uint64, extension string) string {
	assert.NoError(t, os.MkdirAll(*artifacts, 0o750))
	name := filepath.Join(*artifacts, fmt.Sprintf("modrev-seed-%d.%s", seed, extension))
	t.Log("saving", name)
	return name
}

// injectFaults runs each kind of fault once, in a seeded order, and heals it.
func injectFaults(t *testing.T, c *etcdtest.Cluster, random *rand.Rand) {
	t.Helper()
	ctx := rig.Within(t, 3*rig.Patience)
	outage := func() { rig.Lasting(ctx, time.Duration(300+random.IntN(2200))*time.Millisecond) }
	faults := []func(victim, leader *etcdtest.Member){
		func(_, leader *etcdtest.Member) { leader.Stop(); outage() },
		func(victim, _ *etcdtest.Member) { victim.Stop(); outage() },
		func(victim, _ *etcdtest.Member) { victim.Freeze(); outage() },
		func(victim, _ *etcdtest.Member) { victim.Isolate(); outage() },
		func(victim, _ *etcdtest.Member) { victim.Link().Freeze(); outage() },
		func(victim, _ *etcdtest.Member) { victim.Link().Cut(); outage() },
		func(victim, _ *etcdtest.Member) { victim.Link().SetLatency(600 * time.Millisecond); outage() },
		func(victim, _ *etcdtest.Member) { victim.Link().SetBandwidth(50_000); outage() },
		func(_, _ *etcdtest.Member) { rig.EachLink(c, (*etcdtest.Link).Freeze); outage() },
		func(victim, _ *etcdtest.Member) { require.NoError(t, c.MoveLeader(ctx, victim)) },
		func(_, _ *etcdtest.Member) {
			for range 8 {
				for _, m := range c.Members() {
					m.Link().DropReply()
				}
				rig.Lasting(ctx, 150*time.Millisecond)
			}
		},
		func(_, _ *etcdtest.Member) {
			for range 8 {
				var held []*etcdtest.HeldRequest
				for _, m := range c.Members() {
					held = append(held, m.Link().HoldRequest())
				}
				rig.Lasting(ctx, time.Duration(50+random.IntN(200))*time.Millisecond)
				for _, h := range held {
					h.Deliver()
				}
			}
		},
	}
	for _, i := range random.Perm(len(faults)) {
		leader, err := c.Leader(ctx)
		require.NoError(t, err)
		faults[i]([]*etcdtest.Member{leader, c.Members()[random.IntN(3)]}[random.IntN(2)], leader)
		for _, m := range c.Members() {
			m.Heal()
			m.Link().Heal()
			m.Link().SetLatency(0)
			m.Link().SetBandwidth(0)
			require.NoError(t, m.Restart())
		}
		rig.Lasting(ctx, 300*time.Millisecond)
	}
}

// during runs clients, each until its context ends, while faults are injected.
func during(t *testing.T, c *etcdtest.Cluster, seed uint64, clients int, client func(ctx context.Context, id int, random *rand.Rand)) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	for id := range clients {
		running.Go(func() { client(ctx, id, rand.New(rand.NewPCG(seed, uint64(id+1)))) })
	}
	injectFaults(t, c, rand.New(rand.NewPCG(seed, 0)))
}

// recorder is one client, which writes against what it last read.
type recorder struct {
	id      int
	store   *store.Store
	client  *clientv3.Client // if not nil, it makes the Gets and the plain writes
	history *history
	known   [historyKeys]*mvccpb.KeyValue
	puts    int
}

func (r *recorder) read(ctx context.Context, key int, all bool) {
	called, o := r.history.now(), operation{keys: []int{key}}
	var kvs []*mvccpb.KeyValue
	if all {
		o.keys = []int{0, 1, 2, 3, 4}
		for page, err := range r.store.Pages(ctx, historyPrefix, store.ListOptions{Limit: 3}) {
			if kvs = append(kvs, page.Kvs...); err != nil {
				return
			}
		}
	} else if r.client != nil {
		response, err := r.client.Get(ctx, historyKey(key))
		if err != nil {
			return
		}
		kvs = response.Kvs
	} else if response, err := r.store.Get(ctx, historyKey(key), store.GetOptions{}); err != nil {
		return
	} else if response.KV != nil {
		kvs = append(kvs, response.KV)
	}
	for _, key := range o.keys {
		r.known[key] = nil
	}
	for _, kv := range kvs {
		key := kv.Key[len(historyPrefix)] - '0'
		r.known[key], o.saw[key] = kv, string(kv.Value)
	}
	r.history.add(r.id, called, o)
}

func (r *recorder) change(key int, remove bool) (change, txn.Write) {
	c := change{key: key, expected: string(r.known[key].GetValue()), expectedRevision: r.known[key].GetModRevision()}
	if !remove || c.expected == "" {
		r.puts++
		c.value = fmt.Sprint(r.id, ".", r.puts)
	}
	return c, txn.Write{Key: historyKey(key), Value: []byte(c.value), Delete: c.value == "", ExpectedRevision: c.expectedRevision}
}

func (r *recorder) write(ctx context.Context, random *rand.Rand, keys []int) {
	var o operation
	var writes []txn.Write
	for _, key := range keys {
		c, w := r.change(key, random.IntN(3) == 0)
		o.changes, writes = append(o.changes, c), append(writes, w)
	}
	called := r.history.now()
	switch w := writes[0]; {
	case r.client != nil:
		var compares []clientv3.Cmp
		var ops []clientv3.Op
		for _, w := range writes {
			compares = append(compares, clientv3.Compare(clientv3.ModRevision(w.Key), "=", w.ExpectedRevision))
			ops = append(ops, map[bool]clientv3.Op{true: clientv3.OpDelete(w.Key), false: clientv3.OpPut(w.Key, string(w.Value))}[w.Delete])
		}
		response, err := r.client.Txn(store.MarkUnknownOutcomes(ctx)).If(compares...).Then(ops...).Commit()
		reply := (*pb.TxnResponse)(response)
		o.verdict, o.revision = rig.VerdictOf(reply.GetSucceeded(), err), reply.GetHeader().GetRevision()
	case len(writes) > 1:
		result, err := r.store.Commit(ctx, txn.Request{Writes: writes})
		o.verdict, o.revision = rig.VerdictOf(result.Succeeded, err), result.Revision
	case w.Delete:
		result, err := r.store.OptimisticDelete(ctx, w.Key, w.ExpectedRevision, store.DeleteOptions{})
		o.verdict, o.revision = rig.VerdictOf(result.Succeeded, err), result.Revision
	default:
		result, err := r.store.OptimisticPut(ctx, w.Key, w.Value, w.ExpectedRevision, store.PutOptions{GetOnFailure: true})
		o.verdict, o.revision = rig.VerdictOf(result.Succeeded, err), result.Revision
	}
	r.history.add(r.id, called, o)
}

// transact rewrites keys in a Transact, which must be linearizable like a Commit
// of what its last run read.
func (r *recorder) transact(ctx context.Context, random *rand.Rand, keys []int) {
	var o operation
	called := r.history.now()
	response, err := r.store.Transact(ctx, func(tx *store.Tx) (err error) {
		o = operation{}
		for _, key := range keys {
			if r.known[key], err = tx.Get(historyKey(key)); err != nil {
				return err
			}
			c, w := r.change(key, random.IntN(3) == 0)
			o.changes = append(o.changes, c)
			if err := tx.Write(w.Key, store.Edit{Value: w.Value, Delete: w.Delete}); err != nil {
				return err
			}
		}
		return nil
	}, store.TransactOptions{})
	if o.verdict, o.revision = rig.VerdictOf(true, err), response.Revision; o.changes != nil {
		r.history.add(r.id, called, o)
	}
}

func TestFaultsNeverMakeAWriteLie(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		t.Parallel()
		rounds(t, func(t *testing.T, seed uint64) { checkWritesUnderFaults(t, seed, receipts, opt) })
	})
}

func checkWritesUnderFaults(t *testing.T, seed uint64, receipts bool, opt store.Option) {
	c, s := rig.StartThree(t, opt)
	viaFollowers := c.Config()
	viaFollowers.Endpoints = viaFollowers.Endpoints[1:]
	stores, h := []*store.Store{s, s, s, rig.Open(t, viaFollowers, opt)}, &history{began: time.Now()}
	client := rig.NewClient(t, c.Config(), opt)

	during(t, c, seed, 8, func(running context.Context, id int, random *rand.Rand) {
		r := recorder{id: id, store: stores[id%len(stores)], history: h}
		if id%3 == 0 {
			r.client = client
		}
		for running.Err() == nil {
			// With receipts, a deadline that outlasts the fault must be enough.
			timeout := rig.Patience
			if !receipts {
				timeout = []time.Duration{2 * time.Millisecond, 300 * time.Millisecond, 5 * time.Second, 5 * time.Second}[random.IntN(4)]
			}
			keys := random.Perm(historyKeys)[:1+random.IntN(4)/3]
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			if len(keys) > 1 && random.IntN(2) == 0 {
				r.transact(ctx, random, keys)
			} else {
				r.read(ctx, keys[0], len(keys) > 1)
				r.write(ctx, random, keys)
			}
			cancel()
			rig.Lasting(running, time.Duration(random.IntN(10))*time.Millisecond)
		}
	})

	events := rig.EtcdEvents(t, c, historyPrefix)
	result, info := h.linearize(events)
	if !assert.Equal(t, porcupine.Ok, result) {
		assert.NoError(t, porcupine.VisualizePath(model, info, failureFile(t, seed, "html")))
	}
	require.NoError(t, audit(h.writes(), events))
	tally := map[rig.Verdict]int{}
	for _, w := range h.writes() {
		tally[w.verdict]++
	}
	t.Log(tally)
	assert.Positive(t, tally[rig.Applied])
	assert.Positive(t, tally[rig.Lost])
	if receipts {
		assert.Zero(t, tally[rig.Maybe]+tally[rig.Refused])
	} else {
		assert.Positive(t, tally[rig.Maybe], "the faults must bite")
	}
}

func TestCheckersCatchAWrongResend(t *testing.T) {
	c, s := rig.Start(t)
	h := &history{began: time.Now()}
	r := recorder{store: s, history: h}
	created, w := r.change(0, false)

	// The mistake: send a create again, and believe the second answer.
	c.Members()[0].Link().DropReply()
	called := h.now()
	_, err := s.OptimisticPut(t.Context(), w.Key, w.Value, 0, store.PutOptions{})
	require.ErrorIs(t, err, store.ErrOutcomeUnknown)
	again, err := s.OptimisticPut(t.Context(), w.Key, w.Value, 0, store.PutOptions{})
	h.add(0, called, operation{changes: []change{created}, verdict: rig.VerdictOf(again.Succeeded, err)})
	r.read(t.Context(), 0, false)

	events := rig.EtcdEvents(t, c, historyPrefix)
	result, _ := h.linearize(events)
	assert.Equal(t, porcupine.Illegal, result)
	require.ErrorContains(t, audit(h.writes(), events), "reported as not applied")
}

// contend takes a lease whenever it is free, and writes its fence under its
// guard until that fails. No Hold renews the tenure, so a pause is a real one.
func contend(ctx context.Context, s *store.Store, name, holder string, random *rand.Rand, fencedOff *atomic.Int64) {
	const ttl = 2 * time.Second
	for ; ctx.Err() == nil; rig.Lasting(ctx, 20*time.Millisecond) {
		l, err := s.Leases(rig.LeasePrefix).Create(ctx, name, holder, ttl)
		for held := err == nil; held && ctx.Err() == nil; {
			if random.IntN(20) == 0 {
				rig.Lasting(ctx, ttl+time.Duration(random.IntN(2000))*time.Millisecond)
			}
			edit := &store.Edit{Value: strconv.AppendInt(nil, l.Fence, 10)}
			_, err = s.Update(ctx, rig.LeasePrefix+name+"/work", rig.Always(edit), store.UpdateOptions{Guards: []txn.Guard{l.Guard()}})
			if held = !errors.Is(err, store.ErrGuardFailed); !held {
				fencedOff.Add(1)
			}
		}
	}
}

// Each key is a list that callers append to, so etcd's history shows every update.
func TestFaultsNeverMisleadCombinedUpdatesOrJoinAGroup(t *testing.T) {
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		t.Parallel()
		rounds(t, func(t *testing.T, seed uint64) {
			// On a starved machine a wait gathers few writes, and a whole round can pass
			// with none shared. Such a round says nothing about groups, so it is repeated,
			// except with -short, whose race detector does the starving.
			for range 3 {
				if checkUpdatesUnderFaults(t, seed, receipts, opt) || testing.Short() {
					return
				}
			}
			t.Error("writes must share")
		})
	})
}

// checkUpdatesUnderFaults reports whether any writes shared a revision, or none can on this version.
func checkUpdatesUnderFaults(t *testing.T, seed uint64, receipts bool, opt store.Option) bool {
	c, _ := rig.StartThree(t)
	open, shares := rig.OpenAcross, rig.Nests(t, c)
	if !shares { // Older versions share no revisions, but updates are still combined.
		open = rig.Open
	}
	s := open(t, c.Config(), opt)
	type result struct {
		verdict  rig.Verdict
		revision int64
	}
	var results sync.Map // by entry
	during(t, c, seed, 96, func(running context.Context, id int, random *rand.Rand) {
		// A third of the callers share eight keys, and the others have one each.
		key := fmt.Sprintf("/%d/%d", id%8, max(id, 31))
		for n := 0; running.Err() == nil; n++ {
			entry, timeout := fmt.Sprint(id, ".", n), rig.Patience
			if !receipts {
				timeout = []time.Duration{5 * time.Millisecond, 5 * time.Second, 5 * time.Second}[random.IntN(3)]
			}
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			response, err := s.Update(ctx, key, func(current *mvccpb.KeyValue) (*store.Edit, error) {
				entries := strings.Fields(string(current.GetValue()))
				return &store.Edit{Value: []byte(strings.Join(append(entries[max(0, len(entries)-8):], entry), " "))}, nil
			}, store.UpdateOptions{Combine: true})
			cancel()
			results.Store(entry, result{rig.VerdictOf(true, err), response.Revision})
			const beat = 400 * time.Millisecond // all come at once, so that they have company
			rig.Lasting(running, time.Until(time.Now().Truncate(beat).Add(beat)))
		}
	})

	appliedAt, last, groups := map[string]int64{}, map[string][]string{}, map[string]bool{}
	combined, together := 0, map[int64]int{}
	for _, event := range rig.EtcdEvents(t, c, "/") {
		key, revision := string(event.Kv.Key), event.Kv.ModRevision
		if strings.HasPrefix(key, rig.ReceiptPrefix) {
			continue
		}
		group := fmt.Sprint(path.Dir(key), "@", revision)
		require.False(t, groups[group], "two writes of %s", group)
		groups[group] = true
		together[revision]++
		entries := strings.Fields(string(event.Kv.Value))
		added := entries
		if before := last[key]; len(before) > 0 {
			i := slices.Index(entries, before[len(before)-1])
			require.GreaterOrEqual(t, i, 0, "%s lost an update at %d", key, revision)
			added = entries[i+1:]
		}
		for _, entry := range added {
			require.Zero(t, appliedAt[entry], "%s was applied twice", entry)
			appliedAt[entry] = revision
		}
		last[key], combined = entries, combined+len(added)-1
	}
	for entry, value := range results.Range {
		r := value.(result)
		if r.verdict != rig.Maybe {
			require.Equal(t, r.revision, appliedAt[entry.(string)], "%s: %v", entry, r.verdict)
		}
		require.True(t, r.verdict == rig.Applied || !receipts, "%s: %v", entry, r.verdict)
	}
	t.Log(len(appliedAt), "updates in", len(groups), "writes and", len(together), "revisions")
	assert.Positive(t, combined)
	return len(together) < len(groups) || !shares
}

func TestFaultsNeverLetADeposedHolderWrite(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	rounds(t, func(t *testing.T, seed uint64) {
		c, s := rig.StartThree(t)
		var fencedOff atomic.Int64
		during(t, c, seed, 12, func(ctx context.Context, id int, random *rand.Rand) {
			contend(ctx, s, fmt.Sprint(id%4), fmt.Sprint(id), random, &fencedOff)
		})

		fences, writes := map[string]int64{}, 0
		for _, event := range rig.EtcdEvents(t, c, rig.LeasePrefix) {
			switch name, kind := path.Split(string(event.Kv.Key)); {
			case kind == "work":
				writes++
				require.Equal(t, fmt.Sprint(fences[name]), string(event.Kv.Value), "at revision %d", event.Kv.ModRevision)
			case kind == "tenure" && event.Type == mvccpb.Event_PUT:
				require.Zero(t, fences[name], "two holders at revision %d", event.Kv.ModRevision)
				fences[name] = event.Kv.ModRevision
			case kind == "tenure":
				fences[name] = 0
			}
		}
		t.Log(writes, "writes;", fencedOff.Load(), "holders fenced off")
		assert.Positive(t, writes)
	})
}

// Each caller fills a prefix of its own and deletes it, again and again.
func TestFaultsNeverMakeAPrefixDeleteLie(t *testing.T) {
	rig.Slow(t)
	rig.WithAndWithoutReceipts(t, func(t *testing.T, receipts bool, opt store.Option) {
		t.Parallel()
		rounds(t, func(t *testing.T, seed uint64) {
			c, s := rig.StartThree(t, opt)
			type outcome struct {
				store.DeletePrefixResponse
				verdict rig.Verdict
			}
			var outcomes sync.Map // by prefix
			during(t, c, seed, 4, func(running context.Context, id int, random *rand.Rand) {
				for n := 0; running.Err() == nil; n++ {
					prefix, request := fmt.Sprintf("/d/%d.%d/", id, n), txn.Request{}
					for _, key := range rig.Numbered(prefix, 1+random.IntN(4)) {
						request.Writes = append(request.Writes, txn.Write{Key: key})
					}
					ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
					if filled, err := s.Commit(ctx, request); err == nil {
						response, err := s.DeletePrefix(ctx, prefix, store.DeletePrefixOptions{UnchangedSince: filled.Revision * random.Int64N(2)})
						outcomes.Store(prefix, outcome{response, rig.VerdictOf(response.Succeeded, err)})
					}
					cancel()
					rig.Lasting(running, time.Duration(random.IntN(20))*time.Millisecond)
				}
			})
			happened := map[string]store.DeletePrefixResponse{}
			for _, event := range rig.EtcdEvents(t, c, "/d/") {
				if prefix := path.Dir(string(event.Kv.Key)) + "/"; event.Type == mvccpb.Event_DELETE {
					happened[prefix] = store.DeletePrefixResponse{Succeeded: true, Deleted: happened[prefix].Deleted + 1, Revision: event.Kv.ModRevision}
				}
			}
			require.NotEmpty(t, happened)
			for prefix, value := range outcomes.Range {
				if o := value.(outcome); o.verdict != rig.Maybe || receipts {
					require.Equal(t, happened[prefix.(string)], o.DeletePrefixResponse, "%s: %v", prefix, o.verdict)
					require.True(t, o.verdict == rig.Applied || !receipts, "%s: %v", prefix, o.verdict)
				}
			}
		})
	})
}
