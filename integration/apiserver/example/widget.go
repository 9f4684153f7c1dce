package main

import (
	"context"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage/names"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"
)

var (
	groupVersion = schema.GroupVersion{Group: "example.com", Version: "v1"}
	widgets      = groupVersion.WithResource("widgets")
)

// Widget is the one resource.
type Widget struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              map[string]string `json:"spec,omitempty"`
}

// WidgetList is a list of Widgets.
type WidgetList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Widget `json:"items"`
}

// OpenAPIModelName names the type's schema.
func (Widget) OpenAPIModelName() string { return "com.example.v1.Widget" }

// OpenAPIModelName names the type's schema.
func (WidgetList) OpenAPIModelName() string { return "com.example.v1.WidgetList" }

// DeepCopyObject implements runtime.Object.
func (w *Widget) DeepCopyObject() runtime.Object {
	return &Widget{w.TypeMeta, *w.DeepCopy(), maps.Clone(w.Spec)}
}

// DeepCopyObject implements runtime.Object.
func (l *WidgetList) DeepCopyObject() runtime.Object {
	list := &WidgetList{l.TypeMeta, *l.DeepCopy(), slices.Clone(l.Items)}
	for i := range list.Items {
		list.Items[i] = *l.Items[i].DeepCopyObject().(*Widget)
	}
	return list
}

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(groupVersion, &Widget{}, &WidgetList{})
	scheme.AddKnownTypes(schema.GroupVersion{Group: groupVersion.Group, Version: runtime.APIVersionInternal}, &Widget{}, &WidgetList{})
	metav1.AddToGroupVersion(scheme, groupVersion)
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	return scheme
}

// definitions says of each type only that it is an object. A real server
// generates these.
func definitions(common.ReferenceCallback) map[string]common.OpenAPIDefinition {
	all := map[string]common.OpenAPIDefinition{}
	for _, t := range []interface{ OpenAPIModelName() string }{
		Widget{}, WidgetList{}, version.Info{}, metav1.APIGroup{}, metav1.APIGroupList{}, metav1.APIResourceList{},
		metav1.DeleteOptions{}, metav1.Patch{}, metav1.Status{}, metav1.WatchEvent{},
	} {
		object := spec.Schema{SchemaProps: spec.SchemaProps{Type: []string{"object"}}}
		object.AddExtension("x-kubernetes-preserve-unknown-fields", true)
		all[t.OpenAPIModelName()] = common.OpenAPIDefinition{Schema: object}
	}
	return all
}

func newWidgetStorage(scheme *runtime.Scheme, getter generic.RESTOptionsGetter) (*registry.Store, error) {
	rules := anythingGoes{scheme, names.SimpleNameGenerator}
	updates, ok := rest.RESTCreateStrategy(updatesSince37{rules}).(rest.RESTUpdateStrategy)
	if !ok {
		updates = rest.RESTCreateStrategy(updatesBefore37{rules}).(rest.RESTUpdateStrategy)
	}
	s := &registry.Store{
		NewFunc:                   func() runtime.Object { return &Widget{} },
		NewListFunc:               func() runtime.Object { return &WidgetList{} },
		DefaultQualifiedResource:  widgets.GroupResource(),
		SingularQualifiedResource: groupVersion.WithResource("widget").GroupResource(),
		CreateStrategy:            rules, UpdateStrategy: updates, DeleteStrategy: rules,
		TableConvertor: rest.NewDefaultTableConvertor(widgets.GroupResource()),
	}
	return s, s.CompleteWithOptions(&generic.StoreOptions{RESTOptions: getter})
}

// anythingGoes is a strategy with no rules of its own.
type anythingGoes struct {
	runtime.ObjectTyper
	names.NameGenerator
}

type object = runtime.Object

func (anythingGoes) NamespaceScoped() bool                                          { return true }
func (anythingGoes) Canonicalize(object)                                            {}
func (anythingGoes) PrepareForCreate(context.Context, object)                       {}
func (anythingGoes) PrepareForUpdate(context.Context, object, object)               {}
func (anythingGoes) Validate(context.Context, object) field.ErrorList               { return nil }
func (anythingGoes) ValidateUpdate(context.Context, object, object) field.ErrorList { return nil }
func (anythingGoes) WarningsOnCreate(context.Context, object) []string              { return nil }
func (anythingGoes) WarningsOnUpdate(context.Context, object, object) []string      { return nil }

// Two methods take a context from k8s.io/apiserver v0.37 on. A real server needs
// only one of these types.
type (
	updatesBefore37 struct{ anythingGoes }
	updatesSince37  struct{ anythingGoes }
)

func (updatesBefore37) AllowCreateOnUpdate() bool                    { return false }
func (updatesBefore37) AllowUnconditionalUpdate() bool               { return false }
func (updatesSince37) AllowCreateOnUpdate(context.Context) bool      { return false }
func (updatesSince37) AllowUnconditionalUpdate(context.Context) bool { return false }
