package write

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/txn"
)

// This file decides what a write's outcome is. It does no I/O.

// state is all that is remembered of a write between its attempts.
type state struct {
	atMostOnce  bool // two copies of the request cannot both be applied
	onlyDeletes bool
	receipt     bool // attempts carry a receipt

	// doubt holds the attempts that may have been applied and were not settled.
	// There are none while attempts carry a receipt.
	doubt conn.Doubt
	// unsettled is the failure of the attempt whose receipt is being settled.
	unsettled *fault.Error
}

// event is what came of the last action.
type event struct {
	kind    eventKind
	result  txn.Result   // for answered, and for settled if it was applied
	failure *fault.Error // for failed
	err     error        // for the other kinds; may be nil for answered and settled
}

type eventKind uint8

const (
	// answered: etcd answered the attempt. With err, it was not applied.
	answered eventKind = iota + 1
	// failed: the attempt got no answer, or an error.
	failed
	// notSent: no receipt could be prepared, so there was no attempt.
	notSent
	// settled: the receipt was looked at. With err, it told nothing.
	settled
	// gaveUp: the time for a resend ran out, or the caller vetoed it.
	gaveUp
)

// action is what to do next.
type action uint8

const (
	finish action = iota + 1 // with the decision's result and err
	resend                   // after a pause; err is the reason
	settle                   // the receipt of the last attempt
)

type decision struct {
	action action
	result txn.Result
	err    error
}

var errLostAfterResend = errors.New("the comparison was lost, perhaps to the first attempt")

// decide returns the write's next state, and what to do.
//
// Without a receipt, an attempt that may have been applied is followed by another
// only if the request applies at most once. From then on only success is an
// answer: whatever else happens may be the first attempt's doing. With a receipt,
// each attempt is settled before the next, so any request may be sent again.
func decide(s state, e event) (state, decision) {
	switch e.kind {
	case answered:
		switch {
		case e.result.Succeeded:
			return s, decision{action: finish, result: e.result}
		case s.doubt.MayHaveApplied():
			return s.fail(cmp.Or(e.err, errLostAfterResend))
		case errors.Is(e.err, errSlotGone):
			return s.notApplied(fault.Unavailable(e.err.Error()).Unsent())
		default:
			return s, decision{action: finish, result: e.result, err: e.err}
		}
	case failed:
		if e.failure.Refused {
			return s.notApplied(e.failure)
		}
		if s.receipt {
			s.unsettled = e.failure
			return s, decision{action: settle}
		}
		s.doubt.Add(e.failure)
		if e.failure.Transient && s.atMostOnce {
			return s, decision{action: resend, err: e.failure}
		}
		return s.fail(e.failure)
	case notSent:
		return s.notApplied(fmt.Errorf("preparing a receipt: %w", e.err))
	case settled:
		switch {
		case e.err != nil:
			s.doubt.Add(s.unsettled)
			return s.fail(fmt.Errorf("%w; settling it: %w", s.unsettled, e.err))
		case e.result.Succeeded:
			return s, decision{action: finish, result: e.result}
		default:
			return s.notApplied(s.unsettled)
		}
	default:
		return s.fail(e.err)
	}
}

// notApplied follows an attempt that was not applied and never will be.
func (s state) notApplied(err error) (state, decision) {
	switch {
	case s.receipt && s.onlyDeletes && errors.Is(err, fault.ErrNoSpace):
		s.receipt = false // the receipt is what needs space
		return s, decision{action: resend, err: err}
	case fault.IsTransient(err):
		return s, decision{action: resend, err: err}
	default:
		return s.fail(err)
	}
}

func (s state) fail(err error) (state, decision) {
	return s, decision{action: finish, err: s.doubt.Qualify(err)}
}
