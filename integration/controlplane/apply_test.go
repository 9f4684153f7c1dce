package controlplane

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/applyconfigurations"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/structured-merge-diff/v6/typed"
	"sigs.k8s.io/yaml"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

func podSchema() (*typed.ParseableType, error) {
	empty := &corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}}
	value, err := applyconfigurations.NewTypeConverter(scheme.Scheme).ObjectToTyped(empty)
	if err != nil {
		return nil, err
	}
	return &typed.ParseableType{Schema: value.Schema(), TypeRef: value.TypeRef()}, nil
}

func applyYAML(ctx context.Context, pods *resource.Collection[corev1.Pod], manager string, manifest []byte) (resource.Object[corev1.Pod], error) {
	configuration, err := yaml.YAMLToJSONStrict(manifest)
	if err != nil {
		return resource.Object[corev1.Pod]{}, err
	}
	return pods.Apply(ctx, resource.Ref{Name: "web"}, configuration, resource.ApplyOptions{Manager: manager})
}

const (
	podManifest = `
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  hostNetwork: false
  containers:
  - {name: app, image: "app:1", resources: {limits: {cpu: 1000m}}}
  - {name: init, image: "init:1"}`
	sidecarManifest = `{spec: {containers: [{name: sidecar, image: "proxy:1"}]}}`
)

func podCollections(t *testing.T) (without, with *resource.Collection[corev1.Pod]) {
	s, err := store.Open(t.Context(), etcdtest.New(t).Config())
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	schema, err := podSchema()
	require.NoError(t, err)
	without, err = resource.New(s, resource.Config[corev1.Pod]{Resource: "pods"})
	require.NoError(t, err)
	with, err = resource.New(s, resource.Config[corev1.Pod]{Resource: "pods", Schema: schema})
	require.NoError(t, err)
	return without, with
}

func TestUpdatingAPodsPhaseTakesNothingElse(t *testing.T) {
	without, with := podCollections(t)
	for _, pods := range []*resource.Collection[corev1.Pod]{without, with} {
		pod, err := applyYAML(t.Context(), pods, "ci", []byte(podManifest))
		require.NoError(t, err)
		pod.Value.Status.Phase = corev1.PodRunning
		pod, err = pods.Update(t.Context(), pod, resource.WriteOptions{Manager: "kubelet"})
		require.NoError(t, err)
		assert.JSONEq(t, `{"f:status":{".":{},"f:phase":{}}}`, pod.Value.ManagedFields[1].FieldsV1.GetRawString())
		again, err := applyYAML(t.Context(), pods, "ci", []byte(podManifest))
		require.NoError(t, err)
		assert.Equal(t, pod.Revision, again.Revision)
		require.NoError(t, pods.Delete(t.Context(), pod.Ref, resource.DeleteOptions{}))
	}
}

func TestASchemaMergesContainersByName(t *testing.T) {
	without, with := podCollections(t)
	_, err := applyYAML(t.Context(), without, "ci", []byte(podManifest))
	require.NoError(t, err)
	_, err = applyYAML(t.Context(), without, "mesh", []byte(sidecarManifest))
	require.ErrorIs(t, err, resource.ErrConflict)

	// The owner of the whole list is still that of its items.
	_, err = applyYAML(t.Context(), with, "mesh", []byte(`{spec: {containers: [{name: app, image: other}]}}`))
	require.ErrorContains(t, err, `.spec.containers[name=\"app\"].image`)
	pod, err := applyYAML(t.Context(), with, "mesh", []byte(sidecarManifest))
	require.NoError(t, err)
	assert.Len(t, pod.Value.Spec.Containers, 3)

	// Now that the items have owners, they merge without the schema too.
	pod, err = applyYAML(t.Context(), without, "mesh", []byte(`{}`))
	require.NoError(t, err)
	assert.Len(t, pod.Value.Spec.Containers, 2)

	_, err = applyYAML(t.Context(), with, "mesh", []byte(`{spec: {priority: hunter2}}`))
	require.ErrorContains(t, err, ".spec.priority")
	assert.NotContains(t, err.Error(), "hunter2")
}
