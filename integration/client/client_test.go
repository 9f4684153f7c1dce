package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// onBothClients runs test on etcd's client too, which shows that it asks for what that does.
func onBothClients(t *testing.T, test func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error))) {
	t.Parallel()
	for name, connect := range map[string]func(clientv3.Config) (*clientv3.Client, error){
		"etcd": clientv3.New, "modrev": func(cfg clientv3.Config) (*clientv3.Client, error) { return store.NewClient(cfg) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, func(cfg clientv3.Config) (*clientv3.Client, error) {
				client, err := connect(cfg)
				if err == nil {
					t.Cleanup(func() { _ = client.Close() })
				}
				return client, err
			})
		})
	}
}

func TestClientMakesTheErrorsThatEtcdsDoes(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c := etcdtest.New(t, etcdtest.WithAuth())
		assert.Equal(t, clientv3.ErrNoAvailableEndpoints, rig.Second(connect(clientv3.Config{})))
		cfg := c.Config()
		cfg.Token = "t"
		assert.Equal(t, clientv3.ErrMutuallyExclusiveCfg, rig.Second(connect(cfg)))
		cfg = c.Config()
		cfg.Password = "wrong"
		assert.Equal(t, rpctypes.ErrAuthFailed, rig.Second(connect(cfg)))

		client := rig.Must(connect(c.Config()))
		c.Members()[0].Stop()
		cfg = c.Config()
		cfg.DialTimeout = 100 * time.Millisecond
		assert.Equal(t, context.DeadlineExceeded, rig.Second(connect(cfg)))
		cfg.Username, cfg.Password = "", ""
		unconnected := rig.Must(connect(cfg))
		for _, call := range []func(context.Context) error{
			func(ctx context.Context) error { return rig.Second(unconnected.Get(ctx, "k")) },
			func(ctx context.Context) error { return rig.Second(unconnected.Put(ctx, "k", "")) },
			func(ctx context.Context) error { return rig.Second(unconnected.Grant(ctx, 5)) },
			func(ctx context.Context) error { return rig.Second(unconnected.KeepAliveOnce(ctx, 1)) },
			func(ctx context.Context) error { return rig.Second(unconnected.MemberList(ctx)) },
		} {
			assert.Equal(t, context.DeadlineExceeded, call(rig.Within(t, 100*time.Millisecond)))
		}
		require.NoError(t, client.Close())
		assert.True(t, clientv3.IsConnCanceled(rig.Second(client.Get(t.Context(), "k"))))
	})
}

func TestClientsConnectionHasAStateAndTakesCallOptions(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
		client := rig.Must(connect(c.Config()))
		cc, get := client.ActiveConnection(), &pb.RangeRequest{Key: []byte("k")}
		require.NoError(t, rig.Second(client.Put(ctx, "k", strings.Repeat("v", 1000))))
		rig.Eventually(t, "it is ready", func() bool { return cc.GetState() == connectivity.Ready })

		var header metadata.MD
		require.NoError(t, rig.Second(pb.NewKVClient(cc).Range(ctx, get, grpc.Header(&header))))
		assert.NotEmpty(t, header)
		assert.Equal(t, codes.ResourceExhausted, status.Code(rig.Second(pb.NewKVClient(cc).Range(ctx, get, grpc.MaxCallRecvMsgSize(500)))))

		c.Members()[0].Link().Cut()
		rig.Eventually(t, "it fails", func() bool {
			cc.Connect()
			return cc.GetState() == connectivity.TransientFailure
		})
		assert.Equal(t, codes.Unavailable, status.Code(rig.Second(pb.NewKVClient(cc).Range(ctx, get))))
		c.Members()[0].Link().Heal()
		require.NoError(t, rig.Second(client.Get(ctx, "k")))

		require.NoError(t, cc.Close())
		assert.Equal(t, codes.Canceled, status.Code(rig.Second(client.Get(ctx, "k"))))
	})
}

