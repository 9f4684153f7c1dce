// Package rig has what the integration tests of several subjects share.
package rig

import (
	"context"
	"flag"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

// Lasting lets a fault, or a pause in a client, take its time.
func Lasting(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// Fixture returns a file of integration/testdata.
func Fixture(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile("../testdata/" + name)
	require.NoError(t, err)
	return strings.TrimSpace(string(data))
}

// Shared is the flag that makes Open share revisions.
var Shared = flag.Bool("shared", false, "open every Store WithSharedRevisions")

// Main runs the tests, and fails if they leave a goroutine behind.
func Main(m *testing.M) {
	// clientv3 can deadlock in these when it is closed just after a watch was
	// refused, as the client inside a grpc-proxy sometimes is.
	const stream = "go.etcd.io/etcd/client/v3.(*watchGRPCStream)."
	// etcd never closes the client with which it serves the Lock call.
	const lessor, server = "go.etcd.io/etcd/client/v3.(*lessor).", "go.etcd.io/etcd/server/v3/"
	var ignored []goleak.Option
	for _, function := range []string{
		stream + "close", stream + "run.func1", stream + "serveSubstream.func1", lessor + "deadlineLoop", lessor + "sendKeepAliveLoop",
		server + "proxy/grpcproxy/adapter.(*chanStream).RecvMsg", server + "proxy/grpcproxy/adapter.newPipeStream.func1",
	} {
		ignored = append(ignored, goleak.IgnoreAnyFunction(function))
	}
	goleak.VerifyTestMain(m, ignored...)
}

// Patience bounds a wait for something that must happen.
const Patience = time.Minute

// Bulk is n, or a fifth of it with -short, which is how the race detector runs.
func Bulk(n int) int {
	if testing.Short() {
		return n / 5
	}
	return n
}

// Slow skips a test with -short: one that is about a size, or about a deadline
// that etcd would miss under the race detector.
func Slow(t *testing.T) {
	if testing.Short() {
		t.Skip("it runs without -short")
	}
}

// Within returns a context that ends after d, or with the test.
func Within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// Eventually waits until condition holds.
func Eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !condition(); time.Sleep(2 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timed out waiting until %s", what)
	}
}

// Receive waits for a value from c.
func Receive[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(Patience):
		t.Fatal("timed out waiting on a channel")
	}
	return value
}

// Background runs do, and returns a channel that gets its result.
func Background(do func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- do() }()
	return result
}

// Concurrently runs do on n goroutines, and waits for them.
func Concurrently(n int, do func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { do(i) })
	}
	all.Wait()
}

// Must returns value, and panics on an error.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Second returns only the error of a call.
func Second[T any](_ T, err error) error { return err }

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the randomized tests")
	seedCount = flag.Uint64("seeds", 1, "how many seeds the randomized comparisons with etcd's client run")
)

// EachSeed runs test for each of the seeds that the flags ask for.
func EachSeed(t *testing.T, test func(t *testing.T, seed uint64)) {
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { test(t, seed) })
	}
}

// Seed returns the first seed that the flags ask for.
func Seed() uint64 { return *firstSeed }
