package rig

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/txn"
)

// EtcdEvents returns all that has happened under prefix, by etcd's own client.
func EtcdEvents(t *testing.T, c *etcdtest.Cluster, prefix string) (events []*mvccpb.Event) {
	t.Helper()
	client, ctx, end := EtcdClient(t, c.Config()), Within(t, Patience), prefix+"end"
	Eventually(t, "the end is marked", func() bool { return Second(client.Put(ctx, end, "")) == nil })
	for reply := range client.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(1), clientv3.WithPrevKV()) {
		require.NoError(t, reply.Err())
		for _, event := range reply.Events {
			if string(event.Kv.Key) == end {
				return events
			}
			events = append(events, event)
		}
	}
	t.Fatal("the history ended early")
	return nil
}

// AllPages checks what must hold across pages, and returns their keys.
func AllPages(t *testing.T, s *store.Store, prefix string, opts store.ListOptions) (kvs []*mvccpb.KeyValue, first store.ListResponse) {
	t.Helper()
	for page, err := range s.Pages(t.Context(), prefix, opts) {
		require.NoError(t, err)
		if first.Revision == 0 {
			first = page
		}
		require.Equal(t, first.Revision, page.Revision)
		require.Equal(t, first.Count-int64(len(kvs)), page.Count)
		require.Equal(t, page.Count > int64(len(page.Kvs)), page.Continue != "")
		if opts.Limit > 0 {
			require.Len(t, page.Kvs, int(min(opts.Limit, page.Count)))
		}
		kvs = append(kvs, page.Kvs...)
	}
	require.Len(t, kvs, int(first.Count))
	return kvs, first
}

// Set writes key whatever it holds, and returns the revision.
func Set(t *testing.T, s *store.Store, key, value string) int64 {
	t.Helper()
	response, err := s.Update(Within(t, Patience), key, func(*mvccpb.KeyValue) (*store.Edit, error) {
		return &store.Edit{Value: []byte(value)}, nil
	}, store.UpdateOptions{})
	require.NoError(t, err)
	return response.Revision
}

// Remove deletes key, and returns the revision.
func Remove(t *testing.T, s *store.Store, key string) int64 {
	t.Helper()
	response, err := s.OptimisticDelete(t.Context(), key, Get(t, s, key).GetModRevision(), store.DeleteOptions{})
	require.NoError(t, err)
	require.True(t, response.Succeeded)
	return response.Revision
}

// Get returns key, or nil.
func Get(t *testing.T, s *store.Store, key string) *mvccpb.KeyValue {
	t.Helper()
	response, err := s.Get(Within(t, Patience), key, store.GetOptions{})
	require.NoError(t, err)
	return response.KV
}

// Count counts the keys under prefix.
func Count(t *testing.T, s *store.Store, prefix string) int {
	t.Helper()
	n, err := s.Count(Within(t, Patience), prefix, store.CountOptions{})
	require.NoError(t, err)
	return int(n)
}

// CompactAll writes elsewhere, twice, and compacts to there.
func CompactAll(t *testing.T, s *store.Store) {
	t.Helper()
	Set(t, s, "~elsewhere", "")
	require.NoError(t, s.Compact(t.Context(), Set(t, s, "~elsewhere", "")))
}

// Numbered returns n keys under prefix, in order.
func Numbered(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("%s%06d", prefix, i)
	}
	return keys
}

// Fill stores keys with values of the given size, with etcd's client.
func Fill(t *testing.T, c *etcdtest.Cluster, keys []string, size int) {
	t.Helper()
	client, value := EtcdClient(t, c.Config()), strings.Repeat("v", size)
	for chunk := range slices.Chunk(keys, min(100, max(1, (1<<20)/max(size, 1)))) {
		var puts []clientv3.Op
		for _, key := range chunk {
			puts = append(puts, clientv3.OpPut(key, value))
		}
		_, err := client.Txn(t.Context()).Then(puts...).Commit()
		require.NoError(t, err)
	}
}

// KeysOf returns the keys of kvs.
func KeysOf(kvs []*mvccpb.KeyValue) []string {
	var keys []string
	for _, kv := range kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys
}

// Transact runs change under guards.
func Transact(t *testing.T, s *store.Store, change func(*store.Tx) error, guards ...txn.Guard) (store.TransactResponse, error) {
	return s.Transact(Within(t, Patience), change, store.TransactOptions{Guards: guards})
}

// Increment is a change function that counts.
func Increment(current *mvccpb.KeyValue) (*store.Edit, error) {
	n, _ := strconv.Atoi(string(current.GetValue()))
	return &store.Edit{Value: []byte(strconv.Itoa(n + 1))}, nil
}

// Always returns a change function that makes edit.
func Always(edit *store.Edit) func(*mvccpb.KeyValue) (*store.Edit, error) {
	return func(*mvccpb.KeyValue) (*store.Edit, error) { return edit, nil }
}
