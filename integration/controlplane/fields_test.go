package controlplane

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apimachinery/pkg/util/managedfields/managedfieldstest"
	"k8s.io/client-go/applyconfigurations"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

var sequences = flag.Int("sequences", 100, "of random writes, with a schema and again without")

// object is a Pod, or a part of one, as JSON has it.
type object = map[string]any

// randomPod has few fields and fewer values, so that managers often meet.
func randomPod(r *rand.Rand) object {
	some := func(fields object) object {
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			if list, _ := fields[name].([]any); r.IntN(2) == 0 || list != nil && len(list) == 0 || fmt.Sprint(fields[name]) == "map[]" {
				delete(fields, name)
			}
		}
		return fields
	}
	value := func() string { return []string{"x", "y"}[r.IntN(2)] }
	list := func(item func(key int) any) []any {
		items := []any{}
		for _, key := range r.Perm(3)[:r.IntN(3)] {
			items = append(items, item(key))
		}
		return items
	}
	named := func(fields func() object) func(int) any {
		return func(key int) any {
			item := some(fields())
			item["name"] = fmt.Sprint("n", key)
			return item
		}
	}
	pod := some(object{
		"spec": some(object{
			"hostname": value(), "priority": r.IntN(2), "nodeSelector": some(object{"a": value(), "b": value()}),
			"securityContext": some(object{"runAsUser": r.IntN(2), "runAsNonRoot": r.IntN(2) == 0}),
			"containers": list(named(func() object {
				return object{
					"image": value(), "args": list(func(key int) any { return fmt.Sprint(key) }),
					"env": list(named(func() object { return object{"value": value()} })),
				}
			})),
		}),
		"status": some(object{"phase": value(), "reason": value()}),
	})
	metadata := some(object{
		"labels": some(object{"a": value(), "b": value()}), "finalizers": list(func(key int) any { return fmt.Sprint("f", key) }),
	})
	metadata["name"], pod["metadata"], pod["apiVersion"], pod["kind"] = "web", metadata, "v1", "Pod"
	return pod
}

// fieldWrite is one write, which either side can make.
type fieldWrite struct {
	Verb, Manager string
	Force         bool
	Body          json.RawMessage
}

func randomWrite(r *rand.Rand) fieldWrite {
	w := fieldWrite{Verb: []string{"apply", "apply", "apply", "update", "merge", "json"}[r.IntN(6)], Manager: fmt.Sprint("m", r.IntN(3)), Force: r.IntN(3) == 0}
	pod := randomPod(r)
	metadata := pod["metadata"].(object)
	var body any = pod
	switch w.Verb {
	case "update":
		metadata["uid"] = "u"
	case "merge":
		metadata[[]string{"labels", "finalizers", "annotations"}[r.IntN(3)]] = nil
	case "json":
		body = []object{
			{"op": "add", "path": "/status", "value": object{"phase": "z"}}, {"op": "remove", "path": "/spec/containers/0"},
			{"op": "add", "path": "/metadata/finalizers/-", "value": "f3"}, {"op": "remove", "path": "/metadata/managedFields/0"},
		}[r.IntN(4):][:1]
	}
	w.Body, _ = json.Marshal(body)
	return w
}

// byKubernetes returns the object after w, or the conflicts.
func (w fieldWrite) byKubernetes(t *testing.T, manager *managedfields.FieldManager, stored []byte) (_ []byte, conflicts []string, err error) {
	parse := func(data []byte) *unstructured.Unstructured {
		u := &unstructured.Unstructured{}
		require.NoError(t, u.UnmarshalJSON(data))
		return u
	}
	next := []byte(w.Body)
	switch w.Verb {
	case "merge":
		next, err = jsonpatch.MergePatch(stored, w.Body)
	case "json":
		patch, _ := jsonpatch.DecodePatch(w.Body)
		next, err = patch.Apply(stored)
	}
	if err != nil {
		return nil, nil, err
	}
	var result runtime.Object
	if w.Verb == "apply" {
		result, err = manager.Apply(parse(stored), parse(next), w.Manager, w.Force)
	} else {
		result, err = manager.Update(parse(stored), parse(next), w.Manager)
	}
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsConflict(err) {
		for _, cause := range status.Status().Details.Causes {
			conflicts = append(conflicts, cause.Field+" "+strings.Split(cause.Message, `"`)[1])
		}
		return nil, conflicts, nil
	}
	require.NoError(t, err)
	data, err := json.Marshal(result)
	return data, nil, err
}

