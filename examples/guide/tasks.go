// Package tasks is the small storage layer that docs/guide.md builds, step by step.
package tasks

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/store"
)

const prefix = "/tasks/"

// Task is stored as JSON under the key prefix+Name.
type Task struct {
	Name     string `json:"name"`
	Owner    string `json:"owner"`
	Attempts int    `json:"attempts"`
	UID      string `json:"uid"` // see CreateOnce
	Revision int64  `json:"-"`   // the key's mod revision when the task was read
}

// The errors that are particular to tasks.
var (
	ErrExists   = errors.New("the task already exists")
	ErrNotFound = errors.New("there is no such task")
	ErrConflict = errors.New("the task has changed since it was read")
)

// DB keeps tasks in etcd. It is safe for concurrent use.
type DB struct{ store *store.Store }

// Open connects to etcd.
func Open(ctx context.Context, cfg clientv3.Config, opts ...store.Option) (*DB, error) {
	s, err := store.Open(ctx, cfg, opts...)
	if err != nil {
		return nil, err
	}
	return &DB{store: s}, nil
}

// Close disconnects.
func (db *DB) Close() error { return db.store.Close() }

func encode(task Task) []byte {
	value, _ := json.Marshal(task) // strings and numbers always encode
	return value
}

func decode(kv *mvccpb.KeyValue) (Task, error) {
	if kv == nil {
		return Task{}, ErrNotFound
	}
	task := Task{Revision: kv.ModRevision}
	err := json.Unmarshal(kv.Value, &task)
	return task, err
}

// Create stores a new task.
func (db *DB) Create(ctx context.Context, task Task) error {
	put, err := db.store.OptimisticPut(ctx, prefix+task.Name, encode(task), 0, store.PutOptions{})
	if err == nil && !put.Succeeded {
		return ErrExists
	}
	return err
}

// Get reads a task.
func (db *DB) Get(ctx context.Context, name string) (Task, error) {
	got, err := db.store.Get(ctx, prefix+name, store.GetOptions{})
	if err != nil {
		return Task{}, err
	}
	return decode(got.KV)
}

// Save stores a task that was read with Get, unless someone else has changed it since.
func (db *DB) Save(ctx context.Context, task Task) error {
	put, err := db.store.OptimisticPut(ctx, prefix+task.Name, encode(task), task.Revision, store.PutOptions{})
	if err == nil && !put.Succeeded {
		return ErrConflict
	}
	return err
}

// CountAttempt adds one to a task's attempts, however many callers do so at once.
func (db *DB) CountAttempt(ctx context.Context, name string) error {
	_, err := db.store.Update(ctx, prefix+name, func(current *mvccpb.KeyValue) (*store.Edit, error) {
		task, err := decode(current)
		if err != nil {
			return nil, err
		}
		task.Attempts++
		return &store.Edit{Value: encode(task)}, nil
	}, store.UpdateOptions{})
	return err
}

// CreateOnce is like Create, but it tries again when the outcome is unknown.
func (db *DB) CreateOnce(ctx context.Context, task Task) error {
	task.UID = rand.Text()
	put, err := db.store.OptimisticPut(ctx, prefix+task.Name, encode(task), 0, store.PutOptions{GetOnFailure: true})
	if errors.Is(err, store.ErrOutcomeUnknown) {
		put, err = db.store.OptimisticPut(ctx, prefix+task.Name, encode(task), 0, store.PutOptions{GetOnFailure: true})
		if err != nil {
			return errors.Join(store.ErrOutcomeUnknown, err) // the first attempt may still have been applied
		}
	}
	if err != nil || put.Succeeded {
		return err
	}
	// The task exists. If it has our UID, then it was our first attempt that created it.
	existing, err := decode(put.KV)
	if err == nil && existing.UID != task.UID {
		return ErrExists
	}
	return err
}

// Rename moves a task to a new name, which must be free.
func (db *DB) Rename(ctx context.Context, from, to string) error {
	_, err := db.store.Transact(ctx, func(tx *store.Tx) error {
		if taken, err := tx.Get(prefix + to); err != nil || taken != nil {
			return cmp.Or(err, ErrExists)
		}
		kv, err := tx.Get(prefix + from)
		if err != nil {
			return err
		}
		task, err := decode(kv)
		if err != nil {
			return err
		}
		task.Name = to
		return errors.Join(
			tx.Write(prefix+from, store.Edit{Delete: true}),
			tx.Write(prefix+to, store.Edit{Value: encode(task)}))
	}, store.TransactOptions{})
	return err
}

// Page returns up to limit tasks, and the token for the next page. The token for the first page is
// empty, and so is the one that the last page returns.
func (db *DB) Page(ctx context.Context, token string, limit int64) (tasks []Task, next string, err error) {
	page, err := db.store.List(ctx, prefix, store.ListOptions{Continue: token, Limit: limit})
	if err != nil {
		return nil, "", err
	}
	for _, kv := range page.Kvs {
		task, err := decode(kv)
		if err != nil {
			return nil, "", err
		}
		tasks = append(tasks, task)
	}
	return tasks, page.Continue, nil
}

// Follow calls show with the keys of all tasks, and again whenever those change, until ctx ends.
func (db *DB) Follow(ctx context.Context, show func(keys map[string]bool)) error {
	for {
		err := db.listAndWatch(ctx, show)
		if !errors.Is(err, store.ErrCompacted) && !errors.Is(err, store.ErrFutureRevision) {
			return err
		}
		// Changes have been missed, so start again from a fresh list.
	}
}

func (db *DB) listAndWatch(ctx context.Context, show func(keys map[string]bool)) error {
	list, err := db.store.List(ctx, prefix, store.ListOptions{})
	if err != nil {
		return err
	}
	keys := map[string]bool{}
	for _, kv := range list.Kvs {
		keys[string(kv.Key)] = true
	}
	show(keys)
	for changes, err := range db.store.Watch(ctx, prefix, store.WatchOptions{AfterRevision: list.Revision}) {
		if err != nil {
			return err
		}
		for _, event := range changes.Events {
			if event.Type == mvccpb.Event_DELETE {
				delete(keys, string(event.Kv.Key))
			} else {
				keys[string(event.Kv.Key)] = true
			}
		}
		if len(changes.Events) > 0 {
			show(keys)
		}
	}
	return nil
}

// Finish makes a task disappear after keepFor.
func (db *DB) Finish(ctx context.Context, name string, keepFor time.Duration) error {
	_, err := db.store.Update(ctx, prefix+name, func(current *mvccpb.KeyValue) (*store.Edit, error) {
		if current == nil {
			return nil, ErrNotFound
		}
		return &store.Edit{Value: current.Value, TTL: keepFor}, nil
	}, store.UpdateOptions{})
	return err
}
