package watches

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// The test has two phases. Connections are cut only in the second, so in the first a watch that has
// caught up has no excuse for ever ending.

// world is a cluster that is being written to and compacted, and the record of all that has happened.
type world struct {
	t    *testing.T
	root *clientv3.Client
	// Older versions can answer a progress request too early, on etcd's client as on ours.
	tellsProgress bool

	head atomic.Int64 // a revision that the cluster has reached
	// A compaction to compacting has begun, and one to compacted has finished.
	compacting, compacted atomic.Int64
	cutting               atomic.Bool

	mu      sync.Mutex
	history []*mvccpb.Event // as etcd's client has seen it on a connection without faults
	records []*record
}

// record is the life of one watch.
type record struct {
	spec
	api          string
	headBefore   int64 // when it was asked for
	wasCompacted bool  // its start had been by then
	items        []item
	caughtUp     bool // it has had an event that was written after it was known to run
	cut          bool // connections were being cut by the time it ended
	compacting   int64
	complete     bool // it ran until it had the last write
}

func randomKey(random *rand.Rand) string { return fmt.Sprint("/", random.IntN(3), "/", random.IntN(4)) }

// keepHistory records all events. The returned function waits until it has those up to a revision.
func (w *world) keepHistory() (await func(revision int64)) {
	events := w.root.Watch(w.t.Context(), "/", clientv3.WithPrefix(), clientv3.WithRev(1))
	go func() {
		for response := range events {
			w.mu.Lock()
			w.history = append(w.history, response.Events...)
			w.mu.Unlock()
		}
	}()
	return func(revision int64) {
		rig.Eventually(w.t, "the history is complete", func() bool {
			w.mu.Lock()
			defer w.mu.Unlock()
			return len(w.history) > 0 && w.history[len(w.history)-1].Kv.ModRevision >= revision
		})
	}
}

func (w *world) write(running context.Context, random *rand.Rand) {
	for ctx := w.t.Context(); running.Err() == nil; rig.Lasting(running, time.Duration(random.IntN(8))*time.Millisecond) {
		var lease clientv3.LeaseID
		value := fmt.Sprint(random.Int())
		switch n := random.IntN(200); {
		case n < 8:
			lease = rig.Must(w.root.Grant(ctx, 1)).ID
		case n == 8: // a few of these make a message that is cut into fragments
			value = strings.Repeat("v", 300<<10)
		}
		ops := []clientv3.Op{clientv3.OpPut(randomKey(random), value, clientv3.WithLease(lease)), clientv3.OpPut("/unwatched", "")}
		switch random.IntN(8) {
		case 0:
			ops[0] = clientv3.OpDelete(randomKey(random)[:3], clientv3.WithPrefix())
		case 1:
			ops = ops[1:]
		case 2:
			ops[1] = clientv3.OpPut(fmt.Sprint("/", random.IntN(3), "/second"), value)
		}
		if reply, err := w.root.Txn(ctx).Then(ops...).Commit(); err == nil { // or else the lease has expired already
			w.head.Store(reply.Header.Revision)
		}
	}
}

func (w *world) compact(running context.Context, random *rand.Rand, recorded func(int64)) {
	for running.Err() == nil {
		rig.Lasting(running, time.Duration(100+random.IntN(600))*time.Millisecond)
		if to := w.head.Load() - random.Int64N(10); to > w.compacting.Load() {
			recorded(to)
			w.compacting.Store(to)
			assert.NoError(w.t, rig.Second(w.root.Compact(w.t.Context(), to)))
			w.compacted.Store(to)
		}
	}
}

func (w *world) randomSpec(random *rand.Rand, onStore bool) spec {
	s := spec{key: randomKey(random), prevKV: random.IntN(4) == 0}
	if s.prefix = random.IntN(3) > 0; s.prefix {
		s.key = s.key[:3]
	}
	if !onStore {
		s.noPuts, s.noDeletes, s.fragments, s.progress = random.IntN(8) == 0, random.IntN(8) == 0, random.IntN(3) == 0, random.IntN(3) == 0
	}
	head, oldest := w.head.Load(), w.compacted.Load()
	// A start at the very revision of a compaction loses its deletes in old versions, with any client.
	s.start = []int64{0, 0, head + 1, max(head-random.Int64N(30), 2), max(oldest+1, 2), max(oldest-1-random.Int64N(5), 2), head + 1 + random.Int64N(40)}[random.IntN(7)]
	return s
}

