package resource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/store"
)

// maxScanned bounds how many keys ListFunc asks for at once, unless its Limit is more.
const maxScanned = 10_000

// ListOptions are the options of List, ListFunc and All.
type ListOptions struct {
	Namespace     string // empty: the default
	AllNamespaces bool
	Limit         int64  // objects on a page; 0: List returns all, and All chooses
	Continue      string // from the page before
	Revision      int64  // 0: the newest. Excludes Continue, which pins its own
}

func (o ListOptions) untyped() store.ListOptions {
	return store.ListOptions{Revision: o.Revision, Limit: o.Limit, Continue: o.Continue}
}

// Page is one page of a list.
type Page[T any] struct {
	Objects     []Object[T]
	Undecodable []*DecodeError // those of this page that are not in Objects
	Revision    int64
	Continue    string // empty on the last page
}

// List returns one page of objects, in key order. If some cannot be decoded, it
// returns the page with the others, and an error that is a *DecodeError for each.
func (c *Collection[T]) List(ctx context.Context, opts ListOptions) (Page[T], error) {
	return c.ListFunc(ctx, opts, func(Object[T]) bool { return true })
}

// ListFunc is List for the objects that keep accepts. It reads on until the page
// is full, which undecodable objects count towards. The last page may be empty,
// and the one before a *store.ExpiredTokenError may be short.
func (c *Collection[T]) ListFunc(ctx context.Context, opts ListOptions, keep func(Object[T]) bool) (Page[T], error) {
	page, err := c.list(ctx, opts, keep)
	return page, c.annotateScope("list", cmp.Or(err, fault.LeftOut(page.Undecodable)))
}

func (c *Collection[T]) list(ctx context.Context, opts ListOptions, keep func(Object[T]) bool) (Page[T], error) {
	prefix, err := c.scope(opts.Namespace, opts.AllNamespaces)
	if err == nil && keep == nil {
		err = fault.Invalid("nil filter")
	}
	if err != nil {
		return Page[T]{}, err
	}
	var page Page[T]
	for next := opts.untyped(); ; {
		scanned, err := c.store.List(ctx, prefix, next)
		if errors.Is(err, store.ErrCompacted) && page.Continue != "" {
			return page, nil // the error's Resume would skip what is on this page
		} else if err != nil {
			return Page[T]{}, err
		}
		page.Revision, page.Continue = scanned.Revision, scanned.Continue
		for i, kv := range scanned.Kvs {
			c.addToPage(&page, kv, keep)
			if opts.Limit == 0 || int64(len(page.Objects)+len(page.Undecodable)) < opts.Limit {
				continue
			}
			if i+1 < len(scanned.Kvs) {
				page.Continue = read.EncodeToken(prefix, read.Position{Start: string(kv.Key) + "\x00", Revision: page.Revision})
			}
			return page, nil
		}
		if page.Continue == "" {
			return page, nil
		}
		next = store.ListOptions{Continue: page.Continue, Limit: max(opts.Limit, min(2*next.Limit, maxScanned))}
	}
}

func (c *Collection[T]) addToPage(page *Page[T], kv *mvccpb.KeyValue, keep func(Object[T]) bool) {
	object, err := c.Decode(kv)
	if undecodable, ok := errors.AsType[*DecodeError](err); ok {
		page.Undecodable = append(page.Undecodable, undecodable)
	} else if keep(object) {
		page.Objects = append(page.Objects, object)
	}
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
		for page, err := range c.store.Pages(ctx, prefix, opts.untyped()) {
			if err != nil {
				yield(Object[T]{}, c.annotateScope("list", err))
			}
			for _, kv := range page.Kvs {
				if !yield(c.Decode(kv)) {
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
