// Package retry paces repeated attempts, and repeats those that are safe to.
package retry

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Patience is how long a call whose context has no deadline keeps trying.
const Patience = 30 * time.Second

const (
	firstPause = 5 * time.Millisecond
	// While no member is usable, attempts fail inside the process, so a short
	// pause costs etcd nothing and finds the end of an election soon.
	longestPause           = 250 * time.Millisecond
	longestOverloadedPause = 2 * time.Second
)

// Backoff paces the attempts of one call. The zero value never gives up
// while its context lives.
type Backoff struct {
	began time.Time
	pause time.Duration
}

// Start returns a Backoff that gives up after Patience unless its context has
// a deadline.
func Start() Backoff { return Backoff{began: time.Now()} }

// Exhausted reports whether a call under ctx has used up its Patience.
func (b *Backoff) Exhausted(ctx context.Context) bool {
	_, bounded := ctx.Deadline()
	return !bounded && !b.began.IsZero() && time.Since(b.began) >= Patience
}

// Wait pauses, with jitter, after the failure last. If the call must end
// instead, it returns an error that keeps last in its chain.
func (b *Backoff) Wait(ctx context.Context, last error) error {
	if b.Exhausted(ctx) {
		return fmt.Errorf("gave up after %v: %w", Patience, last)
	}
	timer := time.NewTimer(b.Next(last))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	if ended := fault.ContextErr(ctx); ended != nil {
		return fmt.Errorf("%w: %w", ended, last)
	}
	return nil
}

// Next returns the length of the pause after the failure last.
func (b *Backoff) Next(last error) time.Duration {
	longest := longestPause
	if errors.Is(last, rpctypes.ErrTooManyRequests) {
		longest = longestOverloadedPause
	}
	b.pause = min(max(2*b.pause, firstPause), longest)
	return b.pause/2 + rand.N(b.pause/2)
}

// Do repeats attempt, which must be harmless to repeat, while it fails
// transiently. The error is classified.
func Do(ctx context.Context, attempt func() error) error {
	return repeat(ctx, true, attempt)
}

// Ensure is Do for a change that is harmless to repeat. An error of the class
// done means that it has been made already. Any other error says whether the
// change may have been made.
func Ensure(ctx context.Context, done error, attempt func() error) error {
	unsettled := false
	err := Do(ctx, func() error {
		err := attempt()
		unsettled = unsettled || err != nil && !fault.Classify(ctx, err).Refused
		return err
	})
	switch {
	case err == nil || errors.Is(err, done):
		return nil
	case unsettled:
		return fault.Unknown(err)
	default:
		return err
	}
}

func repeat(ctx context.Context, harmless bool, attempt func() error) error {
	backoff := Start()
	for {
		err := attempt()
		if err == nil {
			return nil
		}
		failure := fault.Classify(ctx, err)
		if !failure.Transient || !harmless && !failure.Refused {
			return failure
		}
		if err := backoff.Wait(ctx, failure); err != nil {
			return err
		}
	}
}

// Conn repeats unary reads after any transient failure, and other unary calls
// only when the failed attempt was certainly not applied.
type Conn struct{ grpc.ClientConnInterface }

// Invoke implements grpc.ClientConnInterface. The error is classified.
func (c Conn) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	return repeat(ctx, fault.ReadOnly(request), func() error {
		return c.ClientConnInterface.Invoke(ctx, method, request, reply, opts...)
	})
}
