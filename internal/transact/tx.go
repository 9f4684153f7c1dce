package transact

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/parts"
	"github.com/modrev-kv/modrev/internal/read"
)

// snapshot is what is known of one revision.
type snapshot struct {
	revision int64                       // 0 until something is read
	kvs      map[string]*mvccpb.KeyValue // nil for an absent key; never handed out
}

// load makes keys known, at the newest revision if s has none yet.
func (s *snapshot) load(ctx context.Context, getter *read.Getter, keys ...string) error {
	keys = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(keys))), func(key string) bool {
		_, known := s.kvs[key]
		return known
	})
	switch {
	case len(keys) == 0:
		return nil
	case slices.Contains(keys, ""):
		return fault.Invalid("empty key")
	case len(keys) == 1:
		return s.loadOne(ctx, getter, keys[0])
	}
	kvs, revision, err := getter.Many(ctx, keys, s.revision)
	if err != nil {
		return err
	}
	s.revision = revision
	for i, key := range keys {
		s.kvs[key] = kvs[i]
	}
	return nil
}

func (s *snapshot) loadOne(ctx context.Context, getter *read.Getter, key string) (err error) {
	var entry read.Entry
	if s.revision == 0 {
		entry, err = getter.Get(ctx, key, 0)
		s.revision = entry.Revision
	} else {
		entry, err = getter.GetAgain(ctx, key, s.revision)
	}
	if err != nil {
		return fmt.Errorf("reading %s: %w", fault.Key(key), err)
	}
	s.kvs[key] = entry.KV
	return nil
}

// Tx is one run of a transaction's function. The calls of a nil Tx fail.
type Tx struct {
	ctx         context.Context
	getter      *read.Getter
	placeholder int64 // the revision of the keys that it has written

	mu       sync.Mutex
	snapshot snapshot
	read     map[string]bool
	edits    map[string]Edit
	failure  error // the first of its calls', which the function cannot overrule
	ended    bool
}

// RequireStore fails the transaction unless it is one of the Store that has these parts.
func (tx *Tx) RequireStore(store *parts.Parts) error {
	if tx != nil && tx.getter == store.Getter {
		return nil
	}
	return tx.Fail(fault.Invalid("the Tx is of another Store"))
}

// Fail keeps the transaction from writing, and returns its first failure.
func (tx *Tx) Fail(cause error) error { return tx.try(func() error { return cause }) }

// Get implements store.Tx.Get.
func (tx *Tx) Get(key string) (kv *mvccpb.KeyValue, _ error) {
	err := tx.try(func() error {
		tx.read[key] = true
		if err := tx.snapshot.load(tx.ctx, tx.getter, key); err != nil {
			return err
		}
		stored := tx.snapshot.kvs[key]
		if edit, written := tx.edits[key]; written {
			kv = edit.applied(key, stored, edit.leaseAfter(stored), tx.placeholder)
		} else {
			kv = proto.CloneOf(stored)
		}
		return nil
	})
	return kv, err
}

// Write implements store.Tx.Write.
func (tx *Tx) Write(key string, edit Edit) error {
	return tx.try(func() error {
		if key == "" {
			return fault.Invalid("empty key")
		}
		if err := edit.check(); err != nil {
			return fmt.Errorf("writing %s: %w", fault.Key(key), err)
		}
		edit.Value = bytes.Clone(edit.Value)
		earlier := tx.edits[key]
		tx.edits[key] = earlier.then(edit)
		return nil
	})
}

// try makes a call, unless an earlier one has failed.
func (tx *Tx) try(call func() error) error {
	if tx == nil {
		return fault.Invalid("the Tx is not from Transact")
	}
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.ended {
		return fault.Invalid("the Tx is used after its function has returned")
	}
	if tx.failure == nil {
		tx.failure = call()
	}
	return tx.failure
}

// run calls change. Afterwards nobody else touches tx.
func (tx *Tx) run(change func(*Tx) error) (err error) {
	defer func() {
		tx.mu.Lock()
		defer tx.mu.Unlock()
		tx.ended = true
		if tx.failure != nil && !errors.Is(err, tx.failure) {
			err = tx.failure // whatever it concluded rests on a call that failed
		}
	}()
	return change(tx)
}
