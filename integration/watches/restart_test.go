package watches

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// onEachAPI runs test on NewClient and on the Store, each with a cluster of its own.
func onEachAPI(t *testing.T, test func(t *testing.T, connect func(clientv3.Config) api)) {
	t.Parallel()
	for _, name := range []string{"NewClient", "Store"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, func(cfg clientv3.Config) api { return connectTo(t, name, cfg) })
		})
	}
}

// eventsOf starts a watch of a prefix, and returns a function that waits for the revision of its next
// event, or for its error.
func eventsOf(t *testing.T, a api, prefix string, start int64) func() (int64, error) {
	items := make(chan item, 100)
	go a.watch(t.Context(), spec{key: prefix, prefix: true, start: start}, func(i item) bool {
		if len(i.events) > 0 || i.err != nil {
			items <- i
		}
		return true
	})
	var queued []int64
	return func() (revision int64, _ error) {
		for len(queued) == 0 {
			next := rig.Receive(t, items)
			if next.err != nil {
				return 0, next.err
			}
			for _, event := range next.events {
				queued = append(queued, event.Kv.ModRevision)
			}
		}
		revision, queued = queued[0], queued[1:]
		return revision, nil
	}
}

func expect(t *testing.T, next func() (int64, error), revision int64) {
	t.Helper()
	got, err := next()
	require.NoError(t, err)
	require.Equal(t, revision, got)
}

func TestWatchBesideAnotherOfItsRangeGetsWhatItWouldAlone(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
	writer, client := rig.Open(t, c.Config()), rig.NewClient(t, c.Config())
	first := rig.Set(t, writer, "k", "")
	client.Watch(ctx, "k", clientv3.WithRev(first+100))
	plain := client.Watch(ctx, "k")
	assert.Equal(t, rig.Set(t, writer, "k", ""), rig.Receive(t, plain).Events[0].Kv.ModRevision, "beside one that starts in the future")

	peers := rig.Receive(t, rig.EtcdClient(t, c.Config()).Watch(ctx, "k", clientv3.WithRev(first)))
	assert.Equal(t, fmt.Sprint(peers), fmt.Sprint(rig.Receive(t, client.Watch(ctx, "k", clientv3.WithRev(first)))), "from the past")
}

func TestCompactedWatchIsRefusedBesideAQuietOne(t *testing.T) {
	onEachAPI(t, func(t *testing.T, connect func(clientv3.Config) api) {
		c := etcdtest.New(t)
		writer, a := rig.Open(t, c.Config()), connect(c.Config())
		written := rig.Set(t, writer, "k", "")
		quiet := eventsOf(t, a, "k", written)
		expect(t, quiet, written)
		rig.CompactAll(t, writer)
		assert.True(t, isCompacted(rig.Second(eventsOf(t, a, "k", written+1)())))
		expect(t, quiet, rig.Set(t, writer, "k", ""))
	})
}

func TestWatchThatHasCaughtUpOutlastsACompaction(t *testing.T) {
	onEachAPI(t, func(t *testing.T, connect func(clientv3.Config) api) {
		c := etcdtest.New(t)
		writer := rig.Open(t, c.Config())
		link, cfg := rig.OwnLink(t, c)
		link.SetLatency(20 * time.Millisecond) // so that the compaction comes before any new watch would
		a := connect(cfg)
		for round := range 3 {
			key := fmt.Sprint("/", round)
			var written []int64
			for range 40 {
				written = append(written, rig.Set(t, writer, key, ""))
			}
			next := eventsOf(t, a, key, written[0])
			for _, revision := range written {
				expect(t, next, revision)
			}
			rig.CompactAll(t, writer)
			expect(t, next, rig.Set(t, writer, key, ""))
		}
	})
}

func TestNewTokenRestartsNoWatch(t *testing.T) {
	onEachAPI(t, func(t *testing.T, connect func(clientv3.Config) api) {
		c := etcdtest.New(t, etcdtest.WithAuth())
		writer, root := rig.Open(t, c.Config()), rig.EtcdClient(t, c.Config())
		seen, cfg := rig.CountTraffic(rig.AddUser(t, c, "/"))
		a := connect(cfg)
		written := rig.Set(t, writer, "/quiet", "")
		quiet := eventsOf(t, a, "/quiet", written)
		expect(t, quiet, written)
		for round := range 3 {
			require.NoError(t, rig.Second(root.UserChangePassword(t.Context(), cfg.Username, cfg.Password)), "which ends its tokens")
			rig.CompactAll(t, writer)
			written := rig.Set(t, writer, fmt.Sprint("/", round), "")
			expect(t, eventsOf(t, a, fmt.Sprint("/", round), written), written)
		}
		expect(t, quiet, rig.Set(t, writer, "/quiet", ""))
		assert.Equal(t, 4, seen.Count(pb.Auth_Authenticate_FullMethodName))
	})
}

