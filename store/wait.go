package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/watch"
)

// WaitFor returns the first state of key for which done returns true. done
// gets nil for an absent key, and its error ends the wait. After one read the
// wait is driven by a watch; after a compaction or a restore it reads afresh,
// so it may skip states. When it fails, it also returns the last state seen.
func (s *Store) WaitFor(ctx context.Context, key string, done func(*mvccpb.KeyValue) (bool, error)) (GetResponse, error) {
	if done == nil {
		return GetResponse{}, annotate("wait for", key, errNilCondition)
	}
	var last GetResponse
	err := s.wait(ctx, key, true, view{
		read: func() (int64, error) {
			response, err := s.Get(ctx, key, GetOptions{})
			if err == nil {
				last = response
			}
			return response.Revision, err
		},
		apply: func(changes Changes) {
			last = GetResponse{Revision: changes.Revision}
			if event := changes.Events[len(changes.Events)-1]; event.Type == mvccpb.Event_PUT {
				last.KV = event.Kv
			}
		},
		done: func() (bool, error) { return done(last.KV) },
		describe: func() string {
			if last.KV == nil {
				return "absent"
			}
			return fmt.Sprintf("with mod revision %d", last.KV.ModRevision)
		},
	})
	return last, annotate("wait for", key, err)
}

// WaitForPrefix is WaitFor for all the keys under prefix, which it holds in
// memory. done gets them in key order, after each whole revision, and must not
// change the entries. The slice is its own, which costs 8 bytes for each key at
// each revision; for a large prefix that changes often, use Watch.
func (s *Store) WaitForPrefix(ctx context.Context, prefix string, done func([]*mvccpb.KeyValue) (bool, error)) (ListResponse, error) {
	if done == nil {
		return ListResponse{}, annotate("wait for", prefix, errNilCondition)
	}
	var last ListResponse
	err := s.wait(ctx, prefix, false, view{
		read: func() (int64, error) {
			response, err := s.List(ctx, prefix, ListOptions{})
			if err == nil {
				last = response
			}
			return response.Revision, err
		},
		apply: func(changes Changes) {
			for _, event := range changes.Events {
				last.Kvs = applyEvent(last.Kvs, event)
			}
			last.Count, last.Revision = int64(len(last.Kvs)), changes.Revision
		},
		done:     func() (bool, error) { return done(slices.Clone(last.Kvs)) },
		describe: func() string { return fmt.Sprintf("with %d keys", last.Count) },
	})
	return last, annotate("wait for", prefix, err)
}

var errNilCondition = fault.Invalid("nil condition")

func applyEvent(sorted []*mvccpb.KeyValue, event *mvccpb.Event) []*mvccpb.KeyValue {
	i, found := slices.BinarySearchFunc(sorted, event.Kv.Key, func(kv *mvccpb.KeyValue, key []byte) int {
		return bytes.Compare(kv.Key, key)
	})
	end := i
	if found {
		end++
	}
	if event.Type == mvccpb.Event_DELETE {
		return slices.Delete(sorted, i, end)
	}
	return slices.Replace(sorted, i, end, event.Kv)
}

// view is the state that a wait follows.
type view struct {
	read     func() (revision int64, err error)
	apply    func(Changes) // with at least one event
	done     func() (bool, error)
	describe func() string // holds no value
}

func (s *Store) wait(ctx context.Context, prefix string, exactKey bool, v view) error {
	var seenAt int64
	interrupted := func(err error) error {
		if seenAt == 0 {
			return err
		}
		return fmt.Errorf("last seen %s at revision %d: %w", v.describe(), seenAt, err)
	}
	for {
		revision, err := v.read()
		if seenAt != 0 && fault.IsTransient(err) && fault.ContextErr(ctx) == nil {
			continue // the read has paced itself; a wait outlasts any outage
		}
		if err != nil {
			return interrupted(err)
		}
		seenAt = revision
		if done, err := v.done(); done || err != nil {
			return err
		}
		var verdict error
		w := watch.Watch{Range: watchRange(prefix, exactKey), After: revision}
		err = s.watches.Run(ctx, w, func(revision int64, events []*mvccpb.Event) (more bool) {
			seenAt = revision
			v.apply(Changes{Revision: revision, Events: events})
			var done bool
			done, verdict = v.done()
			return !done && verdict == nil
		})
		if err == nil {
			return verdict
		}
		if !errors.Is(err, ErrCompacted) && !errors.Is(err, ErrFutureRevision) {
			return interrupted(err)
		}
	}
}
