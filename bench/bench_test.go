package bench

import (
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/bench/internal/load"
	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
)

func TestMain(m *testing.M) {
	benchetcd.BecomeEtcdIfChild()
	m.Run()
}

func startEtcd(b *testing.B, members int) clientv3.Config {
	b.Helper()
	etcd, err := benchetcd.Start(b.Context(), "", members, 0)
	require.NoError(b, err)
	b.Cleanup(etcd.Close)
	return etcd.Config
}

// BenchmarkStore runs modrev-bench's scenarios one client at a time, which
// suits a profiler. For ratios use the command, which interleaves the clients.
func BenchmarkStore(b *testing.B) {
	for _, s := range load.Scenarios() {
		if s.Long || s.RoundTrip > 0 || s.Events > 0 {
			continue
		}
		b.Run(s.Name(), func(b *testing.B) {
			bench, err := load.Open(b.Context(), startEtcd(b, s.Members), "/", s)
			defer func() { require.NoError(b, bench.Close(false)) }()
			require.NoError(b, err)
			for _, who := range s.Contenders() {
				b.Run("client="+string(who), func(b *testing.B) {
					b.StopTimer()
					sample, err := bench.Round(b.Context(), who, b.N, func(timed func()) {
						b.StartTimer()
						timed()
						b.StopTimer()
					})
					require.NoError(b, err)
					b.ReportAllocs()
					b.ReportMetric(1e9*sample.P50, "p50-ns")
					b.ReportMetric(1e9*sample.P99, "p99-ns")
					b.ReportMetric(1e9*sample.CPU, "cpu-ns/op")
				})
			}
		})
	}
}
