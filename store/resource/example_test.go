package resource_test

import (
	"fmt"

	"github.com/modrev-kv/modrev/internal/example"
	"github.com/modrev-kv/modrev/store/resource"
)

type Deployment struct {
	Image    string `json:"image"`
	Replicas int    `json:"replicas"`
}

func ExampleCollection() {
	ctx, s, done := example.Open()
	defer done()
	deployments := example.Must(resource.New(s, resource.Config[Deployment]{Root: "/registry", Resource: "deployments"}))

	web := example.Must(deployments.Create(ctx, resource.Ref{Name: "web"}, Deployment{Image: "web:1"}, resource.WriteOptions{}))
	example.Must(deployments.MergePatch(ctx, web.Ref, []byte(`{"replicas":3}`), resource.WriteOptions{}))
	for object, err := range deployments.All(ctx, resource.ListOptions{AllNamespaces: true}) {
		fmt.Println(object.Ref, object.Value, err)
	}
	_, err := deployments.Update(ctx, web, resource.WriteOptions{})
	fmt.Println(err)
	// Output:
	// default/web {web:1 3} <nil>
	// update deployments "default/web": modrev: update "/registry/deployments/default/web": conflict: the object is at revision 3
}

func ExampleCollection_Apply() {
	ctx, s, done := example.Open()
	defer done()
	deployments := example.Must(resource.New(s, resource.Config[Deployment]{Root: "/registry", Resource: "deployments"}))
	web := resource.Ref{Name: "web"}

	example.Must(deployments.Apply(ctx, web, []byte(`{"image":"web:1"}`), resource.ApplyOptions{Manager: "ci"}))
	scaled := example.Must(deployments.Apply(ctx, web, []byte(`{"replicas":5}`), resource.ApplyOptions{Manager: "scaler"}))
	fmt.Println(scaled.Value)
	// Output: {web:1 5}
}
