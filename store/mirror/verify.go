package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/store"
)

// A cluster that was restored from a backup may keep its ID, and soon passes the
// copy's revision again. A watch would then add the new history to the old. So
// whenever the Mirror has not been watching, it first reads the keys as they were at
// the copy's revision, and compares. It needs the values too: two histories can write
// the same keys at the same revisions, and etcd tells no checksum of a range.
//
// A restore stops every member. So there has been none if a member still answers on a
// connection from before, and a mere failover costs no comparison.

var errDiverged = errors.New("the cluster's history is not the copy's")

// verify marks the copy as verified, or says why not.
func (m *Mirror) verify() error {
	var peer conn.Peer
	reply, err := m.parts.KV.Range(m.ctx, &pb.RangeRequest{Key: []byte(m.prefix + "\x00"), CountOnly: true}, conn.PeerOption{Peer: &peer})
	if err != nil {
		return err
	}
	s, id, epoch := m.current.Load(), reply.Header.GetClusterId(), m.parts.Cluster.History().Epoch()
	switch {
	case m.verifiedIn == nil && mismatch(s, id) != nil:
		return mismatch(s, id) // a file of another cluster is more likely a mistake than a restore
	case reply.Header.GetRevision() < s.revision:
		return fmt.Errorf("%w: %w: the copy is at revision %d and the cluster at %d; was it restored from a backup?",
			ErrMismatch, store.ErrFutureRevision, s.revision, reply.Header.GetRevision())
	case mismatch(s, id) != nil:
		return errDiverged
	case epoch != m.verifiedIn || peer.Proxy || !peer.Since.Before(m.verifiedAt):
		if err := m.compare(s); err != nil {
			return err
		}
	}
	m.verifiedAt, m.verifiedIn = time.Now(), epoch
	m.markVerified(epoch)
	return nil
}

func (m *Mirror) compare(s *snapshot) error {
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
	return nil
}

func (m *Mirror) markVerified(in *conn.Epoch) {
	s := m.current.Load().successor()
	s.verifiedIn = in
	m.publish(s)
}

// checkCluster compares the copy's cluster with the Store's. Unlike a read, it does not
// wait out an outage.
func (m *Mirror) checkCluster(ctx context.Context) error {
	status, err := m.store.Status(ctx)
	if err != nil || status.ClusterID != 0 || slices.ContainsFunc(status.Members, func(m store.MemberStatus) bool { return m.Healthy }) {
		return cmp.Or(err, mismatch(m.current.Load(), status.ClusterID))
	}
	return status.Members[0].Err
}

func mismatch(s *snapshot, clusterID uint64) error {
	if clusterID != 0 && s.clusterID != 0 && clusterID != s.clusterID {
		return fmt.Errorf("%w: the copy is of cluster %x, and the Store reaches %x", ErrMismatch, s.clusterID, clusterID)
	}
	return nil
}
