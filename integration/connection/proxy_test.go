package connection

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestThroughGRPCProxy(t *testing.T) {
	c, _ := rig.Start(t)
	keys := rig.Numbered("/p/", 300)
	rig.Fill(t, c, keys, 1)
	s := rig.Open(t, rig.ViaProxy(t, c), store.WithReceipts(rig.ReceiptPrefix))
	w := rig.WatchInBackground(t, s, "k", store.WatchOptions{})
	written := rig.Set(t, s, "k", "v")
	assert.Equal(t, written, w.Next(t).Revision)
	kvs, _ := rig.AllPages(t, s, "/p/", store.ListOptions{})
	assert.Equal(t, keys, rig.KeysOf(kvs))
	rig.Concurrently(len(keys), func(i int) {
		found, err := s.Get(t.Context(), keys[i], store.GetOptions{})
		assert.NoError(t, err)
		assert.Equal(t, keys[i], string(found.KV.GetKey()))
	})
	require.NoError(t, rig.Second(s.Leases(rig.LeasePrefix).Renew(t.Context(), rig.Acquire(t, s, "a", time.Minute).Lease())))
	_, err := s.OptimisticPut(t.Context(), "leased", nil, 0, store.PutOptions{LeaseID: 1})
	require.ErrorIs(t, err, store.ErrLeaseNotFound)
	require.NotErrorIs(t, err, store.ErrOutcomeUnknown)
}

func TestProxyOfACutOffMemberIsSetAside(t *testing.T) {
	t.Parallel()
	c, _ := rig.StartThree(t)
	cfg := rig.ViaProxy(t, c)
	cfg.Endpoints = cfg.Endpoints[1:]
	s := rig.Open(t, cfg)
	c.Members()[1].Isolate()
	rig.Eventually(t, "it is set aside", func() bool { return rig.Healthy(t, s) == 1 })
	for range 6 {
		require.NoError(t, rig.Getting(s, "k")(rig.Within(t, 5*time.Second)))
	}
}

func TestGatewayThatOnlyFailsIsSetAside(t *testing.T) {
	c, _ := rig.Start(t)
	cfg := c.Config()
	for _, code := range []int{http.StatusInternalServerError, http.StatusForbidden} {
		listener := rig.Listen(t)
		gateway := &http.Server{Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) })}
		gateway.Protocols.SetUnencryptedHTTP2(true)
		go func() { _ = gateway.Serve(listener) }()
		t.Cleanup(func() { _ = gateway.Close() })
		cfg.Endpoints = append(cfg.Endpoints, listener.Addr().String())
	}
	s := rig.Open(t, cfg)
	assert.Equal(t, 1, rig.Healthy(t, s))
	for range 6 {
		assert.Zero(t, rig.Count(t, s, ""))
	}
}

func TestGatewayThatPassesOnlyKeyValueCallsIsUsed(t *testing.T) {
	c, _ := rig.Start(t)
	s := rig.Open(t, rig.Intercept(c.Config(), func(method, _ string, call func() error) error {
		if method == pb.Cluster_MemberList_FullMethodName || method == pb.Maintenance_Status_FullMethodName {
			return status.Error(codes.PermissionDenied, "403 (Forbidden)")
		}
		return call()
	}))
	assert.Positive(t, rig.Set(t, s, "k", "v"))
}

// revisions writes n keys under prefix, or that one key n times, each at a revision of its own.
func revisions(t *testing.T, c *etcdtest.Cluster, prefix string, exactKey bool, n, size int) {
	client, value := rig.EtcdClient(t, c.Config()), strings.Repeat("v", size)
	rig.Concurrently(10, func(caller int) {
		for i := caller; i < n; i += 10 {
			key := prefix
			if !exactKey {
				key += strconv.Itoa(i)
			}
			assert.NoError(t, rig.Second(client.Put(t.Context(), key, value)))
		}
	})
}

func TestWatchThatCatchesUpBehindAProxyMissesNothing(t *testing.T) {
	t.Parallel()
	rig.Slow(t)
	for _, exactKey := range []bool{false, true} {
		t.Run(fmt.Sprint("exactKey=", exactKey), func(t *testing.T) {
			c, direct := rig.Start(t)
			cfg, file := rig.ViaProxy(t, c), filepath.Join(t.TempDir(), "mirror.db")
			s, opts := rig.Open(t, cfg), store.WatchOptions{AfterRevision: rig.Set(t, direct, "/m/", ""), ExactKey: exactKey}
			require.NoError(t, rig.OpenMirror(t, s, file).Close())
			const n = 3500
			paused := rig.WatchInBackground(t, s, "/m/", opts)
			for _, w := range []rig.Watcher{rig.WatchInBackground(t, s, "/m/", opts), rig.WatchInBackground(t, rig.Open(t, cfg), "/m/", opts)} {
				go func() {
					for t.Context().Err() == nil {
						select {
						case <-w.Changes:
						case <-t.Context().Done():
						}
					}
				}()
			}
			revisions(t, c, "/m/", exactKey, n, 4<<10)
			late, m := rig.WatchInBackground(t, s, "/m/", opts), rig.OpenMirror(t, s, file)
			for _, w := range []rig.Watcher{paused, late} {
				for i := range int64(n) {
					require.Equal(t, opts.AfterRevision+1+i, w.Next(t).Revision)
				}
			}
			rig.Mirrored(t, m, direct, opts.AfterRevision+n)
		})
	}
}

