package rig

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/store"
)

// Watcher reads one item ahead of the test.
type Watcher struct {
	Changes chan store.Changes
	Ended   chan error
}

// WatchInBackground starts a Watcher.
func WatchInBackground(t *testing.T, s *store.Store, prefix string, opts store.WatchOptions) Watcher {
	t.Helper()
	w, items := Watcher{make(chan store.Changes), make(chan error, 1)}, s.Watch(t.Context(), prefix, opts)
	go func() {
		for changes, err := range items {
			if err != nil {
				w.Ended <- err
				return
			}
			select {
			case w.Changes <- changes:
			case <-t.Context().Done():
				return
			}
		}
	}()
	return w
}

// Until returns the first item that is wanted, or the watch's error.
func (w Watcher) Until(t *testing.T, wanted func(store.Changes) bool) (store.Changes, error) {
	t.Helper()
	for timeout := time.After(Patience); ; {
		select {
		case changes := <-w.Changes:
			if wanted(changes) {
				return changes, nil
			}
		case err := <-w.Ended:
			return store.Changes{}, err
		case <-timeout:
			t.Fatal("timed out waiting on a watch")
		}
	}
}

// HasEvents is false of a progress mark.
func HasEvents(changes store.Changes) bool { return len(changes.Events) > 0 }

// Next skips progress marks.
func (w Watcher) Next(t *testing.T) store.Changes {
	t.Helper()
	changes, err := w.Until(t, HasEvents)
	require.NoError(t, err)
	return changes
}
