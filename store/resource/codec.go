package resource

import (
	"bytes"
	"encoding/json"
	"reflect"
)

// Codec turns values into stored bytes and back. It must be safe for
// concurrent use. Patches and Apply work on its bytes, so they need those to be
// the value as a JSON object. To encrypt or compress, use a Transformer.
type Codec[T any] interface {
	Encode(T) ([]byte, error)
	Decode([]byte) (T, error)
}

func (c *Collection[T]) encode(value T) ([]byte, error) {
	data, err := c.cfg.Codec.Encode(value)
	if err != nil {
		return nil, invalid("cannot encode the value: %w", redacted{err})
	}
	return data, nil
}

// decode hides the owners from a type whose metadata has no room for them, or whose
// own "Metadata" they would replace.
func (c *Collection[T]) decode(data []byte) (T, error) {
	value, err := c.cfg.Codec.Decode(data)
	if err == nil && !c.shape.spellsOtherwise("metadata") || !bytes.Contains(data, []byte(managedFieldsName)) {
		return value, err
	}
	doc, _ := parseDocument("object", data) // if it is none, err says more
	if takeManagedFields(doc) == nil || err == nil && c.shape.spellings(doc)("metadata") == "metadata" {
		return value, err
	}
	if data, err = formatDocument(doc); err != nil {
		return value, err
	}
	return c.cfg.Codec.Decode(data)
}

// plainJSON reports whether the codec is the default one.
func (c *Collection[T]) plainJSON() bool {
	_, isJSON := c.cfg.Codec.(jsonCodec[T])
	return isJSON
}

// rawJSON reports whether values are stored byte for byte.
func (c *Collection[T]) rawJSON() bool {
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
