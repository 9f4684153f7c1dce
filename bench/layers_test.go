package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
	"github.com/modrev-kv/modrev/txn"
)

// operation is one call by one of several callers.
type operation func(ctx context.Context, caller int) error

// rate returns the calls a second of callers goroutines that make calls in all.
func rate(b *testing.B, callers, calls int, do operation) float64 {
	var made atomic.Int64
	var group errgroup.Group
	began := time.Now()
	for caller := range callers {
		group.Go(func() (err error) {
			ctx, cancel := context.WithCancel(b.Context())
			defer cancel()
			for err == nil && made.Add(1) <= int64(calls) {
				err = do(ctx, caller)
			}
			return err
		})
	}
	require.NoError(b, group.Wait())
	return float64(calls) / time.Since(began).Seconds()
}

// compare measures the two in turn, for several rounds, whatever -benchtime says.
func compare(b *testing.B, peer, modrev func() float64) {
	const rounds = 9
	var rates [2][]float64
	var ratios []float64
	for round := range rounds {
		for turn := range 2 {
			who := (round + turn) % 2
			runtime.GC() // so that neither collects the other's garbage
			rates[who] = append(rates[who], [2]func() float64{peer, modrev}[who]())
		}
		ratios = append(ratios, rates[1][round]/rates[0][round])
	}
	for unit, values := range map[string][]float64{"peer-calls/s": rates[0], "modrev-calls/s": rates[1], "ratio": ratios} {
		slices.Sort(values)
		b.ReportMetric(values[rounds/2], unit)
	}
	b.ReportMetric(ratios[0], "ratio-least")
	b.ReportMetric(ratios[rounds-1], "ratio-most")
	b.ReportMetric(0, "ns/op")
}

func bothClients(b *testing.B, members int) (*kubernetes.Client, *store.Store) {
	cfg := startEtcd(b, members)
	peer, err := kubernetes.New(cfg)
	require.NoError(b, err)
	s, err := store.Open(b.Context(), cfg)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, errors.Join(peer.Close(), s.Close())) })
	return peer, s
}

func plus(balance string, amount int) string {
	n, _ := strconv.Atoi(balance)
	return strconv.Itoa(n + amount)
}

// BenchmarkTransact has each caller move a unit between two keys of its own.
func BenchmarkTransact(b *testing.B) {
	for _, members := range []int{1, 3} {
		peer, s := bothClients(b, members)
		for _, prefetch := range []bool{false, true} {
			keysOf := func(caller int) (keys, prefetched []string) {
				if keys = []string{fmt.Sprint(caller, "/from"), fmt.Sprint(caller, "/to")}; prefetch {
					return keys, keys
				}
				return keys, nil
			}
			stm := func(ctx context.Context, caller int) error {
				keys, prefetched := keysOf(caller)
				for {
					_, err := concurrency.NewSTM(peer.Client, func(stm concurrency.STM) error {
						for i, key := range keys {
							stm.Put(key, plus(stm.Get(key), 2*i-1))
						}
						return nil
					}, concurrency.WithAbortContext(ctx), concurrency.WithPrefetch(prefetched...))
					if !errors.Is(err, rpctypes.ErrFutureRev) { // its second read may reach a member that lags
						return err
					}
				}
			}
			transact := func(ctx context.Context, caller int) error {
				keys, prefetched := keysOf(caller)
				_, err := s.Transact(ctx, func(tx *store.Tx) error {
					for i, key := range keys { // the Tx remembers an error
						kv, _ := tx.Get(key)
						_ = tx.Write(key, store.Edit{Value: []byte(plus(string(kv.GetValue()), 2*i-1))})
					}
					return nil
				}, store.TransactOptions{Prefetch: prefetched})
				return err
			}
			for _, callers := range []int{1, 64} {
				b.Run(fmt.Sprintf("members=%d/prefetch=%v/callers=%d", members, prefetch, callers), func(b *testing.B) {
					calls := 200 + 12*callers
					compare(b, func() float64 { return rate(b, callers, calls, stm) }, func() float64 { return rate(b, callers, calls, transact) })
				})
			}
		}
	}
}

type pod struct{ Node, Padding string }

