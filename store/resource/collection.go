// Package resource keeps typed objects in a Store, under Kubernetes' key layout:
// root/resource/namespace/name, or root/resource/name if cluster-wide.
//
// Errors name the resource, namespace and name. They keep the Store's classes,
// so a write that fails with store.ErrOutcomeUnknown may have been applied.
package resource

import (
	"cmp"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/object"
	"github.com/modrev-kv/modrev/store"
)

// Config describes a Collection.
type Config[T any] struct {
	Root             string // such as "/registry"
	Resource         string // such as "pods" or "example.com/widgets"
	ClusterWide      bool   // objects have no namespace
	DefaultNamespace string // where a Ref has none; "default" if empty
	// Codec is JSON if nil. With that, json.RawMessage is stored and returned
	// byte for byte.
	Codec Codec[T]
	// Transformer, if not nil, stands between the codec's bytes and etcd.
	Transformer Transformer
	// Schema, if not nil, tells Apply which lists merge by key, and which objects
	// are one field. Without it, a list is one field unless its items have owners.
	Schema *typed.ParseableType
	// Admit, if not nil, sees every write of one object before it is sent, whichever call
	// made it, in a transaction or a dry run too. old is nil for a create, and next for a
	// delete. It may change next.Value. Its error refuses the write, and stays in the chain.
	// It may run more than once for a write, and must be safe for concurrent use. An object
	// that cannot be decoded cannot be shown to it, and so cannot be replaced or deleted.
	Admit func(old, next *Object[T]) error
}

// Codec turns values into stored bytes and back. It must be safe for
// concurrent use. Patches and Apply work on its bytes, so they need those to be
// the value as a JSON object. To encrypt or compress, use a Transformer.
type Codec[T any] interface {
	Encode(T) ([]byte, error)
	Decode([]byte) (T, error)
}

// Ref names an object. Neither part may be "." or "..", or hold a slash.
type Ref struct {
	Namespace string // empty: the default, or none if cluster-wide
	Name      string
}

// String returns namespace/name, or the name alone.
func (r Ref) String() string {
	if r.Namespace == "" {
		return r.Name
	}
	return r.Namespace + "/" + r.Name
}

// Object is a value with its name and its mod revision.
type Object[T any] struct {
	Ref
	Value    T
	Revision int64
}

// Collection holds the objects of one resource. It is safe for concurrent use.
type Collection[T any] struct {
	store  *store.Store
	cfg    *Config[T]
	prefix string // ends in a slash
	of     *object.Type[T]
}

// New returns the Collection that cfg describes. It makes no request.
func New[T any](s *store.Store, cfg Config[T]) (*Collection[T], error) {
	var err error
	for segment := range strings.SplitSeq(cfg.Resource, "/") {
		err = cmp.Or(err, checkSegment("resource", segment))
	}
	switch {
	case s == nil:
		err = fault.Invalid("nil Store")
	case cfg.Schema != nil && (cfg.Schema.Schema == nil || !cfg.Schema.IsValid()):
		err = fault.Invalid("the schema does not define its type")
	case cfg.ClusterWide && cfg.DefaultNamespace != "":
		err = fault.Invalid("a cluster-wide resource has no default namespace")
	case !cfg.ClusterWide:
		cfg.DefaultNamespace = cmp.Or(cfg.DefaultNamespace, "default")
		err = cmp.Or(err, checkSegment("namespace", cfg.DefaultNamespace))
	}
	if err != nil {
		return nil, fmt.Errorf("resource %.256q: %w", cfg.Resource, err)
	}
	prefix := strings.TrimSuffix(cfg.Root, "/") + "/" + cfg.Resource + "/"
	return &Collection[T]{store: s, cfg: &cfg, prefix: prefix, of: object.NewType[T](cfg.Codec, cfg.Schema)}, nil
}

func checkSegment(what, segment string) error {
	if segment == "" || segment == "." || segment == ".." || strings.Contains(segment, "/") {
		return fault.Invalid(`a %s must not be empty, "." or "..", or hold a slash`, what)
	}
	return nil
}

// Prefix returns what the keys of all the Collection's objects start with.
func (c *Collection[T]) Prefix() string { return c.prefix }

// Key returns the key of an object, for use in a guard.
func (c *Collection[T]) Key(ref Ref) (string, error) {
	ref, key, err := c.locate(ref)
	return key, c.annotate("locate", ref, err)
}

// locate fills in ref's namespace, and returns its key.
func (c *Collection[T]) locate(ref Ref) (Ref, string, error) {
	ref.Namespace = cmp.Or(ref.Namespace, c.cfg.DefaultNamespace)
	prefix, err := c.scope(ref.Namespace, false)
	if err := cmp.Or(err, checkSegment("name", ref.Name)); err != nil {
		return ref, "", err
	}
	return ref, prefix + ref.Name, nil
}

// scope returns the prefix of one namespace, or of all.
func (c *Collection[T]) scope(namespace string, all bool) (string, error) {
	switch {
	case namespace != "" && c.cfg.ClusterWide:
		return "", fault.Invalid("a cluster-wide resource has no namespaces")
	case namespace != "" && all:
		return "", fault.Invalid("both Namespace and AllNamespaces are set")
	case all || c.cfg.ClusterWide:
		return c.prefix, nil
	}
	namespace = cmp.Or(namespace, c.cfg.DefaultNamespace)
	return c.prefix + namespace + "/", checkSegment("namespace", namespace)
}

// identify returns the object of a key, without its value.
func (c *Collection[T]) identify(kv *mvccpb.KeyValue) (Object[T], error) {
	object := Object[T]{Ref: Ref{Name: strings.TrimPrefix(string(kv.Key), c.prefix)}, Revision: kv.ModRevision}
	if !c.cfg.ClusterWide {
		object.Namespace, object.Name, _ = strings.Cut(object.Name, "/")
	}
	if _, key, err := c.locate(object.Ref); err != nil || key != string(kv.Key) {
		return object, &DecodeError{Key: string(kv.Key), Err: errForeignKey}
	}
	return object, nil
}

// Decode returns the object that kv holds, as the Store or a mirror gave it. With
// a *DecodeError it still returns the name and the revision. nil is ErrNotFound.
func (c *Collection[T]) Decode(kv *mvccpb.KeyValue) (Object[T], error) {
	if kv == nil {
		return Object[T]{}, ErrNotFound
	}
	object, err := c.identify(kv)
	if err != nil {
		return object, err
	}
	data, _, err := c.fromStorage(kv)
	if err != nil {
		return object, err
	}
	value, err := c.of.Decode(data)
	if err != nil {
		return object, &DecodeError{Key: string(kv.Key), Err: err}
	}
	object.Value = value
	return object, nil
}

// annotate names the object that err, which may be nil, belongs to.
func (c *Collection[T]) annotate(verb string, ref Ref, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %s %s: %w", verb, c.cfg.Resource, fault.Key(ref.String()), err)
}
