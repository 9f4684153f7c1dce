package store

import (
	"context"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/watch"
)

// WatchOptions are the options of Watch.
type WatchOptions struct {
	AfterRevision int64 // 0: the revision at which Watch is called
	ExactKey      bool  // watches the one key, not all that start with it
	PrevKV        bool  // asks for each event's previous value
}

// Changes is all that one revision did to the watched keys. With no events it
// is a progress mark: nothing up to Revision is still to come. Either way, a
// watch after Revision misses nothing and repeats nothing.
type Changes struct {
	Revision int64
	Events   []*mvccpb.Event
}

// Watch yields every change under prefix after opts.AfterRevision, once and in
// order, across reconnects. It ends only with an error that says why, such as
// ctx's, ErrCompacted, or ErrFutureRevision for a cluster that was restored to
// an earlier revision.
//
// With AfterRevision 0, Watch reads the revision before it returns, and the
// first item marks it. The watch exists only while the loop runs. If the loop
// stops asking, the watch holds a bounded queue, and catches up later.
func (s *Store) Watch(ctx context.Context, prefix string, opts WatchOptions) iter.Seq2[Changes, error] {
	w := watch.Watch{Range: watchRange(prefix, opts.ExactKey), After: opts.AfterRevision, Kind: watch.Marked}
	w.PrevKV = opts.PrevKV
	refusal := fault.CheckRevision(w.After)
	if refusal == nil {
		refusal = checkKey(w.Key)
	}
	if refusal == nil && w.After == 0 {
		w.After, refusal = s.watches.Revision(ctx, w.Range)
	}
	return func(yield func(Changes, error) bool) {
		deliver := func(revision int64, events []*mvccpb.Event) bool {
			return yield(Changes{Revision: revision, Events: events}, nil)
		}
		err := refusal
		if err == nil && (opts.AfterRevision != 0 || deliver(w.After, nil)) {
			err = s.watches.Run(ctx, w, deliver)
		}
		if err != nil {
			yield(Changes{}, annotate("watch", prefix, err))
		}
	}
}

// RequestProgress makes the Store's running watches report soon that they have
// reached revision, where they would otherwise take up to 4 seconds. It does not
// wait, and has no effect behind grpc-proxy or on etcd before 3.5.22 or 3.6.2.
func (s *Store) RequestProgress(revision int64) {
	s.watches.RequestProgress(watch.Marked, revision)
}

func watchRange(prefix string, exactKey bool) watch.Range {
	if exactKey {
		return watch.Range{Key: prefix}
	}
	start, end := rpc.PrefixRange(prefix)
	return watch.Range{Key: start, End: end}
}
