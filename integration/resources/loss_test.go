package resources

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
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.etcd.io/etcd/client/v3/namespace"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/integration/internal/rig"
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
	_, s := rig.Start(t)
	keys, ctx := &remoteKeys{}, t.Context()
	pods, err := resource.New(s, resource.Config[rig.Pod]{Root: "/m", Resource: "pods", ClusterWide: true, Transformer: keys})
	require.NoError(t, err)
	rig.Set(t, s, "/m/pods/a/b", "{}")
	rig.Set(t, s, "/m/pods/web", `{"image":"hunter2"}`)
	keys.down.Store(true)
	view, err := mirror.NewView(rig.OpenMirror(t, s, ""), pods, nil)
	require.NoError(t, err)
	defer view.Close()

	for _, err := range []error{rig.Second(pods.List(ctx, resource.ListOptions{})), rig.Second(view.Read(ctx, rig.Consistently))} {
		var undecodable *resource.DecodeError
		require.ErrorAs(t, err, &undecodable)
		require.ErrorIs(t, err, errKeyService)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	keys.down.Store(false)
	rig.Eventually(t, "the view has recovered", func() bool {
		snapshot, err := view.Read(ctx, mirror.ReadOptions{})
		require.ErrorContains(t, err, "/m/pods/a/b")
		return len(slices.Collect(snapshot.All())) == 1
	})
	require.NoError(t, rig.Second(view.Read(ctx, mirror.ReadOptions{MinRevision: rig.Remove(t, s, "/m/pods/a/b")})))

	broken := rig.Set(t, s, "/m/pods/web", "junk")
	rig.Set(t, s, "/m/pods/web", "{}")
	for changes, err := range pods.Watch(ctx, resource.WatchOptions{AfterRevision: broken, Previous: true}) {
		require.NoError(t, err)
		require.ErrorContains(t, changes.Events[0].Err, "cannot decode")
		break
	}
}

func TestPanicOfAnIndexFunctionLeavesOutOneObject(t *testing.T) {
	_, s := rig.Start(t)
	pods, err := resource.New(s, resource.Config[rig.Pod]{Root: "/m", Resource: "pods", ClusterWide: true})
	require.NoError(t, err)
	view, err := mirror.NewView(rig.OpenMirror(t, s, ""), pods, mirror.Indexes[rig.Pod]{
		"initial": func(o resource.Object[rig.Pod]) []string { return []string{o.Value.Image[:1]} },
	})
	require.NoError(t, err)
	defer view.Close()
	rig.Set(t, s, "/m/pods/bad", "{}")
	snapshot, err := view.Read(t.Context(), mirror.ReadOptions{MinRevision: rig.Set(t, s, "/m/pods/good", `{"image":"x"}`)})
	require.ErrorContains(t, err, `cannot decode "/m/pods/bad": the function of the index initial panicked`)
	assert.Len(t, slices.Collect(snapshot.All()), 1)
}

func TestPlaceholderNeverPassesForARevision(t *testing.T) {
	_, s := rig.Start(t)
	pods, ctx := rig.Collection[rig.Pod](t, s, "pods"), t.Context()
	var leaked resource.Object[rig.Pod]
	require.NoError(t, rig.Second(rig.Transact(t, s, func(tx *store.Tx) (err error) {
		leaked, err = pods.In(tx).Create(rig.Web, rig.Pod{}, rig.Plainly)
		return err
	})))
	for _, err := range []error{
		rig.Second(pods.Update(ctx, leaked, rig.Plainly)),
		pods.Delete(ctx, rig.Web, resource.DeleteOptions{Revision: leaked.Revision}),
		rig.Second(s.OptimisticPut(ctx, webKey, nil, leaked.Revision, store.PutOptions{})),
		rig.Second(s.OptimisticDelete(ctx, "k", 0, store.DeleteOptions{Guards: []txn.Guard{{Key: webKey, ModRevision: leaked.Revision}}})),
		rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
			return errors.Join(tx.Write(webKey, store.Edit{Value: []byte("{}")}), rig.Second(pods.In(tx).Update(leaked, rig.Plainly)))
		})),
	} {
		require.ErrorIs(t, err, store.ErrInvalid)
		require.ErrorContains(t, err, "placeholder")
	}

	var overwritten atomic.Int64
	rig.Eventually(t, "some Updates were combined", func() bool {
		rig.Concurrently(50, func(i int) {
			response, err := s.Update(ctx, "hot", func(kv *mvccpb.KeyValue) (*store.Edit, error) {
				return &store.Edit{Value: append(kv.GetValue(), byte(i))}, nil
			}, store.UpdateOptions{Combine: true})
			stored, readErr := s.Get(ctx, "hot", store.GetOptions{Revision: response.Revision})
			if assert.NoError(t, errors.Join(err, readErr)) && slices.Equal(stored.KV.Value, response.KV.Value) {
				assert.Equal(t, response.Revision, response.KV.ModRevision)
			} else {
				overwritten.Add(1)
				assert.ErrorIs(t, rig.Second(s.OptimisticPut(ctx, "hot", nil, response.KV.GetModRevision(), store.PutOptions{})), store.ErrInvalid)
			}
		})
		return overwritten.Load() > 0
	})
}