func TestWatchesOutlastAuthBeingTurnedOnAndOff(t *testing.T) {
	onEachAPI(t, func(t *testing.T, connect func(clientv3.Config) api) {
		c := etcdtest.New(t, etcdtest.WithAuth())
		writer, root := rig.Open(t, c.Config()), rig.EtcdClient(t, c.Config())
		link, cfg := rig.OwnLink(t, c)
		a, written := connect(cfg), rig.Set(t, writer, "k", "")
		watches := []func() (int64, error){eventsOf(t, a, "k", written)}
		expect(t, watches[0], written)
		for round := range 4 {
			if round%2 == 0 {
				require.NoError(t, rig.Second(root.AuthDisable(t.Context())))
			} else {
				require.NoError(t, rig.Second(root.AuthEnable(t.Context())))
			}
			if round >= 2 {
				link.Cut()
				link.Heal()
			}
			written := rig.Set(t, writer, "k", "")
			watches = append(watches, eventsOf(t, a, "k", written))
			for _, next := range watches {
				expect(t, next, written)
			}
		}
	})
}

// highestMark follows the answers to progress requests on a connection.
func highestMark(cfg clientv3.Config) (*atomic.Int64, clientv3.Config) {
	var highest atomic.Int64
	_, cfg = rig.MeterOn(cfg, func(m proto.Message) int {
		if r, ok := m.(*pb.WatchResponse); ok && r.WatchId == clientv3.InvalidWatchID && !r.Created {
			highest.Store(r.Header.Revision)
		}
		return 0
	})
	return &highest, cfg
}

func TestQuietWatchResumesAfterACompactionThoughAnotherIsRefused(t *testing.T) {
	t.Parallel()
	c, ctx := etcdtest.New(t, etcdtest.WithAuth()), rig.Within(t, rig.Patience)
	rig.NeedsProgress(t, c)
	writer, root := rig.Open(t, c.Config()), rig.EtcdClient(t, c.Config())
	link, cfg := rig.OwnLink(t, c)
	user := rig.AddUser(t, c, "/quiet/", "/revoked/")
	cfg.Username, cfg.Password = user.Username, user.Password
	mark, cfg := highestMark(cfg)
	client := rig.NewClient(t, cfg)
	before := rig.Set(t, writer, "/quiet/k", "before")
	quiet, revoked := client.Watch(ctx, "/quiet/k"), client.Watch(ctx, "/revoked/k")
	client.Watch(ctx, "/quiet/future", clientv3.WithRev(before+1000))

	rig.CompactAll(t, writer)
	rig.Eventually(t, "a mark has come", func() bool { return mark.Load() == before+2 })
	require.NoError(t, rig.Second(root.RoleRevokePermission(ctx, "app", "/revoked/", "/revoked0")))
	link.Cut()
	written := rig.Set(t, writer, "/quiet/k", "after")
	link.Heal()
	refusal := rig.Receive(t, revoked)
	require.ErrorContains(t, refusal.Err(), rpctypes.ErrPermissionDenied.Error())
	for _, revision := range []int64{written, rig.Set(t, writer, "/quiet/k", "")} {
		next := rig.Receive(t, quiet)
		require.NoError(t, next.Err())
		require.NotEmpty(t, next.Events, "it has not asked for progress")
		if assert.Equal(t, revision, next.Events[0].Kv.ModRevision); len(next.Events) > 1 {
			break
		}
	}
}

func TestClientsWatchLeavesASickMemberAndRepeatsNothing(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	for name, sicken := range map[string]func(*etcdtest.Member){"frozen": (*etcdtest.Member).Freeze, "isolated": (*etcdtest.Member).Isolate} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _ := rig.StartThree(t)
			cfg := c.Config()
			writer := rig.Open(t, clientv3.Config{Endpoints: cfg.Endpoints[:2]})
			cfg.Endpoints = cfg.Endpoints[2:]
			client := rig.NewClient(t, cfg)
			require.NoError(t, rig.Second(client.Put(t.Context(), "k", "before the watch")))
			events := client.Watch(t.Context(), "k")
			client.SetEndpoints(c.Config().Endpoints...)
			sicken(c.Members()[2])
			assert.Equal(t, rig.Set(t, writer, "k", ""), rig.Receive(t, events).Events[0].Kv.ModRevision)
		})
	}
}

