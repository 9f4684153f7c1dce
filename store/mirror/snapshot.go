package mirror

import (
	"bytes"
	"cmp"
	"iter"
	"slices"
	"strings"
	"sync"

	"github.com/tidwall/btree"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/conn"
)

// entry is a key and all that etcd says of it. It never changes.
type entry struct {
	key                                         string
	value                                       []byte
	createRevision, modRevision, version, lease int64
}

// newEntry copies kv, which may share its memory with a whole page.
func newEntry(kv *mvccpb.KeyValue) *entry {
	return &entry{string(kv.Key), bytes.Clone(kv.Value), kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease}
}

// keyValue returns a copy, or nil for nil.
func (e *entry) keyValue() *mvccpb.KeyValue {
	if e == nil {
		return nil
	}
	return &mvccpb.KeyValue{
		Key: []byte(e.key), Value: bytes.Clone(e.value),
		CreateRevision: e.createRevision, ModRevision: e.modRevision, Version: e.version, Lease: e.lease,
	}
}

// equal reports whether e and other say the same. The revision alone does not
// tell, since a restored cluster uses revisions again.
func (e *entry) equal(other *entry) bool {
	return e == other || e.modRevision == other.modRevision && e.createRevision == other.createRevision &&
		e.version == other.version && e.lease == other.lease && bytes.Equal(e.value, other.value)
}

// change is what became of one key. One of the two may be nil.
type change struct{ before, after *entry }

func (c change) key() string { return cmp.Or(c.after, c.before).key }

// snapshot is one whole revision. Once published it never changes, so readers
// take no lock; the next one shares its tree, copy on write.
type snapshot struct {
	clusterID uint64
	revision  int64
	tree      *btree.Map[string, *entry]
	// verifiedIn is the Epoch in which the copy was last found to match the cluster. It is nil after the
	// watch has broken, since the cluster may have been restored meanwhile.
	verifiedIn *conn.Epoch

	// views is set only in a snapshot that was listed from etcd for a consistent read. It caches what each
	// View has decoded from that list.
	views *sync.Map

	listed   int64         // the seq of the last snapshot that came from a full list
	seq      int64         // grows when the tree changes, which progress alone does not do
	changed  chan struct{} // closed when a snapshot with a later seq is published
	replaced chan struct{} // closed when any later snapshot is
}

const btreeDegree = 16

func newSnapshot(clusterID uint64, revision int64) *snapshot {
	return &snapshot{
		clusterID: clusterID, revision: revision, tree: btree.NewMap[string, *entry](btreeDegree),
		changed: make(chan struct{}), replaced: make(chan struct{}),
	}
}

func (s *snapshot) isVerified() bool { return s.verifiedIn != nil && s.verifiedIn.Err() == nil }

// successor returns a snapshot with the same keys, for the caller to finish.
func (s *snapshot) successor() *snapshot {
	next := *s
	next.replaced = make(chan struct{})
	return &next
}

// after returns the snapshot that follows s. Only one goroutine may call it.
func (s *snapshot) after(revision int64, events []*mvccpb.Event) (*snapshot, []change) {
	next := s.successor()
	next.revision = revision
	if len(events) == 0 {
		return next, nil
	}
	next.tree, next.seq, next.changed = s.tree.Copy(), s.seq+1, make(chan struct{})
	changes := make([]change, 0, len(events))
	for _, event := range events {
		var c change
		if event.Type == mvccpb.Event_DELETE {
			c.before, _ = next.tree.Delete(string(event.Kv.Key))
		} else {
			c = next.put(event.Kv)
		}
		if c != (change{}) {
			changes = append(changes, c)
		}
	}
	return next, changes
}

// put may be called only before s is published.
func (s *snapshot) put(kv *mvccpb.KeyValue) change {
	e := newEntry(kv)
	old, _ := s.tree.Set(e.key, e)
	return change{old, e}
}

// since returns, in key order, how s differs from old under prefix.
func (s *snapshot) since(old *snapshot, prefix string) (changes []change) {
	olds := slices.Collect(old.under(prefix))
	for e := range s.under(prefix) {
		for len(olds) > 0 && olds[0].key < e.key {
			changes, olds = append(changes, change{before: olds[0]}), olds[1:]
		}
		c := change{after: e}
		if len(olds) > 0 && olds[0].key == e.key {
			c.before, olds = olds[0], olds[1:]
		}
		if c.before == nil || !c.before.equal(e) {
			changes = append(changes, c)
		}
	}
	for _, e := range olds {
		changes = append(changes, change{before: e})
	}
	return changes
}

// get returns nil for an absent key.
func (s *snapshot) get(key string) *entry {
	found, _ := s.tree.Get(key)
	return found
}

func (s *snapshot) under(prefix string) iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		s.tree.Ascend(prefix, func(key string, e *entry) bool { return strings.HasPrefix(key, prefix) && yield(e) })
	}
}