func TestClientOutlivesItsContextAndKeepsItsInterceptors(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		cfg, ctx := etcdtest.New(t, etcdtest.WithAuth()).Config(), rig.Within(t, rig.Patience)
		var seen sync.Map // the API version, by method
		intercept := func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			md, _ := metadata.FromOutgoingContext(ctx)
			if r, ok := request.(*pb.HashKVRequest); ok && r.Revision == 1 || path.Base(method) == "Put" {
				seen.Store(path.Base(method), md.Get(rpctypes.MetadataClientAPIVersionKey))
			}
			return next(ctx, method, request, reply, cc, opts...)
		}
		cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(intercept)}
		var cancel context.CancelFunc
		cfg.Context, cancel = context.WithCancel(ctx)
		client := rig.Must(connect(cfg))
		cancel()
		require.Error(t, client.Ctx().Err())
		require.NoError(t, rig.Second(client.Put(ctx, "k", "")))
		require.NoError(t, rig.Second(client.HashKV(ctx, cfg.Endpoints[0], 1)))
		for _, method := range []string{"Put", "HashKV"} {
			version, _ := seen.LoadAndDelete(method)
			assert.Len(t, version, 1, method)
		}

		cfg.Context, cfg.DialOptions = nil, []grpc.DialOption{grpc.WithUnaryInterceptor(intercept)}
		require.NoError(t, rig.Second(rig.Must(connect(cfg)).HashKV(ctx, cfg.Endpoints[0], 1)))
		_, intercepted := seen.Load("HashKV")
		assert.True(t, intercepted)
	})
}

func TestClientFollowsItsEndpoints(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, other, ctx := etcdtest.New(t, etcdtest.WithMembers(3)), etcdtest.New(t), rig.Within(t, rig.Patience)
		cfg, all := c.Config(), c.Config().Endpoints
		cfg.Endpoints = all[:1]
		client := rig.Must(connect(cfg))
		events, answered := client.Watch(ctx, "k"), map[uint64]bool{}
		for _, endpoint := range all {
			client.SetEndpoints(endpoint)
			answered[rig.Must(client.Put(ctx, "k", "")).Header.MemberId] = true
			assert.Len(t, rig.Receive(t, events).Events, 1)
		}
		assert.Len(t, answered, 3)
		require.NoError(t, client.Sync(ctx))
		assert.ElementsMatch(t, all, client.Endpoints())
		client.SetEndpoints(other.Config().Endpoints...)
		assert.Zero(t, rig.Must(client.Get(rig.Within(t, 15*time.Second), "k")).Count)

		cfg.AutoSyncInterval = 20 * time.Millisecond
		client = rig.Must(connect(cfg))
		rig.Eventually(t, "it has all endpoints", func() bool { return len(client.Endpoints()) == 3 })
		c.Members()[0].Link().Cut()
		require.NoError(t, rig.Second(client.Get(ctx, "k")))
	})
}

func TestClientIsServedWithoutAQuorum(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, ctx := etcdtest.New(t, etcdtest.WithMembers(3)), rig.Within(t, rig.Patience)
		cfg := c.Config()
		cfg.Endpoints = cfg.Endpoints[:1]
		client := rig.Must(connect(cfg))
		put := rig.Must(client.Put(ctx, "k", "v"))
		renewals := rig.Must(client.KeepAlive(clientv3.WithRequireLeader(ctx), rig.Must(client.Grant(ctx, 600)).ID))
		rig.Receive(t, renewals)
		c.Members()[0].Isolate()
		assert.Nil(t, rig.Receive(t, renewals), "it required a leader")

		assert.Len(t, rig.Receive(t, client.Watch(ctx, "k", clientv3.WithRev(put.Header.Revision))).Events, 1)
		read := rig.Must(client.Txn(ctx).Then(clientv3.OpGet("k", clientv3.WithSerializable())).Commit())
		assert.Len(t, read.Responses[0].GetResponseRange().Kvs, 1)
		assert.Positive(t, rig.Must(io.Copy(io.Discard, rig.Must(client.SnapshotWithVersion(ctx)).Snapshot)))
	})
}

