package conn

import (
	"context"
	"fmt"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// This file decides what each version of etcd allows. No other compares versions.

// Version is what a member has told of its release, such as "3.5.21". It is empty if it has not told.
type Version string

// Feature is something that etcd does correctly only from some patch of each minor version on.
type Feature struct {
	// firstPatch gives, for a minor version, the first patch release that has the feature. A minor version
	// from 3.5 on that is not listed has it in every release.
	firstPatch map[int]int
	lacking    string // completes "too old to ..."
}

var (
	// Progress is a true answer to a watch's progress request. Older versions can answer with a
	// revision whose events they have yet to send.
	Progress = Feature{map[int]int{5: 22, 6: 2}, "report a watch's progress"}
	// Nesting is checking an operation in a transaction, at any depth, just as it is checked alone.
	// Older versions leave nested operations out of their checks of permission and of the quota.
	Nesting = Feature{map[int]int{5: 33, 6: 14, 7: 1}, "be safe for WithSharedRevisions"}

	// linearizableList is a MemberList that proves a quorum.
	linearizableList = Feature{}
	// listChecksToken is a MemberList that looks at the auth token. The releases with Nesting have it.
	listChecksToken = Nesting
)

// has reports whether v is known to have f. A version that is told but is not 3.x.y is taken for newer.
func (v Version) has(f Feature) bool {
	var minor, patch int
	_, err := fmt.Sscanf(string(v), "3.%d.%d", &minor, &patch)
	return v != "" && (err != nil || minor >= 5 && patch >= f.firstPatch[minor])
}

// lacking returns a member of the chosen cluster that has told a version without f, or nil. The
// caller holds mu.
func (c *Cluster) lacking(f Feature) *member {
	for _, m := range c.members {
		if m.version != "" && !m.version.has(f) && !c.core.Foreign(m.state) {
			return m
		}
	}
	return nil
}

// allHave reports whether some member has told a version with f, and none a version without. The
// caller holds mu.
func (c *Cluster) allHave(f Feature) bool {
	return c.lacking(f) == nil && slices.ContainsFunc(c.members, func(m *member) bool { return m.version != "" && !c.core.Foreign(m.state) })
}

// Require refuses a cluster in which a member has told a version without f.
func (c *Cluster) Require(f Feature) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m := c.lacking(f); m != nil {
		cause := fmt.Errorf("%w: etcd %s at %s is too old to %s", clientv3.ErrOldCluster, m.version, m.name, f.lacking)
		return &fault.Error{Class: fault.ErrInvalid, Cause: cause, NotApplied: true}
	}
	return nil
}

// Nests reports whether the cluster is known to have Nesting. Every member applies every write, so
// one old member is enough to rule it out.
func (c *Cluster) Nests() bool { return c.route.Load().nests }

// AwaitVersion waits until a member has been reached, and so has told its version. Until then, Nests says
// false only for lack of knowledge. It fails where a call under ctx would fail.
func (c *Cluster) AwaitVersion(ctx context.Context) error {
	if r := c.route.Load(); r.nests || r.failure == nil {
		return nil
	}
	return Bounded.Do(ctx, func() error {
		if _, failure := c.pick(ctx, c.route.Load(), traffic{kind: core.SmallRead}); failure != nil {
			return failure
		}
		return nil
	})
}

// TellsProgress reports whether p gives a true answer to a watch's progress request. grpc-proxy gives no
// answer at all. A member that hides its version from this user is trusted, because etcd began to hide it
// only in releases that answer correctly.
func (p Peer) TellsProgress() bool {
	return !p.Proxy && (p.Version.has(Progress) || p.Version == "" && p.HidesVersion)
}
