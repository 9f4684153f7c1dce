package watch

import (
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
)

// etcd can refuse a watch only in its answer to a create request. So if it refuses one that a Relay
// is resuming, for example because a permission was revoked, the Relay has to end the whole call.
// clientv3 then creates all of its watches again, and gets the refusal first hand. The others must
// not suffer for that, but clientv3 starts each at the last revision that it was told of, which for
// a quiet one may have been compacted. So the old Relay leaves a note of where each really was.

// handoverLasts is far longer than clientv3 takes to create its watches again.
const handoverLasts = time.Minute

// Handovers holds those notes for one client. The zero value has none.
type Handovers struct {
	mu    sync.Mutex
	notes map[handoverKey][]handover
	until time.Time
}

// handoverKey is the request with which clientv3 will ask for a watch again.
type handoverKey struct {
	scope   conn.Scope
	request string
}

type handover struct {
	next  int64
	epoch *conn.Epoch
}

func (w *relayedWatch) handoverKey() handoverKey {
	request := proto.CloneOf(w.request)
	request.StartRevision = w.told
	return handoverKey{w.relay.key.scope, request.String()}
}

// handOver ends r with err, after which its caller may create the watches again. The caller holds r's lock.
func (r *Relay) handOver(err error) {
	h := r.handovers
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.notes == nil || time.Now().After(h.until) {
		h.notes = map[handoverKey][]handover{}
	}
	h.until = time.Now().Add(handoverLasts)
	for _, w := range r.watches {
		if key := w.handoverKey(); !w.over {
			h.notes[key] = append(h.notes[key], handover{w.next, r.key.epoch})
		}
	}
	r.end(err)
}

// take moves the start of w, which is new, to where a note says that it was. It fails if the cluster
// has been restored since.
func (h *Handovers) take(w *relayedWatch) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Now().After(h.until) {
		h.notes = nil
		return nil
	}
	key := w.handoverKey()
	notes := h.notes[key]
	if len(notes) == 0 {
		return nil
	}
	if h.notes[key], w.next = notes[1:], notes[0].next; notes[0].epoch.Err() != nil {
		return rpctypes.ErrGRPCFutureRev
	}
	return nil
}