func TestClientsWatchesTakeEtcdsOptions(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, ctx := etcdtest.New(t, etcdtest.WithAuth()), rig.Within(t, rig.Patience)
		root, client := rig.EtcdClient(t, c.Config()), rig.Must(connect(rig.AddUser(t, c, "/app/")))
		deletes := client.Watch(ctx, "/app/", clientv3.WithPrefix(), clientv3.WithFilterPut(), clientv3.WithPrevKV(), clientv3.WithCreatedNotify())
		assert.True(t, rig.Receive(t, deletes).Created)
		first := rig.Must(root.Put(ctx, "/app/k", "v")).Header.Revision
		require.NoError(t, rig.Second(root.Delete(ctx, "/app/k")))
		assert.Equal(t, "v", string(rig.Receive(t, deletes).Events[0].PrevKv.Value))

		last := rig.Must(root.Put(ctx, "/elsewhere", "")).Header.Revision
		require.NoError(t, client.RequestProgress(ctx))
		progress := rig.Receive(t, deletes)
		assert.True(t, progress.IsProgressNotify())
		assert.Equal(t, last, progress.Header.Revision)

		require.NoError(t, rig.Second(root.Compact(ctx, last)))
		compacted := rig.Receive(t, client.Watch(ctx, "/app/k", clientv3.WithRev(first)))
		assert.Equal(t, rpctypes.ErrCompacted, compacted.Err())
		assert.Equal(t, last, compacted.CompactRevision)

		future := client.Watch(ctx, "/app/k", clientv3.WithRev(last+2))
		for _, value := range []string{"early", "wanted"} {
			require.NoError(t, rig.Second(root.Put(ctx, "/app/k", value)))
		}
		assert.Equal(t, "wanted", string(rig.Receive(t, future).Events[0].Kv.Value))
		refused := rig.Receive(t, client.Watch(ctx, "/other"))
		require.ErrorContains(t, refused.Err(), "permission denied")
	})
}

func TestClientsWatchEndsWhenTheClusterIsRestored(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
	restore, client := rig.BackUp(t, c.Members()[0]), rig.NewClient(t, c.Config())
	events := client.Watch(ctx, "k")
	for range 5 {
		require.NoError(t, rig.Second(client.Put(ctx, "k", "")))
		rig.Receive(t, events)
	}
	restore()
	ended := rig.Receive(t, events)
	assert.Equal(t, rpctypes.ErrFutureRev, ended.Err(), "etcd's client would wait, and miss the next five writes")
}

func TestClientBatchesGetsAndKeepsWatchesAndRenewalsOnOneStream(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
	keys := rig.Numbered("/k/", 100)
	rig.Fill(t, c, keys, 10)
	spy, cfg := rig.SpyOn(c.Config())
	seen, cfg := rig.CountTraffic(rig.ViaGateway(t, cfg))
	client := rig.NewClient(t, cfg)
	require.NoError(t, rig.Second(client.Get(ctx, keys[0])))

	resume := spy.Stall(t, func(ctx context.Context) error { return rig.Second(client.Get(ctx, keys[0])) })
	var gets []<-chan error
	for _, key := range keys {
		gets = append(gets, rig.Queue(ctx, t, func(ctx context.Context) error {
			got, err := client.Get(ctx, key)
			if err == nil && string(got.Kvs[0].Key) != key {
				return errors.New("it got another key")
			}
			return err
		}))
	}
	resume()
	for _, get := range gets {
		require.NoError(t, rig.Receive(t, get))
	}
	assert.Equal(t, len(keys), spy.LargestTxn())

	watches := make([]clientv3.WatchChan, 200)
	for i := range watches {
		watches[i] = client.Watch(ctx, "/k/", clientv3.WithPrefix())
	}
	require.NoError(t, rig.Second(client.Put(ctx, keys[0], "")))
	for _, events := range watches {
		assert.Len(t, rig.Receive(t, events).Events, 1)
	}
	assert.Equal(t, len(watches), seen.Count("open watches"))
	assert.Equal(t, 1, seen.Count(pb.Watch_Watch_FullMethodName))

	for range 20 {
		rig.Receive(t, rig.Must(client.KeepAlive(ctx, rig.Must(client.Grant(ctx, 60)).ID)))
	}
	assert.Equal(t, 1, seen.Count(pb.Lease_LeaseKeepAlive_FullMethodName))
}

