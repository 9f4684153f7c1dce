package load

import (
	"context"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Sample is what one round measured. CPU and memory are this process's, but for
// EtcdCPU, which the caller fills in if it can.
type Sample struct {
	Ops          int     `json:"ops"`
	OpsPerSecond float64 `json:"opsPerSecond"`
	P50          float64 `json:"p50Seconds"`
	P99          float64 `json:"p99Seconds"`
	CPU          float64 `json:"cpuSecondsPerOp"`
	EtcdCPU      float64 `json:"etcdCPUSecondsPerOp,omitempty"`
	Bytes        float64 `json:"bytesPerOp"`
	Allocations  float64 `json:"allocationsPerOp"`
	PeakLiveHeap float64 `json:"peakLiveHeapBytes"`
}

type usage struct {
	at     time.Time
	cpu    time.Duration
	memory runtime.MemStats
}

func readUsage() (u usage) {
	runtime.ReadMemStats(&u.memory)
	var r syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &r) // cannot fail with these arguments
	u.at, u.cpu = time.Now(), time.Duration(r.Utime.Nano()+r.Stime.Nano())
	return u
}

// watchHeap returns a function that ends the watching and returns the most
// that a garbage collection found live.
func watchHeap() (peak func() uint64) {
	stop, result := make(chan struct{}), make(chan uint64)
	go func() {
		sample, most := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}, uint64(0)
		for {
			metrics.Read(sample)
			most = max(most, sample[0].Value.Uint64())
			select {
			case <-time.After(20 * time.Millisecond):
			case <-stop:
				result <- most
				return
			}
		}
	}()
	return func() uint64 {
		close(stop)
		return <-result
	}
}

// measure makes ops calls, each of which counts as perCall operations.
func measure(ctx context.Context, callers, ops, perCall int, w work) (Sample, error) {
	latencies := make([]time.Duration, ops)
	var next atomic.Int64
	var failure atomic.Pointer[error]
	var running sync.WaitGroup

	runtime.GC()
	peak, before := watchHeap(), readUsage()
	for caller := range callers {
		running.Go(func() {
			// A context of its own, so that callers do not contend on one lock.
			calls, cancel := withGrace(ctx)
			defer cancel()
			for i := int(next.Add(1) - 1); i < ops && failure.Load() == nil && ctx.Err() == nil; i = int(next.Add(1) - 1) {
				began := time.Now()
				if err := w.do(calls, caller, i); err != nil {
					first := err
					failure.CompareAndSwap(nil, &first)
				}
				latencies[i] = time.Since(began)
			}
		})
	}
	running.Wait()
	if err := ctx.Err(); err != nil {
		failure.Store(&err)
	}
	if w.finish != nil && failure.Load() == nil {
		if err := w.finish(); err != nil {
			failure.Store(&err)
		}
	}
	after, heap := readUsage(), peak()
	if err := failure.Load(); err != nil {
		return Sample{}, *err
	}

	slices.Sort(latencies)
	n := float64(ops * perCall)
	return Sample{
		Ops: ops * perCall, OpsPerSecond: n / after.at.Sub(before.at).Seconds(),
		P50: latencies[ops/2].Seconds(), P99: latencies[ops*99/100].Seconds(),
		CPU:          (after.cpu - before.cpu).Seconds() / n,
		Bytes:        float64(after.memory.TotalAlloc-before.memory.TotalAlloc) / n,
		Allocations:  float64(after.memory.Mallocs-before.memory.Mallocs) / n,
		PeakLiveHeap: float64(heap),
	}, nil
}
