package mirror

import (
	"bytes"
	"iter"
	"strings"

	"github.com/google/btree"
	"go.etcd.io/etcd/api/v3/mvccpb"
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

// keyValue returns a copy.
func (e *entry) keyValue() *mvccpb.KeyValue {
	return &mvccpb.KeyValue{
		Key: []byte(e.key), Value: bytes.Clone(e.value),
		CreateRevision: e.createRevision, ModRevision: e.modRevision, Version: e.version, Lease: e.lease,
	}
}

// snapshot is one whole revision. Once published it never changes, so readers
// take no lock; the next one shares its tree, copy on write.
type snapshot struct {
	clusterID uint64
	revision  int64
	tree      *btree.BTreeG[*entry]
	replaced  chan struct{} // closed when a later snapshot is published
}

func newSnapshot(clusterID uint64, revision int64) *snapshot {
	const degree = 16
	tree := btree.NewG(degree, func(a, b *entry) bool { return a.key < b.key })
	return &snapshot{clusterID, revision, tree, make(chan struct{})}
}

// after returns the snapshot that follows s. Only one goroutine may call it.
func (s *snapshot) after(revision int64, events []*mvccpb.Event) *snapshot {
	next := &snapshot{s.clusterID, revision, s.tree.Clone(), make(chan struct{})}
	for _, event := range events {
		if event.Type == mvccpb.Event_DELETE {
			next.tree.Delete(newEntry(event.Kv))
		} else {
			next.tree.ReplaceOrInsert(newEntry(event.Kv))
		}
	}
	return next
}

// get returns nil for an absent key.
func (s *snapshot) get(key string) *entry {
	e, _ := s.tree.Get(&entry{key: key})
	return e
}

func (s *snapshot) under(prefix string) iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		s.tree.AscendGreaterOrEqual(&entry{key: prefix}, func(e *entry) bool {
			return strings.HasPrefix(e.key, prefix) && yield(e)
		})
	}
}
