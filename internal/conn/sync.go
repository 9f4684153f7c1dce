package conn

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// syncLoop follows the cluster's member list. It runs only if AutoSyncInterval asks for it, and is
// the only sync there is: a client on this Cluster shows its result, and does not make its own.
func (c *Cluster) syncLoop() {
	for ticks := time.Tick(c.cfg.AutoSyncInterval); ; {
		select {
		case <-ticks:
		case <-c.ctx.Done():
			return
		}
		c.mu.Lock()
		redirections := c.redirections
		c.mu.Unlock()
		ctx, cancel := context.WithTimeout(c.ctx, lookupTimeout)
		list, err := pb.NewClusterClient(c).MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
		cancel()
		if err != nil {
			continue // the probes report what is wrong
		}
		c.update(func(time.Time) {
			if c.redirections == redirections { // or else the list may be of a cluster that the user has just left
				c.adopt(list.Members)
			}
		})
	}
}

// adopt makes the discovered members those of the list. Configured endpoints are never dropped: they
// may be the only ones that this process can reach. The caller holds mu.
func (c *Cluster) adopt(list []*pb.Member) {
	var listed []endpoint
	c.listed = nil
	for _, m := range list {
		for _, url := range m.ClientURLs {
			e, err := parseEndpoint(url, c.cfg.TLS != nil)
			// The member list must not talk a client out of TLS.
			if err == nil && m.Name != "" && !m.IsLearner && (e.secure || !c.members[0].secure) {
				listed, c.listed = append(listed, e), append(c.listed, url)
			}
		}
	}
	c.removeMembers(func(m *member) bool {
		return !m.state.Configured() && !slices.ContainsFunc(listed, func(e endpoint) bool { return e.target == m.target })
	})
	for _, e := range listed {
		_ = c.addEndpoint(e, false) // the same options have dialled before
	}
	close(c.synced)
	c.synced = make(chan struct{})
}

// Listed returns the URLs that the last sync found, and a channel that is closed after the next.
func (c *Cluster) Listed() (urls []string, synced <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.listed), c.synced
}
