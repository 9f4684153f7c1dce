package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Attempts remembers whether any failed attempt of a call may have been applied. The error of the last
// attempt cannot tell that, since it says nothing about the earlier ones. The zero value has seen no
// attempt.
type Attempts struct {
	first *fault.Error // the first failure after which the request may have been applied
}

// Add takes note of an attempt that failed.
func (a *Attempts) Add(failure *fault.Error) {
	if a.first == nil && !failure.NotApplied {
		a.first = failure
	}
}

// Note records the result of an attempt that was made under ctx, and returns it. err may be nil.
func (a *Attempts) Note(ctx context.Context, err error) error {
	if err != nil {
		a.Add(fault.Classify(ctx, err))
	}
	return err
}

// MaybeApplied reports whether any of the failed attempts may have been applied.
func (a Attempts) MaybeApplied() bool { return a.first != nil }

// Qualify returns err, which ended the call, as an unknown outcome if an attempt
// may have been applied.
func (a Attempts) Qualify(err error) error {
	switch {
	case a.first == nil:
		return err
	case errors.Is(err, a.first):
		return fault.Unknown(err)
	default:
		return fault.Unknown(fmt.Errorf("%w; then %w", a.first, err))
	}
}
