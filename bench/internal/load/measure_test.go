package load

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInterruptWaitsForTheCallInFlightAndStartsNoOther(t *testing.T) {
	const interruptAt = time.Second
	for name, c := range map[string]struct{ answerAt, endsAt time.Duration }{
		"answered": {answerAt: interruptAt + grace/2, endsAt: interruptAt + grace/2},
		"hanging":  {answerAt: time.Hour, endsAt: interruptAt + grace},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, interrupt := context.WithCancel(t.Context())
				time.AfterFunc(interruptAt, interrupt)
				began, calls := time.Now(), 0
				_, err := measure(ctx, 1, 10, 1, work{do: func(ctx context.Context, _, _ int) error {
					calls++
					select {
					case <-time.After(c.answerAt):
						return nil
					case <-ctx.Done():
						return ctx.Err()
					}
				}})
				require.ErrorIs(t, err, context.Canceled)
				assert.Equal(t, c.endsAt, time.Since(began))
				assert.Equal(t, 1, calls)
			})
		})
	}
}
