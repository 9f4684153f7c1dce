package cluster

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/fault"
)

// syncLoop follows the cluster's member list. It runs only if
// AutoSyncInterval asks for it. Configured endpoints are never dropped: they
// may be the only ones that this process can reach.
func (c *Cluster) syncLoop() {
	for c.pause(c.cfg.AutoSyncInterval) {
		ctx, cancel := context.WithTimeout(c.ctx, redialAfter)
		list, err := pb.NewClusterClient(c).MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
		cancel()
		if err != nil {
			continue // the probes report what is wrong
		}
		var urls []string
		for _, m := range list.Members {
			if m.Name != "" && !m.IsLearner {
				urls = append(urls, m.ClientURLs...)
			}
		}
		c.adopt(urls)
	}
}

func (c *Cluster) adopt(urls []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = slices.DeleteFunc(c.members, func(m *member) bool {
		listed := m.configured || slices.ContainsFunc(urls, func(url string) bool {
			e, _ := parseEndpoint(url, false)
			return e.target == m.target
		})
		if !listed {
			m.stop()
			m.disconnect(nil, fault.Unavailable("the member left the cluster"))
		}
		return !listed
	})
	known := len(c.members)
	for _, url := range urls {
		// The member list must not talk a client out of TLS.
		if e, err := parseEndpoint(url, c.cfg.TLS != nil); err == nil && (e.secure || !c.members[0].secure) {
			_ = c.add(url, false) // the same options have dialled before
		}
	}
	for _, m := range c.members[known:] {
		c.workers.Go(func() { c.probeLoop(m) })
	}
	c.reroute(time.Now())
}
