package integration

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func TestGetReportsTheRevisionThatWasRead(t *testing.T) {
	_, s := start(t)
	const key = "\xff\x00/../k "
	first, latest := set(t, s, key, "1"), set(t, s, key, "2")
	for asked, want := range map[int64]struct {
		value    string
		revision int64
	}{0: {"2", latest}, first: {"1", first}} {
		response, err := s.Get(t.Context(), key, store.GetOptions{Revision: asked})
		require.NoError(t, err)
		assert.Equal(t, want.value, string(response.KV.Value))
		assert.Equal(t, want.revision, response.Revision)
	}
	assert.Nil(t, get(t, s, "absent"))

	_, err := s.Get(t.Context(), key, store.GetOptions{Revision: latest + 1})
	require.ErrorIs(t, err, store.ErrFutureRevision)
	compactAll(t, s)
	_, err = s.Get(t.Context(), key, store.GetOptions{Revision: first})
	require.ErrorIs(t, err, store.ErrCompacted)
	require.ErrorIs(t, err, rpctypes.ErrCompacted)
	require.ErrorContains(t, err, `"\xff\x00/../k "`)
}

func TestGetManyReadsOneRevisionInInputOrder(t *testing.T) {
	c, s := start(t, etcdtest.WithFlags("--max-txn-ops=100"))
	keys := numbered("/k/", 500)
	fill(t, c, keys, 1)
	asked := append(slices.Clone(keys), "absent", keys[3])
	slices.Reverse(asked)

	ctx, stop := context.WithCancel(t.Context())
	writing := background(func() error {
		for ctx.Err() == nil {
			_, _ = s.Update(ctx, keys[0], increment, store.UpdateOptions{})
		}
		return nil
	})
	for range 5 {
		response, err := s.GetMany(t.Context(), asked, store.GetOptions{})
		require.NoError(t, err)
		require.Len(t, response.Kvs, len(asked))
		assert.Nil(t, response.Kvs[1])
		assert.Equal(t, asked[2:], keysOf(response.Kvs[2:]))
		assert.Equal(t, keys[3], string(response.Kvs[0].Key))
		assert.LessOrEqual(t, response.Kvs[len(asked)-1].ModRevision, response.Revision)
	}
	stop()
	require.NoError(t, <-writing)

	none, err := s.GetMany(t.Context(), nil, store.GetOptions{})
	require.NoError(t, err)
	assert.Positive(t, none.Revision)
}

func getting(s *store.Store, key string) func(context.Context) error {
	return func(ctx context.Context) error { return second(s.Get(ctx, key, store.GetOptions{})) }
}

// getTogether makes the Gets of keys wait for the same request, and returns
// their errors. It checks that each that succeeds gets its own key.
func getTogether(t *testing.T, spy *spy, s *store.Store, keys []string) []error {
	t.Helper()
	resume := spy.stall(t, getting(s, keys[0]))
	var results []<-chan error
	for _, key := range keys {
		results = append(results, queue(t.Context(), t, func(ctx context.Context) error {
			response, err := s.Get(ctx, key, store.GetOptions{})
			if err == nil {
				assert.Equal(t, key, string(response.KV.GetKey()))
			}
			return err
		}))
	}
	resume()
	errs := make([]error, len(keys))
	for i, result := range results {
		errs[i] = receive(t, result)
	}
	return errs
}

func TestConcurrentGetsShareARequest(t *testing.T) {
	c, _ := start(t)
	keys := numbered("/k/", 100)
	fill(t, c, keys, 1)
	spy, cfg := spyOn(c.Config())
	assert.Equal(t, make([]error, len(keys)), getTogether(t, spy, open(t, cfg), keys))
	assert.Equal(t, 1, spy.count("Txn"))

	lone, withMetadata := open(t, cfg, store.WithoutSharedGets()), open(t, cfg)
	ctx := metadata.AppendToOutgoingContext(t.Context(), "tenant", "a")
	concurrently(len(keys), func(i int) {
		assert.NoError(t, second(lone.Get(t.Context(), keys[i], store.GetOptions{})))
		assert.NoError(t, second(withMetadata.Get(ctx, keys[i], store.GetOptions{})))
	})
	assert.Equal(t, 1, spy.count("Txn"))
}

