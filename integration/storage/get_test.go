package storage

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestGetReportsTheRevisionThatWasRead(t *testing.T) {
	_, s := rig.Start(t)
	const key = "\xff\x00/../k "
	first, latest := rig.Set(t, s, key, "1"), rig.Set(t, s, key, "2")
	for asked, want := range map[int64]struct {
		value    string
		revision int64
	}{0: {"2", latest}, first: {"1", first}} {
		response, err := s.Get(t.Context(), key, store.GetOptions{Revision: asked})
		require.NoError(t, err)
		assert.Equal(t, want.value, string(response.KV.Value))
		assert.Equal(t, want.revision, response.Revision)
	}
	assert.Nil(t, rig.Get(t, s, "absent"))

	_, err := s.Get(t.Context(), key, store.GetOptions{Revision: latest + 1})
	require.ErrorIs(t, err, store.ErrFutureRevision)
	rig.CompactAll(t, s)
	_, err = s.Get(t.Context(), key, store.GetOptions{Revision: first})
	require.ErrorIs(t, err, store.ErrCompacted)
	require.ErrorIs(t, err, rpctypes.ErrCompacted)
	require.ErrorContains(t, err, `"\xff\x00/../k "`)
}

func TestGetManyReadsOneRevisionInInputOrder(t *testing.T) {
	c, s := rig.Start(t, etcdtest.WithFlags("--max-txn-ops=100"))
	keys := rig.Numbered("/k/", 500)
	rig.Fill(t, c, keys, 1)
	asked := append(slices.Clone(keys), "absent", keys[3])
	slices.Reverse(asked)

	ctx, stop := context.WithCancel(t.Context())
	writing := rig.Background(func() error {
		for ctx.Err() == nil {
			_, _ = s.Update(ctx, keys[0], rig.Increment, store.UpdateOptions{})
		}
		return nil
	})
	for range 5 {
		response, err := s.GetMany(t.Context(), asked, store.GetOptions{})
		require.NoError(t, err)
		require.Len(t, response.Kvs, len(asked))
		assert.Nil(t, response.Kvs[1])
		assert.Equal(t, asked[2:], rig.KeysOf(response.Kvs[2:]))
		assert.Equal(t, keys[3], string(response.Kvs[0].Key))
		assert.LessOrEqual(t, response.Kvs[len(asked)-1].ModRevision, response.Revision)
	}
	stop()
	require.NoError(t, <-writing)

	none, err := s.GetMany(t.Context(), nil, store.GetOptions{})
	require.NoError(t, err)
	assert.Positive(t, none.Revision)
}

func TestConcurrentGetsShareARequest(t *testing.T) {
	c, _ := rig.Start(t)
	keys := rig.Numbered("/k/", 100)
	rig.Fill(t, c, keys, 1)
	spy, cfg := rig.SpyOn(c.Config())
	assert.Equal(t, make([]error, len(keys)), rig.GetTogether(t, spy, rig.Open(t, cfg), keys))
	assert.Equal(t, 1, spy.Count("Txn"))

	lone := rig.Open(t, cfg, store.WithoutSharedGets())
	rig.Concurrently(len(keys), func(i int) { assert.NoError(t, rig.Getting(lone, keys[i])(t.Context())) })
	assert.Equal(t, 1, spy.Count("Txn"))
}

func TestGetNeverJoinsAnEarlierRequest(t *testing.T) {
	c, writer := rig.Start(t)
	rig.Set(t, writer, "k", "old")
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg)
	resume := spy.Stall(t, rig.Getting(s, "k"))
	rig.Set(t, writer, "k", "new")

	var response store.GetResponse
	read := func(ctx context.Context) (err error) {
		response, err = s.Get(ctx, "k", store.GetOptions{})
		return err
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancelled := rig.Queue(ctx, t, read)
	cancel()
	require.ErrorIs(t, rig.Receive(t, cancelled), context.Canceled)
	late := rig.Queue(t.Context(), t, read)
	resume()
	require.NoError(t, rig.Receive(t, late))
	assert.Equal(t, "new", string(response.KV.Value))
}

