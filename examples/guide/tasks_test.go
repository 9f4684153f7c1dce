package tasks

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func TestCreateSurvivesALostReply(t *testing.T) {
	etcd := etcdtest.New(t) // a real etcd, which is removed when the test ends
	db, err := Open(t.Context(), etcd.Config())
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()

	etcd.Members()[0].Link().DropReply() // etcd applies the next write, but its reply is lost
	if err := db.Create(t.Context(), Task{Name: "a"}); !errors.Is(err, store.ErrOutcomeUnknown) {
		t.Errorf("Create returned %v, but its outcome is unknown", err)
	}

	etcd.Members()[0].Link().DropReply()
	if err := db.CreateOnce(t.Context(), Task{Name: "b"}); err != nil {
		t.Errorf("CreateOnce returned %v, but it has created the task", err)
	}
}

func open(t *testing.T) *DB {
	ctx, cfg := t.Context(), etcdtest.New(t).Config()
	db, err := Open(ctx, cfg,
		store.WithReceipts("/modrev/receipts/"),
		store.WithCompaction(5*time.Minute),
		store.WithLogger(slog.Default()))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func TestCreateAndUpdate(t *testing.T) {
	db, ctx := open(t), t.Context()
	require.NoError(t, db.Create(ctx, Task{Name: "a"}))
	require.ErrorIs(t, db.Create(ctx, Task{Name: "a"}), ErrExists)
	require.ErrorIs(t, db.CreateOnce(ctx, Task{Name: "a"}), ErrExists)
	require.ErrorIs(t, db.CountAttempt(ctx, "b"), ErrNotFound)

	task, err := db.Get(ctx, "a")
	require.NoError(t, err)
	task.Owner = "me"
	require.NoError(t, db.Save(ctx, task))
	require.ErrorIs(t, db.Save(ctx, task), ErrConflict)

	var callers errgroup.Group
	for range 10 {
		callers.Go(func() error { return db.CountAttempt(ctx, "a") })
	}
	require.NoError(t, callers.Wait())
	task, err = db.Get(ctx, "a")
	require.NoError(t, err)
	assert.Equal(t, Task{Name: "a", Owner: "me", Attempts: 10, Revision: task.Revision}, task)
}

func TestRename(t *testing.T) {
	db, ctx := open(t), t.Context()
	require.NoError(t, errors.Join(db.Create(ctx, Task{Name: "a"}), db.Create(ctx, Task{Name: "b"})))
	require.ErrorIs(t, db.Rename(ctx, "a", "b"), ErrExists)
	require.NoError(t, db.Rename(ctx, "a", "c"))
	require.ErrorIs(t, db.Rename(ctx, "a", "d"), ErrNotFound)
	task, err := db.Get(ctx, "c")
	require.NoError(t, err)
	assert.Equal(t, "c", task.Name)
}

func TestPage(t *testing.T) {
	db := open(t)
	for i := range 3 {
		require.NoError(t, db.Create(t.Context(), Task{Name: fmt.Sprint(i)}))
	}
	first, token, err := db.Page(t.Context(), "", 2)
	require.NoError(t, err)
	require.NoError(t, db.Create(t.Context(), Task{Name: "later"}))
	second, token, err := db.Page(t.Context(), token, 2)
	require.NoError(t, err)
	assert.Equal(t, []int{2, 1}, []int{len(first), len(second)})
	assert.Empty(t, token)
}

func TestFollowATaskUntilItExpires(t *testing.T) {
	db := open(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var counts []int
	err := db.Follow(ctx, func(keys map[string]bool) {
		switch counts = append(counts, len(keys)); len(counts) {
		case 1:
			require.NoError(t, db.Create(ctx, Task{Name: "a"}))
		case 2:
			require.NoError(t, db.Finish(ctx, "a", time.Second))
		case 4:
			cancel()
		}
	})
	require.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, []int{0, 1, 1, 0}, counts)
}
