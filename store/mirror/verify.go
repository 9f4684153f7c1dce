package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/modrev-kv/modrev/store"
)

// A cluster that was restored from a backup may keep its ID, and soon passes the
// copy's revision again. A watch would then add the new history to the old. So
// whenever the Mirror has not been watching, it first asks for the keys as they
// were at the copy's revision, without their values, and compares.
//
// Two histories can also write the same key at the same revision. The histories
// part after the backup, so the values of the newest keys are compared too. Comparing
// all values would be certain, and would be a relist.
const verifiedValues = 64

var errDiverged = errors.New("the cluster's history is not the copy's")

// verify marks the copy as verified, or says why not.
func (m *Mirror) verify() error {
	s := m.current.Load()
	entries := slices.Collect(s.under(""))
	if err := m.compareKeys(s.revision, entries); err != nil {
		return err
	}
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(b.modRevision, a.modRevision) })
	if err := m.compareValues(s.revision, entries[:min(len(entries), verifiedValues)]); err != nil {
		return err
	}
	m.markVerified(true)
	return nil
}

func (m *Mirror) markVerified(verified bool) {
	s := m.current.Load().successor()
	s.verified = verified
	m.publish(s)
}

func (m *Mirror) compareKeys(revision int64, entries []*entry) error {
	for page, err := range m.store.Pages(m.ctx, m.prefix, store.ListOptions{Revision: revision, KeysOnly: true}) {
		if err != nil {
			return err
		}
		for _, kv := range page.Kvs {
			if len(entries) == 0 || entries[0].key != string(kv.Key) || entries[0].modRevision != kv.ModRevision || entries[0].version != kv.Version {
				return errDiverged
			}
			entries = entries[1:]
		}
	}
	if len(entries) > 0 {
		return errDiverged
	}
	return nil
}

// compareValues stops at 1 MiB, but compares at least one.
func (m *Mirror) compareValues(revision int64, entries []*entry) error {
	var keys []string
	for bytes := 0; len(keys) < len(entries) && bytes < 1<<20; {
		e := entries[len(keys)]
		keys, bytes = append(keys, e.key), bytes+len(e.value)
	}
	response, err := m.store.GetMany(m.ctx, keys, store.GetOptions{Revision: revision})
	for i, kv := range response.Kvs {
		if kv == nil || !entries[i].equal(newEntry(kv)) {
			return errDiverged
		}
	}
	return err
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
