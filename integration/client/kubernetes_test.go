package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// randomCall returns a call that describes all that it gets back.
func randomCall(ctx context.Context, random *rand.Rand, peer *kubernetes.Client, lease clientv3.LeaseID) func(*kubernetes.Client) (string, error) {
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	prefix := pick("/a/", "/a/", "/ab/", "/a", "b\xff", "")
	key := prefix + pick("", "1", "2", "3", "\xff", "x/y")
	now, _ := peer.Kubernetes.Get(ctx, key+"?", kubernetes.GetOptions{})
	current, _ := peer.Kubernetes.Get(ctx, key, kubernetes.GetOptions{})
	revision := []int64{0, 0, 0, -1, now.Revision + 1, max(1, now.Revision-random.Int64N(60))}[random.IntN(6)]
	expected := []int64{0, -1, now.Revision, current.KV.GetModRevision(), current.KV.GetModRevision()}[random.IntN(5)]
	getOnFailure := random.IntN(2) == 0

	switch n := random.IntN(100); {
	case n < 20:
		return func(c *kubernetes.Client) (string, error) {
			return describe(c.Kubernetes.Get(ctx, key, kubernetes.GetOptions{Revision: revision}))
		}
	case n < 45:
		opts := kubernetes.ListOptions{Revision: revision, Limit: random.Int64N(5) - 1, Continue: pick("", key, key+"\x00")}
		return func(c *kubernetes.Client) (string, error) { return describe(c.Kubernetes.List(ctx, prefix, opts)) }
	case n < 50:
		return func(c *kubernetes.Client) (string, error) {
			return describe(c.Kubernetes.Count(ctx, prefix, kubernetes.CountOptions{}))
		}
	case n < 85:
		value := []byte(pick("", "v", "\x00\xff"))
		if random.IntN(100) == 0 {
			value = make([]byte, 1600<<10)
		}
		opts := kubernetes.PutOptions{GetOnFailure: getOnFailure, LeaseID: []clientv3.LeaseID{0, 0, lease, lease + 1}[random.IntN(4)]}
		return func(c *kubernetes.Client) (string, error) {
			return describe(c.Kubernetes.OptimisticPut(ctx, key, value, expected, opts))
		}
	case n < 99:
		return func(c *kubernetes.Client) (string, error) {
			return describe(c.Kubernetes.OptimisticDelete(ctx, key, expected, kubernetes.DeleteOptions{GetOnFailure: getOnFailure}))
		}
	default:
		return func(c *kubernetes.Client) (string, error) {
			return "compact", rig.Second(c.Compact(ctx, max(1, now.Revision-20), clientv3.WithCompactPhysical()))
		}
	}
}

func describe[T any](response T, err error) (string, error) {
	return fmt.Sprintf("%T%+v", response, response), err
}

func TestKubernetesMatchesEtcdsClient(t *testing.T) {
	rig.Slow(t)
	_, s := rig.Start(t)
	ours := rig.KubernetesClient(t, s)
	peer, err := kubernetes.New(etcdtest.New(t).Config())
	require.NoError(t, err)
	defer func() { _ = peer.Close() }()
	const lease = 7
	for _, c := range []*kubernetes.Client{ours, peer} {
		require.NoError(t, rig.Second(pb.NewLeaseClient(c.ActiveConnection()).LeaseGrant(t.Context(), &pb.LeaseGrantRequest{ID: lease, TTL: 3600})))
	}

	random, errorsSeen := rand.New(rand.NewPCG(3, 3)), map[error]bool{}
	for i := range 1500 {
		call := randomCall(t.Context(), random, peer, lease)
		want, wantErr := call(peer)
		got, gotErr := call(ours)
		require.Equal(t, want, got, "call %d", i)
		require.True(t, wantErr == gotErr, "call %d: want %#v, got %#v", i, wantErr, gotErr) //nolint:errorlint // the API server uses ==
		errorsSeen[gotErr] = true
	}
	for _, err := range []error{rpctypes.ErrCompacted, rpctypes.ErrFutureRev, rpctypes.ErrEmptyKey, rpctypes.ErrLeaseNotFound, rpctypes.ErrRequestTooLarge} {
		assert.Contains(t, errorsSeen, err)
	}
}

func TestKubernetesContinueStaysInThePrefix(t *testing.T) {
	c, s := rig.Start(t)
	rig.Fill(t, c, []string{"/a/1", "/b/1", "/b/2"}, 1)
	client := rig.KubernetesClient(t, s).Kubernetes
	page, err := client.List(t.Context(), "/b/", kubernetes.ListOptions{Continue: "1\x00"})
	require.NoError(t, err)
	assert.Equal(t, []string{"/b/2"}, rig.KeysOf(page.Kvs))
	_, err = client.List(t.Context(), "/b/", kubernetes.ListOptions{Continue: "/a/"})
	require.ErrorIs(t, err, store.ErrInvalid)
}

func TestKubernetesNeverReportsItsOwnWriteAsAConflict(t *testing.T) {
	c, s := rig.Start(t)
	client, link := rig.KubernetesClient(t, s), c.Members()[0].Link()
	revision := rig.Set(t, s, "k", "1")
	link.DropReply()
	_, err := client.Kubernetes.OptimisticPut(t.Context(), "k", nil, revision, kubernetes.PutOptions{GetOnFailure: true})
	require.ErrorContains(t, err, "Unavailable")

	link.DropReply()
	_, err = client.Txn(t.Context()).Then(clientv3.OpPut("k", "3")).Commit()
	require.Error(t, err)
	assert.EqualValues(t, 3, rig.Get(t, s, "k").Version, "each was applied once")
}

