package txn

import (
	"fmt"
	"math"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

// AnyRevision is the ModRevision of a Guard that asks only that the key exists.
const AnyRevision int64 = math.MinInt64

// Guard holds while Key is at ModRevision; 0 means absent. A write whose guard
// does not hold fails with a *GuardError.
type Guard struct {
	Key         string
	ModRevision int64
}

// Check returns a *GuardError unless g holds for kv, which is g's key, or nil if
// that is absent. A malformed g is ErrInvalid.
func (g Guard) Check(kv *mvccpb.KeyValue) error {
	if err := g.validate(); err != nil {
		return err
	}
	found := kv.GetModRevision()
	if found == g.ModRevision || g.ModRevision == AnyRevision && found != 0 {
		return nil
	}
	return &GuardError{Key: g.Key, Expected: g.ModRevision, Found: found}
}

func (g Guard) validate() error {
	switch {
	case g.Key == "":
		return fault.Invalid("a guard has an empty key")
	case g.ModRevision < 0 && g.ModRevision != AnyRevision:
		return fmt.Errorf("the guard on %s: %w", fault.Key(g.Key), fault.CheckRevision(g.ModRevision))
	default:
		return nil
	}
}

// GuardError reports the first guard that did not hold. It is ErrGuardFailed.
type GuardError struct {
	Key      string
	Expected int64 // the guard's ModRevision
	Found    int64 // the key's; 0 if it is absent
}

func (e *GuardError) Error() string {
	if e.Expected == AnyRevision {
		return fmt.Sprintf("%v: %s does not exist", ErrGuardFailed, fault.Key(e.Key))
	}
	return fmt.Sprintf("%v: %s is at revision %d, not %d", ErrGuardFailed, fault.Key(e.Key), e.Found, e.Expected)
}

// Unwrap returns ErrGuardFailed.
func (e *GuardError) Unwrap() error { return ErrGuardFailed }
