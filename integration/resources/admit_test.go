package resources

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

func TestAdmitSeesEveryVerb(t *testing.T) {
	_, s := rig.Start(t)
	errRefused, refusing, ctx := errors.New("refused"), false, t.Context()
	var saw string
	pods := rig.Must(resource.New(s, resource.Config[rig.Pod]{Resource: "pods", Admit: func(old, next *resource.Object[rig.Pod]) error {
		saw = fmt.Sprint(old != nil, next != nil)
		if refusing {
			return errRefused
		} else if next != nil {
			next.Value.Replicas = 7
		}
		return nil
	}}))
	inTx := func(do func(resource.Tx[rig.Pod]) error) error {
		return rig.Second(rig.Transact(t, s, func(tx *store.Tx) error { return do(pods.In(tx)) }))
	}
	changed := func(image string) resource.Object[rig.Pod] {
		return resource.Object[rig.Pod]{Ref: rig.Web, Revision: rig.Must(pods.Get(ctx, rig.Web)).Revision, Value: rig.Pod{Image: image}}
	}
	const creates, changes, deletes = "false true", "true true", "true false"
	for i, step := range []struct {
		sees  string
		write func() error
	}{
		{creates, func() error { return rig.Second(pods.Create(ctx, rig.Web, rig.Pod{}, rig.Plainly)) }},
		{changes, func() error { return rig.Second(pods.Update(ctx, changed("update"), rig.Plainly)) }},
		{changes, func() error { return rig.Second(pods.Update(ctx, changed("dry"), resource.WriteOptions{DryRun: true})) }},
		{changes, func() error {
			return rig.Second(pods.Modify(ctx, rig.Web, func(p *rig.Pod) error { *p = rig.Pod{Image: "modify"}; return nil }, rig.Plainly))
		}},
		{changes, func() error {
			return rig.Second(pods.MergePatch(ctx, rig.Web, []byte(`{"image":"merge","replicas":1}`), rig.Plainly))
		}},
		{changes, func() error {
			return rig.Second(pods.JSONPatch(ctx, rig.Web, []byte(`[{"op":"replace","path":"/image","value":"patch"},{"op":"remove","path":"/replicas"}]`), rig.Plainly))
		}},
		{changes, func() error {
			return rig.Second(pods.Apply(ctx, rig.Web, []byte(`{"image":"apply","replicas":1}`), resource.ApplyOptions{Manager: "a", Force: true}))
		}},
		{changes, func() error {
			return inTx(func(tx resource.Tx[rig.Pod]) error { return rig.Second(tx.Update(changed("tx"), rig.Plainly)) })
		}},
		{deletes, func() error {
			return inTx(func(tx resource.Tx[rig.Pod]) error { return tx.Delete(rig.Web, resource.DeleteOptions{}) })
		}},
		{creates, func() error {
			return inTx(func(tx resource.Tx[rig.Pod]) error { return rig.Second(tx.Create(rig.Web, rig.Pod{}, rig.Plainly)) })
		}},
		{deletes, func() error { return pods.Delete(ctx, rig.Web, resource.DeleteOptions{}) }},
		{creates, func() error {
			return rig.Second(pods.Apply(ctx, rig.Web, []byte(`{"image":"new"}`), resource.ApplyOptions{Manager: "a"}))
		}},
		{deletes, func() error { return rig.Second(pods.DeleteNamespace(ctx, "default", store.DeletePrefixOptions{})) }},
	} {
		before := rig.Must(s.Revision(ctx))
		refusing = true
		require.ErrorIs(t, step.write(), errRefused, "step %d", i)
		require.Equal(t, before, rig.Must(s.Revision(ctx)), "step %d", i)
		refusing = false
		require.NoError(t, step.write(), "step %d", i)
		assert.Equal(t, step.sees, saw, "step %d", i)
		if stored, err := pods.Get(ctx, rig.Web); step.sees == deletes {
			require.ErrorIs(t, err, resource.ErrNotFound)
		} else {
			assert.Equal(t, 7, stored.Value.Replicas, "step %d", i)
		}
	}
}
