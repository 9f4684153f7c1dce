package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// NoReplyTimeout is how long a Bounded call keeps trying if its context has no deadline.
const NoReplyTimeout = core.NoReplyTimeout

// Policy says for how long a call is repeated.
type Policy uint8

// The policies.
const (
	// Bounded lasts until the context's deadline, or for NoReplyTimeout if it has none. For a ClientCall,
	// the limit on attempts takes the place of NoReplyTimeout.
	Bounded Policy = iota + 1
	// Unbounded lasts until the context ends. It is for watches and waits.
	Unbounded
)

// Retry calls attempt, with growing pauses, for as long as that asks to go again.
// If p or ctx ends it first, the error keeps the last attempt's in its chain.
func (p Policy) Retry(ctx context.Context, attempt func() (again bool, err error)) error {
	var backoff Backoff
	var failed uint // attempts that reached a member
	for began := time.Now(); ; {
		again, err := attempt()
		if !again {
			return err
		}
		pause := backoff.Next(err)
		if client := clientCallOf(ctx); p == Bounded && client.counts(ctx, err) {
			if failed++; failed >= client.MaxAttempts {
				return err
			}
			pause = client.pause()
		}
		var ready <-chan struct{}
		if failure, ok := errors.AsType[*fault.Error](err); ok {
			ready = failure.Ready
		}
		select {
		case <-time.After(pause):
		case <-ready:
		case <-ctx.Done():
		}
		if err := p.GiveUp(ctx, began, err); err != nil {
			return err
		}
	}
}

// GiveUp returns the error with which a call should end, or nil if it may go on. last
// is the failure of its last attempt.
func (p Policy) GiveUp(ctx context.Context, began time.Time, last error) error {
	if ended := fault.ContextErr(ctx); ended != nil {
		return fmt.Errorf("%w: %w", ended, last)
	}
	if _, hasDeadline := ctx.Deadline(); p == Bounded && !hasDeadline && time.Since(began) >= NoReplyTimeout && clientCallOf(ctx) == nil {
		return fmt.Errorf("gave up after %v: %w", NoReplyTimeout, last)
	}
	return nil
}

// Do repeats attempt, which must be harmless to repeat, while it fails
// transiently. The error is classified.
func (p Policy) Do(ctx context.Context, attempt func() error) error {
	return p.Retry(ctx, func() (bool, error) {
		err := attempt()
		if err == nil {
			return false, nil
		}
		failure := fault.Classify(ctx, err)
		return failure.Transient, failure
	})
}

// Reread calls read, which reads the newest revision in several requests, and
// starts it again a few times if a compaction overtakes it.
func Reread(read func() error) error {
	const rereads = 3
	err := read()
	for n := 0; n < rereads && errors.Is(err, fault.ErrCompacted); n++ {
		err = read()
	}
	return err
}

const (
	firstPause = 5 * time.Millisecond
	// While no member is usable, attempts fail inside the process, so a short
	// pause costs etcd nothing.
	longestPause           = 250 * time.Millisecond
	longestOverloadedPause = 2 * time.Second
)

// Backoff yields pauses that double, with jitter. The zero value starts at the shortest.
type Backoff struct {
	Longest time.Duration // the pause at which it stops doubling; 0 for longestPause
	pause   time.Duration
}

// Next returns the length of the pause after the failure last.
func (b *Backoff) Next(last error) time.Duration {
	longest := cmp.Or(b.Longest, longestPause)
	if errors.Is(last, rpctypes.ErrTooManyRequests) {
		longest = longestOverloadedPause
	}
	b.pause = min(max(2*b.pause, firstPause), longest)
	return b.pause/2 + rand.N(b.pause/2)
}

// Reset makes the next pause the shortest again.
func (b *Backoff) Reset() { b.pause = 0 }