// byModrev is byKubernetes for a Collection. A dry run spares etcd half the writes.
func (w fieldWrite) byModrev(t *testing.T, s *store.Store, pods *resource.Collection[json.RawMessage], ref resource.Ref, stored []byte) (_ []byte, conflicts []string, err error) {
	key, _ := pods.Key(ref)
	put, err := s.Update(t.Context(), key, func(*mvccpb.KeyValue) (*store.Edit, error) { return &store.Edit{Value: stored}, nil }, store.UpdateOptions{})
	require.NoError(t, err)
	var result resource.Object[json.RawMessage]
	switch opts := (resource.WriteOptions{Manager: w.Manager, DryRun: true}); w.Verb {
	case "apply":
		result, err = pods.Apply(t.Context(), ref, w.Body, resource.ApplyOptions{Manager: w.Manager, Force: w.Force, DryRun: true})
	case "update":
		result, err = pods.Update(t.Context(), resource.Object[json.RawMessage]{Ref: ref, Value: w.Body, Revision: put.Revision}, opts)
	case "merge":
		result, err = pods.MergePatch(t.Context(), ref, w.Body, opts)
	default:
		result, err = pods.JSONPatch(t.Context(), ref, w.Body, opts)
	}
	if conflict, ok := errors.AsType[*resource.ApplyConflictError](err); ok {
		for _, field := range conflict.Fields {
			conflicts = append(conflicts, field.Path+" "+field.Manager)
		}
		return nil, conflicts, nil
	}
	return result.Value, nil, err
}

// split returns an object without its owners, and a line for each field of each owner.
func split(t *testing.T, data []byte) (value string, owned []string) {
	var u unstructured.Unstructured
	require.NoError(t, u.UnmarshalJSON(data))
	require.NoError(t, managedfields.ValidateManagedFields(u.GetManagedFields()))
	for _, owner := range u.GetManagedFields() {
		var set fieldpath.Set
		require.NoError(t, set.FromJSON(owner.FieldsV1.GetRawReader()))
		for path := range set.All() {
			owned = append(owned, fmt.Sprint(path, " ", owner.Manager, " ", owner.Operation, " ", owner.APIVersion))
		}
	}
	slices.Sort(owned)
	u.SetManagedFields(nil)
	data, err := u.MarshalJSON()
	require.NoError(t, err)
	// Where pruning empties an object or a list, Kubernetes leaves null.
	return strings.NewReplacer("{}", "null", "[]", "null").Replace(string(data)), owned
}

// Both sides make each write on the same object, which is what either of them
// stored last. So each also carries on from the other.
func TestOwnersAreAsKubernetesHasThem(t *testing.T) {
	s, err := store.Open(t.Context(), etcdtest.New(t).Config())
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	for name, converter := range map[string]managedfields.TypeConverter{
		"no schema": managedfields.NewDeducedTypeConverter(), "Pod": applyconfigurations.NewTypeConverter(scheme.Scheme),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := resource.Config[json.RawMessage]{Resource: name}
			if name == "Pod" {
				schema, err := podSchema()
				require.NoError(t, err)
				cfg.Schema = schema
			}
			pods, err := resource.New(s, cfg)
			require.NoError(t, err)
			manager := managedfieldstest.NewFakeFieldManager(converter, corev1.SchemeGroupVersion.WithKind("Pod"))
			tally := map[string]int{}
			for seed := range uint64(*sequences) {
				r, stored := rand.New(rand.NewPCG(seed, 16)), []byte(`{"apiVersion":"v1","kind":"Pod","metadata":{"name":"web","uid":"u"}}`)
				for range 8 {
					w := randomWrite(r)
					theirs, theirConflicts, theirErr := w.byKubernetes(t, manager, stored)
					ours, ourConflicts, ourErr := w.byModrev(t, s, pods, resource.Ref{Name: "web"}, stored)
					story := fmt.Sprintf("seed %d: %s by %s, force=%v, of %s\non %s\nKubernetes: %s\nmodrev: %s", seed, w.Verb, w.Manager, w.Force, w.Body, stored, theirs, ours)
					require.Equal(t, theirErr != nil, ourErr != nil, "%s\n%v\n%v", story, theirErr, ourErr)
					require.ElementsMatch(t, theirConflicts, ourConflicts, story)
					if theirs == nil {
						tally[map[bool]string{true: "refused", false: "conflict"}[theirErr != nil]]++
						continue
					}
					tally[compareResults(t, w, stored, theirs, ours, cfg.Schema != nil, story)]++
					stored = [][]byte{theirs, ours}[r.IntN(2)]
				}
			}
			t.Log(tally)
			require.Positive(t, min(tally["same"], tally["conflict"]))
		})
	}
}

// compareResults fails on any difference but the one that docs/apply.md explains:
// without a schema, Kubernetes removes a dropped object with others' fields in it.
func compareResults(t *testing.T, w fieldWrite, stored, theirs, ours []byte, hasSchema bool, story string) string {
	theirValue, theirOwners := split(t, theirs)
	ourValue, ourOwners := split(t, ours)
	if w.Verb == "apply" && !hasSchema && theirValue != ourValue {
		_, before := split(t, stored)
		rescued := slices.ContainsFunc(ourOwners, func(line string) bool {
			return slices.Contains(before, line) && !slices.Contains(theirOwners, line) && !strings.Contains(line, w.Manager+" Apply")
		})
		require.True(t, rescued, story)
		return "modrev kept another's field"
	}
	require.Equal(t, theirValue, ourValue, story)
	require.Equal(t, theirOwners, ourOwners, story)
	return "same"
}
