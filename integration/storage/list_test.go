package storage

import (
	"context"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestListCountAndWatchAgreeOnAPrefix(t *testing.T) {
	c, s := rig.Start(t)
	keys := []string{"\x00", "/pods/a", "/pods//b", "/pods/\xfe\xff", "/podsecuritypolicies/b", "a\xff", "a\xff\xff", "b", "\xff", "\xff\xff\x00"}
	slices.Sort(keys)
	rig.Fill(t, c, keys, 1)
	for _, prefix := range []string{"", "/pods", "/pods/", "a\xff", "\xff", "\xff\xff", "\x00"} {
		want := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !strings.HasPrefix(key, prefix) })
		for limit := range int64(3) {
			kvs, _ := rig.AllPages(t, s, prefix, store.ListOptions{Limit: limit})
			assert.Equal(t, want, rig.KeysOf(kvs), "%q", prefix)
		}
		assert.Len(t, want, rig.Count(t, s, prefix))
		var watched []string
		for _, event := range rig.WatchInBackground(t, s, prefix, store.WatchOptions{AfterRevision: 1}).Next(t).Events {
			watched = append(watched, string(event.Kv.Key))
		}
		assert.Equal(t, want, watched)
	}
	kvs, page := rig.AllPages(t, s, "/nothing/", store.ListOptions{})
	assert.Empty(t, kvs)
	assert.Positive(t, page.Revision)
}

func TestPagingReturnsExactlyTheSnapshot(t *testing.T) {
	rig.Slow(t)
	c, s := rig.Start(t)
	random := rand.New(rand.NewPCG(1, 1))
	// Enough keys for look-aheads: one huge namespace among tiny ones.
	keys := rig.Numbered("/p/m/", 5000)
	for range 300 {
		keys = append(keys, fmt.Sprintf("/p/%c%c/%x", byte(random.IntN(256)), 'a'+random.IntN(26), random.Uint64()))
	}
	rig.Fill(t, c, keys, 8)
	client := rig.EtcdClient(t, c.Config())
	ctx, stop := context.WithCancel(t.Context())
	writing := rig.Background(func() error {
		for random := rand.New(rand.NewPCG(2, 2)); ctx.Err() == nil; {
			_, _ = client.Put(ctx, keys[random.IntN(len(keys))]+"+", "new")
			_, _ = client.Delete(ctx, keys[random.IntN(len(keys))])
		}
		return nil
	})
	defer func() { stop(); assert.NoError(t, <-writing) }()

	for _, limit := range []int64{0, 11, 100, 1 + random.Int64N(400), 1 + random.Int64N(6000), 1 << 62} {
		opts := store.ListOptions{Limit: limit, KeysOnly: limit == 100}
		kvs, first := rig.AllPages(t, s, "/p/", opts)
		want, err := client.Get(ctx, "/p/", clientv3.WithPrefix(), clientv3.WithRev(first.Revision))
		require.NoError(t, err)
		require.Equal(t, rig.KeysOf(want.Kvs), rig.KeysOf(kvs), "limit %d", limit)
		for i, kv := range kvs {
			if kv.ModRevision != want.Kvs[i].ModRevision || !opts.KeysOnly && string(kv.Value) != string(want.Kvs[i].Value) {
				t.Fatalf("limit %d: got %v, want %v", limit, kv, want.Kvs[i])
			}
		}
		whole, err := s.List(ctx, "/p/", store.ListOptions{Revision: first.Revision})
		require.NoError(t, err)
		require.Equal(t, rig.KeysOf(want.Kvs), rig.KeysOf(whole.Kvs))
		require.Equal(t, first.Revision, whole.Revision)
	}
}

