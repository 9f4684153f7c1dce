package mirror

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/watch"
	"github.com/modrev-kv/modrev/store"
)

// ReadOptions are the options of a read of a Mirror or a View.
type ReadOptions struct {
	// MinRevision makes the read wait until the copy has reached it. Pass the
	// Revision of a write to see that write.
	MinRevision int64
	// Consistent makes the read linearizable, so it fails without a quorum. It
	// learns the cluster's revision by a request that concurrent reads share, and
	// waits for the copy to get there. Where that takes long, or cannot be done, as
	// behind grpc-proxy, the answer is read from etcd.
	Consistent bool
}

// State says how current an answer is.
type State struct {
	Revision int64 // that the whole answer is of
	// InTouch says that within the last few seconds, the cluster answered and
	// the copy caught up with it.
	InTouch bool
}

// GetResponse is the result of Get.
type GetResponse struct {
	State
	KV *mvccpb.KeyValue // nil if the key is absent
}

// ListResponse is the result of List.
type ListResponse struct {
	State
	Kvs []*mvccpb.KeyValue // in key order
}

// CountResponse is the result of Count.
type CountResponse struct {
	State
	Count int64
}

// Get returns a copy of one key, which must be under the Mirror's prefix.
func (m *Mirror) Get(ctx context.Context, key string, opts ReadOptions) (GetResponse, error) {
	ask := source{fetch: func(int64) (*snapshot, error) {
		response, err := m.store.Get(ctx, cmp.Or(key, "\x00"), store.GetOptions{}) // no key is empty
		s := newSnapshot(0, response.Revision)
		if response.KV != nil {
			s.put(response.KV)
		}
		return s, err
	}}
	if opts.Consistent {
		defer m.getting.Add(-1)
		if m.getting.Add(1) == 1 {
			// To ask for the revision takes a round trip, in which a lone reader can have the key itself.
			held := m.current.Load().get(key)
			ask.always = held == nil || len(held.value) < conn.LargeBytes
		}
	}
	s, state, err := m.read(ctx, key, opts, ask)
	if err != nil {
		return GetResponse{}, err
	}
	return GetResponse{State: state, KV: s.get(key).keyValue()}, nil
}

// List returns copies of the keys under prefix, which must start with the Mirror's.
func (m *Mirror) List(ctx context.Context, prefix string, opts ReadOptions) (ListResponse, error) {
	s, state, err := m.read(ctx, prefix, opts, m.listing(ctx, prefix))
	if err != nil {
		return ListResponse{}, err
	}
	response := ListResponse{State: state}
	for e := range s.under(prefix) {
		response.Kvs = append(response.Kvs, e.keyValue())
	}
	return response, nil
}

// Count counts the keys under prefix, which must start with the Mirror's.
func (m *Mirror) Count(ctx context.Context, prefix string, opts ReadOptions) (CountResponse, error) {
	var counted store.ListResponse
	var remote *snapshot
	s, state, err := m.read(ctx, prefix, opts, source{fetch: func(int64) (_ *snapshot, err error) {
		counted, err = m.store.List(ctx, prefix, store.ListOptions{Limit: 1, KeysOnly: true})
		remote = newSnapshot(0, counted.Revision)
		return remote, err
	}})
	if err != nil {
		return CountResponse{}, err
	}
	response := CountResponse{State: state}
	if s == remote {
		response.Count = counted.Count
	}
	for range s.under(prefix) {
		response.Count++
	}
	return response, nil
}

// source says how a consistent read is answered from etcd, if the copy cannot serve it.
type source struct {
	fetch  func(leastRevision int64) (*snapshot, error)
	always bool // it costs no more than asking whether the copy is current
	costly bool // it is a list
}

func (m *Mirror) listing(ctx context.Context, prefix string) source {
	return source{costly: true, fetch: func(revision int64) (*snapshot, error) { return m.sharedList(ctx, prefix, revision) }}
}

// read returns the snapshot from which to answer a read of key.
func (m *Mirror) read(ctx context.Context, key string, opts ReadOptions, etcd source) (s *snapshot, _ State, err error) {
	switch {
	case !strings.HasPrefix(key, m.prefix):
		err = fault.Invalid("%s is outside it", fault.Key(key))
	case opts.MinRevision < 0:
		err = fault.CheckRevision(opts.MinRevision)
	case m.ctx.Err() != nil:
	case opts.Consistent:
		var revision int64
		if !etcd.always && (etcd.costly || m.parts.Cluster.TellsProgress()) {
			s, revision, err = m.consistent(ctx, etcd.costly)
		}
		if s == nil && err == nil {
			s, err = etcd.fetch(revision)
		}
	case opts.MinRevision > max(m.current.Load().revision, m.newest()):
		_, _ = m.revisions.Do(ctx, struct{}{}) // to learn whether it is worth asking for; await says what is wrong
	}
	if err == nil && (s == nil || s.revision < opts.MinRevision) {
		s, err = m.await(ctx, opts.MinRevision, opts.Consistent)
	}
	if err != nil {
		return nil, State{}, m.annotate(err)
	}
	return s, State{Revision: s.revision, InTouch: opts.Consistent || m.inTouch.Load()}, nil
}

// await returns the current snapshot once it has reached revision and, if so
// asked, is verified.
func (m *Mirror) await(ctx context.Context, revision int64, verified bool) (*snapshot, error) {
	for m.ctx.Err() == nil {
		s := m.current.Load()
		if s.revision >= revision && (s.isVerified() || !verified) {
			return s, nil
		}
		if revision <= m.newest() { // or else it would be asked for in vain
			m.parts.Watches.RequestProgress(watch.Mirror, revision)
		}
		if err := m.wait(ctx, s.replaced); err != nil && ctx.Err() != nil {
			return nil, fmt.Errorf("at revision %d, waiting for %d: %w", s.revision, revision, err)
		} else if err != nil {
			return nil, err
		}
	}
	return nil, context.Cause(m.ctx)
}

func (m *Mirror) newest() int64 { return m.parts.Cluster.History().Epoch().Newest() }

// wait returns nil once event is closed, or else why that will not happen.
func (m *Mirror) wait(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-m.stopped:
	}
	select {
	case <-event:
		return nil
	default:
		return cmp.Or(context.Cause(m.ctx), ErrClosed)
	}
}