func TestClientsWritesShareARevisionUnlessTheyJoinAnElection(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
	rig.NeedsNesting(t, c) // Older versions share no revisions.
	spy, cfg := rig.SpyOn(c.Config())
	client := rig.NewClient(t, rig.ViaGateway(t, cfg), store.WithSharedRevisionsAcross(func(key string) string { return key }))
	lease := rig.Must(client.Grant(ctx, 600)).ID
	var jams atomic.Int64
	revisions := func(write func(ctx context.Context, key string) (*pb.ResponseHeader, error)) int {
		resume := spy.Stall(t, func(ctx context.Context) error {
			return rig.Second(client.Put(ctx, fmt.Sprint("jam", jams.Add(1)), ""))
		})
		got := make([]int64, 4)
		var writes []<-chan error
		for i := range got {
			writes = append(writes, rig.Queue(ctx, t, func(ctx context.Context) error {
				header, err := write(ctx, fmt.Sprint(jams.Add(1)))
				got[i] = header.GetRevision()
				return err
			}))
		}
		resume()
		for _, w := range writes {
			require.NoError(t, rig.Receive(t, w))
		}
		slices.Sort(got)
		return len(slices.Compact(got))
	}
	assert.Equal(t, 1, revisions(func(ctx context.Context, key string) (*pb.ResponseHeader, error) {
		reply, err := client.Put(ctx, key, "", clientv3.WithLease(lease))
		return (*pb.PutResponse)(reply).GetHeader(), err
	}))
	assert.Equal(t, 4, revisions(func(ctx context.Context, key string) (*pb.ResponseHeader, error) {
		reply, err := client.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(key), "=", 0)).Then(clientv3.OpPut(key, "", clientv3.WithLease(lease))).Commit()
		return (*pb.TxnResponse)(reply).GetHeader(), err
	}))
}

// revoked forgives what etcd answers if Revoke is sent again after its reply was lost.
func revoked(err error) error {
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return nil
	}
	return err
}

func TestClientsRepeatableCallsOutlastAKilledLeader(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c, _ := rig.StartThree(t)
	client := rig.NewClient(t, c.Config())
	rig.Throughout(t, func() {
		c.Members()[0].Stop()
		require.NoError(t, rig.Second(c.Leader(t.Context())))
	}, func(ctx context.Context, _ int) error {
		grant, err := client.Grant(ctx, 60)
		if err == nil {
			err = revoked(rig.Second(client.Revoke(ctx, grant.ID)))
		}
		return err
	}, func(ctx context.Context, _ int) error {
		session, err := concurrency.NewSession(client, concurrency.WithContext(ctx))
		if err == nil {
			err = revoked(session.Close())
		}
		return err
	}, func(ctx context.Context, _ int) error {
		return errors.Join(rig.Second(client.AlarmList(ctx)), rig.Second(client.UserList(ctx)))
	})
}

// watchers returns how many watches the members say that they serve. Embedded members count those of the
// whole process, so a test that calls it cannot be parallel.
func watchers(t *testing.T, c *etcdtest.Cluster) (total int) {
	t.Helper()
	gauge := regexp.MustCompile(`(?m)^etcd_debugging_mvcc_watcher_total (\S+)$`)
	for _, m := range c.Members() {
		request := rig.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, m.Link().Endpoint()+"/metrics", nil))
		request.Close = true
		reply, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		metrics, err := io.ReadAll(reply.Body)
		require.NoError(t, errors.Join(err, reply.Body.Close()))
		found := gauge.FindSubmatch(metrics)
		require.NotNil(t, found)
		total += rig.Must(strconv.Atoi(string(found[1])))
	}
	return total
}

