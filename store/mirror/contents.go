package mirror

import (
	"errors"
	"fmt"
	"iter"

	"github.com/google/btree"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// Snapshot is a View at one revision. It never changes, and is safe for
// concurrent use.
//
// The View owns the objects' values, and shares them among all readers. Do not
// change what a value refers to, such as its maps and slices: copy those first.
type Snapshot[T any] struct {
	State
	contents *contents[T]
}

// Get returns an object, or resource.ErrNotFound or a *resource.DecodeError.
func (s *Snapshot[T]) Get(ref resource.Ref) (resource.Object[T], error) {
	key, err := s.contents.collection.Key(ref)
	if err != nil {
		return resource.Object[T]{}, err
	}
	found, ok := s.contents.items.Get(&item[T]{key: key})
	switch {
	case !ok:
		return resource.Object[T]{}, fmt.Errorf("%q: %w", key, resource.ErrNotFound)
	case found.err != nil:
		return found.object, found.err
	default:
		return found.object, nil
	}
}

// All yields the objects in key order, without the undecodable ones.
func (s *Snapshot[T]) All() iter.Seq[resource.Object[T]] {
	return func(yield func(resource.Object[T]) bool) {
		s.contents.items.Ascend(func(i *item[T]) bool { return i.err != nil || yield(i.object) })
	}
}

// Undecodable returns an error for each object that All and ByIndex leave out.
func (s *Snapshot[T]) Undecodable() (errs []*resource.DecodeError) {
	s.contents.items.Ascend(func(i *item[T]) bool {
		if i.err != nil {
			errs = append(errs, i.err)
		}
		return true
	})
	return errs
}

// ByIndex returns, in key order, the objects that the named index has under
// value. An index that the View was not given is store.ErrInvalid.
func (s *Snapshot[T]) ByIndex(index, value string) ([]resource.Object[T], error) {
	if s.contents.indexes[index] == nil {
		return nil, fmt.Errorf("%w: the view has no index %q", store.ErrInvalid, index)
	}
	var objects []resource.Object[T]
	wanted := term{index, value}
	s.contents.postings.AscendGreaterOrEqual(posting[T]{wanted, &item[T]{}}, func(p posting[T]) bool {
		if p.term == wanted {
			objects = append(objects, p.item.object)
		}
		return p.term == wanted
	})
	return objects, nil
}

// contents is a snapshot, decoded. Like that, it never changes once published.
type contents[T any] struct {
	collection *resource.Collection[T]
	indexes    Indexes[T]

	source   *snapshot
	items    *btree.BTreeG[*item[T]]
	postings *btree.BTreeG[posting[T]]
	replaced chan struct{} // closed when the View has later contents
}

type item[T any] struct {
	key    string
	object resource.Object[T]
	err    *resource.DecodeError
	terms  []term // kept, so that no index function has to say the same twice
}

type term struct{ index, value string }

// posting says that an index has an item under a value.
type posting[T any] struct {
	term
	item *item[T]
}

func (p posting[T]) less(other posting[T]) bool {
	switch {
	case p.index != other.index:
		return p.index < other.index
	case p.value != other.value:
		return p.value < other.value
	default:
		return p.item.key < other.item.key
	}
}

func newContents[T any](c *resource.Collection[T], indexes Indexes[T]) *contents[T] {
	return &contents[T]{
		collection: c, indexes: indexes, source: newSnapshot(0, 0),
		items:    btree.NewG(btreeDegree, func(a, b *item[T]) bool { return a.key < b.key }),
		postings: btree.NewG(btreeDegree, posting[T].less),
	}
}

// at returns the contents of s, and decodes only what differs from c's.
func (c *contents[T]) at(s *snapshot) *contents[T] {
	return c.after(s, s.since(c.source, c.collection.Prefix()))
}

// after returns the contents of s, which differs from c's source by changes.
func (c *contents[T]) after(s *snapshot, changes []change) *contents[T] {
	next := *c
	next.source, next.replaced = s, make(chan struct{})
	// Clone writes to its receiver, and a reader may be cloning too, so it gets a copy.
	items, postings := *c.items, *c.postings
	next.items, next.postings = items.Clone(), postings.Clone()
	for _, change := range changes {
		if old, found := next.items.Delete(&item[T]{key: change.key()}); found {
			for _, t := range old.terms {
				next.postings.Delete(posting[T]{t, old})
			}
		}
		if change.after != nil {
			added := c.decode(change.after)
			next.items.ReplaceOrInsert(added)
			for _, t := range added.terms {
				next.postings.ReplaceOrInsert(posting[T]{t, added})
			}
		}
	}
	return &next
}

func (c *contents[T]) decode(e *entry) *item[T] {
	object, err := c.collection.Decode(e.keyValue())
	i := &item[T]{key: e.key, object: object}
	if err != nil {
		i.err, _ = errors.AsType[*resource.DecodeError](err)
		return i
	}
	for name, index := range c.indexes {
		for _, value := range index(object) {
			i.terms = append(i.terms, term{name, value})
		}
	}
	return i
}
