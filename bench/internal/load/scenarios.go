package load

import (
	"fmt"
	"strings"
	"time"

	"github.com/modrev-kv/modrev/store"
)

// Scenario is a workload with its setting.
type Scenario struct {
	Work             string
	Members, Callers int
	Keys             int  // that a list reads
	Events           int  // that a watch delivers in one operation
	Ops              int  // in a round; 0 for as many as fill it
	Long             bool // takes minutes, so runs only on request
	// RoundTrip, if set, is added between the clients and etcd.
	RoundTrip time.Duration

	workload         workload
	valueSize        int      // 0: 1 KiB
	batches          workload // of the floor, if that sends batches
	singleWrites     bool     // the floor can run the workload itself
	client           bool     // store.NewClient contends
	shared, receipts bool
	across           bool // shares revisions across the directories of the keys
	skewed           bool
	blind            bool // etcd's client type makes plain Puts, for which a Store has no call
}

// Name is unique among the scenarios, and is a valid benchmark name.
func (s Scenario) Name() string {
	name := fmt.Sprintf("%s/callers=%d/members=%d", s.Work, s.Callers, s.Members)
	if s.Keys > 0 {
		name = fmt.Sprintf("%s/keys=%d/members=%d", s.Work, s.Keys, s.Members)
	}
	if s.Events > 0 {
		name = fmt.Sprintf("%s/events=%d/members=%d", s.Work, s.Events, s.Members)
	}
	if s.RoundTrip > 0 {
		name += fmt.Sprint("/rtt=", s.RoundTrip)
	}
	return name
}

// Contenders returns who runs the scenario.
func (s Scenario) Contenders() []Contender {
	all := []Contender{Peer, Modrev}
	if s.client {
		all = append(all, Client)
	}
	if s.singleWrites || s.batches != nil {
		all = append(all, Floor)
	}
	if s.shared && s.RoundTrip > 0 {
		all = append(all, Unshared)
	}
	return all
}

func (s Scenario) options(prefix string) (opts []store.Option) {
	if s.shared {
		opts = append(opts, store.WithSharedRevisions())
	}
	if s.across {
		opts = append(opts, store.WithSharedRevisionsAcross(directory))
	}
	if s.receipts {
		opts = append(opts, store.WithReceipts(prefix+"receipts/"))
	}
	return opts
}

func directory(key string) string { return key[:strings.LastIndexByte(key, '/')] }

// Scenarios returns them all.
func Scenarios() []Scenario { return append(nearby(), far()...) }

func far() (all []Scenario) {
	const ms = time.Millisecond
	for _, roundTrip := range []time.Duration{5 * ms, 50 * ms} {
		for _, callers := range []int{4, 64, 256, 1024} {
			all = append(all, Scenario{Work: "far-get", Members: 1, Callers: callers, RoundTrip: roundTrip, workload: get, client: roundTrip == 50*ms})
		}
	}
	return append(all,
		Scenario{Work: "far-shared-update", Members: 1, Callers: 256, RoundTrip: 50 * ms, workload: update, shared: true},
		Scenario{Work: "far-shared-update-64KiB", Members: 1, Callers: 64, RoundTrip: 50 * ms, workload: update, shared: true, valueSize: 64 << 10},
		Scenario{Work: "far-across-6", Members: 1, Callers: 256, RoundTrip: 50 * ms, workload: spreadOver(sixGroups), across: true},
		Scenario{Work: "far-across-16", Members: 1, Callers: 256, RoundTrip: 50 * ms, workload: spreadOver(sixteenGroups), across: true, client: true},
		Scenario{Work: "far-across-1", Members: 1, Callers: 256, RoundTrip: 50 * ms, workload: update, across: true},
		Scenario{Work: "far-list", Members: 1, Callers: 1, Keys: 50_000, RoundTrip: 50 * ms, workload: listing(whole), client: true},
		Scenario{Work: "far-live-watch", Members: 1, Callers: 256, RoundTrip: 50 * ms, workload: watching(1), client: true},
		Scenario{Work: "far-200-watches", Members: 1, Callers: 256, Ops: 800, RoundTrip: 50 * ms, workload: watching(200), client: true},
		Scenario{Work: "far-backlog", Members: 1, Callers: 1, Events: 50_000, RoundTrip: 50 * ms, workload: backlog, client: true},
		Scenario{Work: "far-get-many", Members: 1, Callers: 1, Keys: 100_000, RoundTrip: 20 * ms, workload: getMany},
	)
}

