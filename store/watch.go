package store

import (
	"context"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/op"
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
// first item marks it. A stream is open only while the loop runs, and is read
// only as fast as the loop asks.
func (s *Store) Watch(ctx context.Context, prefix string, opts WatchOptions) iter.Seq2[Changes, error] {
	w := watch.Watch{Conn: s.cluster, Metrics: s.metrics, Key: prefix, PrevKV: opts.PrevKV}
	after := opts.AfterRevision
	refusal := checkRevision(after)
	if !opts.ExactKey {
		w.Key, w.End = op.PrefixRange(prefix)
	} else if refusal == nil {
		refusal = checkKey(prefix)
	}
	if refusal == nil && after == 0 {
		after, refusal = w.Revision(ctx)
	}
	return func(yield func(Changes, error) bool) {
		deliver := func(revision int64, events []*mvccpb.Event) bool {
			return yield(Changes{Revision: revision, Events: events}, nil)
		}
		err := refusal
		if err == nil && (opts.AfterRevision != 0 || deliver(after, nil)) {
			err = w.Run(ctx, after, deliver)
		}
		if err != nil {
			yield(Changes{}, annotate("watch", prefix, err))
		}
	}
}
