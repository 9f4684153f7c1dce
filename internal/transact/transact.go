package transact

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/write"
	"github.com/modrev-kv/modrev/txn"
)

// A transaction reads at one revision, keeps its writes in memory, and commits
// them in a request that compares every key that it touched. If all comparisons
// hold, it is as if the function had run at the moment of the commit.
//
// Reading each key at the newest revision would be as safe for the writes, and
// would never meet a compaction. But the function could then see a state that
// never was, and fail or loop on it before any comparison had said so.

// Transactor runs the transactions of one Store. It is safe for concurrent use.
type Transactor struct {
	Getter    *read.Getter
	KV        pb.KVClient // retries reads
	Committer *write.Committer
	Sharing   write.Options
	UseLease  func(ctx context.Context, ttl time.Duration, put func(clientv3.LeaseID) error) error // leasing.Pool.Use
	// Nests reports whether etcd counts a nested put against its quota.
	Nests func() bool

	claims claims
}

// Options is store.TransactOptions.
type Options struct {
	Guards   []txn.Guard
	Prefetch []string
}

// Result is store.TransactResponse.
type Result struct {
	Changed  bool
	Revision int64
}

// errStale means that nothing was written, because something that was read has changed.
var errStale = errors.New("a key that was read has changed")

// Transact implements Store.Transact. The revision is 0 if nothing was read or written.
func (t *Transactor) Transact(ctx context.Context, change func(*Tx) error, opts Options) (Result, error) {
	for _, g := range opts.Guards {
		if err := g.Check(nil); errors.Is(err, fault.ErrInvalid) {
			return Result{}, err
		}
	}
	c := call{Transactor: t, change: change, guards: opts.Guards, keys: opts.Prefetch}
	defer func() { t.claims.release(c.claim) }()
	for {
		response, err := c.attempt(ctx)
		if errors.Is(err, fault.ErrCompacted) && !errors.Is(err, fault.ErrOutcomeUnknown) && c.retriesCompacted {
			c.known.revision = 0
		} else if !errors.Is(err, errStale) {
			return response, err
		}
	}
}

// call is one call to Transact.
type call struct {
	*Transactor
	change func(*Tx) error
	guards []txn.Guard

	claim *claim        // nil until the function has run, and after it was overtaken
	needs time.Duration // the time that the function is allowed, if it has been overtaken before; otherwise 0
	known snapshot      // what the next run starts from; it has no revision if that run must read afresh
	// These are the keys and ranges that the last run read. The next run will probably want them too, so
	// they are fetched in one request.
	keys  []string
	spans []span

	retriesCompacted bool // an ErrCompacted would come from the transaction's own reads, and not from its function
}

// attempt runs the function once, and commits what that has written.
func (c *call) attempt(ctx context.Context) (Result, error) {
	c.retriesCompacted = false
	if c.known.revision == 0 {
		c.known = newSnapshot()
		if err := c.known.loadRanges(ctx, c.KV, c.spans, c.keys); err != nil {
			return Result{}, err
		}
		if err := c.known.load(ctx, c.Getter, c.keys...); err != nil {
			return Result{}, err
		}
	}
	tx := &Tx{
		ctx: ctx, owner: c.Transactor, placeholder: fault.Placeholder(), snapshot: c.known,
		read: map[string]bool{}, scanned: map[span]bool{}, inRanges: map[string]int64{}, edits: map[string]Edit{},
	}
	err := c.run(tx)
	defer func() {
		c.known, c.keys, c.spans = tx.snapshot, slices.Collect(maps.Keys(tx.read)), slices.Collect(maps.Keys(tx.scanned))
	}()
	if c.retriesCompacted = err == nil || errors.Is(tx.failure, fault.ErrCompacted); err != nil {
		return Result{}, err
	}
	if len(tx.edits) == 0 {
		return c.check(ctx, tx)
	}
	if touched := (footprint{tx.read, tx.scanned, tx.edits}); c.claim != nil {
		c.claims.update(c.claim, touched)
	} else {
		var waited bool
		if c.claim, waited, err = c.claims.add(ctx, touched); err != nil {
			return Result{}, err
		}
		if waited && len(tx.read)+len(tx.scanned) > 0 {
			tx.snapshot.revision = 0
			return Result{}, errStale
		}
	}
	return c.commit(ctx, tx)
}

// run calls the function. If that takes long, any claim is given up meanwhile.
func (c *call) run(tx *Tx) error {
	if held := c.claim; held != nil {
		end := c.claims.turnTimer.start(&c.needs, func() { c.claims.release(held) })
		defer func() {
			if end() {
				c.claim = nil
			}
		}()
	}
	return tx.run(c.change)
}

// check ends a transaction that writes nothing. It checks the caller's guards at the revision that was
// read.
func (c *call) check(ctx context.Context, tx *Tx) (Result, error) {
	keys := make([]string, len(c.guards))
	for i, g := range c.guards {
		keys[i] = g.Key
	}
	if err := tx.snapshot.load(ctx, c.Getter, keys...); err != nil {
		return Result{}, err
	}
	for _, g := range c.guards {
		if err := g.Check(tx.snapshot.kvs[g.Key]); err != nil {
			return Result{}, err
		}
	}
	return Result{Revision: tx.snapshot.revision}, nil
}