func nearby() []Scenario {
	return []Scenario{
		{Work: "get", Members: 1, Callers: 1, workload: get, client: true},
		{Work: "get", Members: 1, Callers: 256, workload: get, batches: batchedGets, client: true},
		{Work: "update", Members: 1, Callers: 1, workload: update, singleWrites: true, client: true},
		{Work: "update", Members: 1, Callers: 256, workload: update, singleWrites: true, client: true},
		{Work: "update", Members: 3, Callers: 64, workload: update, singleWrites: true},
		{Work: "create", Members: 1, Callers: 256, workload: create, singleWrites: true},
		{Work: "conflict", Members: 1, Callers: 256, workload: conflict, singleWrites: true},
		{Work: "delete", Members: 1, Callers: 256, workload: remove, singleWrites: true},
		{Work: "ttl-create", Members: 1, Callers: 64, workload: createWithTTL},
		{Work: "hot-key", Members: 1, Callers: 64, workload: hotKey(false)},
		{Work: "mix", Members: 1, Callers: 64, workload: mix},
		{Work: "shared-update", Members: 1, Callers: 1, workload: update, shared: true},
		{Work: "shared-update", Members: 1, Callers: 256, workload: update, batches: batchedUpdates, shared: true},
		{Work: "shared-receipts-update", Members: 1, Callers: 256, workload: update, batches: batchedUpdates, shared: true, receipts: true},
		{Work: "shared-update", Members: 3, Callers: 256, workload: update, shared: true},
		{Work: "across-6", Members: 1, Callers: 1, workload: spreadOver(sixGroups), across: true},
		{Work: "across-6", Members: 1, Callers: 256, workload: spreadOver(sixGroups), across: true},
		{Work: "across-6", Members: 3, Callers: 256, workload: spreadOver(sixGroups), across: true},
		{Work: "across-16", Members: 1, Callers: 256, workload: spreadOver(sixteenGroups), across: true, client: true},
		{Work: "across-16-put", Members: 1, Callers: 256, workload: spreadOver(sixteenGroups), across: true, client: true, blind: true},
		{Work: "across-1", Members: 1, Callers: 256, workload: update, across: true},
		{Work: "combine", Members: 1, Callers: 64, workload: hotKey(true)},
		{Work: "receipts-update", Members: 1, Callers: 1, workload: update, receipts: true},
		{Work: "receipts-update", Members: 1, Callers: 256, workload: update, receipts: true},
		{Work: "200-watches", Members: 1, Callers: 16, Ops: 800, workload: watching(200), client: true},
		{Work: "live-watch", Members: 1, Callers: 16, workload: watching(1), client: true},
		{Work: "watch-backlog", Members: 1, Callers: 1, Events: 20_000, workload: backlog, valueSize: 100, client: true},
		{Work: "watch-deletes", Members: 1, Callers: 1, Events: 100_000, workload: massDelete, valueSize: 100},
		{Work: "list", Members: 1, Callers: 1, Keys: 100_000, workload: listing(pageSize), client: true},
		{Work: "pages", Members: 1, Callers: 1, Keys: 100_000, workload: listing(pages)},
		{Work: "stream", Members: 1, Callers: 1, Keys: 100_000, workload: listing(0)},
		{Work: "list", Members: 1, Callers: 1, Keys: 50_000, Long: true, workload: listing(pageSize)},
		{Work: "list", Members: 1, Callers: 1, Keys: 500_000, Long: true, workload: listing(pageSize)},
		{Work: "skewed-list", Members: 1, Callers: 1, Keys: 100_000, Long: true, workload: listing(pageSize), skewed: true},
		{Work: "stream", Members: 1, Callers: 1, Keys: 500_000, Long: true, workload: listing(0)},
	}
}
