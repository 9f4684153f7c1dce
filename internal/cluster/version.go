package cluster

import (
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Floor is the oldest patch of each minor version of etcd 3 that is good for a purpose.
type Floor struct {
	patches map[int]int
	purpose string
}

var (
	// Supported leaves out the releases that can make a watch skip events.
	Supported = Floor{map[int]int{5: 22, 6: 2}, "supported"}
	// SafeForSharing leaves out those that do not count nested writes against the quota.
	SafeForSharing = Floor{map[int]int{5: 33, 6: 14, 7: 1}, "safe for WithSharedRevisions"}
)

// admits is true of a version that it cannot read.
func (f Floor) admits(version string) bool {
	var minor, patch int
	_, err := fmt.Sscanf(version, "3.%d.%d", &minor, &patch)
	return err != nil || minor >= 5 && patch >= f.patches[minor]
}

// CheckVersions refuses a cluster in which a member has told a version below f.
func (c *Cluster) CheckVersions(f Floor) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.members {
		if failure := m.checkVersion(f); failure != nil {
			return failure
		}
	}
	return nil
}

func (m *member) checkVersion(f Floor) *fault.Error {
	if version := m.version.Load(); version != nil && !f.admits(*version) {
		cause := fmt.Errorf("%w: etcd %s at %s is too old to be %s", clientv3.ErrOldCluster, *version, m.name, f.purpose)
		return &fault.Error{Class: fault.ErrInvalid, Cause: cause, Refused: true}
	}
	return nil
}
