package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.etcd.io/etcd/client/v3/namespace"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
	"github.com/modrev-kv/modrev/txn"
)

// These tests are of answers that could mislead a caller who checks only the error.

var errKeyService = errors.New("the key service is down")

// remoteKeys is a Transformer that can be made to fail, and then quotes the value.
type remoteKeys struct{ down atomic.Bool }

func (*remoteKeys) ToStorage(_ string, data []byte) ([]byte, error) { return data, nil }

func (r *remoteKeys) FromStorage(_ string, stored []byte) ([]byte, bool, error) {
	if r.down.Load() {
		return nil, false, fmt.Errorf("%w: %s", errKeyService, stored)
	}
	return stored, false, nil
}

func TestAnswerThatLeavesAnObjectOutHasAnError(t *testing.T) {
	_, s := start(t)
	keys, ctx := &remoteKeys{}, t.Context()
	pods, err := resource.New(s, resource.Config[pod]{Root: "/m", Resource: "pods", ClusterWide: true, Transformer: keys})
	require.NoError(t, err)
	set(t, s, "/m/pods/a/b", "{}")
	set(t, s, "/m/pods/web", `{"image":"hunter2"}`)
	keys.down.Store(true)
	view, err := mirror.NewView(openMirror(t, s, ""), pods, nil)
	require.NoError(t, err)
	defer view.Close()

	for _, err := range []error{second(pods.List(ctx, resource.ListOptions{})), second(view.Read(ctx, consistently))} {
		var undecodable *resource.DecodeError
		require.ErrorAs(t, err, &undecodable)
		require.ErrorIs(t, err, errKeyService)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	keys.down.Store(false)
	eventually(t, "the view has recovered", func() bool {
		snapshot, err := view.Read(ctx, mirror.ReadOptions{})
		require.ErrorContains(t, err, "/m/pods/a/b")
		return len(slices.Collect(snapshot.All())) == 1
	})
	require.NoError(t, second(view.Read(ctx, mirror.ReadOptions{MinRevision: remove(t, s, "/m/pods/a/b")})))

	broken := set(t, s, "/m/pods/web", "junk")
	set(t, s, "/m/pods/web", "{}")
	for changes := range pods.Watch(ctx, resource.WatchOptions{AfterRevision: broken, Previous: true}) {
		require.ErrorContains(t, changes.Events[0].Err, "cannot decode")
		break
	}
}

func TestPanicOfAnIndexFunctionLeavesOutOneObject(t *testing.T) {
	_, s := start(t)
	pods, err := resource.New(s, resource.Config[pod]{Root: "/m", Resource: "pods", ClusterWide: true})
	require.NoError(t, err)
	view, err := mirror.NewView(openMirror(t, s, ""), pods, mirror.Indexes[pod]{
		"initial": func(o resource.Object[pod]) []string { return []string{o.Value.Image[:1]} },
	})
	require.NoError(t, err)
	defer view.Close()
	set(t, s, "/m/pods/bad", "{}")
	snapshot, err := view.Read(t.Context(), mirror.ReadOptions{MinRevision: set(t, s, "/m/pods/good", `{"image":"x"}`)})
	require.ErrorContains(t, err, `cannot decode "/m/pods/bad": the function of the index initial panicked`)
	assert.Len(t, slices.Collect(snapshot.All()), 1)
}

func TestPlaceholderNeverPassesForARevision(t *testing.T) {
	_, s := start(t)
	pods, ctx := collection[pod](t, s, "pods"), t.Context()
	var leaked resource.Object[pod]
	require.NoError(t, second(transact(t, s, func(tx *store.Tx) (err error) {
		leaked, err = pods.In(tx).Create(web, pod{}, plainly)
		return err
	})))
	for _, err := range []error{
		second(pods.Update(ctx, leaked, plainly)),
		pods.Delete(ctx, web, resource.DeleteOptions{Revision: leaked.Revision}),
		second(s.OptimisticPut(ctx, webKey, nil, leaked.Revision, store.PutOptions{})),
		second(s.OptimisticDelete(ctx, "k", 0, store.DeleteOptions{Guards: []txn.Guard{{Key: webKey, ModRevision: leaked.Revision}}})),
		second(transact(t, s, func(tx *store.Tx) error {
			return errors.Join(tx.Write(webKey, store.Edit{Value: []byte("{}")}), second(pods.In(tx).Update(leaked, plainly)))
		})),
	} {
		require.ErrorIs(t, err, store.ErrInvalid)
		require.ErrorContains(t, err, "placeholder")
	}

	var overwritten atomic.Int64
	eventually(t, "some Updates were combined", func() bool {
		concurrently(50, func(i int) {
			response, err := s.Update(ctx, "hot", func(kv *mvccpb.KeyValue) (*store.Edit, error) {
				return &store.Edit{Value: append(kv.GetValue(), byte(i))}, nil
			}, store.UpdateOptions{Combine: true})
			stored, readErr := s.Get(ctx, "hot", store.GetOptions{Revision: response.Revision})
			if assert.NoError(t, errors.Join(err, readErr)) && slices.Equal(stored.KV.Value, response.KV.Value) {
				assert.Equal(t, response.Revision, response.KV.ModRevision)
			} else {
				overwritten.Add(1)
				assert.ErrorIs(t, second(s.OptimisticPut(ctx, "hot", nil, response.KV.GetModRevision(), store.PutOptions{})), store.ErrInvalid)
			}
		})
		return overwritten.Load() > 0
	})
}

func TestTransactionInWhichATypedWriteFailedWritesNothing(t *testing.T) {
	c, s := start(t)
	pods, foreign := collection[pod](t, s, "pods"), collection[pod](t, open(t, c.Config()), "pods")
	existing, err := pods.Create(t.Context(), web, pod{}, plainly)
	require.NoError(t, err)
	other := resource.Ref{Name: "other"}
	for i, c := range []struct {
		call func(*store.Tx) error
		want error // of the transaction, which ignores that of the call
	}{
		{func(tx *store.Tx) error {
			return pods.In(tx).Delete(web, resource.DeleteOptions{Guards: []txn.Guard{{Key: "g", ModRevision: 1}}})
		}, store.ErrGuardFailed},
		{func(tx *store.Tx) error { return second(pods.In(tx).Create(resource.Ref{Name: ".."}, pod{}, plainly)) }, store.ErrInvalid},
		{func(tx *store.Tx) error { return second(foreign.In(tx).Create(other, pod{}, plainly)) }, store.ErrInvalid},
		{func(tx *store.Tx) error { return second(foreign.In(tx).Get(web)) }, store.ErrInvalid},
		{func(tx *store.Tx) error { return second(pods.In(tx).Create(web, pod{}, plainly)) }, nil},
		{func(tx *store.Tx) error { return pods.In(tx).Delete(other, resource.DeleteOptions{}) }, nil},
		{func(tx *store.Tx) error {
			return pods.In(tx).Delete(web, resource.DeleteOptions{Revision: existing.Revision - 1})
		}, nil},
	} {
		key := fmt.Sprint("/written/", i)
		_, err := transact(t, s, func(tx *store.Tx) error {
			require.NoError(t, tx.Write(key, store.Edit{}))
			require.Error(t, c.call(tx))
			return nil
		})
		require.ErrorIs(t, err, c.want, i)
		assert.Equal(t, c.want == nil, get(t, s, key) != nil, i)
	}
	require.ErrorIs(t, second(pods.In(nil).Create(other, pod{}, plainly)), store.ErrInvalid)
}

func TestCancelledCreateOfALeaseTellsTheTruth(t *testing.T) {
	c, other := start(t)
	for _, applied := range []bool{true, false} {
		ctx, cancel := context.WithCancel(t.Context())
		cfg := c.Config()
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				if r, ok := request.(*pb.TxnRequest); !ok || len(r.Compare) == 0 {
					return next(ctx, method, request, reply, cc, opts...)
				}
				if applied {
					assert.NoError(t, next(ctx, method, request, reply, cc, opts...))
				}
				cancel()
				return context.Canceled
			}))
		name := fmt.Sprint(applied)
		_, err := open(t, cfg).Leases(leasePrefix).Create(ctx, name, "a", time.Minute)
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, applied, errors.Is(err, store.ErrOutcomeUnknown))
		l, err := other.Leases(leasePrefix).Get(t.Context(), name)
		assert.Equal(t, !applied, errors.Is(err, lease.ErrNotFound))
		assert.Empty(t, l.Holder)
	}
}

