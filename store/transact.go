package store

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/transact"
	"github.com/modrev-kv/modrev/txn"
)

// TransactOptions are the options of Transact.
type TransactOptions struct {
	// Guards are checked with the writes or, if there are none, at the revision that was read.
	Guards []txn.Guard
	// Prefetch names keys to read in one request at the start, where each would
	// take a round trip. Only those that the function gets count as read.
	Prefetch []string
}

// TransactResponse is the result of Transact.
type TransactResponse struct {
	Changed  bool  // whether any key was written or deleted
	Revision int64 // of the writes, or else that was read
}

// Transact runs change as a serializable transaction. change reads one revision,
// and its own writes. Those are applied together, if nothing that it read has
// changed. Otherwise it is called again, as often as conflicts require, but never
// after an unknown outcome. Its error ends the Transact and stays in the chain.
//
// Transactions of one Store that conflict take turns, and one whose function runs for
// 250 ms is overtaken.
//
// If it writes, then by default etcd takes 128 keys and guards together, the keys
// that it only read included. A receipt and each range count as one, and the keys in its
// ranges as up to 33.
func (s *Store) Transact(ctx context.Context, change func(*Tx) error, opts TransactOptions) (TransactResponse, error) {
	call := s.metrics.Begin("transact")
	response, err := s.transact(ctx, change, opts)
	call.End(ctx, err)
	return TransactResponse(response), annotateCall("transact", err)
}

func (s *Store) transact(ctx context.Context, change func(*Tx) error, opts TransactOptions) (transact.Result, error) {
	if change == nil {
		return transact.Result{}, fault.Invalid("nil change function")
	}
	response, err := s.transactor.Transact(ctx, func(inner *transact.Tx) error {
		tx := &Tx{}
		*hidden.Of(tx) = inner
		return change(tx)
	}, transact.Options(opts))
	if err == nil && response.Revision == 0 {
		response.Revision, err = s.revision(ctx)
	}
	return response, err
}

// Tx is a transaction in progress, which lasts until its function returns. It is
// safe for concurrent use. Once one of its calls has failed, so do the later ones,
// and nothing is written even if the function ignores that.
type Tx struct{ running }

type running = hidden.Field[*transact.Tx]

func (tx *Tx) inner() *transact.Tx {
	if tx == nil {
		return nil
	}
	return *hidden.Of(tx)
}

// Get returns a private copy of key, or nil if it is absent. A key that the
// transaction has written has no lease yet if it was given a TTL. Its revisions are
// placeholders, which are negative, and ErrInvalid in any later call.
func (tx *Tx) Get(key string) (*mvccpb.KeyValue, error) { return tx.inner().Get(key) }

// List returns private copies of the keys under prefix, in order, with the transaction's own
// writes laid over them. The function runs again if a key there is created, changed or
// deleted before the commit. If its ranges hold over 4,096 keys in all, that is ErrTooLarge.
func (tx *Tx) List(prefix string) ([]*mvccpb.KeyValue, error) { return tx.inner().List(prefix) }

// Count is List for the number of keys, and reads no values.
func (tx *Tx) Count(prefix string) (int64, error) { return tx.inner().Count(prefix) }

// Write notes an edit, which means what it does in Update. Several edits of one
// key are applied as one.
func (tx *Tx) Write(key string, edit Edit) error { return tx.inner().Write(key, transact.Edit(edit)) }
