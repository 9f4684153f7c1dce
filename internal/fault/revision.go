package fault

import "sync/atomic"

// firstPlaceholder is so far below zero that no arithmetic on it gives a real revision.
const firstPlaceholder = -1 << 62

var placeholders atomic.Int64

// Placeholder returns a number to stand for the revision of a value that is not stored.
// It is negative, so that every call refuses it, and no two are the same.
func Placeholder() int64 { return firstPlaceholder - placeholders.Add(1) }

// CheckRevision refuses a number that cannot be a revision.
func CheckRevision(revision int64) error {
	switch {
	case revision < firstPlaceholder:
		return Invalid("the revision is a placeholder, for a value that was not stored when it was handed out; read the key again")
	case revision < 0:
		return Invalid("negative revision %d", revision)
	default:
		return nil
	}
}
