package rig

import (
	"errors"

	"github.com/modrev-kv/modrev/store"
)

// Verdict is what a caller was told of a write.
type Verdict string

// The verdicts.
const (
	Applied Verdict = "applied"
	Lost    Verdict = "lost"
	Refused Verdict = "refused"
	Maybe   Verdict = "maybe"
)

// VerdictOf classifies the result of a write.
func VerdictOf(succeeded bool, err error) Verdict {
	switch {
	case errors.Is(err, store.ErrOutcomeUnknown):
		return Maybe
	case err != nil:
		return Refused
	case succeeded:
		return Applied
	default:
		return Lost
	}
}
