package main

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
	"github.com/modrev-kv/modrev/store"
)

func TestMain(m *testing.M) {
	benchetcd.BecomeEtcdIfChild()
	m.Run()
}

func TestOwnEtcdAndEveryOutput(t *testing.T) {
	dir := t.TempDir()
	var table strings.Builder
	require.NoError(t, run(t.Context(), []string{"-out", dir, "-rounds=2", "-round-time=1ms", "-run", "^update/callers=1/"}, &table, io.Discard))
	assert.Regexp(t, `(?s)update/callers=1/members=1 +etcd.*modrev .*x \(.*floor`, table.String())
	read := func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		return data
	}
	var saved report
	require.NoError(t, json.Unmarshal(read("results.json"), &saved))
	assert.Len(t, saved.Results[0].Rounds["modrev"], 2)
	assert.Contains(t, string(read("results.txt")), "BenchmarkStore/update/callers=1/members=1/client=floor ")
	assert.Contains(t, string(read("chart.svg")), "update, 1 caller")
}

func TestUsersClusterIsLeftAsItWas(t *testing.T) {
	c := etcdtest.New(t, etcdtest.WithTLS(), etcdtest.WithAuth())
	cfg := c.Config()
	s, err := store.Open(t.Context(), cfg)
	require.NoError(t, err)
	defer func() { _ = s.Close() }()
	bystander, err := s.OptimisticPut(t.Context(), "/modrev-bench/bystander", nil, 0, store.PutOptions{})
	require.NoError(t, err)
	ca, cert, key := c.TLSFiles()
	bench := func(ctx context.Context, rounds, scenarios string) error {
		return run(ctx, []string{
			"-endpoints", cfg.Endpoints[0], "-cacert", ca, "-cert", cert, "-key", key, "-user", cfg.Username + ":" + cfg.Password,
			"-out", t.TempDir(), "-rounds", rounds, "-round-time=1ms", "-run", scenarios,
		}, io.Discard, io.Discard)
	}
	// meddled acts on a run's keys again and again until the run ends. A round
	// can be over before an act reaches it, so the run has many.
	meddled := func(ctx context.Context, act func(*mvccpb.KeyValue)) error {
		var meddler sync.WaitGroup
		defer meddler.Wait()
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		meddler.Go(func() {
			for ctx.Err() == nil {
				// A run's prefix is of capitals and digits, so it sorts before the bystander.
				first, err := s.List(ctx, "/modrev-bench/", store.ListOptions{Limit: 1})
				if err == nil && first.Kvs[0].ModRevision != bystander.Revision {
					act(first.Kvs[0])
				}
			}
		})
		return bench(ctx, "100", "^create")
	}

	require.NoError(t, bench(t.Context(), "1", "^(mix|ttl-create|(receipts-)?update/callers=1/)"))

	interrupted, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	require.ErrorContains(t, meddled(interrupted, func(*mvccpb.KeyValue) { interrupt() }), "canceled")

	require.ErrorContains(t, meddled(t.Context(), func(kv *mvccpb.KeyValue) {
		_, _ = s.OptimisticDelete(t.Context(), string(kv.Key), kv.ModRevision, store.DeleteOptions{})
	}), "wrong answer")

	left, err := s.List(t.Context(), "", store.ListOptions{})
	require.NoError(t, err)
	assert.Len(t, left.Kvs, 1)
	_, err = s.Get(t.Context(), "k", store.GetOptions{Revision: bystander.Revision})
	require.NoError(t, err, "nothing was compacted")
}

func TestBadFlagsAreNamed(t *testing.T) {
	for flag, cause := range map[string]string{"-rounds=0": "-rounds", "-members=2": "-members", "-run=(": "-run", "-run=nothing": "no scenario", "-user=a:b": "-endpoints"} {
		require.ErrorContains(t, run(t.Context(), []string{flag}, io.Discard, io.Discard), cause)
	}
}

func TestStrayArgumentIsNotEchoed(t *testing.T) {
	err := run(t.Context(), []string{"-user", "root", "hunter2"}, io.Discard, io.Discard)
	require.ErrorContains(t, err, "argument")
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestInterruptedRunCleansUpPastAFrozenLinkAndKeepsItsResults(t *testing.T) {
	c, dir := etcdtest.New(t), t.TempDir()
	link, err := c.Members()[0].NewLink()
	require.NoError(t, err)
	s, err := store.Open(t.Context(), c.Config())
	require.NoError(t, err)
	defer func() { _ = s.Close() }()

	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	go func() {
		// Of the two scenarios, only the second attaches leases.
		_, _ = s.WaitForPrefix(ctx, "/", func(kvs []*mvccpb.KeyValue) (bool, error) { return len(kvs) > 0 && kvs[0].Lease != 0, nil })
		link.Freeze()
		interrupt()
	}()
	err = run(ctx, []string{
		"-endpoints", link.Endpoint() + "," + c.Config().Endpoints[0], "-out", dir, "-rounds=10", "-round-time=1ms", "-run", "^(update/callers=1/|ttl)",
	}, io.Discard, io.Discard)
	require.ErrorContains(t, err, "canceled")
	assert.NotContains(t, err.Error(), "removing")
	left, err := s.Count(t.Context(), "", store.CountOptions{})
	require.NoError(t, err)
	assert.Zero(t, left)
	assert.FileExists(t, filepath.Join(dir, "results.json"))
}

func TestDistanceAndFaultsAreReported(t *testing.T) {
	var table strings.Builder
	args := []string{"-out", t.TempDir(), "-rounds=1", "-round-time=1ms", "-run", "far-get/callers=4/.*=50ms|slow-leader"}
	require.NoError(t, run(t.Context(), args, &table, io.Discard))
	assert.Regexp(t, `rtt=50ms +etcd +\S+ +([5-9]|1\d)\d\.\d+`, table.String(), "p50 is a round trip")
	assert.Regexp(t, `(?s)slow-leader +etcd +300 +0 +[1-9].*receipts +300 +0`, table.String())
}
