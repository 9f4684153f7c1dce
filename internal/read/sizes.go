package read

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/modrev-kv/modrev/internal/conn"
)

const rememberedKeys = 4096

// sizes guesses how large a key's value is, from what was read before. A wrong guess costs only time, so
// there is no lock, and a key may overwrite the entry of another.
type sizes struct {
	seed maphash.Seed
	// Each entry holds half of a key's hash, and below it that key's last size.
	entries [rememberedKeys]atomic.Uint64
	// typical is a moving average over the keys that were not remembered. It is 0
	// until something has been read.
	typical atomic.Int64
}

const sizeBits = 1<<32 - 1

func (s *sizes) entry(key string) (entry *atomic.Uint64, tag uint64) {
	hash := maphash.String(s.seed, key)
	return &s.entries[hash%rememberedKeys], hash &^ sizeBits
}

// last returns the size that was last noted for key.
func (s *sizes) last(key string) (size int, known bool) {
	entry, tag := s.entry(key)
	e := entry.Load()
	return int(e & sizeBits), e&^sizeBits == tag
}

// expect returns 0 if there is nothing to go by.
func (s *sizes) expect(key string) int {
	if size, known := s.last(key); known {
		return size
	}
	if typical := int(s.typical.Load()); typical > 0 || len(key) >= conn.LargeBytes {
		return max(typical, len(key))
	}
	return 0
}

func (s *sizes) note(key string, bytes int) {
	size := int64(len(key) + bytes)
	entry, tag := s.entry(key)
	old := entry.Load()
	if updated := tag | uint64(size); updated != old {
		entry.Store(updated)
	}
	size = min(size, 2*conn.LargeBytes) // so that one huge value does not make the others look large
	switch typical := s.typical.Load(); {
	case typical == 0:
		s.typical.Store(size)
	case old&^sizeBits != tag:
		s.typical.Store(typical + (size-typical)/8)
	}
}