func TestEachBacklogIsFetchedOnce(t *testing.T) {
	rig.Slow(t)
	// Together they are larger than the Store's bound on memory.
	for name, size := range map[string]int{"large values": 16 << 10, "small values": 4000} {
		t.Run(name, func(t *testing.T) {
			const watches, backlog = 20, 8 << 20
			c := etcdtest.New(t)
			var consumed, held atomic.Int64
			var fetched *rig.Meter
			fetched, cfg := rig.MeterOn(c.Config(), func(m proto.Message) (bytes int) {
				if r, ok := m.(*pb.WatchResponse); ok {
					held.Store(max(held.Load(), fetched.Total.Load()-consumed.Load()))
					bytes = len(r.Events) * size
				}
				return bytes
			})
			s := rig.Open(t, cfg)
			for i := range watches {
				rig.Fill(t, c, rig.Numbered(fmt.Sprint("/", i, "/"), backlog/size), size)
			}
			rig.Concurrently(watches, func(i int) {
				left := backlog / size
				for changes, err := range s.Watch(rig.Within(t, rig.Patience), fmt.Sprint("/", i, "/"), store.WatchOptions{AfterRevision: 1}) {
					consumed.Add(int64(len(changes.Events) * size))
					if left -= len(changes.Events); !assert.NoError(t, err) || left == 0 {
						break
					}
					rig.Lasting(context.Background(), time.Duration(len(changes.Events))*time.Second/time.Duration(backlog/size))
				}
			})
			assert.Less(t, fetched.Total.Load(), int64(watches*backlog*11/10))
			assert.Less(t, held.Load(), int64(128<<20))
		})
	}
}

func TestWatchesOfOneBacklogFetchItOnce(t *testing.T) {
	c, _ := rig.Start(t)
	keys := rig.Numbered("/k/", 2000)
	rig.Fill(t, c, keys, 1)
	link, cfg := rig.OwnLink(t, c)
	link.SetLatency(200 * time.Millisecond) // so that all have started before the first message
	seen, cfg := rig.CountTraffic(cfg)
	s := rig.Open(t, cfg)
	rig.Concurrently(20, func(int) {
		w := rig.WatchInBackground(t, s, "/k/", store.WatchOptions{AfterRevision: 1})
		for events := 0; events < len(keys); {
			events += len(w.Next(t).Events)
		}
	})
	assert.Equal(t, len(keys), seen.Count("events"))
}

func TestRawWatchStreamGetsEtcdsResponses(t *testing.T) {
	t.Parallel()
	create := func(r *pb.WatchCreateRequest) *pb.WatchRequest {
		return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: r}}
	}
	k := []byte("k")
	c, ctx := etcdtest.New(t), rig.Within(t, rig.Patience)
	written := rig.Set(t, rig.Open(t, c.Config()), "k", "")
	var transcripts [2][]string
	for i, client := range []*clientv3.Client{rig.EtcdClient(t, c.Config()), rig.NewClient(t, c.Config())} {
		stream := rig.Must(pb.NewWatchClient(client.ActiveConnection()).Watch(ctx))
		for _, step := range []struct {
			request *pb.WatchRequest
			replies int
		}{
			{create(&pb.WatchCreateRequest{Key: k, StartRevision: written}), 2},
			{create(&pb.WatchCreateRequest{Key: k, RangeEnd: []byte("a")}), 1},
			{create(&pb.WatchCreateRequest{Key: k, WatchId: 1}), 1},
			{create(&pb.WatchCreateRequest{Key: k, WatchId: 1}), 1},
			{create(&pb.WatchCreateRequest{}), 1},
			{&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}, 1},
			{&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: 7}}}, 0},
			{&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: 1}}}, 1},
		} {
			require.NoError(t, stream.Send(step.request))
			for range step.replies {
				transcripts[i] = append(transcripts[i], rig.Must(stream.Recv()).String())
			}
		}
	}
	assert.Equal(t, transcripts[0], transcripts[1])
}
