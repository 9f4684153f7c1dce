package store

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/watch"
	"github.com/modrev-kv/modrev/lease"
)

const (
	// longestRegisterPause is the most that a Registration waits between two attempts, and so about
	// how long its key stays away once etcd is usable again.
	longestRegisterPause = 2 * time.Second
	// maxRegisterSessions is how many of its sessions a Registration remembers. After an outage or a
	// restore, its key can still be on the lease of one that has ended.
	maxRegisterSessions = 16
	// lastLookTimeout bounds the read with which Close checks that the key is still its own.
	lastLookTimeout = time.Second
)

var (
	errKeyAbsent   = fmt.Errorf("%w: the key is absent", lease.ErrLost)
	errInterrupted = fmt.Errorf("%w: the watch of the key was interrupted", ErrUnavailable)
	errKeyTaken    = fmt.Errorf("%w: someone else has written the key", lease.ErrHeld)
)

// Registration keeps a key in etcd for as long as its process lives. It comes from
// [Store.Register], and is safe for concurrent use.
type Registration struct {
	store *Store
	key   string
	value []byte
	ttl   time.Duration

	ctx     context.Context // ends when the Registration or the Store is closed
	stop    context.CancelCauseFunc
	stopped chan struct{} // closed once keep has returned

	// Only Register and then keep use these two, and Close once keep has returned.
	seen *mvccpb.KeyValue // the key as it was last seen
	// replaced is what Register has overwritten, or nil. A restore can bring that back, and it is then
	// no rival's write.
	replaced *mvccpb.KeyValue

	// Only one goroutine at a time changes these, so that one reads them without the lock.
	mu       sync.Mutex
	sessions []*lease.Session // the current one is last
	problem  error            // why the key is not known to be ours, or nil
}

// Register stores key on a lease, and keeps it there until the Registration or the Store is closed.
// If the process dies, the key expires after about ttl, which is between 1ms and 10 years.
//
// Register returns once the key is stored, and ctx bounds only that. It overwrites whatever the key
// holds, such as the value from an earlier run of the process. Afterwards the Registration writes the
// key again whenever it is absent: after an outage longer than ttl, a revoked lease, a delete or a
// restore. It never overwrites what someone else has written since, so two processes with the same
// key do not fight. While nothing goes wrong it makes no writes.
func (s *Store) Register(ctx context.Context, key string, value []byte, ttl time.Duration) (*Registration, error) {
	if err := cmp.Or(checkKey(key), leasing.CheckTTL(ttl)); err != nil {
		return nil, annotate("register", key, err)
	}
	r := &Registration{store: s, key: key, value: bytes.Clone(value), ttl: ttl, stopped: make(chan struct{})}
	var revision int64
	maybeApplied := false
	err := conn.Bounded.Retry(ctx, func() (again bool, err error) {
		revision, err = r.write(ctx, true)
		// The key's lease tells the next attempt whether a write of unknown outcome was applied.
		unknown := errors.Is(err, ErrOutcomeUnknown)
		maybeApplied = maybeApplied || unknown
		return unknown && errors.Is(err, ErrUnavailable) || errors.Is(err, ErrLeaseNotFound), err
	})
	if err != nil {
		go func() { _ = r.revoke(context.WithoutCancel(ctx)) }() // the caller must not wait for this
		if maybeApplied {
			err = fault.Unknown(err)
		}
		return nil, annotate("register", key, err)
	}
	r.ctx, r.stop = context.WithCancelCause(conn.InScopeOf(ctx, s.ctx))
	go r.keep(revision)
	return r, nil
}

// Err returns nil while the key is known to be ours, and otherwise says why it is not. The error is
// lease.ErrHeld while someone else's value is there, lease.ErrReleased after Close, and ErrClosed once
// the Store is closed. After any error but the last two, the Registration goes on trying.
func (r *Registration) Err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.store.ctx.Err() != nil:
		return annotate("register", r.key, ErrClosed)
	case r.problem == nil && !r.session().Valid():
		return annotate("register", r.key, cmp.Or(context.Cause(r.ctx), context.Cause(r.session().Context())))
	default:
		return annotate("register", r.key, cmp.Or(context.Cause(r.ctx), r.problem))
	}
}

// Close ends the Registration and removes the key, if that is still ours. Like a Session's Close, it
// works even if ctx has ended, and it may be called again. After an error, the key goes with its TTL.
func (r *Registration) Close(ctx context.Context) error {
	r.stop(lease.ErrReleased)
	<-r.stopped
	// Someone else's edit may have left the key on our lease, and revoking that would delete it.
	if kv := r.lastLook(ctx); r.isOnOurLease(kv) && errors.Is(r.judge(kv), errKeyTaken) {
		(*hidden.Of(r.session())).Stop()
		return nil
	}
	return annotate("unregister", r.key, r.revoke(ctx))
}

