package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/watch"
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
		var err error
		if !m.current.Load().verified {
			if err = m.checkCluster(m.ctx); err == nil {
				err = m.verify()
			}
		}
		if err == nil {
			err = m.watch()
			m.markVerified(false)
		}
		if errors.Is(err, store.ErrCompacted) || errors.Is(err, errDiverged) {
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

// watch returns why the watch ended.
func (m *Mirror) watch() error {
	var verified time.Time
	beforeResuming := func() error {
		m.markVerified(false)
		pause(m.ctx, time.Until(verified.Add(retryInterval))) // to spare etcd if streams keep breaking
		defer func() { verified = time.Now() }()
		return m.verify()
	}
	ctx, end := context.WithCancelCause(watch.ReportProxy(m.ctx, &m.proxied))
	defer end(nil)
	m.endWatch.Store(&end)
	opts := store.WatchOptions{AfterRevision: m.current.Load().revision}
	for item, err := range m.store.Watch(rpc.WithVeto(ctx, beforeResuming), m.prefix, opts) {
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		s, changes := m.current.Load().after(item.Revision, item.Events)
		if len(item.Events) == 0 {
			m.noProgress.Store(false)
		} else {
			m.backlog.add(s, changes)
		}
		if m.saver != nil {
			m.saver.note(s, item.Events, false)
		}
		m.publish(s)
	}
	return nil
}

// list reads a snapshot of prefix from etcd.
func (m *Mirror) list(ctx context.Context, prefix string) (*snapshot, error) {
	s := newSnapshot(0, 0)
	for page, err := range m.store.Pages(ctx, prefix, store.ListOptions{}) {
		if err != nil {
			return nil, err
		}
		s.revision = page.Revision
		for _, kv := range page.Kvs {
			s.put(kv)
		}
	}
	return s, nil
}

// relist replaces the copy. The old one is served until the new one is whole.
func (m *Mirror) relist(ctx context.Context) error {
	s, err := m.list(ctx, m.prefix)
	if err != nil {
		return err
	}
	old := m.current.Load()
	if old != nil {
		s.seq = old.seq + 1
	}
	if old != nil && old.clusterID != 0 {
		s.clusterID, err = old.clusterID, m.checkCluster(ctx)
	} else {
		s.clusterID, err = m.clusterID(ctx)
	}
	if err != nil {
		return err
	}
	s.verified = true
	m.backlog.clear()
	if m.saver != nil {
		m.saver.note(s, nil, true)
	}
	m.publish(s)
	return nil
}

func (m *Mirror) publish(s *snapshot) {
	if old := m.current.Swap(s); old != nil {
		close(old.replaced)
		if old.seq != s.seq {
			close(old.changed)
		}
	}
}

// keepInTouch asks the cluster for its revision, and sees whether the copy
// gets there. The watch cannot tell: a quiet one looks like one that is cut off.
func (m *Mirror) keepInTouch() {
	for {
		ctx, cancel := context.WithTimeout(m.ctx, touchTimeout)
		revision, err := m.readRevision(ctx)
		if err == nil {
			_, err = m.await(ctx, revision, true)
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

// noticeOutages ends a watch that runs through grpc-proxy when etcd does not answer,
// so that the copy is verified. keepInTouch cannot: it may be waiting for the copy.
func (m *Mirror) noticeOutages() {
	for pause(m.ctx, touchInterval) {
		if m.proxied.Load() {
			ctx, cancel := context.WithTimeout(m.ctx, touchTimeout-touchInterval)
			if _, err := m.readRevision(ctx); err != nil {
				(*m.endWatch.Load())(err)
			}
			cancel()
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
