package conn

import (
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Peer is what is known of the other end of one connection.
type Peer struct {
	Version string    // empty if it has not told
	Proxy   bool      // it is grpc-proxy, or a gateway that may hide one
	Since   time.Time // when it first answered. The connection has not broken since
}

// PeerOption is a call option that receives the Peer of the call's connection.
type PeerOption struct {
	grpc.EmptyCallOption
	Peer *Peer
}

func tellPeer(c *conn, opts []grpc.CallOption) {
	for _, opt := range opts {
		if wanted, ok := opt.(PeerOption); ok {
			*wanted.Peer = *c.peer.Load()
		}
	}
}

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

// admits reports whether version is at or above f. A version that cannot be parsed is admitted.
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
		if failure := m.mainConn().checkVersion(f); failure != nil {
			return failure
		}
	}
	return nil
}

func (c *conn) checkVersion(f Floor) *fault.Error {
	if version := c.peer.Load().Version; !f.admits(version) {
		cause := fmt.Errorf("%w: etcd %s at %s is too old to be %s", clientv3.ErrOldCluster, version, c.member.name, f.purpose)
		return &fault.Error{Class: fault.ErrInvalid, Cause: cause, Refused: true}
	}
	return nil
}
