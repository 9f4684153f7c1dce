package bench

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
	"github.com/modrev-kv/modrev/store"
)

// TestAllocations is here because these tests run etcd in another process, whose allocations are not
// counted. How calls fall into batches varies, so each request and each call has an allowance.
func TestAllocations(t *testing.T) {
	etcd, err := benchetcd.Start(t.Context(), "", 1, 0)
	require.NoError(t, err)
	defer etcd.Close()
	cfg := etcd.Config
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
		var earlier float64
		for range 2 { // the first round fills the pools
			earlier = etcd.Usage(t.Context()).Requests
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
		requests := int64(etcd.Usage(t.Context()).Requests - earlier)
		calls, allocations := int64(work.callers*work.each), int64(after.Mallocs-before.Mallocs)
		t.Logf("%s: %d allocations for %d calls in %d requests", work.name, allocations, calls, requests)
		assert.LessOrEqual(t, allocations, work.perRequest*requests+work.perCall*calls, work.name)
		assert.Equal(t, work.callers > 1, requests < calls/2, "whether each %s has shared a request", work.name)
	}
}
