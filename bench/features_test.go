package bench

import (
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/txn"
)

func openStore(b *testing.B) *store.Store {
	b.Helper()
	s, err := store.Open(b.Context(), startEtcd(b, 1))
	require.NoError(b, err)
	b.Cleanup(func() { _ = s.Close() })
	return s
}

func reportDelays(b *testing.B, delays []time.Duration) {
	slices.Sort(delays)
	b.ReportMetric(delays[len(delays)/2].Seconds()*1e3, "p50-ms")
	b.ReportMetric(delays[len(delays)*99/100].Seconds()*1e3, "p99-ms")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkWaitFor times a wait from the start of the write that it waits for.
func BenchmarkWaitFor(b *testing.B) {
	s := openStore(b)
	var delays []time.Duration
	for b.Loop() {
		key, began := fmt.Sprint(len(delays)), make(chan time.Time, 1)
		_, err := s.WaitFor(b.Context(), key, func(kv *mvccpb.KeyValue) (bool, error) {
			if kv == nil {
				time.AfterFunc(5*time.Millisecond, func() { // by when the watch is in place
					began <- time.Now()
					_, _ = s.OptimisticPut(b.Context(), key, nil, 0, store.PutOptions{})
				})
			}
			return kv != nil, nil
		})
		require.NoError(b, err)
		delays = append(delays, time.Since(<-began))
	}
	reportDelays(b, delays)
}

// BenchmarkTakeover times a waiter's Acquire from the start of the holder's Release.
func BenchmarkTakeover(b *testing.B) {
	leases := openStore(b).Leases("/leases/")
	hold, err := leases.Acquire(b.Context(), "leader", "0", time.Minute)
	require.NoError(b, err)
	var delays []time.Duration
	for b.Loop() {
		holder, began := hold, make(chan time.Time, 1)
		time.AfterFunc(10*time.Millisecond, func() {
			began <- time.Now()
			_ = holder.Release(b.Context())
		})
		hold, err = leases.Acquire(b.Context(), "leader", fmt.Sprint(len(delays)+1), time.Minute)
		require.NoError(b, err)
		delays = append(delays, time.Since(<-began))
	}
	reportDelays(b, delays)
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkMirror alternates local and remote Gets over 100,000 keys of 1 KiB.
func BenchmarkMirror(b *testing.B) {
	s, keys, size := openStore(b), make([]string, 100_000), 0
	value := make([]byte, 1024)
	for i := range keys {
		keys[i] = fmt.Sprintf("/pods/namespace-%03d/pod-%06d", i/1000, i)
		size += len(keys[i]) + len(value)
	}
	for chunk := range slices.Chunk(keys, 100) {
		var request txn.Request
		for _, key := range chunk {
			request.Writes = append(request.Writes, txn.Write{Key: key, Value: value})
		}
		_, err := s.Commit(b.Context(), request)
		require.NoError(b, err)
	}
	before := liveHeap()
	m, err := mirror.Open(b.Context(), s, "/pods/", mirror.Options{})
	require.NoError(b, err)
	defer func() { _ = m.Close() }()
	memory := (liveHeap() - before) / float64(size)

	next := 0
	each := func(n int, get func(key string) *mvccpb.KeyValue) float64 {
		began := time.Now()
		for range n {
			if next = (next + 7919) % len(keys); string(get(keys[next]).GetKey()) != keys[next] {
				b.Fatal("wrong answer")
			}
		}
		return float64(time.Since(began).Nanoseconds()) / float64(n)
	}
	var local, ratios []float64
	for b.Loop() {
		here := each(5000, func(key string) *mvccpb.KeyValue {
			response, _ := m.Get(b.Context(), key, mirror.ReadOptions{})
			return response.KV
		})
		there := each(50, func(key string) *mvccpb.KeyValue {
			response, _ := s.Get(b.Context(), key, store.GetOptions{})
			return response.KV
		})
		local, ratios = append(local, here), append(ratios, there/here)
	}
	slices.Sort(local)
	slices.Sort(ratios)
	b.ReportMetric(local[len(local)/2], "ns/op")
	b.ReportMetric(ratios[len(ratios)/2], "x-remote")
	b.ReportMetric(memory, "heap/size")
}
