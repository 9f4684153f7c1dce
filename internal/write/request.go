package write

import (
	"errors"
	"fmt"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/txn"
)

func check(r txn.Request) error {
	if len(r.Writes) == 0 {
		return fault.Invalid("no writes")
	}
	written := make(map[string]bool)
	for _, w := range r.Writes {
		switch {
		case w.Key == "":
			return fault.Invalid("empty key")
		case w.ExpectedRevision < 0:
			return fmt.Errorf("the write of %s: %w", fault.Key(w.Key), fault.CheckRevision(w.ExpectedRevision))
		case w.Delete && (len(w.Value) > 0 || w.LeaseID != 0):
			return fault.Invalid("the delete of %s has a value or a lease", fault.Key(w.Key))
		case written[w.Key]:
			return fault.Invalid("%s is written twice", fault.Key(w.Key))
		}
		written[w.Key] = true
	}
	return checkGuards(r.Guards)
}

// appliesAtMostOnce reports whether two copies of r cannot both be applied.
// A written key never returns to a non-zero revision, but it can be absent
// again, and a guard can hold twice.
func appliesAtMostOnce(r txn.Request) bool {
	for _, w := range r.Writes {
		if w.ExpectedRevision != 0 {
			return true
		}
	}
	return false
}

func onlyDeletes(r txn.Request) bool {
	for _, w := range r.Writes {
		if !w.Delete {
			return false
		}
	}
	return true
}

func checkGuards(guards []txn.Guard) error {
	for _, g := range guards {
		if err := g.Check(nil); errors.Is(err, fault.ErrInvalid) {
			return err
		}
	}
	return nil
}
