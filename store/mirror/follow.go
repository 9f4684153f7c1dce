package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
)

const (
	retryInterval = time.Second
	touchInterval = time.Second
	touchTimeout  = 3 * time.Second
)

// follow keeps the copy current until the Mirror stops.
func (m *Mirror) follow() {
	defer close(m.stopped)
	for {
		err := m.checkCluster(m.ctx)
		if err == nil {
			err = m.watch()
		}
		if errors.Is(err, store.ErrCompacted) {
			if err = m.relist(m.ctx); err == nil {
				continue
			}
		}
		if errors.Is(err, store.ErrFutureRevision) {
			err = fmt.Errorf("%w: %w", ErrMismatch, err)
		}
		if errors.Is(err, ErrMismatch) {
			m.stop(err)
		}
		m.loseTouch(err)
		if errors.Is(err, store.ErrClosed) || !pause(m.ctx, retryInterval) {
			return
		}
	}
}

// clusterID returns 0 if the members answer but will not tell.
func (m *Mirror) clusterID(ctx context.Context) (uint64, error) {
	status, err := m.store.Status(ctx)
	if err != nil || status.ClusterID != 0 || slices.ContainsFunc(status.Members, func(m store.MemberStatus) bool { return m.Healthy }) {
		return status.ClusterID, err
	}
	return 0, status.Members[0].Err
}

func (m *Mirror) checkCluster(ctx context.Context) error {
	id, err := m.clusterID(ctx)
	if s := m.current.Load(); err == nil && s != nil && id != 0 && s.clusterID != 0 && id != s.clusterID {
		return fmt.Errorf("%w: the copy is of cluster %x, and the Store reaches %x", ErrMismatch, s.clusterID, id)
	}
	if err == nil {
		m.verified.Store(true)
	}
	return err
}

// watch returns why the watch ended.
func (m *Mirror) watch() error {
	s := m.current.Load()
	for changes, err := range m.store.Watch(m.ctx, m.prefix, store.WatchOptions{AfterRevision: s.revision}) {
		if err != nil {
			return err
		}
		s = s.after(changes.Revision, changes.Events)
		m.publish(s, changes.Events, false)
	}
	return nil
}

// relist replaces the copy. The old one is served until the new one is whole.
func (m *Mirror) relist(ctx context.Context) error {
	s := newSnapshot(0, 0)
	for page, err := range m.store.Pages(ctx, m.prefix, store.ListOptions{}) {
		if err != nil {
			return err
		}
		s.revision = page.Revision
		for _, kv := range page.Kvs {
			s.tree.ReplaceOrInsert(newEntry(kv))
		}
	}
	var err error
	if old := m.current.Load(); old != nil && old.clusterID != 0 {
		s.clusterID, err = old.clusterID, m.checkCluster(ctx)
	} else {
		s.clusterID, err = m.clusterID(ctx)
	}
	if err == nil {
		m.publish(s, nil, true)
	}
	return err
}

func (m *Mirror) publish(s *snapshot, events []*mvccpb.Event, whole bool) {
	if m.saver != nil {
		m.saver.note(s, events, whole)
	}
	if old := m.current.Swap(s); old != nil {
		close(old.replaced)
	}
}

// keepInTouch asks the cluster for its revision, and sees whether the copy
// gets there. The watch cannot tell: it reconnects in silence.
func (m *Mirror) keepInTouch() {
	for {
		ctx, cancel := context.WithTimeout(m.ctx, touchTimeout)
		// Unlike Store.Revision, this needs no permission outside the prefix.
		response, err := m.store.Get(ctx, m.prefix+"\x00", store.GetOptions{})
		if err == nil && !m.verified.Load() {
			err = m.checkCluster(ctx)
		}
		if err == nil {
			_, err = m.await(ctx, response.Revision)
		}
		cancel()
		if err != nil {
			m.loseTouch(err)
		} else {
			m.inTouch.Store(true)
		}
		if errors.Is(err, store.ErrClosed) || !pause(m.ctx, touchInterval) {
			return
		}
	}
}

func (m *Mirror) loseTouch(err error) {
	m.trouble.Store(&err)
	m.inTouch.Store(false)
}

// pause reports whether ctx still lives after d.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
