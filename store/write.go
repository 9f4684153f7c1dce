package store

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/write"
	"github.com/modrev-kv/modrev/txn"
)

// PutOptions are the options of OptimisticPut.
type PutOptions struct {
	GetOnFailure bool             // asks for the winner of a lost comparison
	LeaseID      clientv3.LeaseID // attaches the key to an etcd lease
	// TTL makes the key expire, no sooner than this long after the call began.
	// It is between 1ms and 10 years, and excludes LeaseID. With neither, the
	// put removes any expiry.
	TTL    time.Duration
	Guards []txn.Guard
}

// DeleteOptions are the options of OptimisticDelete.
type DeleteOptions struct {
	GetOnFailure bool // asks for the winner of a lost comparison
	Guards       []txn.Guard
}

// PutResponse is the verdict on an OptimisticPut.
type PutResponse struct {
	KV        *mvccpb.KeyValue // the winner, with GetOnFailure; nil if absent, and on success
	Succeeded bool
	Revision  int64 // of the write, or at which the comparison was lost
}

// DeleteResponse is the verdict on an OptimisticDelete.
type DeleteResponse struct {
	KV        *mvccpb.KeyValue // the winner, with GetOnFailure; nil if absent, and on success
	Succeeded bool
	Revision  int64 // of the delete, or at which the comparison was lost
}

// OptimisticPut writes key if its mod revision is expectedRevision; 0 means
// that it must not exist. The package comment lists the four outcomes.
func (s *Store) OptimisticPut(ctx context.Context, key string, value []byte, expectedRevision int64, opts PutOptions) (PutResponse, error) {
	call := s.metrics.Begin("put")
	w := txn.Write{Key: key, Value: value, ExpectedRevision: expectedRevision, LeaseID: opts.LeaseID}
	result, _, err := s.writeOne(ctx, w, opts.TTL, opts.Guards, opts.GetOnFailure, nil)
	call.EndWrite(ctx, result.Succeeded, err)
	return PutResponse{KV: winner(result), Succeeded: result.Succeeded, Revision: result.Revision}, annotate("put", key, err)
}

// OptimisticDelete deletes key if its mod revision is expectedRevision. With 0
// it succeeds, and changes nothing, if the key is absent.
func (s *Store) OptimisticDelete(ctx context.Context, key string, expectedRevision int64, opts DeleteOptions) (DeleteResponse, error) {
	call := s.metrics.Begin("delete")
	w := txn.Write{Key: key, Delete: true, ExpectedRevision: expectedRevision}
	result, _, err := s.writeOne(ctx, w, 0, opts.Guards, opts.GetOnFailure, nil)
	call.EndWrite(ctx, result.Succeeded, err)
	return DeleteResponse{KV: winner(result), Succeeded: result.Succeeded, Revision: result.Revision}, annotate("delete", key, err)
}

// Commit applies several writes, all or nothing, at one revision. By default
// etcd takes 128 writes and guards together, and a receipt counts as one.
func (s *Store) Commit(ctx context.Context, request txn.Request) (txn.Result, error) {
	call := s.metrics.Begin("commit")
	result, err := s.committer.Commit(ctx, request, s.sharing())
	call.EndWrite(ctx, result.Succeeded, err)
	return result, annotateCall("commit", err)
}

// DeletePrefixOptions are the options of DeletePrefix.
type DeletePrefixOptions struct {
	Guards []txn.Guard
	// UnchangedSince, if not 0, makes the delete lose its comparison if a key
	// that is under the prefix was written after this revision.
	UnchangedSince int64
}

// DeletePrefixResponse is the verdict on a DeletePrefix.
type DeletePrefixResponse struct {
	Succeeded bool
	Deleted   int64 // keys
	Revision  int64 // of the delete, or at which the comparison was lost
}

// DeletePrefix deletes every key under prefix, at one revision, and has the four
// outcomes of any write. Like a create, it is sent again after a lost reply only
// with receipts. The empty prefix, and one that overlaps the receipts, are ErrInvalid.
func (s *Store) DeletePrefix(ctx context.Context, prefix string, opts DeletePrefixOptions) (DeletePrefixResponse, error) {
	call := s.metrics.Begin("delete_prefix")
	result, deleted, err := s.committer.DeletePrefix(ctx, prefix, opts.UnchangedSince, opts.Guards)
	call.EndWrite(ctx, result.Succeeded, err)
	return DeletePrefixResponse{Succeeded: result.Succeeded, Deleted: deleted, Revision: result.Revision}, annotate("delete prefix", prefix, err)
}

func (s *Store) sharing() write.Options {
	return write.Options{Share: s.settings.sharedRevisions || s.settings.group != nil, Group: s.settings.group}
}

// writeOne commits w, on a pooled lease if ttl is set, and returns the lease used.
func (s *Store) writeOne(ctx context.Context, w txn.Write, ttl time.Duration, guards []txn.Guard, getOnFailure bool, veto func() error) (result txn.Result, used clientv3.LeaseID, err error) {
	opts := s.sharing()
	opts.Veto = veto
	commit := func(id clientv3.LeaseID) (err error) {
		w.LeaseID = id
		result, err = s.committer.Commit(ctx, txn.Request{Writes: []txn.Write{w}, Guards: guards, GetOnFailure: getOnFailure}, opts)
		return err
	}
	switch {
	case ttl == 0 || w.Key == "":
		err = commit(w.LeaseID)
	case w.LeaseID != clientv3.NoLease:
		err = fault.Invalid("both TTL and LeaseID are set")
	default:
		err = s.pool.Use(ctx, ttl, commit)
	}
	return result, w.LeaseID, err
}

func (s *Store) writeForUpdate(ctx context.Context, w txn.Write, ttl time.Duration, guards []txn.Guard, veto func() error) (txn.Result, clientv3.LeaseID, error) {
	return s.writeOne(ctx, w, ttl, guards, true, veto)
}

func winner(result txn.Result) *mvccpb.KeyValue {
	if len(result.Current) == 0 {
		return nil
	}
	return result.Current[0]
}
