package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/store"
)

const (
	// A consistent read waits for the watch this long, beyond four round trips.
	// etcd serves a watch that lags every 100 ms.
	progressWait = 250 * time.Millisecond
	// revisionReadCost paces the sharing. A caller adds nothing to a shared read,
	// so this is about what it would spend on its own.
	revisionReadCost = 15 * time.Microsecond
)

// consistent returns a snapshot that has every write which ended before the call. If the copy cannot get
// there in time, it returns no snapshot, and the revision that an answer from etcd must have instead.
//
// costly says that the answer from etcd would be a whole list. It is then better to wait while the copy is
// being verified, since that is a list too.
func (m *Mirror) consistent(ctx context.Context, costly bool) (_ *snapshot, revision int64, _ error) {
	began := time.Now()
	revision, err := m.revisions.Do(ctx, struct{}{})
	if err != nil || !m.parts.Cluster.TellsProgress() {
		return nil, revision, err
	}
	if s := m.current.Load(); s.isVerified() && s.revision >= revision {
		return s, revision, nil
	}
	wait := progressWait + 4*time.Since(began)
	// Half of the caller's time is left for etcd. But a caller who has next to none must
	// not start a list, which would outlast it.
	if deadline, ok := ctx.Deadline(); ok && costly {
		wait = min(wait, max(time.Until(deadline)/2, progressWait))
	} else if ok {
		wait = min(wait, time.Until(deadline)/2)
	}
	for {
		if costly {
			_, _ = m.awaitFor(ctx, conn.NoReplyTimeout-time.Since(began), 0) // the rest says what is wrong
		}
		if s := m.current.Load(); !s.isVerified() || s.revision < min(m.overdue.Load(), revision) {
			return nil, revision, ctx.Err()
		}
		s, err := m.awaitFor(ctx, wait, revision)
		switch {
		case !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil:
			return s, revision, err
		case wait < progressWait:
			return nil, revision, nil // which says nothing about the watch
		case m.current.Load().isVerified():
			m.overdue.Store(revision)
			return nil, revision, nil
		}
	}
}

// awaitFor waits so long for a verified copy at revision.
func (m *Mirror) awaitFor(ctx context.Context, wait time.Duration, revision int64) (*snapshot, error) {
	if s := m.current.Load(); s.isVerified() && s.revision >= revision {
		return s, nil
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	return m.await(ctx, revision, true)
}

// sharedList returns a list of prefix from etcd, of revision or a later one. Readers that
// need one at the same time share it.
func (m *Mirror) sharedList(ctx context.Context, prefix string, revision int64) (*snapshot, error) {
	for {
		// Not under ctx, for others may be waiting. The Store bounds it.
		listing := m.lists.DoChan(fmt.Sprintf("%q%s", conn.ScopeOf(ctx), prefix), func() (any, error) {
			s, err := m.list(conn.InScopeOf(ctx, m.ctx), prefix)
			if err == nil {
				s.views = &sync.Map{}
			}
			return s, err
		})
		select {
		case result := <-listing:
			if s := result.Val.(*snapshot); result.Err != nil || s.revision >= revision {
				return s, result.Err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// readRevision reads the cluster's, linearizably. Unlike Store.Revision, it needs
// no permission outside the prefix.
func (m *Mirror) readRevision(ctx context.Context) (int64, error) {
	response, err := m.store.Get(ctx, m.prefix+"\x00", store.GetOptions{})
	return response.Revision, err
}

// shareRevisionReads makes concurrent readers share a request. The Store would share Gets
// too, but etcd would look up the key once for each.
func (m *Mirror) shareRevisionReads() {
	m.revisions.Plan, m.revisions.Send, m.revisions.CallCost = shareAll, m.sendRevisionRead, revisionReadCost
	m.revisions.SendAlone = func(ctx context.Context, _ struct{}) (int64, error) { return m.readRevision(ctx) }
}

func shareAll() func(struct{}) batch.Placement {
	return func(struct{}) batch.Placement { return batch.InBatch }
}

func (m *Mirror) sendRevisionRead(ctx context.Context, callers []struct{}) ([]int64, error) {
	revision, err := m.readRevision(ctx)
	return slices.Repeat([]int64{revision}, len(callers)), err
}
