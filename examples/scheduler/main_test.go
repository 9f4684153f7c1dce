package main

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

func Example() {
	main()
	// Output:
	// first ADDED red/test
	// first ADDED red/train
	// first DELETED red/test
	// first DELETED red/train
	// first ADDED blue/serve
	// second ADDED blue/serve
}

func connect(t *testing.T, cfg clientv3.Config, opts ...store.Option) cluster {
	s, err := store.Open(t.Context(), cfg, opts...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	c, err := openCluster(t.Context(), s)
	require.NoError(t, err)
	return c
}

func TestNoNodeIsEverOverCapacity(t *testing.T) {
	const nodes, capacity, size, patience = 3, 8, 2, time.Minute
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	var running sync.WaitGroup
	etcd := etcdtest.New(t)
	defer running.Wait()
	defer cancel()
	c, links, schedulers := connect(t, etcd.Config()), map[string]*etcdtest.Link{}, map[string]cluster{}
	for name, opt := range map[string]store.Option{"plain": {}, "receipts": store.WithReceipts("/receipts/")} {
		link, err := etcd.Members()[0].NewLink()
		require.NoError(t, err)
		s := connect(t, clientv3.Config{Endpoints: []string{link.Endpoint()}}, opt)
		links[name], schedulers[name] = link, s
		running.Go(func() { s.schedule(ctx, name) })
	}
	for n := range nodes {
		_, err := c.join(ctx, fmt.Sprint("node", n), capacity)
		require.NoError(t, err)
	}
	submit := func(tenant string) {
		var submitting sync.WaitGroup
		var refused atomic.Int64
		for n := range quota + 5 { // more than fit
			submitting.Go(func() {
				if err := c.submit(ctx, resource.Ref{Namespace: tenant, Name: fmt.Sprint(n)}, size); err != nil {
					assert.ErrorIs(t, err, errOverQuota)
					refused.Add(1)
				}
			})
		}
		submitting.Wait()
		require.EqualValues(t, 5, refused.Load())
	}
	// awaitFull loses a reply each time that another job has been bound.
	awaitFull := func(tenant string) {
		last := -1
		require.Eventually(t, func() bool {
			page, err := c.jobs.ListFunc(ctx, resource.ListOptions{Namespace: tenant}, func(j resource.Object[job]) bool { return j.Value.Node != "" })
			if bound := len(page.Objects); bound != last {
				last = bound
				for _, link := range links {
					link.DropReply()
				}
			}
			return err == nil && last == nodes*capacity/size
		}, patience, time.Millisecond)
	}
	for _, link := range links {
		link.DropReply()
	}
	submit("red")
	awaitFull("red")

	submit("blue")
	_, err := c.jobs.DeleteNamespace(ctx, "red", store.DeletePrefixOptions{})
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		leader, _ := c.store.Leases("/leases/").Get(ctx, "scheduler")
		if leader.Holder != "" { // it crashes in mid-work, and releases nothing
			links[leader.Holder].Cut()
			assert.NoError(t, schedulers[leader.Holder].store.Close())
		}
		return leader.Holder != ""
	}, patience, time.Millisecond)
	awaitFull("blue")

	end, err := c.jobs.Create(ctx, resource.Ref{Name: "end"}, job{Size: capacity + 1}, resource.WriteOptions{})
	require.NoError(t, err)
	for revision := int64(1); revision <= end.Revision; revision++ {
		load := map[string]int{}
		for j, err := range c.jobs.All(ctx, resource.ListOptions{AllNamespaces: true, Revision: revision}) {
			require.NoError(t, err)
			load[j.Value.Node] += j.Value.Size
		}
		for n, err := range c.nodes.All(ctx, resource.ListOptions{Revision: revision}) {
			require.NoError(t, err)
			require.LessOrEqual(t, load[n.Name], capacity, "%s at revision %d", n.Name, revision)
		}
	}
}

func TestWatchSaysWhenItCannotResume(t *testing.T) {
	cfg := etcdtest.New(t).Config()
	for _, name := range []string{"a", "b"} {
		require.NoError(t, connect(t, cfg).submit(t.Context(), resource.Ref{Name: name}, 1))
	}
	c := connect(t, cfg)
	assert.HTTPStatusCode(t, c.watchJobs, http.MethodGet, "/", url.Values{"after": {"1"}}, http.StatusGone)
	assert.HTTPStatusCode(t, c.watchJobs, http.MethodGet, "/", url.Values{"after": {"-1"}}, http.StatusBadRequest)
}