func TestCompactedWatchOfAnotherClientOfTheProxyDoesNoHarm(t *testing.T) {
	c, direct := rig.Start(t)
	cfg := rig.ViaProxy(t, c)
	s := rig.Open(t, cfg)
	link, err := etcdtest.NewLink(cfg.Endpoints[0])
	require.NoError(t, err)
	t.Cleanup(link.Close)
	link.SetLatency(20 * time.Millisecond)
	rival := rig.EtcdClient(t, clientv3.Config{Endpoints: []string{link.Endpoint()}})
	rig.CompactAll(t, direct)
	for exactKey, opts := range map[bool][]clientv3.OpOption{true: {clientv3.WithRev(1)}, false: {clientv3.WithRev(1), clientv3.WithPrefix()}} {
		w := rig.WatchInBackground(t, s, "k", store.WatchOptions{ExactKey: exactKey})
		for range 3 {
			// The proxy can merge the rival's watch with its previous one, which etcd has ended. The rival
			// then hears nothing, and has to watch again.
			rig.Eventually(t, "the rival's watch is compacted", func() bool {
				ctx := rig.Within(t, 2*time.Second)
				compacted := rival.Watch(ctx, "k", opts...)
				for len(compacted) == 0 && ctx.Err() == nil {
					require.Equal(t, rig.Set(t, direct, "k", "v"), w.Next(t).Revision)
				}
				return (<-compacted).CompactRevision != 0
			})
		}
		require.Equal(t, rig.Set(t, direct, "k", "v"), w.Next(t).Revision)
	}
}

func TestWatchBehindAProxyHasItsKeysAndNeedsNoMorePermission(t *testing.T) {
	c, root := rig.Start(t, etcdtest.WithAuth())
	cfg := rig.AddUser(t, c, "/app/")
	require.NoError(t, rig.Second(rig.EtcdClient(t, c.Config()).RoleGrantPermission(t.Context(), "app", "/one", "", clientv3.PermissionType(clientv3.PermRead))))
	cfg.Endpoints = rig.ViaProxy(t, c).Endpoints
	s := rig.Open(t, cfg)
	prefix := rig.WatchInBackground(t, s, "/app/", store.WatchOptions{})
	key, only := rig.WatchInBackground(t, s, "/app/k", store.WatchOptions{ExactKey: true}), rig.WatchInBackground(t, s, "/one", store.WatchOptions{ExactKey: true})
	for _, name := range []string{"/app/k\x00", "/app/\xff\xff\xff"} {
		assert.Equal(t, rig.Set(t, root, name, ""), prefix.Next(t).Revision)
	}
	assert.Equal(t, rig.Set(t, root, "/app/k", ""), key.Next(t).Revision)
	assert.Equal(t, rig.Set(t, root, "/one", ""), only.Next(t).Revision)
}

func readsTwo(first, second string, got *string) func(*store.Tx) error {
	return func(tx *store.Tx) error {
		_, _ = tx.Get(first) // the Tx remembers an error
		kv, err := tx.Get(second)
		*got = string(kv.GetValue())
		return err
	}
}

func TestTransactDoesNotReadALostHistoryFromTheProxy(t *testing.T) {
	c, _ := rig.Start(t)
	restore, cfg := rig.BackUp(t, c.Members()[0]), rig.ViaProxy(t, c)
	for _, value := range []string{"lost", "true"} {
		rig.Set(t, rig.Open(t, c.Config()), "b", value)
		var got string
		require.NoError(t, rig.Second(rig.Transact(t, rig.Open(t, cfg), readsTwo("a", "b", &got))))
		assert.Equal(t, value, got)
		restore()
	}
}

func TestTransactDoesNotReadAForbiddenKeyFromTheProxy(t *testing.T) {
	c, root := rig.Start(t, etcdtest.WithAuth())
	user, proxied := rig.AddUser(t, c, "/app/"), rig.ViaProxy(t, c)
	user.Endpoints = proxied.Endpoints
	rig.Set(t, root, "/secret", "hunter2")
	var got string
	require.NoError(t, rig.Second(rig.Transact(t, rig.Open(t, proxied), readsTwo("/app/a", "/secret", &got))))
	require.ErrorIs(t, rig.Second(rig.Transact(t, rig.Open(t, user), readsTwo("/app/a", "/secret", &got))), store.ErrPermission)
}