func TestTransactionInWhichATypedWriteFailedWritesNothing(t *testing.T) {
	c, s := rig.Start(t)
	pods, foreign := rig.Collection[rig.Pod](t, s, "pods"), rig.Collection[rig.Pod](t, rig.Open(t, c.Config()), "pods")
	existing, err := pods.Create(t.Context(), rig.Web, rig.Pod{}, rig.Plainly)
	require.NoError(t, err)
	other := resource.Ref{Name: "other"}
	for i, c := range []struct {
		call func(*store.Tx) error
		want error // of the transaction, which ignores that of the call
	}{
		{func(tx *store.Tx) error {
			return pods.In(tx).Delete(rig.Web, resource.DeleteOptions{Guards: []txn.Guard{{Key: "g", ModRevision: 1}}})
		}, store.ErrGuardFailed},
		{func(tx *store.Tx) error {
			return rig.Second(pods.In(tx).Create(resource.Ref{Name: ".."}, rig.Pod{}, rig.Plainly))
		}, store.ErrInvalid},
		{func(tx *store.Tx) error { return rig.Second(foreign.In(tx).Create(other, rig.Pod{}, rig.Plainly)) }, store.ErrInvalid},
		{func(tx *store.Tx) error { return rig.Second(foreign.In(tx).Get(rig.Web)) }, store.ErrInvalid},
		{func(tx *store.Tx) error { return rig.Second(pods.In(tx).Create(rig.Web, rig.Pod{}, rig.Plainly)) }, nil},
		{func(tx *store.Tx) error { return pods.In(tx).Delete(other, resource.DeleteOptions{}) }, nil},
		{func(tx *store.Tx) error {
			return pods.In(tx).Delete(rig.Web, resource.DeleteOptions{Revision: existing.Revision - 1})
		}, nil},
	} {
		key := fmt.Sprint("/written/", i)
		_, err := rig.Transact(t, s, func(tx *store.Tx) error {
			require.NoError(t, tx.Write(key, store.Edit{}))
			require.Error(t, c.call(tx))
			return nil
		})
		require.ErrorIs(t, err, c.want, i)
		assert.Equal(t, c.want == nil, rig.Get(t, s, key) != nil, i)
	}
	require.ErrorIs(t, rig.Second(pods.In(nil).Create(other, rig.Pod{}, rig.Plainly)), store.ErrInvalid)
}

func TestCancelledCreateOfALeaseTellsTheTruth(t *testing.T) {
	c, other := rig.Start(t)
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
		_, err := rig.Open(t, cfg).Leases(rig.LeasePrefix).Create(ctx, name, "a", time.Minute)
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, applied, errors.Is(err, store.ErrOutcomeUnknown))
		l, err := other.Leases(rig.LeasePrefix).Get(t.Context(), name)
		assert.Equal(t, !applied, errors.Is(err, lease.ErrNotFound))
		assert.Empty(t, l.Holder)
	}
}

func TestRestartedProcessStaysRegistered(t *testing.T) {
	_, s := rig.Start(t)
	var sessions []*lease.Session
	for range 2 {
		session, err := s.NewSession(t.Context(), time.Minute)
		require.NoError(t, err)
		register := func(*mvccpb.KeyValue) (*store.Edit, error) { return &store.Edit{LeaseID: session.ID()}, nil }
		require.NoError(t, rig.Second(s.Update(t.Context(), "/nodes/a", register, store.UpdateOptions{})))
		sessions = append(sessions, session)
	}
	require.NoError(t, sessions[0].Close(t.Context()))
	assert.NotNil(t, rig.Get(t, s, "/nodes/a"))
}

func TestKubernetesClientKeepsToANamespaceAroundItsKV(t *testing.T) {
	_, s := rig.Start(t)
	client, err := s.Kubernetes()
	require.NoError(t, err)
	defer func() { _ = client.Close() }()
	client.KV = namespace.NewKV(client.KV, "/tenant")
	require.NoError(t, rig.Second(client.Kubernetes.OptimisticPut(t.Context(), "/k", nil, 0, kubernetes.PutOptions{})))
	assert.NotNil(t, rig.Get(t, s, "/tenant/k"))
}
