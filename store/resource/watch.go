package resource

import (
	"cmp"
	"context"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/store"
)

// WatchOptions are the options of Watch.
type WatchOptions struct {
	Namespace     string // empty: the default
	AllNamespaces bool
	AfterRevision int64 // 0: the revision at which Watch is called
	Previous      bool  // asks for Event.Previous
}

// EventType says what happened to an object.
type EventType string

// The types of event, spelt as in Kubernetes.
const (
	Added    EventType = "ADDED"
	Modified EventType = "MODIFIED"
	Deleted  EventType = "DELETED"
)

// Event is a change to one object.
type Event[T any] struct {
	Type   EventType
	Object Object[T] // for Deleted, only its Ref and Revision
	// Previous is the object before the change, if WatchOptions asked for it. It is
	// nil for Added.
	Previous *Object[T]
	// Err is the *DecodeError of Object, or else of Previous, which is then nil. It
	// does not end the watch.
	Err error
}

// Changes is one whole revision, or with no events a progress mark.
type Changes[T any] struct {
	Revision int64
	Events   []Event[T]
}

// Watch is the Store's Watch, typed.
func (c *Collection[T]) Watch(ctx context.Context, opts WatchOptions) iter.Seq2[Changes[T], error] {
	prefix, err := c.scope(opts.Namespace, opts.AllNamespaces)
	if err != nil {
		return func(yield func(Changes[T], error) bool) { yield(Changes[T]{}, c.annotateScope("watch", err)) }
	}
	untyped := c.store.Watch(ctx, prefix, store.WatchOptions{AfterRevision: opts.AfterRevision, PrevKV: opts.Previous})
	return func(yield func(Changes[T], error) bool) {
		for changes, err := range untyped {
			typed := Changes[T]{Revision: changes.Revision}
			for _, event := range changes.Events {
				typed.Events = append(typed.Events, c.event(event))
			}
			if !yield(typed, c.annotateScope("watch", err)) {
				return
			}
		}
	}
}

func (c *Collection[T]) event(e *mvccpb.Event) Event[T] {
	event, read := Event[T]{Type: Modified}, c.Decode
	if e.Type == mvccpb.Event_DELETE {
		event.Type, read = Deleted, c.identify
	} else if e.Kv.CreateRevision == e.Kv.ModRevision {
		event.Type = Added
	}
	event.Object, event.Err = read(e.Kv)
	if previous, err := c.Decode(e.PrevKv); err == nil {
		event.Previous = &previous
	} else if e.PrevKv != nil {
		event.Err = cmp.Or(event.Err, err)
	}
	return event
}

// WaitFor is the Store's WaitFor, typed: nil stands for an absent object.
func (c *Collection[T]) WaitFor(ctx context.Context, ref Ref, done func(*Object[T]) (bool, error)) (*Object[T], error) {
	ref, key, err := c.locate(ref)
	if err == nil && done == nil {
		err = fault.Invalid("nil condition")
	}
	if err != nil {
		return nil, c.annotate("wait for", ref, err)
	}
	var last *Object[T]
	_, err = c.store.WaitFor(ctx, key, func(kv *mvccpb.KeyValue) (bool, error) {
		last = nil
		if kv != nil {
			object, err := c.Decode(kv)
			if err != nil {
				return false, err
			}
			last = &object
		}
		return done(last)
	})
	return last, c.annotate("wait for", ref, err)
}