func TestPagingWorkGrowsLinearly(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t)
	keys := slices.Concat(rig.Numbered("/p/a/", 3), rig.Numbered("/p/huge/", 20_000), rig.Numbered("/p/z/", 3))
	rig.Fill(t, c, keys, 1)
	const limit = 100
	// etcd's own client makes it count 100 keys for each that it returns.
	budget := 6 * len(keys)

	t.Run("tokens, through two processes in turn", func(t *testing.T) {
		spy, cfg := rig.SpyOn(c.Config())
		stores := []*store.Store{rig.Open(t, cfg), rig.Open(t, cfg)}
		var got []string
		for n, token := 0, ""; n == 0 || token != ""; n++ {
			page, err := stores[n%2].List(t.Context(), "/p/", store.ListOptions{Limit: limit, Continue: token})
			require.NoError(t, err)
			require.EqualValues(t, len(keys)-len(got), page.Count)
			if n == 0 {
				assert.Equal(t, 1, spy.Count("Range"), "the first page is one request")
			}
			got, token = append(got, rig.KeysOf(page.Kvs)...), page.Continue
		}
		assert.Equal(t, keys, got)
		assert.Less(t, spy.KeysCounted(), 2*budget)
	})
	t.Run("Kubernetes", func(t *testing.T) {
		spy, cfg := rig.SpyOn(c.Config())
		client := rig.KubernetesClient(t, rig.Open(t, rig.ViaGateway(t, cfg)))
		var got []string
		for opts := (kubernetes.ListOptions{Limit: limit}); len(got) < len(keys); {
			page, err := client.Kubernetes.List(t.Context(), "/p/", opts)
			require.NoError(t, err)
			require.EqualValues(t, len(keys)-len(got), page.Count)
			got = append(got, rig.KeysOf(page.Kvs)...)
			opts.Revision, opts.Continue = page.Revision, got[len(got)-1]+"\x00"
		}
		assert.Equal(t, keys, got)
		assert.Less(t, spy.KeysCounted(), budget)
	})
}

func TestExpiredTokenCanFinishTheList(t *testing.T) {
	c, s := rig.Start(t)
	keys := rig.Numbered("/p/", 4000)
	rig.Fill(t, c, keys, 1)
	var got []string
	opts := store.ListOptions{Limit: 100}
	for range 3 { // far enough for the next page to come by a landmark
		page, err := s.List(t.Context(), "/p/", opts)
		require.NoError(t, err)
		got, opts.Continue = append(got, rig.KeysOf(page.Kvs)...), page.Continue
	}
	rig.CompactAll(t, s)
	for _, opts.Limit = range []int64{100, 0} {
		_, err := s.List(t.Context(), "/p/", opts)
		require.ErrorIs(t, err, store.ErrCompacted)
		var expired *store.ExpiredTokenError
		require.ErrorAs(t, err, &expired)
		rest, _ := rig.AllPages(t, s, "/p/", store.ListOptions{Limit: opts.Limit, Continue: expired.Resume})
		assert.Equal(t, keys, slices.Concat(got, rig.KeysOf(rest)))
	}
}

func TestCompactionInterruptsPagesWithAToken(t *testing.T) {
	c, s := rig.Start(t)
	keys := rig.Numbered("/p/", 500)
	rig.Fill(t, c, keys, 1)
	var got []string
	var expired *store.ExpiredTokenError
	for page, err := range s.Pages(t.Context(), "/p/", store.ListOptions{}) {
		if err != nil {
			require.ErrorAs(t, err, &expired)
			continue
		}
		got = append(got, rig.KeysOf(page.Kvs)...)
		page.Kvs[len(page.Kvs)-1].Key[3] = '9' // the page is the caller's to change
		rig.CompactAll(t, s)
	}
	require.NotNil(t, expired)
	rest, _ := rig.AllPages(t, s, "/p/", store.ListOptions{Continue: expired.Resume})
	assert.Equal(t, keys, append(got, rig.KeysOf(rest)...))
}

func TestBadTokensAreRefused(t *testing.T) {
	c, s := rig.Start(t)
	rig.Fill(t, c, []string{"/a/1", "/a/2", "/b/1", "/b/2"}, 1)
	page, err := s.List(t.Context(), "/a/", store.ListOptions{Limit: 1})
	require.NoError(t, err)
	for cause, opts := range map[string]store.ListOptions{
		"another prefix": {Continue: page.Continue},
		"base64url":      {Continue: "!"},
		"damaged":        {Continue: page.Continue[:20]},
		"the limit is":   {Continue: strings.Repeat("A", 5<<20)},
		"pins its own":   {Continue: page.Continue, Revision: page.Revision},
		"negative limit": {Limit: -1},
		"negative rev":   {Revision: -1},
	} {
		_, err := s.List(t.Context(), "/b/", opts)
		require.ErrorIs(t, err, store.ErrInvalid)
		require.ErrorContains(t, err, cause)
		for _, err := range s.Pages(t.Context(), "/b/", opts) {
			require.ErrorIs(t, err, store.ErrInvalid)
		}
	}

	forged := base64.RawURLEncoding.EncodeToString([]byte(`{"v":"meta.k8s.io/v1","rv":-1,"start":"../a/","count":1}`))
	kvs, _ := rig.AllPages(t, s, "/b/", store.ListOptions{Limit: 1, Continue: forged})
	assert.Equal(t, []string{"/b/1", "/b/2"}, rig.KeysOf(kvs))
}