func TestOneBadGetFailsNoOther(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithAuth())
	rig.Fill(t, c, []string{"/app/a", "/app/b", "/secret"}, 1)
	rig.Fill(t, c, []string{"/app/huge"}, 200_000)
	spy, cfg := rig.SpyOn(rig.AddUser(t, c, "/app/"))
	cfg.MaxCallRecvMsgSize = 100_000
	s := rig.Open(t, cfg)
	for bad, class := range map[string]error{"/secret": store.ErrPermission, "/app/huge": store.ErrTooLarge} {
		errs := rig.GetTogether(t, spy, s, []string{"/app/a", bad, "/app/b"})
		require.NoError(t, errs[0])
		require.ErrorIs(t, errs[1], class)
		require.NoError(t, errs[2])

		_, err := s.GetMany(t.Context(), []string{"/app/a", bad, "/app/b"}, store.GetOptions{})
		require.ErrorIs(t, err, class)
		require.ErrorContains(t, err, bad)
	}
}

func TestSharedGetsLearnTheServersLimit(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithFlags("--max-txn-ops=8"))
	keys := rig.Numbered("/k/", 64)
	for chunk := range slices.Chunk(keys, 8) {
		rig.Fill(t, c, chunk, 1)
	}
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg)
	for range 4 {
		assert.Equal(t, make([]error, len(keys)), rig.GetTogether(t, spy, s, keys))
	}
	assert.Equal(t, 8, spy.LargestTxn())
}

// refuseTxns acts as a server does that takes no read-only transactions.
func refuseTxns(cfg clientv3.Config) clientv3.Config {
	return rig.Intercept(cfg, func(method, _ string, call func() error) error {
		if method == pb.KV_Txn_FullMethodName {
			return status.Error(codes.InvalidArgument, "unsupported transaction")
		}
		return call()
	})
}

func TestSharedGetsStopWhereTheyAreRefused(t *testing.T) {
	c, _ := rig.Start(t)
	keys := rig.Numbered("/k/", 50)
	rig.Fill(t, c, keys, 1)
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, refuseTxns(cfg))
	assert.Equal(t, make([]error, len(keys)), rig.GetTogether(t, spy, s, keys))
	rig.Concurrently(len(keys), func(i int) { assert.NoError(t, rig.Second(s.Get(t.Context(), keys[i], store.GetOptions{}))) })
	many, err := s.GetMany(t.Context(), keys, store.GetOptions{})
	require.NoError(t, err)
	assert.Equal(t, keys, rig.KeysOf(many.Kvs))
	assert.Equal(t, 1, spy.Count("Txn"))
}

func TestStuckGetsDoNotBlockTheRest(t *testing.T) {
	c, _ := rig.Start(t)
	var stuck atomic.Int64
	s := rig.Open(t, rig.InterceptMessages(c.Config(), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		if _, isRange := request.(*pb.RangeRequest); isRange && !rig.IsProbe(request) && stuck.Add(1) <= 2 {
			<-t.Context().Done()
		}
		return call(ctx)
	}))
	for range 2 {
		rig.Background(func() error { return rig.Second(s.Get(t.Context(), "k", store.GetOptions{})) })
	}
	rig.Eventually(t, "both are stuck", func() bool { return stuck.Load() == 2 })
	require.NoError(t, rig.Second(s.Get(rig.Within(t, 10*time.Second), "k", store.GetOptions{})))
}

func TestInterceptorMayKeepARequest(t *testing.T) {
	c, _ := rig.Start(t)
	var mu sync.Mutex
	copies := map[proto.Message]proto.Message{}
	s := rig.Open(t, rig.InterceptMessages(c.Config(), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		mu.Lock()
		if _, seen := copies[request]; !seen {
			copies[request] = proto.Clone(request)
		}
		mu.Unlock()
		return call(ctx)
	}))
	for _, key := range rig.Numbered("/k/", 20) {
		rig.Set(t, s, key, key)
		require.NoError(t, rig.Second(s.GetMany(t.Context(), []string{key, "/other"}, store.GetOptions{})))
	}
	mu.Lock()
	defer mu.Unlock()
	for request, was := range copies {
		assert.True(t, proto.Equal(was, request), "%v has become %v", was, request)
	}
}
