package faults

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

const (
	historyPrefix = "/h/"
	historyKeys   = 5
)

func historyKey(i int) string { return fmt.Sprint(historyPrefix, i) }

// Every put writes a value that no other does, so a value stands for its mod
// revision, and "" for an absent key.
type values [historyKeys]string

type change struct {
	key              int
	expected, value  string // no value: a delete
	expectedRevision int64
}

// operation is a write if it has changes, a read if it has keys, and otherwise
// the end of the history.
type operation struct {
	changes  []change
	verdict  rig.Verdict
	revision int64

	keys []int
	saw  values
}

type modelState struct {
	values values
	ended  bool
}

// step lets a write that may have happened take effect only where it matches,
// or be put off until after the end. Letting it be a no-op anywhere would make
// the search exponential.
func step(s modelState, o operation) (bool, modelState) {
	if o.changes == nil {
		s.ended = o.keys == nil
		return !slices.ContainsFunc(o.keys, func(key int) bool { return o.saw[key] != s.values[key] }), s
	}
	matches := !slices.ContainsFunc(o.changes, func(c change) bool { return s.values[c.key] != c.expected })
	switch {
	case o.verdict == rig.Refused, o.verdict == rig.Maybe && s.ended:
		return true, s
	case o.verdict == rig.Lost:
		return !matches, s
	}
	for _, c := range o.changes {
		s.values[c.key] = c.value
	}
	return matches, s
}

var model = porcupine.Model{
	Init:              func() any { return modelState{} },
	Step:              func(state, input, _ any) (bool, any) { return step(state.(modelState), input.(operation)) },
	DescribeOperation: func(input, _ any) string { return fmt.Sprintf("%+v", input) },
}

type history struct {
	began      time.Time
	mu         sync.Mutex
	operations []porcupine.Operation
}

func (h *history) now() int64 { return int64(time.Since(h.began)) }

func (h *history) add(client int, called int64, o operation) {
	returned := h.now()
	if o.verdict == rig.Maybe {
		returned = math.MaxInt64 / 2
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.operations = append(h.operations, porcupine.Operation{ClientId: client, Input: o, Call: called, Return: returned})
}

func (h *history) writes() (writes []operation) {
	for _, o := range h.operations {
		if o := o.Input.(operation); o.changes != nil {
			writes = append(writes, o)
		}
	}
	return writes
}

// linearize puts off until after the end those writes of unknown outcome that
// left no event. That is one of the places where "maybe" allows them, so it can
// hide no error, and it spares the checker from trying all of the others.
func (h *history) linearize(events []*mvccpb.Event) (porcupine.CheckResult, porcupine.LinearizationInfo) {
	end, happened := h.now(), effects(events)
	operations := append(slices.Clone(h.operations), porcupine.Operation{Input: operation{}, Call: end, Return: end + 1})
	for i := range operations {
		o := operations[i].Input.(operation)
		if o.verdict == rig.Maybe && slices.ContainsFunc(o.changes, func(c change) bool { return happened[c.effect()] == nil }) {
			operations[i].Call = end + 2
		}
	}
	return porcupine.CheckOperationsVerbose(model, operations, 2*rig.Patience)
}

// effect is what a change leaves in etcd's history.
type effect struct {
	key, value string
	previous   int64
}

func (c change) effect() effect { return effect{historyKey(c.key), c.value, c.expectedRevision} }

// effects returns the revisions at which each effect happened.
func effects(events []*mvccpb.Event) map[effect][]int64 {
	happened := map[effect][]int64{}
	for _, event := range events {
		e := effect{string(event.Kv.Key), string(event.Kv.Value), event.PrevKv.GetModRevision()}
		happened[e] = append(happened[e], event.Kv.ModRevision)
	}
	return happened
}

// audit checks that each success happened exactly once, at its revision, and
// that whatever else happened was a write of unknown outcome, once at most.
func audit(writes []operation, events []*mvccpb.Event) error {
	happened := effects(events)
	var problems []error
	for _, wanted := range []rig.Verdict{rig.Applied, rig.Maybe} {
		for _, w := range writes {
			for _, c := range w.changes {
				e := c.effect()
				switch at := happened[e]; {
				case w.verdict != wanted:
					continue
				case len(at) > 1, w.verdict == rig.Applied && !slices.Equal(at, []int64{w.revision}):
					problems = append(problems, fmt.Errorf("%+v happened at %v", w, at))
				}
				delete(happened, e)
			}
		}
	}
	for e, at := range happened {
		problems = append(problems, fmt.Errorf("%+v happened at %v, but was reported as not applied", e, at))
	}
	return errors.Join(problems...)
}
