package transact

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Tx is one run of a transaction's function. The calls of a nil Tx fail.
type Tx struct {
	ctx         context.Context
	owner       *Transactor
	placeholder int64 // the revision of the keys that it has written

	mu       sync.Mutex
	snapshot snapshot
	read     map[string]bool
	scanned  map[span]bool
	inRanges map[string]int64 // the mod revision of each key in the scanned ranges
	edits    map[string]Edit
	failure  error // the first error of any of its calls; the function cannot overrule it
	ended    bool
}

// RequireStore fails the transaction unless it is one of the Store that has this Transactor.
func (tx *Tx) RequireStore(store *Transactor) error {
	if tx != nil && tx.owner == store {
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
		if err := tx.snapshot.load(tx.ctx, tx.owner.Getter, key); err != nil {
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

// List implements store.Tx.List.
func (tx *Tx) List(prefix string) ([]*mvccpb.KeyValue, error) {
	kvs, err := tx.scan(span{prefix, true})
	for i, kv := range kvs {
		kvs[i] = proto.CloneOf(kv)
	}
	return kvs, err
}

// Count implements store.Tx.Count.
func (tx *Tx) Count(prefix string) (int64, error) {
	kvs, err := tx.scan(span{prefix, false})
	return int64(len(kvs)), err
}

// scan returns the keys of r in order, with the transaction's writes laid over them.
func (tx *Tx) scan(r span) (kvs []*mvccpb.KeyValue, _ error) {
	err := tx.try(func() error {
		if _, listed := tx.snapshot.ranges[span{r.prefix, true}]; listed {
			r.values = true
		}
		tx.scanned[r] = true
		if err := tx.snapshot.loadRanges(tx.ctx, tx.owner.KV, []span{r}, nil); err != nil {
			return err
		}
		byKey := map[string]*mvccpb.KeyValue{}
		for _, kv := range tx.snapshot.ranges[r] {
			byKey[string(kv.Key)], tx.inRanges[string(kv.Key)] = kv, kv.ModRevision
		}
		if len(tx.inRanges) > MaxRangeKeys {
			return fmt.Errorf("%w: with those under %s, the transaction's ranges have over %d keys", fault.ErrTooLarge, fault.Key(r.prefix), MaxRangeKeys)
		}
		for key, edit := range tx.edits {
			if strings.HasPrefix(key, r.prefix) {
				byKey[key] = edit.applied(key, byKey[key], edit.leaseAfter(byKey[key]), tx.placeholder)
			}
		}
		for _, key := range slices.Sorted(maps.Keys(byKey)) {
			if byKey[key] != nil {
				kvs = append(kvs, byKey[key])
			}
		}
		return nil
	})
	return kvs, err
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

// try runs call, unless the transaction has ended or an earlier call has failed. It returns the
// transaction's first failure.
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
