package resource

import (
	"bytes"
	"encoding/json"
)

// Codec turns values into stored bytes and back. It must be safe for
// concurrent use. Patches and Apply need one whose bytes are a JSON object.
type Codec[T any] interface {
	Encode(T) ([]byte, error)
	Decode([]byte) (T, error)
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
	if !json.Valid(data) {
		return json.Unmarshal(data, target) // for its SyntaxError
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decoder.Decode(target)
}
