package apiserver

import (
	"maps"
	"strings"
	"sync"
	"sync/atomic"
)

// prefixGroups names the group of a key, for store.WithSharedRevisionsAcross.
// Each storage watches its key prefix, and must not see two writes in one
// revision. So a key's group is the shortest prefix above it that any storage has.
//
// Storages come as resources are defined, so a new prefix can merge the groups
// below it. A write under an old name and one under the new could then share a
// revision, which is why such a prefix waits for the writes in flight.
//
// A nil *prefixGroups ignores add and pin.
type prefixGroups struct {
	adding sync.Mutex
	writes sync.RWMutex // read-locked by each write in flight
	// prefixes have no trailing slash. The map is replaced, never changed.
	prefixes atomic.Pointer[map[string]bool]
}

func newPrefixGroups() *prefixGroups {
	g := &prefixGroups{}
	g.prefixes.Store(&map[string]bool{})
	return g
}

func (g *prefixGroups) add(prefix string) {
	if g == nil {
		return
	}
	prefix = strings.TrimSuffix(prefix, "/")
	g.adding.Lock()
	defer g.adding.Unlock()
	prefixes := maps.Clone(*g.prefixes.Load())
	if prefixes[prefix] {
		return
	}
	for known := range prefixes {
		if strings.HasPrefix(known, prefix+"/") {
			g.writes.Lock()
			defer g.writes.Unlock()
			break
		}
	}
	prefixes[prefix] = true
	g.prefixes.Store(&prefixes)
}

// pin keeps groups from merging until unpin is called.
func (g *prefixGroups) pin() (unpin func()) {
	if g == nil {
		return func() {}
	}
	g.writes.RLock()
	return g.writes.RUnlock
}

// of puts the keys that are under no prefix in one group.
func (g *prefixGroups) of(key string) string {
	prefixes := *g.prefixes.Load()
	for end := range len(key) + 1 {
		if (end == len(key) || key[end] == '/') && prefixes[key[:end]] {
			return key[:end]
		}
	}
	return ""
}
