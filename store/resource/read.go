package resource

import (
	"context"
	"errors"
	"fmt"
	"iter"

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
	if err == nil && response.KV == nil {
		err = ErrNotFound
	}
	if err != nil {
		return Object[T]{}, c.annotate("get", ref, err)
	}
	object, err := c.decode(response.KV)
	return object, c.annotate("get", ref, err)
}

// Lookup is Get for an object that may be absent, which is then no error.
func (c *Collection[T]) Lookup(ctx context.Context, ref Ref) (object Object[T], found bool, err error) {
	object, err = c.Get(ctx, ref)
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

// ListOptions are the options of List and All.
type ListOptions struct {
	Namespace     string // empty: the default
	AllNamespaces bool
	Limit         int64  // objects on a page; 0: List returns all, and All chooses
	Continue      string // from the page before
}

// Page is one page of a list.
type Page[T any] struct {
	Objects     []Object[T]
	Undecodable []*DecodeError // those of this page that are not in Objects
	Revision    int64
	Continue    string // empty on the last page
}

// List returns one page of objects, in key order.
func (c *Collection[T]) List(ctx context.Context, opts ListOptions) (Page[T], error) {
	prefix, err := c.scope(opts.Namespace, opts.AllNamespaces)
	if err != nil {
		return Page[T]{}, c.annotateScope("list", err)
	}
	response, err := c.store.List(ctx, prefix, store.ListOptions{Limit: opts.Limit, Continue: opts.Continue})
	page := Page[T]{Revision: response.Revision, Continue: response.Continue}
	for _, kv := range response.Kvs {
		object, err := c.decode(kv)
		if undecodable, ok := errors.AsType[*DecodeError](err); ok {
			page.Undecodable = append(page.Undecodable, undecodable)
		} else {
			page.Objects = append(page.Objects, object)
		}
	}
	return page, c.annotateScope("list", err)
}

// All yields every object, at one revision, following the tokens. After a
// *DecodeError it goes on; any other error is the last item.
func (c *Collection[T]) All(ctx context.Context, opts ListOptions) iter.Seq2[Object[T], error] {
	return func(yield func(Object[T], error) bool) {
		prefix, err := c.scope(opts.Namespace, opts.AllNamespaces)
		if err != nil {
			yield(Object[T]{}, c.annotateScope("list", err))
			return
		}
		for page, err := range c.store.Pages(ctx, prefix, store.ListOptions{Limit: opts.Limit, Continue: opts.Continue}) {
			if err != nil {
				yield(Object[T]{}, c.annotateScope("list", err))
			}
			for _, kv := range page.Kvs {
				if !yield(c.decode(kv)) {
					return
				}
			}
		}
	}
}

// annotateScope is annotate for a namespace, which the Store's error names.
func (c *Collection[T]) annotateScope(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %s: %w", verb, c.cfg.Resource, err)
}
