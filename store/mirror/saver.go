package mirror

import (
	"cmp"
	"context"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

const (
	saveInterval = 100 * time.Millisecond
	// Progress alone is saved rarely, to spare the disk.
	progressSaveInterval = time.Minute
	// Past this many unsaved keys, the next save writes everything.
	maxUnsavedKeys = 1 << 20
)

// saver writes snapshots to the file behind the Mirror's back, several
// revisions at a time, so that a slow disk delays no reader and no watch.
type saver struct {
	file    *file
	changed chan struct{}

	mu      sync.Mutex
	unsaved *snapshot       // nil if the file is current
	keys    map[string]bool // in which it differs from the file; nil: in all
	failure error           // of the last save
}

func newSaver(f *file) *saver {
	return &saver{file: f, changed: make(chan struct{}, 1), keys: map[string]bool{}}
}

// note takes a snapshot that follows the last by events, or that is new as a whole.
func (s *saver) note(next *snapshot, events []*mvccpb.Event, whole bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unsaved = next
	if whole || len(s.keys) > maxUnsavedKeys {
		s.keys = nil
	}
	if s.keys != nil {
		for _, event := range events {
			s.keys[string(event.Kv.Key)] = true
		}
	}
	if whole || len(events) > 0 {
		select {
		case s.changed <- struct{}{}:
		default:
		}
	}
}

func (s *saver) run(ctx context.Context) {
	for pause(ctx, saveInterval) {
		select {
		case <-s.changed:
		case <-time.After(progressSaveInterval):
		case <-ctx.Done():
			return
		}
		for s.save() != nil && pause(ctx, 5*retryInterval) {
		}
	}
}

// save is called by one goroutine at a time.
func (s *saver) save() error {
	s.mu.Lock()
	snapshot, keys := s.unsaved, s.keys
	s.unsaved, s.keys = nil, map[string]bool{}
	s.mu.Unlock()
	if snapshot == nil {
		return nil
	}
	err := s.file.write(snapshot, keys)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.failure = err
	if err != nil {
		s.unsaved, s.keys = cmp.Or(s.unsaved, snapshot), nil
	}
	return err
}

func (s *saver) err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}
