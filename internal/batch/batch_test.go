package batch

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/internal/fault"
)

const callCost, requestCost = 12 * time.Microsecond, 55 * time.Microsecond

// server takes a round trip to reach, and serves one request at a time.
type server struct {
	queue     Queues[int, int]
	roundTrip time.Duration
	requests  atomic.Int64

	mu        sync.Mutex
	busyUntil time.Time
}

func newServer(roundTrip time.Duration) *server {
	s := &server{roundTrip: roundTrip}
	s.queue.Send, s.queue.SendAlone, s.queue.CallCost = s.serve, s.alone, 15*time.Microsecond
	s.queue.Plan = func() func(int) Placement {
		room := DefaultOps
		return func(int) Placement {
			if room--; room < 0 {
				return NextBatch
			}
			return InBatch
		}
	}
	return s
}

func (s *server) serve(ctx context.Context, requests []int) ([]int, error) {
	s.requests.Add(1)
	s.mu.Lock()
	if now := time.Now(); s.busyUntil.Before(now) {
		s.busyUntil = now
	}
	s.busyUntil = s.busyUntil.Add(requestCost + time.Duration(len(requests))*callCost)
	done := s.busyUntil.Add(s.roundTrip)
	s.mu.Unlock()
	select {
	case <-time.After(time.Until(done)):
		return requests, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *server) alone(ctx context.Context, request int) (int, error) {
	_, err := s.serve(ctx, []int{request})
	return request, err
}

func (s *server) shared(ctx context.Context, request int) (int, error) {
	return s.queue.Do(ctx, request)
}

// elapsed returns how long callers take for 20 calls each.
func elapsed(t *testing.T, callers int, call func(context.Context, int) (int, error)) time.Duration {
	began := time.Now()
	var all sync.WaitGroup
	for caller := range callers {
		all.Go(func() {
			for range 20 {
				reply, err := call(t.Context(), caller)
				assert.NoError(t, err)
				assert.Equal(t, caller, reply)
			}
		})
	}
	all.Wait()
	return time.Since(began)
}

func TestSharingCostsNoRoundTripAndSavesWorkUnderLoad(t *testing.T) {
	for _, roundTrip := range []time.Duration{200 * time.Microsecond, 5 * time.Millisecond, 50 * time.Millisecond} {
		for _, callers := range []int{1, 4, 16, 64, 256, 1024} {
			t.Run(fmt.Sprint(roundTrip, "/", callers), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s := newServer(roundTrip)
					speed := float64(elapsed(t, callers, newServer(roundTrip).alone)) / float64(elapsed(t, callers, s.shared))
					assert.Greater(t, speed, 0.9)
					if callers >= 256 && roundTrip < time.Millisecond {
						assert.Greater(t, speed, 3.5)
					}
					assert.Zero(t, s.queue.byScope[""].pace.calls)
				})
			})
		}
	}
}

func TestSteadyArrivalsFarAwayMeetTheirDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, random := newServer(100*time.Millisecond), rand.New(rand.NewPCG(1, 1))
		var all sync.WaitGroup
		for i := range 4000 { // in a second
			time.Sleep(time.Duration(random.Int64N(int64(500 * time.Microsecond))))
			all.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), 115*time.Millisecond)
				defer cancel()
				if _, err := s.shared(ctx, i); i > 1000 { // the first reply has told the round trip
					assert.NoError(t, err)
				}
			})
		}
		all.Wait()
		assert.Less(t, s.requests.Load(), int64(1000))
	})
}

// stalled returns a queue whose two requests are never answered.
func stalled() *server {
	s := newServer(time.Millisecond)
	q := s.queue.lockQueue("")
	q.pace.sent(1, time.Now())
	q.pace.sent(1, time.Now())
	q.mu.Unlock()
	time.Sleep(2 * stallAfter)
	return s
}

func TestStallHoldsCallsBackForASecondAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := stalled()
		ctx, cancel := context.WithTimeout(t.Context(), stallWait/2)
		defer cancel()
		_, err := s.shared(ctx, 1)
		failure, _ := errors.AsType[*fault.Error](err)
		require.True(t, failure.NotApplied, "it never left")

		began := time.Now()
		_, err = s.shared(t.Context(), 2)
		require.NoError(t, err)
		assert.InDelta(t, 1, time.Since(began).Seconds(), 0.01)
	})
}

func TestPlanSplitsTheQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := stalled()
		s.queue.Plan = func() func(int) Placement {
			room := 2
			return func(request int) Placement {
				if request == 0 {
					return Alone
				}
				if room--; room < 0 {
					return NextBatch
				}
				return InBatch
			}
		}
		errs := make([]error, 6)
		var all sync.WaitGroup
		for i := range errs {
			all.Go(func() { _, errs[i] = s.shared(t.Context(), i) })
		}
		all.Wait()
		assert.Equal(t, []error{nil, nil, nil, nil, nil, nil}, errs)
		assert.EqualValues(t, 1+3, s.requests.Load())
	})
}

func TestWithdrawnCallsTakeNoRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := stalled()
		var patient sync.WaitGroup
		for i := range 5 {
			patient.Go(func() {
				reply, err := s.shared(t.Context(), i)
				assert.NoError(t, err)
				assert.Equal(t, i, reply)
			})
			for range DefaultOps {
				ctx, cancel := context.WithTimeout(t.Context(), time.Microsecond)
				_, err := s.shared(ctx, -1)
				require.Error(t, err)
				cancel()
			}
		}
		q := s.queue.lockQueue("")
		assert.Len(t, q.waiting[0].calls, 6)
		q.mu.Unlock()
		patient.Wait()
		assert.EqualValues(t, 1, s.requests.Load())
	})
}

func TestOnlyTheEndOfABatchDelaysASecondRequest(t *testing.T) {
	now := time.Now()
	p := pace{requests: 1, calls: 128, crowd: 256, latency: 2 * time.Millisecond, quickest: [2]time.Duration{time.Millisecond, time.Millisecond}}
	p.returningUntil = now.Add(time.Millisecond)
	assert.Positive(t, p.wait(1, callCost, now))
	assert.Zero(t, p.wait(120, callCost, now))
	assert.Zero(t, p.wait(1, callCost, p.returningUntil))
}

func TestLimitIsLearntAndForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l Limit
		l.Refused(100)
		l.Refused(128)
		assert.Equal(t, 50, l.Get(128))
		l.Refused(1) // as after a proxy's 404
		assert.Equal(t, 1, l.Get(128))
		time.Sleep(time.Minute)
		assert.Equal(t, 128, l.Get(128))
	})
}
