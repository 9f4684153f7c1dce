package watch

import (
	"crypto/rand"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// grpc-proxy merges all watches of one range, whoever made them, and loses events in
// doing so. A watch that is catching up joins a current one before it has caught up,
// and one that etcd ends for a compaction silences all the others. The proxy compares
// ranges as strings, so a feed behind it gives its range an end that nobody else has.

// lastKeyBytes is how many bytes of 0xff, beyond the length of the range's start, stand
// for the last key of a range.
const lastKeyBytes = 1024

// privateEnd returns an end for r that is this call's own. It lies just within r, so
// that it needs no more permission. A single key has no room for that, and gets a range
// that holds a few more keys.
func (r Range) privateEnd() (end string, wider bool) {
	last := strings.Repeat("\xff", lastKeyBytes+len(r.Key)) + rand.Text()
	switch n := len(r.End) - 1; {
	case r.End == "\x00":
		return last, false
	case n >= 0 && r.End[n] > 0:
		return r.End[:n] + string([]byte{r.End[n] - 1}) + last, false
	default:
		return r.exclusiveEnd() + "\x00" + rand.Text(), true
	}
}

// exclusiveEnd spells a single key as a range.
func (r Range) exclusiveEnd() string {
	if r.End == "" {
		return r.Key + "\x00"
	}
	return r.End
}

// withoutExtraKeys drops the events that only a wider range has brought.
func (r Range) withoutExtraKeys(events []*mvccpb.Event) []*mvccpb.Event {
	end := r.exclusiveEnd()
	return slices.DeleteFunc(events, func(e *mvccpb.Event) bool { return string(e.Kv.GetKey()) >= end })
}
