// Package object changes stored objects, as functions of their bytes: an update that
// keeps what the Go type lacks, the two kinds of patch, and Apply with its field owners.
package object

import (
	"bytes"
	"encoding/json"
	"reflect"

	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Codec is resource.Codec.
type Codec[T any] interface {
	Encode(T) ([]byte, error)
	Decode([]byte) (T, error)
}

// Type knows how the values of T are stored. It is safe for concurrent use.
type Type[T any] struct {
	codec    Codec[T]
	shape    *shape
	marshals bool          // T, or a type in it, has its own way to write itself
	schema   *objectSchema // nil if there is none
}

// NewType returns a Type. A nil codec is JSON, and schema may be nil.
func NewType[T any](codec Codec[T], schema *typed.ParseableType) *Type[T] {
	if codec == nil {
		codec = jsonCodec[T]{}
	}
	shapes := map[reflect.Type]*shape{}
	t := &Type[T]{codec: codec, shape: shapeOf(reflect.TypeFor[T](), shapes), schema: newObjectSchema(schema)}
	t.marshals = anyMarshals(shapes) && !t.rawJSON()
	return t
}

// Stored is the object that a write finds.
type Stored struct {
	Namespace, Name string
	Data            []byte // in the codec's terms
	Revision        int64  // 0 if there is no object
	// Require returns the error of a write that needs the object to be at revision.
	Require func(revision int64) error
}

// Encode returns the bytes of value.
func (t *Type[T]) Encode(value T) ([]byte, error) {
	data, err := t.codec.Encode(value)
	if err != nil {
		return nil, fault.Invalid("cannot encode the value: %w", redacted{err})
	}
	return data, nil
}

// Decode returns the value of data. It hides the owners from a type whose metadata has no room for them, or whose
// own "Metadata" they would replace.
func (t *Type[T]) Decode(data []byte) (T, error) {
	value, err := t.codec.Decode(data)
	if err == nil && !t.shape.spellsOtherwise("metadata") || !bytes.Contains(data, []byte(managedFieldsName)) {
		return value, err
	}
	doc, _ := parseDocument("object", data) // if it is none, err says more
	if takeManagedFields(doc) == nil || err == nil && t.shape.spellings(doc)("metadata") == "metadata" {
		return value, err
	}
	if data, err = format(doc); err != nil {
		return value, err
	}
	return t.codec.Decode(data)
}

// plainJSON reports whether the codec is the default one.
func (t *Type[T]) plainJSON() bool {
	_, isJSON := t.codec.(jsonCodec[T])
	return isJSON
}

// rawJSON reports whether values are stored byte for byte.
func (t *Type[T]) rawJSON() bool {
	return reflect.TypeFor[T]() == reflect.TypeFor[json.RawMessage]()
}

type jsonCodec[T any] struct{}

func (jsonCodec[T]) Encode(value T) ([]byte, error) {
	if raw, ok := any(value).(json.RawMessage); ok && json.Valid(raw) {
		return raw, nil // Marshal would reformat it
	}
	return json.Marshal(value)
}

func (jsonCodec[T]) Decode(data []byte) (value T, err error) {
	if raw, ok := any(&value).(*json.RawMessage); ok && json.Valid(data) {
		*raw = bytes.Clone(data)
		return value, nil
	}
	err = unmarshalExactly(data, &value)
	return value, err
}

// unmarshalExactly is json.Unmarshal, but does not round a number to a float64
// where the target has no type for it.
func unmarshalExactly[T any](data []byte, target *T) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	err := decoder.Decode(target)
	if (err != nil || decoder.InputOffset() < int64(len(data))) && !json.Valid(data) {
		return json.Unmarshal(data, target) // for its SyntaxError
	}
	return err
}