// BenchmarkConsistent reads from a mirror of 100,000 objects of 1 KiB.
func BenchmarkConsistent(b *testing.B) {
	const objects, perNode = 100_000, 100
	peer, s := bothClients(b, 1)
	keys := make([]string, objects)
	var request txn.Request
	for i := range keys {
		keys[i] = fmt.Sprintf("/pods/namespace-%03d/pod-%06d", i/1000, i)
		value := fmt.Appendf(nil, `{"Node":"%d","Padding":%q}`, i%(objects/perNode), strings.Repeat("x", 1000))
		if request.Writes = append(request.Writes, txn.Write{Key: keys[i], Value: value}); len(request.Writes) == 100 {
			_, err := s.Commit(b.Context(), request)
			require.NoError(b, err)
			request.Writes = nil
		}
	}
	m, err := mirror.Open(b.Context(), s, "/pods/", mirror.Options{})
	require.NoError(b, err)
	defer func() { _ = m.Close() }()
	pods, err := resource.New(s, resource.Config[pod]{Resource: "pods"})
	require.NoError(b, err)
	view, err := mirror.NewView(m, pods, mirror.Indexes[pod]{"node": func(p resource.Object[pod]) []string { return []string{p.Value.Node} }})
	require.NoError(b, err)
	consistently := mirror.ReadOptions{Consistent: true}

	peerGet := func(ctx context.Context, caller int) error {
		_, err := peer.Kubernetes.Get(ctx, keys[caller*389], kubernetes.GetOptions{})
		return err
	}
	get := func(ctx context.Context, caller int) error {
		_, err := m.Get(ctx, keys[caller*389], consistently)
		return err
	}
	writeElsewhere := func(ctx context.Context, _ int) error {
		_, err := peer.Put(ctx, "/elsewhere", "")
		return err
	}
	// afterWrites gives the rate of do alone, when each call follows a write elsewhere.
	afterWrites := func(calls int, do operation) func() float64 {
		return func() float64 {
			seconds := 0.0
			for range calls {
				require.NoError(b, writeElsewhere(b.Context(), 0))
				seconds += 1 / rate(b, 1, 1, do)
			}
			return float64(calls) / seconds
		}
	}
	crowd := func(b *testing.B) {
		compare(b, func() float64 { return rate(b, 256, 5000, peerGet) }, func() float64 { return rate(b, 256, 50_000, get) })
	}
	b.Run("Get/callers=256", crowd)
	b.Run("Get/callers=256/writes=200ps", func(b *testing.B) {
		go func() {
			for ticks := time.Tick(5 * time.Millisecond); writeElsewhere(b.Context(), 0) == nil; {
				<-ticks
			}
		}()
		crowd(b)
	})
	b.Run("Get/after-a-write", func(b *testing.B) { compare(b, afterWrites(200, peerGet), afterWrites(200, get)) })
	pass := func(ctx context.Context, _ int) error {
		snapshot, err := view.Read(ctx, consistently)
		if err != nil {
			return err
		}
		seen := 0
		for p := range snapshot.All() {
			seen += min(len(p.Value.Node), 1)
		}
		require.Equal(b, objects, seen)
		return nil
	}
	for _, limit := range []int64{500, 10_000} {
		page := func(ctx context.Context, _ int) error {
			for opts := (kubernetes.ListOptions{Limit: limit}); ; {
				page, err := peer.Kubernetes.List(ctx, "/pods/", opts)
				if err != nil || int64(len(page.Kvs)) == page.Count {
					return err
				}
				opts.Revision, opts.Continue = cmp.Or(opts.Revision, page.Revision), string(page.Kvs[len(page.Kvs)-1].Key)+"\x00"
			}
		}
		b.Run(fmt.Sprint("Pass/limit=", limit), func(b *testing.B) { compare(b, afterWrites(1, page), afterWrites(10, pass)) })
	}
	b.Run("ByIndex", func(b *testing.B) {
		for n := 0; b.Loop(); n++ {
			snapshot, err := view.Read(b.Context(), mirror.ReadOptions{})
			require.NoError(b, err)
			found, err := snapshot.ByIndex("node", strconv.Itoa(n%(objects/perNode)))
			require.NoError(b, err)
			require.Len(b, found, perNode)
		}
	})
}
