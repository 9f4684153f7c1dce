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

// lastKeyBytes sizes the run of 0xff bytes in a private end. Only a key that has a longer run in
// the same place would sort after that end, and so be missed.
const lastKeyBytes = 1024

// privateEnd returns a range end for r with a random suffix, so that no other watch has the same.
// It lies just below r's real end, so that it needs no more permission. A single key leaves no room
// for that, and gets a range with a few more keys, which wider reports.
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