func TestBlockedLockOutlastsAChangeOfLeader(t *testing.T) {
	c, _ := rig.StartThree(t)
	client, ctx := rig.NewClient(t, c.Config()), rig.Within(t, rig.Patience)
	locks := v3lockpb.NewLockClient(client.ActiveConnection())
	lock := func() (*v3lockpb.LockResponse, error) {
		return locks.Lock(ctx, &v3lockpb.LockRequest{Name: []byte("/lock"), Lease: int64(rig.Must(client.Grant(ctx, 600)).ID)}, grpc.WaitForReady(true))
	}
	held, before := rig.Must(lock()), watchers(t, c)
	waiting := rig.Background(func() error { return rig.Second(lock()) })
	// etcd writes the waiter's key, reads the holder's, and then watches it. If the leader changes during
	// that read, etcd itself fails the call.
	rig.Eventually(t, "etcd watches the holder's key", func() bool { return watchers(t, c) > before })
	require.NoError(t, c.MoveLeader(ctx, c.Members()[1]))
	require.NoError(t, rig.Second(client.Put(ctx, "k", "")))
	rig.Lasting(ctx, time.Second) // in which a write would be taken back
	require.NoError(t, rig.Second(locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key})))
	require.NoError(t, rig.Receive(t, waiting))
}

func TestClientMarksEveryKindOfWriteWhoseReplyIsLost(t *testing.T) {
	t.Parallel()
	ctx := store.MarkUnknownOutcomes(rig.Within(t, rig.Patience))
	client := rig.NewClient(t, rig.ViaGateway(t, rig.InterceptMessages(etcdtest.New(t).Config(), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		method, _ := grpc.Method(ctx)
		if err := call(ctx); err != nil || !strings.Contains(method, ".KV/") || rig.IsProbe(request) {
			return err
		}
		return status.Error(codes.Unavailable, "the reply was lost")
	})))
	require.ErrorIs(t, rig.Second(client.Put(ctx, "k", "")), store.ErrOutcomeUnknown)
	require.ErrorIs(t, rig.Second(client.Delete(ctx, "k")), store.ErrOutcomeUnknown)
	require.ErrorIs(t, rig.Second(client.Txn(ctx).Then(clientv3.OpPut("k", "")).Commit()), store.ErrOutcomeUnknown)
	assert.Equal(t, codes.Unavailable, status.Code(rig.Second(client.Put(t.Context(), "k", ""))))
}

func TestClosingOnlyTheStoreEndsItsClients(t *testing.T) {
	c, _ := rig.Start(t)
	dials, cfg := rig.CountDials(c.Config())
	s := rig.Open(t, cfg)
	for range 20 {
		require.NoError(t, rig.Second(rig.Must(s.Kubernetes()).KV.Get(t.Context(), "k", clientv3.WithCountOnly())))
	}
	assert.EqualValues(t, 1, dials.Load(), "a client has no connection of its own")
	client := rig.Must(s.Kubernetes())
	events := client.Watch(t.Context(), "k")
	require.NoError(t, s.Close())
	for range events { // until it is closed; the check for leaked goroutines does the rest
	}
}

func TestClientsWatchesBehindAProxy(t *testing.T) {
	t.Parallel()
	client, ctx := rig.NewClient(t, rig.ViaProxy(t, etcdtest.New(t))), rig.Within(t, rig.Patience)
	watches := []clientv3.WatchChan{client.Watch(ctx, "/k/", clientv3.WithPrefix()), client.Watch(ctx, "/k/", clientv3.WithPrefix())}
	require.NoError(t, rig.Second(client.Put(ctx, "/k/1", "")))
	for _, events := range watches {
		assert.Len(t, rig.Receive(t, events).Events, 1)
	}
	empty := rig.Receive(t, client.Watch(ctx, "/k/", clientv3.WithRange("!")))
	assert.True(t, empty.Canceled)
}

func TestEachProgressRequestGetsAnAnswerOfItsOwnTime(t *testing.T) {
	onBothClients(t, func(t *testing.T, connect func(clientv3.Config) (*clientv3.Client, error)) {
		c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
		link, cfg := rig.OwnLink(t, c)
		link.SetLatency(400 * time.Millisecond)
		client, writer := rig.Must(connect(cfg)), rig.Open(t, c.Config())
		events := client.Watch(ctx, "k")
		require.NoError(t, client.RequestProgress(ctx))
		rig.Lasting(ctx, 280*time.Millisecond) // so that the answer is on its way
		written := rig.Set(t, writer, "elsewhere", "")
		require.NoError(t, client.RequestProgress(ctx))
		for revision := int64(0); revision < written; {
			revision = rig.Receive(t, events).Header.Revision
		}
	})
}