func TestGetNeverJoinsAnEarlierRequest(t *testing.T) {
	c, writer := start(t)
	set(t, writer, "k", "old")
	spy, cfg := spyOn(c.Config())
	s := open(t, cfg)
	resume := spy.stall(t, getting(s, "k"))
	set(t, writer, "k", "new")

	var response store.GetResponse
	read := func(ctx context.Context) (err error) {
		response, err = s.Get(ctx, "k", store.GetOptions{})
		return err
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancelled := queue(ctx, t, read)
	cancel()
	require.ErrorIs(t, receive(t, cancelled), context.Canceled)
	late := queue(t.Context(), t, read)
	resume()
	require.NoError(t, receive(t, late))
	assert.Equal(t, "new", string(response.KV.Value))
}

func TestOneBadGetFailsNoOther(t *testing.T) {
	c, _ := start(t, etcdtest.WithAuth())
	fill(t, c, []string{"/app/a", "/app/b", "/secret"}, 1)
	fill(t, c, []string{"/app/huge"}, 200_000)
	spy, cfg := spyOn(addUser(t, c, "/app/"))
	cfg.MaxCallRecvMsgSize = 100_000
	s := open(t, cfg)
	for bad, class := range map[string]error{"/secret": store.ErrPermission, "/app/huge": store.ErrTooLarge} {
		errs := getTogether(t, spy, s, []string{"/app/a", bad, "/app/b"})
		require.NoError(t, errs[0])
		require.ErrorIs(t, errs[1], class)
		require.NoError(t, errs[2])

		_, err := s.GetMany(t.Context(), []string{"/app/a", bad, "/app/b"}, store.GetOptions{})
		require.ErrorIs(t, err, class)
		require.ErrorContains(t, err, bad)
	}
}

func TestSharedGetsLearnTheServersLimit(t *testing.T) {
	c, _ := start(t, etcdtest.WithFlags("--max-txn-ops=8"))
	keys := numbered("/k/", 64)
	for chunk := range slices.Chunk(keys, 8) {
		fill(t, c, chunk, 1)
	}
	spy, cfg := spyOn(c.Config())
	s := open(t, cfg)
	for range 4 {
		assert.Equal(t, make([]error, len(keys)), getTogether(t, spy, s, keys))
	}
	assert.Equal(t, 8, spy.largestTxn())
}

// refuseTxns acts as a server does that takes no read-only transactions.
func refuseTxns(cfg clientv3.Config) clientv3.Config {
	return intercept(cfg, func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName {
			return status.Error(codes.InvalidArgument, "unsupported transaction")
		}
		return call()
	})
}

func TestSharedGetsStopWhereTheyAreRefused(t *testing.T) {
	c, _ := start(t)
	keys := numbered("/k/", 50)
	fill(t, c, keys, 1)
	spy, cfg := spyOn(c.Config())
	s := open(t, refuseTxns(cfg))
	assert.Equal(t, make([]error, len(keys)), getTogether(t, spy, s, keys))
	concurrently(len(keys), func(i int) { assert.NoError(t, second(s.Get(t.Context(), keys[i], store.GetOptions{}))) })
	many, err := s.GetMany(t.Context(), keys, store.GetOptions{})
	require.NoError(t, err)
	assert.Equal(t, keys, keysOf(many.Kvs))
	assert.Equal(t, 1, spy.count("Txn"))
}

func TestStuckGetsDoNotBlockTheRest(t *testing.T) {
	c, _ := start(t)
	var stuck atomic.Int64
	s := open(t, intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.KV_Range_FullMethodName && stuck.Add(1) <= 2 {
			<-t.Context().Done()
		}
		return call()
	}))
	for range 2 {
		background(func() error { return second(s.Get(t.Context(), "k", store.GetOptions{})) })
	}
	eventually(t, "both are stuck", func() bool { return stuck.Load() == 2 })
	require.NoError(t, second(s.Get(within(t, 10*time.Second), "k", store.GetOptions{})))
}
