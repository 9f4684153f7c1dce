package retry

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/internal/fault"
)

func TestPatienceYieldsToADeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fail := func() error { return fault.Unavailable("down") }
		began := time.Now()
		require.ErrorContains(t, Do(t.Context(), fail), "gave up after 30s: etcd unavailable: down")
		assert.InDelta(t, 30, time.Since(began).Seconds(), 0.25)

		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err := Do(ctx, fail)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, fault.ErrUnavailable)
	})
}
