package rig

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

// OpenMirror returns a mirror of /m/, which is closed when the test ends.
func OpenMirror(t *testing.T, s *store.Store, file string) *mirror.Mirror {
	t.Helper()
	m, err := mirror.Open(Within(t, Patience), s, "/m/", mirror.Options{File: file})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, m.Close()) })
	return m
}

// Mirrored returns the copy once it has reached revision, and checks it against
// what etcd had at the revision that it claims.
func Mirrored(t *testing.T, m *mirror.Mirror, s *store.Store, revision int64) mirror.ListResponse {
	t.Helper()
	got, err := m.List(Within(t, Patience), "/m/", mirror.ReadOptions{MinRevision: revision})
	require.NoError(t, err)
	require.GreaterOrEqual(t, got.Revision, revision)
	want, err := s.List(t.Context(), "/m/", store.ListOptions{Revision: got.Revision})
	require.NoError(t, err)
	require.Equal(t, fmt.Sprint(want.Kvs), fmt.Sprint(got.Kvs))
	return got
}

// Pod is the type of the tests' objects.
type Pod struct {
	Image    string `json:"image,omitempty"`
	Replicas int    `json:"replicas,omitempty"`
}

// Web names the object that most tests use, and Plainly writes it without options.
var (
	Web     = resource.Ref{Name: "web"}
	Plainly = resource.WriteOptions{}
)

// Collection returns one under /registry.
func Collection[T any](t *testing.T, s *store.Store, name string) *resource.Collection[T] {
	t.Helper()
	c, err := resource.New(s, resource.Config[T]{Root: "/registry", Resource: name})
	require.NoError(t, err)
	return c
}

// Modify changes the object Web, as a T.
func Modify[T any](t *testing.T, s *store.Store, change func(*T)) error {
	return Second(Collection[T](t, s, "pods").Modify(t.Context(), Web, func(value *T) error { change(value); return nil }, Plainly))
}

// Consistently asks a mirror for a consistent read.
var Consistently = mirror.ReadOptions{Consistent: true}

// ViewOfPods has the objects under /m/pods/, by each word of their image.
func ViewOfPods(t *testing.T, s *store.Store, m *mirror.Mirror, codec resource.Codec[Pod]) *mirror.View[Pod] {
	t.Helper()
	pods, err := resource.New(s, resource.Config[Pod]{Root: "/m", Resource: "pods", ClusterWide: true, Codec: codec})
	require.NoError(t, err)
	v, err := mirror.NewView(m, pods, mirror.Indexes[Pod]{"image": func(o resource.Object[Pod]) []string { return strings.Fields(o.Value.Image) }})
	require.NoError(t, err)
	t.Cleanup(v.Close)
	return v
}