func TestRestartedProcessStaysRegistered(t *testing.T) {
	_, s := start(t)
	var sessions []*lease.Session
	for range 2 {
		session, err := s.NewSession(t.Context(), time.Minute)
		require.NoError(t, err)
		register := func(*mvccpb.KeyValue) (*store.Edit, error) { return &store.Edit{LeaseID: session.ID()}, nil }
		require.NoError(t, second(s.Update(t.Context(), "/nodes/a", register, store.UpdateOptions{})))
		sessions = append(sessions, session)
	}
	require.NoError(t, sessions[0].Close(t.Context()))
	assert.NotNil(t, get(t, s, "/nodes/a"))
}

func TestEtcdThatCanSkipEventsIsRefused(t *testing.T) {
	t.Parallel()
	cfg := etcdtest.New(t).Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := next(ctx, method, request, reply, cc, opts...)
			if status, ok := reply.(*pb.StatusResponse); ok {
				status.Version = "3.5.21"
			}
			return err
		}))
	require.ErrorIs(t, second(store.Open(t.Context(), cfg)), clientv3.ErrOldCluster)
	lazy := open(t, cfg, store.WithLazyConnect())
	require.ErrorIs(t, receive(t, watchInBackground(t, lazy, "k", store.WatchOptions{AfterRevision: 1}).ended), clientv3.ErrOldCluster)
}

func TestKubernetesClientKeepsToANamespaceAroundItsKV(t *testing.T) {
	_, s := start(t)
	client, err := s.Kubernetes()
	require.NoError(t, err)
	defer func() { _ = client.Close() }()
	client.KV = namespace.NewKV(client.KV, "/tenant")
	require.NoError(t, second(client.Kubernetes.OptimisticPut(t.Context(), "/k", nil, 0, kubernetes.PutOptions{})))
	assert.NotNil(t, get(t, s, "/tenant/k"))
}