func TestRequestsShrinkUnderALowReceiveLimit(t *testing.T) {
	rig.Slow(t)
	c, _ := rig.Start(t)
	tiny, large := rig.Numbered("/p/a", 1000), rig.Numbered("/p/b", 40)
	rig.Fill(t, c, tiny, 1)
	rig.Fill(t, c, large, 256<<10)
	cfg := c.Config()
	cfg.MaxCallRecvMsgSize = 2 << 20
	s := rig.Open(t, cfg)
	for _, limit := range []int64{0, 1030} {
		kvs, _ := rig.AllPages(t, s, "/p/", store.ListOptions{Limit: limit})
		assert.Equal(t, slices.Concat(tiny, large), rig.KeysOf(kvs))
	}

	cfg.MaxCallRecvMsgSize = 100 << 10
	_, err := rig.Open(t, cfg).List(t.Context(), "/p/", store.ListOptions{})
	require.ErrorIs(t, err, store.ErrTooLarge)
}

func TestLargeListsComeInBoundedPieces(t *testing.T) {
	rig.Slow(t)
	c, s := rig.Start(t)
	keys := rig.Numbered("/p/", 120)
	rig.Fill(t, c, keys, 256<<10)
	total := 0
	for page, err := range s.Pages(t.Context(), "/p/", store.ListOptions{}) {
		require.NoError(t, err)
		assert.LessOrEqual(t, len(page.Kvs)*256<<10, 16<<20)
		total += len(page.Kvs)
	}
	assert.Len(t, keys, total)

	page, err := s.List(t.Context(), "/p/", store.ListOptions{Limit: 30}) // above gRPC's default of 4 MiB
	require.NoError(t, err)
	_ = append(page.Kvs[0].Value, "overrun"...)
	_ = append(page.Kvs[0].Key, "overrun far enough to reach the value"...)
	assert.Equal(t, keys[:30], rig.KeysOf(page.Kvs))
	assert.Equal(t, "vvvvvvvvvvvvvvvv", string(page.Kvs[0].Value[:16]))
}

func TestPagesSurviveABrokenConnection(t *testing.T) {
	c, s := rig.Start(t)
	keys := rig.Numbered("/p/", 1500)
	rig.Fill(t, c, keys, 10_000)
	var got []string
	for page, err := range s.Pages(rig.Within(t, rig.Patience), "/p/", store.ListOptions{}) {
		require.NoError(t, err)
		if got = append(got, rig.KeysOf(page.Kvs)...); len(got) > 100 {
			c.Members()[0].Link().Cut()
			c.Members()[0].Link().Heal()
		}
	}
	assert.Equal(t, keys, got)
}

func TestLimitedPagesOfALongListComeFromFewRequests(t *testing.T) {
	c, _ := rig.Start(t)
	keys := rig.Numbered("/p/", 4000)
	rig.Fill(t, c, keys, 2000)
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg)
	left := keys
	var tokens []string
	for page, err := range s.Pages(t.Context(), "/p/", store.ListOptions{Limit: 70}) {
		require.NoError(t, err)
		require.EqualValues(t, len(left), page.Count)
		require.Equal(t, left[:min(70, len(left))], rig.KeysOf(page.Kvs))
		left, tokens = left[len(page.Kvs):], append(tokens, page.Continue)
	}
	assert.Empty(t, left)
	assert.Less(t, spy.Count("Range"), len(tokens)/2)
	resumed, err := s.List(t.Context(), "/p/", store.ListOptions{Limit: 1, Continue: tokens[10]})
	require.NoError(t, err)
	assert.Equal(t, keys[770:771], rig.KeysOf(resumed.Kvs))
}
