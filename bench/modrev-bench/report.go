package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/modrev-kv/modrev/bench/internal/load"
)

type report struct {
	Go       string        `json:"go"`
	Platform string        `json:"platform"`
	CPUs     int           `json:"cpus"`
	Results  []result      `json:"results"`
	Faults   []faultResult `json:"faults,omitempty"`
	Idle     []idleResult  `json:"idle,omitempty"`
}

func newReport() report {
	return report{Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH, CPUs: runtime.NumCPU()}
}

type result struct {
	Name     string                           `json:"name"`
	Etcd     string                           `json:"etcd"`
	Rounds   map[load.Contender][]load.Sample `json:"rounds"`
	scenario load.Scenario
}

type figure func(load.Sample) float64

func throughput(s load.Sample) float64  { return s.OpsPerSecond }
func p50(s load.Sample) float64         { return s.P50 }
func p99(s load.Sample) float64         { return s.P99 }
func cpu(s load.Sample) float64         { return s.CPU }
func etcdCPU(s load.Sample) float64     { return s.EtcdCPU }
func allocated(s load.Sample) float64   { return s.Bytes }
func allocations(s load.Sample) float64 { return s.Allocations }

// spread summarises one figure over the rounds.
type spread struct{ least, median, most float64 }

func spreadOf(values []float64) spread {
	slices.Sort(values)
	n := len(values)
	return spread{values[0], (values[(n-1)/2] + values[n/2]) / 2, values[n-1]}
}

func (s spread) String() string { return fmt.Sprintf("%.2fx (%.2f-%.2f)", s.median, s.least, s.most) }

func (r result) median(who load.Contender, of figure) float64 {
	var values []float64
	for _, sample := range r.Rounds[who] {
		values = append(values, of(sample))
	}
	return spreadOf(values).median
}

// ratio compares who with the peer round by round, so that drift cancels out.
func (r result) ratio(who load.Contender, of figure) spread {
	var ratios []float64
	for i, sample := range r.Rounds[who] {
		ratios = append(ratios, of(sample)/of(r.Rounds[load.Peer][i]))
	}
	return spreadOf(ratios)
}

func (r report) tables() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	r.writeResults(w)
	r.writeFaults(w)
	r.writeIdle(w)
	_ = w.Flush() // a Builder takes everything
	return text.String()
}

func (r report) writeResults(w io.Writer) {
	if len(r.Results) == 0 {
		return
	}
	fmt.Fprintln(w, "scenario\tclient\tops/s\tp50 ms\tp99 ms\tCPU µs/op\tB/op\tallocs/op\tetcd µs/op\tthroughput (range)\tp50\tp99\tCPU\tbytes\tetcd's CPU")
	for _, result := range r.Results {
		name := result.Name
		for _, who := range result.scenario.Contenders() {
			fmt.Fprintf(w, "%s\t%s\t%.5g\t%.3f\t%.3f\t%.1f\t%.0f\t%.0f\t", name, who, result.median(who, throughput),
				1e3*result.median(who, p50), 1e3*result.median(who, p99), 1e6*result.median(who, cpu),
				result.median(who, allocated), result.median(who, allocations))
			spent, relative := "-", "-" // unknown for a user's cluster
			if result.median(load.Peer, etcdCPU) > 0 {
				spent, relative = fmt.Sprintf("%.1f", 1e6*result.median(who, etcdCPU)), fmt.Sprintf("%.2fx", result.ratio(who, etcdCPU).median)
			}
			fmt.Fprint(w, spent, "\t")
			if who == load.Peer {
				fmt.Fprintln(w, "\t\t\t\t\t")
			} else {
				fmt.Fprintf(w, "%v\t%.2fx\t%.2fx\t%.2fx\t%.2fx\t%s\n", result.ratio(who, throughput), result.ratio(who, p50).median,
					result.ratio(who, p99).median, result.ratio(who, cpu).median, result.ratio(who, allocated).median, relative)
			}
			name = ""
		}
	}
}

// benchstat returns every round in Go's benchmark format. Compare the clients
// with benchstat -col /client.
func (r report) benchstat() string {
	var text strings.Builder
	for _, result := range r.Results {
		for _, who := range result.scenario.Contenders() {
			for _, s := range result.Rounds[who] {
				fmt.Fprintf(&text, "BenchmarkStore/%s/client=%s %d %.0f ns/op %.0f p50-ns %.0f p99-ns %.0f cpu-ns/op %.0f B/op %.1f allocs/op\n",
					result.Name, who, s.Ops, 1e9/s.OpsPerSecond, 1e9*s.P50, 1e9*s.P99, 1e9*s.CPU, s.Bytes, s.Allocations)
			}
		}
	}
	return text.String()
}

func (r report) save(dir string) error {
	encoded, err := json.MarshalIndent(r, "", "  ")
	return errors.Join(err,
		os.WriteFile(filepath.Join(dir, "results.json"), encoded, 0o600),
		os.WriteFile(filepath.Join(dir, "results.txt"), []byte(r.benchstat()), 0o600),
		r.saveChart(filepath.Join(dir, "chart.svg")))
}
