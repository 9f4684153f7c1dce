// Package mirror keeps a local copy of a prefix, fed by one watch and
// optionally kept on disk, and serves reads from it.
//
// Every read sees one whole revision, and says which. It may be stale: ask for
// a MinRevision to see your own writes, or for a Consistent read to see everyone's.
// [Mirror.Watch] tells of the changes, and a [View] has the objects of a
// Collection decoded and indexed.
package mirror

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/modrev-kv/modrev/internal/batch"
	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/parts"
	"github.com/modrev-kv/modrev/store"
)

var (
	// ErrDamaged means that a file is not a whole mirror file that this
	// release can read. The file is left as it is.
	ErrDamaged = errors.New("mirror file is damaged")
	// ErrMismatch means that the copy is of another prefix or cluster, or is
	// ahead of a cluster that was restored. Any file is left as it is.
	ErrMismatch = errors.New("mirror does not match")
	// ErrClosed means that the Mirror was closed. It is store.ErrClosed.
	ErrClosed = store.ErrClosed
)

// Options are the options of Open.
type Options struct {
	// File, if not empty, keeps the copy across restarts. It is made with mode
	// 0600, and one Mirror at a time may use it.
	File string
}

// Mirror is a local copy of a prefix, all of it in memory. It is safe for
// concurrent use.
type Mirror struct {
	store  *store.Store
	parts  parts.Mirror // of store
	prefix string
	saver  *saver // nil without a file

	current atomic.Pointer[snapshot]
	recent  recentSteps
	inTouch atomic.Bool
	trouble atomic.Pointer[error] // why it is not in touch

	revisions batch.Queues[struct{}, int64] // shares the reads of the cluster's revision
	lists     singleflight.Group            // shares the lists that stand in for the copy
	// overdue is a revision that the copy did not reach in time. Until it has, consistent
	// reads do not wait for it.
	overdue  atomic.Int64
	getting  atomic.Int64 // consistent Gets in progress
	endWatch atomic.Pointer[context.CancelCauseFunc]

	// The copy was last found to be the cluster's then. Only follow uses these, after Open.
	verifiedAt time.Time
	verifiedIn *conn.Epoch

	stopped chan struct{} // closed once the copy will advance no further

	ctx     context.Context // its cause is what reads fail with
	stop    context.CancelCauseFunc
	workers sync.WaitGroup
	close   func() error
}

// Open returns once there is a whole revision to serve: from the file if that
// exists, even while etcd is unreachable, and otherwise from a list, which ctx
// bounds. To start without etcd, open the Store with store.WithLazyConnect.
func Open(ctx context.Context, s *store.Store, prefix string, opts Options) (*Mirror, error) {
	m := &Mirror{store: s, prefix: prefix, recent: recentSteps{pins: map[*atomic.Int64]bool{}}, stopped: make(chan struct{})}
	m.ctx, m.stop = context.WithCancelCause(conn.InScopeOf(ctx, context.Background()))
	m.shareRevisionReads()
	m.close = sync.OnceValue(m.shutDown)
	if err := m.open(ctx, opts.File); err != nil {
		_ = m.close() // err says more
		return nil, m.annotate(err)
	}
	m.workers.Go(m.follow)
	m.workers.Go(m.keepInTouch)
	if m.saver != nil {
		m.workers.Go(func() { m.saver.run(m.ctx) })
	}
	return m, nil
}

func (m *Mirror) open(ctx context.Context, path string) error {
	if m.store == nil {
		return fmt.Errorf("%w: nil Store", store.ErrInvalid)
	}
	m.parts = hidden.Of(m.store).Mirror
	if path != "" {
		f, saved, err := openFile(path, m.prefix)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		m.saver = newSaver(f)
		if saved != nil {
			m.current.Store(saved)
			if err := m.checkCluster(ctx); errors.Is(err, ErrMismatch) {
				return fmt.Errorf("%s: %w", path, err)
			} else if err != nil {
				m.loseTouch(err)
			}
			return nil
		}
	}
	if err := conn.Reread(func() error { return m.relist(ctx) }); err != nil {
		return err
	}
	m.inTouch.Store(true)
	if m.saver != nil {
		return m.saver.save()
	}
	return nil
}

// Err says why the Mirror has stopped, is out of touch or cannot write its
// file, or returns nil. It keeps trying, except after ErrMismatch and Close.
func (m *Mirror) Err() error {
	err := context.Cause(m.ctx)
	if trouble := m.trouble.Load(); err == nil && trouble != nil && !m.inTouch.Load() {
		err = *trouble
	}
	if m.saver != nil {
		err = errors.Join(err, m.saver.err())
	}
	return m.annotate(err)
}

// Close stops the Mirror and brings its file up to date. It leaves the Store
// open, and may be called again.
func (m *Mirror) Close() error { return m.annotate(m.close()) }

func (m *Mirror) shutDown() error {
	m.stop(ErrClosed)
	m.workers.Wait()
	if m.saver == nil {
		return nil
	}
	return errors.Join(m.saver.save(), m.saver.file.close())
}

func (m *Mirror) annotate(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("mirror of %s: %w", fault.Key(m.prefix), err)
}
