package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

type deployment struct {
	APIVersion string   `json:"apiVersion,omitempty"`
	Kind       string   `json:"kind,omitempty"`
	Metadata   struct{} `json:"metadata"`
	Generation int
	Containers []struct{ Name, Image string }
}

// BenchmarkKeepingUnknownFields shows what looking for unknown fields costs an object
// that has none. The peer is a Collection with the same steps but that one: it decodes
// the stored object for a Modify, encodes the new one, and reads that back.
func BenchmarkKeepingUnknownFields(b *testing.B) {
	_, s := bothClients(b, 1)
	objects, err := resource.New(s, resource.Config[deployment]{Root: "/registry", Resource: "deployments"})
	require.NoError(b, err)
	for _, kubernetes := range []string{"", "v1"} {
		for _, items := range []int{20, 400} {
			value := deployment{APIVersion: kubernetes, Kind: kubernetes, Containers: make([]struct{ Name, Image string }, items)}
			for i := range value.Containers {
				value.Containers[i].Name, value.Containers[i].Image = fmt.Sprint("container-", i), "example/image:1.0"
			}
			object, err := objects.Create(b.Context(), resource.Ref{Name: fmt.Sprint(kubernetes, items)}, value, resource.WriteOptions{})
			require.NoError(b, err)
			key, _ := objects.Key(object.Ref)
			overwrite := func(decodeFirst bool) operation {
				return func(ctx context.Context, _ int) error {
					response, err := s.Update(ctx, key, func(kv *mvccpb.KeyValue) (*store.Edit, error) {
						if decodeFirst {
							object, _ = objects.Decode(kv)
						}
						object.Value.Generation++
						kv.Value, _ = json.Marshal(object.Value)
						_, err := objects.Decode(kv)
						return &store.Edit{Value: kv.Value}, err
					}, store.UpdateOptions{})
					object.Revision = response.Revision
					return err
				}
			}
			for verb, typed := range map[string]operation{
				"Modify": func(ctx context.Context, _ int) (err error) {
					object, err = objects.Modify(ctx, object.Ref, func(d *deployment) error { d.Generation++; return nil }, resource.WriteOptions{})
					return err
				},
				"Update": func(ctx context.Context, _ int) (err error) {
					object.Value.Generation++
					object, err = objects.Update(ctx, object, resource.WriteOptions{})
					return err
				},
			} {
				b.Run(fmt.Sprintf("%s/KiB=%d/kubernetes=%v", verb, items/20, kubernetes != ""), func(b *testing.B) {
					compare(b, func() float64 { return rate(b, 1, 100, overwrite(verb == "Modify")) }, func() float64 { return rate(b, 1, 100, typed) })
				})
			}
		}
	}
}
