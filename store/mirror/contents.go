package mirror

import (
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"sync"

	"github.com/tidwall/btree"

	"github.com/modrev-kv/modrev/internal/fault"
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
	found, ok := s.contents.items.Get(key)
	switch {
	case !ok:
		return resource.Object[T]{}, fmt.Errorf("%.256q: %w", key, resource.ErrNotFound)
	case found.err != nil:
		return found.object, found.err
	default:
		return found.object, nil
	}
}

// All yields the objects in key order, without the undecodable ones.
func (s *Snapshot[T]) All() iter.Seq[resource.Object[T]] {
	return func(yield func(resource.Object[T]) bool) {
		s.contents.items.Scan(func(_ string, i *item[T]) bool { return i.err != nil || yield(i.object) })
	}
}

// Undecodable returns an error for each object that All and ByIndex leave out.
func (s *Snapshot[T]) Undecodable() []*resource.DecodeError { return s.contents.undecodable() }

// ByIndex returns, in key order, the objects that the named index has under
// value. An index that the View was not given is store.ErrInvalid.
func (s *Snapshot[T]) ByIndex(index, value string) ([]resource.Object[T], error) {
	if s.contents.indexes[index] == nil {
		return nil, fmt.Errorf("%w: the view has no index %q", store.ErrInvalid, index)
	}
	var objects []resource.Object[T]
	wanted := term{index, value}
	s.contents.postings.Ascend(posting[T]{wanted, &item[T]{}}, func(p posting[T]) bool {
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
	items    *btree.Map[string, *item[T]]
	failed   *btree.Map[string, *item[T]] // those of items that have an error
	postings *btree.BTreeG[posting[T]]
	err      func() error  // returns the error for all of failed
	position int64         // in the View's past
	replaced chan struct{} // closed when the View has later contents
}

type item[T any] struct {
	key    string
	bytes  int // of the stored value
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
		items: btree.NewMap[string, *item[T]](btreeDegree), failed: btree.NewMap[string, *item[T]](btreeDegree),
		postings: btree.NewBTreeGOptions(posting[T].less, btree.Options{Degree: btreeDegree, NoLocks: true}),
	}
}

// at returns the contents of s, and decodes only what differs from c's.
func (c *contents[T]) at(s *snapshot) *contents[T] {
	next, _ := c.with(s, s.since(c.source, c.collection.Prefix()), c.decode)
	return next
}

// with returns the contents of s, which differs from c's source by changes, and what that
// does to the objects.
func (c *contents[T]) with(s *snapshot, changes []change, decode func(*entry) *item[T]) (*contents[T], *revision[T]) {
	r := &revision[T]{number: s.revision}
	next := *c
	next.source, next.replaced = s, make(chan struct{})
	// Copy writes to its receiver, which a reader may be copying too. So it is called on a
	// shallow copy of each tree.
	items, failed, postings := *c.items, *c.failed, *c.postings
	next.items, next.failed, next.postings = items.Copy(), failed.Copy(), postings.Copy()
	next.err = sync.OnceValue(func() error { return fault.LeftOut(next.undecodable()) })
	for _, change := range changes {
		var t transition[T]
		if t.before, _ = next.items.Delete(change.key()); t.before != nil {
			next.failed.Delete(t.before.key)
			for _, term := range t.before.terms {
				next.postings.Delete(posting[T]{term, t.before})
			}
			r.bytes += t.before.bytes
		}
		if change.after != nil {
			t.after = decode(change.after)
			next.items.Set(t.after.key, t.after)
			if t.after.err != nil {
				next.failed.Set(t.after.key, t.after)
			}
			for _, term := range t.after.terms {
				next.postings.Set(posting[T]{term, t.after})
			}
			r.bytes += t.after.bytes
		}
		r.changes = append(r.changes, t)
	}
	return &next, r
}

// retryable returns the objects that could not be decoded, and might be another time.
func (c *contents[T]) retryable() (entries []*entry) {
	c.failed.Scan(func(_ string, i *item[T]) bool {
		switch i.err.Err.(type) { //nolint:errorlint // wrapped, these may be about a key service's answer
		case *json.SyntaxError, *json.UnmarshalTypeError, fault.Plain: // the object itself is at fault
		default:
			entries = append(entries, c.source.get(i.key))
		}
		return true
	})
	return entries
}

func (c *contents[T]) undecodable() (errs []*resource.DecodeError) {
	c.failed.Scan(func(_ string, i *item[T]) bool {
		errs = append(errs, i.err)
		return true
	})
	return errs
}

// decode runs the user's code on a goroutine of the View's, where nobody else could
// recover from its panic.
func (c *contents[T]) decode(e *entry) (i *item[T]) {
	i = &item[T]{key: e.key, bytes: len(e.key) + len(e.value)}
	running := "the codec or the Transformer"
	defer func() {
		if value := recover(); value != nil {
			cause, _ := value.(error)
			i.terms, i.err = nil, &resource.DecodeError{Key: e.key, Err: errors.Join(fault.Plain(running+" panicked"), cause)}
		}
	}()
	var err error
	if i.object, err = c.collection.Decode(e.keyValue()); err != nil {
		i.err, _ = errors.AsType[*resource.DecodeError](err)
		return i
	}
	for name, index := range c.indexes {
		running = "the function of the index " + name
		for _, value := range index(i.object) {
			i.terms = append(i.terms, term{name, value})
		}
	}
	return i
}