func TestKubernetesTellsUnknownOutcomesOnRequest(t *testing.T) {
	c, s := rig.Start(t)
	client, marked := rig.KubernetesClient(t, s).Kubernetes, store.MarkUnknownOutcomes(t.Context())
	for key, ctx := range map[string]context.Context{"plain": t.Context(), "marked": marked} {
		c.Members()[0].Link().DropReply()
		_, err := client.OptimisticPut(ctx, key, nil, 0, kubernetes.PutOptions{})
		require.Error(t, err)
		assert.Equal(t, ctx == marked, errors.Is(err, store.ErrOutcomeUnknown), key)
	}
	_, err := client.OptimisticPut(marked, "refused", nil, 0, kubernetes.PutOptions{LeaseID: 1})
	assert.Equal(t, rpctypes.ErrLeaseNotFound, err)
}

func TestKubernetesClientUsesTheStoresConnection(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithTLS(), etcdtest.WithAuth())
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg)
	client, ctx := rig.KubernetesClient(t, s), rig.Within(t, rig.Patience)

	events := client.Watch(ctx, "/w", clientv3.WithCreatedNotify())
	rig.Receive(t, events)
	c.Members()[0].Link().Cut()
	c.Members()[0].Link().Heal()
	grant, err := s.Grant(ctx, rig.Patience)
	require.NoError(t, err)
	require.NoError(t, rig.Second(client.KeepAliveOnce(ctx, grant)))
	require.NoError(t, rig.Second(client.Put(ctx, "/w", "v", clientv3.WithLease(grant))))
	assert.Len(t, rig.Receive(t, events).Events, 1)
	assert.Equal(t, 1, spy.Count("Put"))

	status, err := client.Status(ctx, client.Endpoints()[0])
	require.NoError(t, err)
	assert.True(t, strings.HasPrefix(status.Version, "3."))

	require.NoError(t, client.Close())
	require.Error(t, rig.Second(client.Kubernetes.Get(ctx, "/w", kubernetes.GetOptions{})))
	require.Error(t, rig.Second(client.KV.Get(ctx, "/w")))
	assert.NotNil(t, rig.Get(t, s, "/w"))
}

func TestClosingTheClientEndsItsRetries(t *testing.T) {
	c, s := rig.Start(t)
	client, revision := rig.KubernetesClient(t, s), rig.Set(t, s, "k", "1")
	c.Members()[0].Link().Cut()
	writing := rig.Queue(t.Context(), t, func(ctx context.Context) error {
		return rig.Second(client.Kubernetes.OptimisticPut(ctx, "k", nil, revision, kubernetes.PutOptions{}))
	})
	require.NoError(t, client.Close())
	require.ErrorContains(t, rig.Receive(t, writing), "connection is closing")
}

func TestClosingTheClientEndsItsReads(t *testing.T) {
	c, s := rig.Start(t)
	client := rig.KubernetesClient(t, s)
	c.Members()[0].Link().Freeze()
	var reads []<-chan error
	for _, read := range []func(context.Context) error{
		func(ctx context.Context) error {
			return rig.Second(client.Kubernetes.Get(ctx, "k", kubernetes.GetOptions{}))
		},
		func(ctx context.Context) error {
			return rig.Second(client.Kubernetes.List(ctx, "k", kubernetes.ListOptions{}))
		},
		func(ctx context.Context) error {
			return rig.Second(client.Kubernetes.Count(ctx, "k", kubernetes.CountOptions{}))
		},
		func(ctx context.Context) error { return rig.Second(client.Status(ctx, client.Endpoints()[0])) },
		func(ctx context.Context) error {
			stream, err := client.GetStream(ctx, "k", clientv3.WithPrefix())
			if err == nil {
				_, err = clientv3.GetStreamToGetResponse(stream)
			}
			return err
		},
	} {
		reads = append(reads, rig.Queue(rig.Within(t, 2*rig.Patience), t, read))
	}
	require.NoError(t, client.Close())
	for _, read := range reads {
		require.Equal(t, codes.Canceled, status.Code(rig.Receive(t, read)))
	}
}

func TestKubernetesClientWithoutAQuorum(t *testing.T) {
	t.Parallel()
	c, s := rig.StartThree(t)
	client := rig.KubernetesClient(t, s)
	rig.Set(t, s, "k", "v")
	c.Members()[1].Stop()
	c.Members()[2].Stop()
	rig.Eventually(t, "the leader has stepped down", func() bool {
		status, _ := s.Status(t.Context())
		return status.Members[0].Role == store.RoleFollower
	})
	ctx := rig.Within(t, rig.Patience)
	_, err := client.Kubernetes.Get(clientv3.WithRequireLeader(ctx), "k", kubernetes.GetOptions{})
	require.Equal(t, rpctypes.ErrNoLeader, err)
	require.Equal(t, rpctypes.ErrNoLeader, rig.Second(client.Put(clientv3.WithRequireLeader(ctx), "k", "")))
	response := rig.Receive(t, client.Watch(clientv3.WithRequireLeader(ctx), "k"))
	require.Equal(t, rpctypes.ErrNoLeader, response.Err())

	stale, err := client.KV.Get(ctx, "k", clientv3.WithSerializable())
	require.NoError(t, err)
	assert.Len(t, stale.Kvs, 1)
	snapshot, err := client.SnapshotWithVersion(ctx)
	require.NoError(t, err)
	size, err := io.Copy(io.Discard, snapshot.Snapshot)
	require.NoError(t, err)
	assert.Positive(t, size)
}
