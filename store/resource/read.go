package resource

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/store"
)

const maxConcurrentGets = 64

// Get returns an object, or ErrNotFound.
func (c *Collection[T]) Get(ctx context.Context, ref Ref) (Object[T], error) {
	ref, key, err := c.locate(ref)
	if err != nil {
		return Object[T]{}, c.annotate("get", ref, err)
	}
	response, err := c.store.Get(ctx, key, store.GetOptions{})
	if err != nil {
		return Object[T]{}, c.annotate("get", ref, err)
	}
	object, err := c.Decode(response.KV)
	return object, c.annotate("get", ref, err)
}

// Lookup is Get for an object that may be absent, which is then no error.
func (c *Collection[T]) Lookup(ctx context.Context, ref Ref) (object Object[T], found bool, err error) {
	return ifFound(c.Get(ctx, ref))
}

func ifFound[T any](object Object[T], err error) (Object[T], bool, error) {
	if errors.Is(err, ErrNotFound) {
		return object, false, nil
	}
	return object, err == nil, err
}

// Result is an object, or why it could not be had.
type Result[T any] struct {
	Object Object[T]
	Err    error
}

// GetMany does a Get for each ref, 64 at a time, and returns the results in
// the same order. They need not be of one revision.
func (c *Collection[T]) GetMany(ctx context.Context, refs []Ref) []Result[T] {
	results := make([]Result[T], len(refs))
	var gets errgroup.Group
	gets.SetLimit(maxConcurrentGets)
	for i, ref := range refs {
		gets.Go(func() error {
			results[i].Object, results[i].Err = c.Get(ctx, ref)
			return nil
		})
	}
	_ = gets.Wait() // the errors are in the results
	return results
}
