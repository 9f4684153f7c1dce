package rig

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/modrev-kv/modrev/store"
)

// Throughout starts each call every 20 ms while fault runs, and for a moment around it.
func Throughout(t *testing.T, fault func(), calls ...func(ctx context.Context, i int) error) {
	running, stop := context.WithCancel(t.Context())
	var all sync.WaitGroup
	all.Go(func() {
		for i := 0; running.Err() == nil; i++ {
			for n, call := range calls {
				all.Go(func() { assert.NoError(t, call(Within(t, Patience), i), "call %d", n) })
			}
			Lasting(running, 20*time.Millisecond)
		}
	})
	Lasting(running, 200*time.Millisecond)
	fault()
	Lasting(running, 200*time.Millisecond)
	stop()
	all.Wait()
}

// Load repeats call, with 2 s deadlines, for d. It returns the errors of the
// calls that ended after grace.
func Load(t *testing.T, d, grace time.Duration, call func(ctx context.Context, worker int) error) error {
	t.Helper()
	began := time.Now()
	errs := make([]error, 6)
	Concurrently(len(errs), func(worker int) {
		for time.Since(began) < d && errs[worker] == nil {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
			if err := call(ctx, worker); time.Since(began) >= grace {
				errs[worker] = err
			}
			cancel()
		}
	})
	return errors.Join(errs...)
}

// Reads returns a call for Load that gets or lists.
func Reads(s *store.Store) func(context.Context, int) error {
	return func(ctx context.Context, worker int) error {
		if worker%2 == 0 {
			return Second(s.Get(ctx, "k", store.GetOptions{}))
		}
		return Second(s.List(ctx, "k", store.ListOptions{}))
	}
}
