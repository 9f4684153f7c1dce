package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/modrev-kv/modrev/store"
)

// A cluster that was restored from a backup may keep its ID, and soon passes the
// copy's revision again. A watch would then add the new history to the old. So
// whenever the Mirror has not been watching, it first reads the keys as they were at
// the copy's revision, and compares. It needs the values too: two histories can write
// the same keys at the same revisions, and etcd tells no checksum of a range.

var errDiverged = errors.New("the cluster's history is not the copy's")

// verify marks the copy as verified, or says why not.
func (m *Mirror) verify() error {
	s := m.current.Load()
	entries := slices.Collect(s.under(""))
	for page, err := range m.store.Pages(m.ctx, m.prefix, store.ListOptions{Revision: s.revision}) {
		if err != nil {
			return err
		}
		for _, kv := range page.Kvs {
			if len(entries) == 0 || entries[0].key != string(kv.Key) || !entries[0].equal(newEntry(kv)) {
				return errDiverged
			}
			entries = entries[1:]
		}
	}
	if len(entries) > 0 {
		return errDiverged
	}
	m.markVerified(true)
	return nil
}

func (m *Mirror) markVerified(verified bool) {
	s := m.current.Load().successor()
	s.verified = verified
	m.publish(s)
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
	return err
}
