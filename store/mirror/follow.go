package mirror

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/watch"
	"github.com/modrev-kv/modrev/store"
)

const (
	retryInterval = time.Second
	// The Mirror reads the cluster's revision this often. It is out of touch if that takes
	// as long, or if the copy has not got there by the time of the next read but one.
	touchInterval = 2 * time.Second
)

// follow keeps the copy current until the Mirror stops.
func (m *Mirror) follow() {
	defer close(m.stopped)
	for {
		var err error
		if !m.current.Load().isVerified() {
			err = m.verify()
		}
		if err == nil {
			err = m.watch()
			m.markVerified(nil)
		}
		if errors.Is(err, store.ErrCompacted) || errors.Is(err, errDiverged) {
			if err = m.relist(m.ctx); err == nil {
				continue
			}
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
	ctx, end := context.WithCancelCause(m.ctx)
	defer end(nil)
	m.endWatch.Store(&end)
	var resumed time.Time
	w := watch.Watch{After: m.current.Load().revision, Kind: watch.Mirror, BeforeResuming: func() error {
		m.markVerified(nil)
		pause(m.ctx, time.Until(resumed.Add(retryInterval))) // to spare etcd if streams keep breaking
		defer func() { resumed = time.Now() }()
		return m.verify()
	}}
	w.Key, w.End = rpc.PrefixRange(m.prefix)
	err := m.parts.Watches.Run(ctx, w, func(revision int64, events []*mvccpb.Event) bool {
		s, changes := m.current.Load().after(revision, events)
		if len(events) > 0 {
			m.recent.add(s, changes)
		}
		if m.saver != nil {
			m.saver.note(s, events, false)
		}
		m.publish(s)
		return true
	})
	return cmp.Or(context.Cause(ctx), err)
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
	if old := m.current.Load(); old != nil {
		s.seq, s.listed = old.seq+1, old.seq+1
	}
	m.verifiedAt, m.verifiedIn = time.Now(), m.parts.Cluster.History().Epoch()
	s.clusterID, s.verifiedIn = m.parts.Cluster.ID(), m.verifiedIn
	m.recent.clear()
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
	for wanted := int64(0); m.ctx.Err() == nil; {
		round, cancel := context.WithTimeout(m.ctx, touchInterval)
		revision, err := m.readRevision(round)
		// grpc-proxy hides an outage from the watch, and after one the copy must be verified.
		if end := m.endWatch.Load(); err != nil && end != nil && m.parts.Cluster.Proxied() {
			(*end)(err)
		}
		if err == nil {
			s := m.current.Load()
			keepsUp := s.isVerified() && s.revision >= wanted && m.inTouch.Load()
			if _, err = m.await(round, revision, true); keepsUp && round.Err() != nil {
				err = nil
			}
			wanted = revision
		}
		if err != nil {
			m.loseTouch(err)
		} else {
			m.inTouch.Store(true)
		}
		if !errors.Is(err, store.ErrClosed) {
			<-round.Done()
		}
		if cancel(); errors.Is(err, store.ErrClosed) {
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