// lastLook reads the key if that is quick, and otherwise returns it as it was last seen.
func (r *Registration) lastLook(ctx context.Context) *mvccpb.KeyValue {
	timeout := lastLookTimeout
	if deadline, ok := ctx.Deadline(); ok && ctx.Err() == nil {
		timeout = min(timeout, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	if got, err := r.store.Get(ctx, r.key, GetOptions{}); err == nil {
		return got.KV
	}
	return r.seen
}

// revoke closes each session, which deletes the key if it is on that session's lease.
func (r *Registration) revoke(ctx context.Context) error {
	for _, session := range slices.Backward(r.sessions) {
		if err := session.Close(ctx); err != nil {
			return err
		}
	}
	return nil
}

// keep waits until the key may need to be written again, and then looks at it, for as long as r lasts.
func (r *Registration) keep(revision int64) {
	defer close(r.stopped)
	backoff := conn.Backoff{Longest: longestRegisterPause}
	for err := error(nil); ; {
		if began := time.Now(); err == nil {
			if r.watch(revision); time.Since(began) > longestRegisterPause {
				backoff.Reset()
			}
		}
		select {
		case <-time.After(backoff.Next(err)):
		case <-r.ctx.Done():
			return
		}
		if revision, err = r.write(r.ctx, false); err != nil {
			r.report(err)
		}
	}
}

// watch returns once the key has been deleted after revision, the session has ended, or a change may
// have been missed. That includes a broken stream, since etcd may have been restored meanwhile.
func (r *Registration) watch(revision int64) {
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	defer context.AfterFunc(r.session().Context(), cancel)()
	w := watch.Watch{Range: watch.Range{Key: r.key}, After: revision, BeforeResuming: func() error { return errInterrupted }}
	err := r.store.watches.Run(ctx, w, func(_ int64, events []*mvccpb.Event) (more bool) {
		if event := events[len(events)-1]; event.Type == mvccpb.Event_DELETE {
			r.see(nil)
		} else {
			r.see(event.Kv)
		}
		return r.seen != nil
	})
	if err != nil && ctx.Err() == nil {
		r.report(err)
	}
}

// write reads the key, and puts it on a live session's lease unless it is there already. Without
// overwrite, it leaves someone else's value alone. It returns the revision that it has seen.
func (r *Registration) write(ctx context.Context, overwrite bool) (revision int64, _ error) {
	if len(r.sessions) == 0 || !r.session().Valid() {
		session, err := r.store.NewSession(ctx, r.ttl)
		if err != nil {
			return 0, err
		}
		r.mu.Lock()
		if len(r.sessions) > 0 { // until the key has moved, it is not known to be there
			r.problem = cmp.Or(r.problem, context.Cause(r.session().Context()))
		}
		r.sessions = append(r.sessions[max(len(r.sessions)+1-maxRegisterSessions, 0):], session)
		r.mu.Unlock()
	}
	id := r.session().ID()
	response, err := r.store.Update(ctx, r.key, func(kv *mvccpb.KeyValue) (*Edit, error) {
		switch problem := r.judge(kv); {
		case problem == nil && kv.Lease == int64(id):
			return nil, nil
		case errors.Is(problem, errKeyTaken) && overwrite:
			r.replaced = kv
		case errors.Is(problem, errKeyTaken) && !proto.Equal(kv, r.replaced):
			return nil, nil
		}
		return &Edit{Value: r.value, LeaseID: id}, nil
	}, UpdateOptions{})
	if err != nil {
		(*hidden.Of(r.session())).EndIfFinal(leasing.Lost(err)) // its next renewal may be a long way off
		return 0, err
	}
	r.see(response.KV)
	return response.Revision, nil
}

func (r *Registration) session() *lease.Session { return r.sessions[len(r.sessions)-1] }

// judge returns nil if kv is what r has written, and otherwise why it is not.
func (r *Registration) judge(kv *mvccpb.KeyValue) error {
	switch {
	case kv == nil:
		return errKeyAbsent
	case !r.isOnOurLease(kv) || !bytes.Equal(kv.Value, r.value):
		return errKeyTaken
	default:
		return nil
	}
}

func (r *Registration) isOnOurLease(kv *mvccpb.KeyValue) bool {
	return slices.ContainsFunc(r.sessions, func(s *lease.Session) bool { return int64(s.ID()) == kv.GetLease() })
}

// see records the state of the key.
func (r *Registration) see(kv *mvccpb.KeyValue) {
	r.seen = kv
	r.report(r.judge(kv))
}

func (r *Registration) report(problem error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.problem = problem
}
