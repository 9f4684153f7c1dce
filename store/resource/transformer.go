package resource

import (
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/object"
)

// Transformer encrypts or compresses what the codec has made. Every call of a
// Collection goes through it, patches and Apply included. It must be safe for
// concurrent use, and must not change the bytes that it is given.
type Transformer interface {
	// ToStorage returns what to store under key. An AEAD should authenticate
	// key, so that nobody can move a value to another.
	ToStorage(key string, data []byte) ([]byte, error)
	// FromStorage undoes ToStorage. With stale, as for an old encryption key, the
	// next write stores the object again even if it changes nothing.
	FromStorage(key string, stored []byte) (data []byte, stale bool, err error)
}

func (c *Collection[T]) toStorage(key string, data []byte) ([]byte, error) {
	if c.cfg.Transformer == nil {
		return data, nil
	}
	stored, err := c.cfg.Transformer.ToStorage(key, data)
	if err != nil {
		return nil, fmt.Errorf("the transformer failed: %w", object.Redact(err))
	}
	return stored, nil
}

func (c *Collection[T]) fromStorage(kv *mvccpb.KeyValue) (data []byte, stale bool, err error) {
	if c.cfg.Transformer == nil {
		return kv.Value, false, nil
	}
	data, stale, err = c.cfg.Transformer.FromStorage(string(kv.Key), kv.Value)
	if err != nil {
		return nil, false, &DecodeError{Key: string(kv.Key), Err: transformerError{err}}
	}
	return data, stale, nil
}

// transformerError tells a Transformer's error from a codec's.
type transformerError struct{ error }

func (e transformerError) Unwrap() error { return e.error }
