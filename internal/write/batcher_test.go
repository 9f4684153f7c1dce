package write

import (
	"fmt"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/txn"
)

func TestMain(m *testing.M) {
	debug.SetGCPercent(1600) // the simulation makes much garbage, and keeps none
	goleak.VerifyTestMain(m)
}

// childOf returns a write whose key is in the first of groups. It also writes a key in each of the others.
func childOf(key, guard string, size int, groups ...string) *child {
	r := txn.Request{Writes: []txn.Write{{Key: key, Value: make([]byte, size)}}}
	groupOf := map[string]string{key: key}
	for i, group := range groups {
		if i > 0 {
			r.Writes = append(r.Writes, txn.Write{Key: key + group})
		}
		groupOf[r.Writes[i].Key] = group
	}
	if guard != "" {
		r.Guards = []txn.Guard{{Key: guard}}
	}
	return newChild(&encode(r).TxnRequest, Options{Group: func(key string) string { return groupOf[key] }})
}

func TestWhatMayFollowInABatch(t *testing.T) {
	for name, tc := range map[string]struct {
		second *child
		want   batch.Placement
	}{
		"another key":               {childOf("b", "", 1), batch.InBatch},
		"the same guard":            {childOf("b", "guard", 1), batch.InBatch},
		"the same key":              {childOf("a", "", 1), batch.Alone},
		"a write of the guard":      {childOf("guard", "", 1), batch.Alone},
		"a guard on the write":      {childOf("b", "a", 1), batch.Alone},
		"too many bytes":            {childOf("b", "", maxBatchBytes-50), batch.NextBatch},
		"another group":             {childOf("b", "", 1, "nodes"), batch.InBatch},
		"the same group":            {childOf("b", "", 1, "pods"), batch.NextBatch},
		"the same group among many": {childOf("b", "", 1, "nodes", "pods"), batch.NextBatch},
	} {
		place := newBatcher(nil, false).plan()
		assert.Equal(t, batch.InBatch, place(childOf("a", "guard", 1, "pods")))
		assert.Equal(t, tc.want, place(tc.second), name)
	}
}

func TestBatchLeavesRoomForItsWidestChild(t *testing.T) {
	for limit, want := range map[int]int{batch.DefaultOps: 126, 16: 14} {
		s := newBatcher(nil, false)
		s.ops.Refused(2 * limit)
		place, n := s.plan(), 0
		for place(childOf(fmt.Sprint(n), "guard", 1)) == batch.InBatch {
			n++
		}
		assert.Equal(t, want, n)
	}
}
