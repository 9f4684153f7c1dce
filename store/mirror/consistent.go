package mirror

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/store"
)

const (
	// A consistent read waits for the watch this long, beyond four round trips.
	// etcd serves a watch that lags every 100 ms.
	progressPatience = 250 * time.Millisecond
	// revisionReadCost paces the sharing. A caller adds nothing to a shared read,
	// so this is about what it would spend on its own.
	revisionReadCost = 15 * time.Microsecond
)

// consistent returns a snapshot that holds every write which ended before the call.
func (m *Mirror) consistent(ctx context.Context, fromEtcd func() (*snapshot, error)) (*snapshot, error) {
	if m.ctx.Err() != nil {
		return nil, context.Cause(m.ctx)
	}
	began := time.Now()
	if !m.current.Load().isVerified() || m.noProgress.Load() || m.parts.Cluster.Proxied() {
		return fromEtcd()
	}
	revision, err := m.sharedRevision(ctx)
	if err != nil {
		return nil, err
	}
	if s := m.current.Load(); s.revision >= revision && s.isVerified() {
		return s, nil
	}
	patience := progressPatience + 4*time.Since(began)
	wait := patience
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)/2) // the rest is for etcd
	}
	patient, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	s, err := m.await(patient, revision, true)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		m.noProgress.CompareAndSwap(false, wait == patience)
		return fromEtcd()
	}
	return s, err
}

// readRevision reads the cluster's, linearizably. Unlike Store.Revision, it needs
// no permission outside the prefix.
func (m *Mirror) readRevision(ctx context.Context) (int64, error) {
	response, err := m.store.Get(ctx, m.prefix+"\x00", store.GetOptions{})
	return response.Revision, err
}

// sharedRevision is readRevision in a request that is sent after the call began.
// The Store would share Gets too, but etcd would look up the key once for each.
func (m *Mirror) sharedRevision(ctx context.Context) (revision int64, err error) {
	queue := m.revisions.Enter(ctx)
	if queue.Alone {
		defer func() { queue.Leave(err) }()
		return m.readRevision(ctx)
	}
	return queue.Join(ctx, struct{}{})
}

func shareAll() func(struct{}) batch.Placement {
	return func(struct{}) batch.Placement { return batch.InBatch }
}

func (m *Mirror) sendRevisionRead(ctx context.Context, callers []struct{}) ([]int64, error) {
	revision, err := m.readRevision(ctx)
	return slices.Repeat([]int64{revision}, len(callers)), err
}
