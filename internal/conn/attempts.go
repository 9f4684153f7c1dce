package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Attempts tracks whether any attempt of a call may have been applied. The last
// attempt's error says nothing about the earlier ones. The zero value has seen none.
type Attempts struct {
	first *fault.Error // the failure of the first attempt that was not certainly refused
}

// Add takes note of an attempt that failed.
func (d *Attempts) Add(failure *fault.Error) {
	if d.first == nil && !failure.NotApplied {
		d.first = failure
	}
}

// Note is Add for the result, which may be nil, of an attempt under ctx. It returns err.
func (d *Attempts) Note(ctx context.Context, err error) error {
	if err != nil {
		d.Add(fault.Classify(ctx, err))
	}
	return err
}

// MaybeApplied reports whether an attempt has left its outcome open.
func (d Attempts) MaybeApplied() bool { return d.first != nil }

// Qualify returns err, which ended the call, as an unknown outcome if an attempt
// may have been applied.
func (d Attempts) Qualify(err error) error {
	switch {
	case d.first == nil:
		return err
	case errors.Is(err, d.first):
		return fault.Unknown(err)
	default:
		return fault.Unknown(fmt.Errorf("%w; then %w", d.first, err))
	}
}