// watchOnce runs one watch. If it lasts until running ends, it goes on until it has the last write.
func (w *world) watchOnce(running context.Context, random *rand.Rand, name string, a api) {
	r := &record{spec: w.randomSpec(random, name == "Store"), api: name, headBefore: w.head.Load()}
	r.wasCompacted = r.start > 0 && r.start < w.compacted.Load()
	ctx, cancel := context.WithTimeout(w.t.Context(), rig.Patience)
	defer cancel()
	lasts := random.IntN(8) == 0 && !r.noPuts
	if !lasts {
		defer time.AfterFunc(time.Duration(random.IntN(600))*time.Millisecond, cancel).Stop()
	}
	knownToRun := int64(math.MaxInt64)
	a.watch(ctx, r.spec, func(next item) bool {
		if r.items = append(r.items, next); len(next.events) > 0 {
			last := next.events[len(next.events)-1].Kv
			knownToRun = min(knownToRun, w.head.Load()+1)
			r.caughtUp, r.complete = r.caughtUp || last.ModRevision > knownToRun, string(last.Value) == "last"
		}
		switch random.IntN(60) {
		case 0:
			rig.Lasting(running, time.Duration(random.IntN(700))*time.Millisecond)
		case 1:
			if w.tellsProgress || name == "Store" { // A Store knows when not to ask.
				a.requestProgress(ctx, w.head.Load())
			}
		}
		return !r.complete
	})
	if lasts && ctx.Err() != nil {
		r.items = append(r.items, item{err: errors.New("the watch has not delivered the last write")})
	}
	r.cut, r.compacting = w.cutting.Load(), w.compacting.Load()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records = append(w.records, r)
}

func describe(e *mvccpb.Event) string {
	return fmt.Sprintf("%v %s@%d %.20q", e.Type, e.Kv.Key, e.Kv.ModRevision, e.Kv.Value)
}

// check says what is wrong with r, by the cluster's history.
func (w *world) check(r *record) error {
	var want []*mvccpb.Event
	previous, last := map[*mvccpb.Event]*mvccpb.KeyValue{}, map[string]*mvccpb.KeyValue{}
	for _, e := range w.history {
		key := string(e.Kv.Key)
		filtered := r.noPuts && e.Type == mvccpb.Event_PUT || r.noDeletes && e.Type == mvccpb.Event_DELETE
		if (key == r.key || r.prefix && strings.HasPrefix(key, r.key)) && !filtered {
			want, previous[e] = append(want, e), last[key]
		}
		if last[key] = e.Kv; e.Type == mvccpb.Event_DELETE {
			delete(last, key)
		}
	}
	next, started := r.start, r.start > 0
	for _, got := range r.items {
		if r.start == 0 && got.created > 0 {
			next = got.created + 1
		}
		// etcd may have begun a watch from the present a moment before it said so.
		if !started && len(got.events) > 0 && r.api != "Store" && got.events[0].Kv.ModRevision > r.headBefore {
			next = min(next, got.events[0].Kv.ModRevision)
		}
		want = slices.DeleteFunc(want, func(e *mvccpb.Event) bool { return e.Kv.ModRevision < next && (started || len(got.events) > 0) })
		if err := r.checkItem(got, want, next, previous); err != nil {
			return err
		}
		if len(got.events) > 0 {
			started, next = true, got.events[len(got.events)-1].Kv.ModRevision+1
		}
	}
	return nil
}

// checkItem checks one item of r, which has had all events before the revision next.
func (r *record) checkItem(got item, want []*mvccpb.Event, next int64, previous map[*mvccpb.Event]*mvccpb.KeyValue) error {
	switch pending := slices.IndexFunc(want, func(e *mvccpb.Event) bool { return e.Kv.ModRevision >= next }); {
	case errors.Is(got.err, store.ErrFutureRevision) && r.start > r.headBefore+1:
		return nil // a Store does not wait for a revision
	case isCompacted(got.err) && r.api == "Store" && r.prevKV && r.compacting >= next:
		return nil // where etcd leaves a previous value out, a Store fails
	case isCompacted(got.err) && r.compacting <= next-1:
		return fmt.Errorf("it was compacted at %d, though only revisions before %d are", next, r.compacting)
	case isCompacted(got.err) && r.caughtUp && !r.cut:
		return fmt.Errorf("it was compacted at %d, after it had caught up", next)
	case got.err != nil && !isCompacted(got.err):
		return got.err
	case r.wasCompacted && (len(got.events) > 0 || got.mark > 0):
		return errors.New("it was accepted, though its start had been compacted")
	case got.mark > 0 && pending >= 0 && want[pending].Kv.ModRevision <= got.mark:
		return fmt.Errorf("a mark of %d has come before %s", got.mark, describe(want[pending]))
	}
	for i, e := range got.events {
		switch {
		case i >= len(want) || describe(e) != describe(want[i]):
			return fmt.Errorf("it has got %s, after %d", describe(e), next-1)
		case e.PrevKv != nil && (!r.prevKV || e.PrevKv.ModRevision != previous[want[i]].GetModRevision()):
			return fmt.Errorf("%s has the wrong previous value", describe(e))
		case e.PrevKv == nil && r.prevKV && previous[want[i]] != nil && r.api == "Store":
			return fmt.Errorf("%s has no previous value", describe(e))
		}
	}
	if n := len(got.events); n > 0 && n < len(want) && want[n].Kv.ModRevision == want[n-1].Kv.ModRevision {
		return fmt.Errorf("revision %d was split", want[n].Kv.ModRevision)
	}
	return nil
}

