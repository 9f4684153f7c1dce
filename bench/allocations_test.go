package bench

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/store"
)

// TestAllocations is here because these tests run etcd in another process, whose allocations are not
// counted. How calls fall into batches varies, so each request and each call has an allowance.
func TestAllocations(t *testing.T) {
	var requests atomic.Int64
	cfg := startEtcd(t, 1)
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			requests.Add(1)
			return next(ctx, method, request, reply, cc, opts...)
		}))
	plain, err := store.Open(t.Context(), cfg)
	require.NoError(t, err)
	defer func() { require.NoError(t, plain.Close()) }()
	sharing, err := store.Open(t.Context(), cfg, store.WithSharedRevisions())
	require.NoError(t, err)
	defer func() { require.NoError(t, sharing.Close()) }()

	value, keys, revisions := make([]byte, 1024), make([]string, 256), make([]int64, 256)
	for i := range keys {
		keys[i] = fmt.Sprint("/pods/", i)
	}
	put := func(s *store.Store) func(int) error {
		return func(caller int) error {
			response, err := s.OptimisticPut(t.Context(), keys[caller], value, revisions[caller], store.PutOptions{})
			revisions[caller] = response.Revision
			return err
		}
	}
	get := func(caller int) error {
		_, err := plain.Get(t.Context(), keys[caller], store.GetOptions{})
		return err
	}
	for _, work := range []struct {
		name                string
		call                func(caller int) error
		callers, each       int
		perRequest, perCall int64
	}{
		{"put", put(plain), 1, 300, 104, 0},
		{"batched put", put(sharing), 256, 40, 200, 3},
		{"Get", get, 1, 300, 107, 0},
		{"batched Get", get, 256, 40, 180, 5},
	} {
		var before, after runtime.MemStats
		for range 2 { // the first round fills the pools
			requests.Store(0)
			runtime.ReadMemStats(&before)
			var callers errgroup.Group
			for caller := range work.callers {
				callers.Go(func() (err error) {
					for i := 0; i < work.each && err == nil; i++ {
						err = work.call(caller)
					}
					return err
				})
			}
			require.NoError(t, callers.Wait())
			runtime.ReadMemStats(&after)
		}
		calls, allocations := int64(work.callers*work.each), int64(after.Mallocs-before.Mallocs)
		t.Logf("%s: %d allocations for %d calls in %d requests", work.name, allocations, calls, requests.Load())
		assert.LessOrEqual(t, allocations, work.perRequest*requests.Load()+work.perCall*calls, work.name)
		assert.Equal(t, work.callers > 1, requests.Load() < calls/2, "whether each %s has shared a request", work.name)
	}
}