func TestRandomWatchesGetEtcdsHistory(t *testing.T) {
	t.Parallel()
	rig.EachSeed(t, func(t *testing.T, seed uint64) {
		c := etcdtest.New(t, etcdtest.WithAuth(), etcdtest.WithFlags("--max-request-bytes=700000"))
		w := &world{t: t, root: rig.EtcdClient(t, c.Config()), tellsProgress: rig.TellsProgress(t, c)}
		recorded, user := w.keepHistory(), rig.AddUser(t, c, "/")
		running, stop := context.WithCancel(t.Context())
		var writing, watching sync.WaitGroup
		goroutines := uint64(0)
		start := func(group *sync.WaitGroup, do func(*rand.Rand)) {
			goroutines++
			random := rand.New(rand.NewPCG(seed, goroutines))
			group.Go(func() { do(random) })
		}
		start(&writing, func(random *rand.Rand) { w.write(running, random) })
		start(&writing, func(random *rand.Rand) { w.compact(running, random, recorded) })

		var links []*etcdtest.Link
		for _, name := range []string{"etcd", "NewClient", "Store"} {
			link, cfg := rig.OwnLink(t, c)
			// etcd's client cannot open a watch once its stream's token has expired, so it keeps root's.
			if links = append(links, link); name != "etcd" {
				cfg.Username, cfg.Password = user.Username, user.Password
			}
			a := connectTo(t, name, cfg)
			for range 16 {
				start(&watching, func(random *rand.Rand) {
					for running.Err() == nil {
						w.watchOnce(running, random, name, a)
						rig.Lasting(running, time.Duration(random.IntN(20))*time.Millisecond)
					}
				})
			}
		}
		random := rand.New(rand.NewPCG(seed, 0))
		for step := range 16 {
			rig.Lasting(running, time.Duration(100+random.IntN(400))*time.Millisecond)
			if w.cutting.Store(step >= 8); step < 8 || random.IntN(3) == 0 {
				require.NoError(t, rig.Second(w.root.UserChangePassword(t.Context(), user.Username, user.Password)), "which ends its tokens")
				continue
			}
			for _, link := range links {
				link.Cut()
				link.Heal()
			}
		}
		stop()
		writing.Wait()

		// A watch may start well in the future, so the last write is repeated until all have had it.
		done := rig.Background(func() error { watching.Wait(); return nil })
		var last int64
		for len(done) == 0 {
			var puts []clientv3.Op
			for i := range 12 {
				puts = append(puts, clientv3.OpPut(fmt.Sprint("/", i/4, "/", i%4), "last"))
			}
			last = rig.Must(w.root.Txn(t.Context()).Then(puts...).Commit()).Header.Revision
			rig.Lasting(t.Context(), 10*time.Millisecond)
		}
		recorded(last)
		w.report()
	})
}

func (w *world) report() {
	w.mu.Lock()
	defer w.mu.Unlock()
	type tally struct{ watches, events, compacted, wrong int }
	tallies := map[string]*tally{"etcd": {}, "NewClient": {}, "Store": {}}
	uncut := 0
	for _, r := range w.records {
		n := tallies[r.api]
		n.watches++
		for _, got := range r.items {
			if n.events += len(got.events); isCompacted(got.err) {
				n.compacted++
			}
		}
		err := w.check(r)
		if err == nil {
			continue
		}
		// When it resumes, etcd's client can repeat the event before a watch from the present. Now and then
		// it also believes a mark that is older than the watch. So it has to pass only while nothing is cut,
		// and may fail there twice, which is enough to show that the checks are fair.
		if n.wrong++; r.api == "etcd" && !r.cut {
			uncut++
		}
		if r.api == "etcd" && (r.cut || uncut <= 2) {
			w.t.Logf("%s, %+v: %v", r.api, r.spec, err)
		} else {
			w.t.Errorf("%s, %+v: %v", r.api, r.spec, err)
		}
	}
	for name, n := range tallies {
		w.t.Logf("%s: %+v", name, *n)
		assert.Greater(w.t, min(n.watches, n.events), 20, name)
	}
}
