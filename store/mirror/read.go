package mirror

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/store"
)

// ReadOptions are the options of Get, List and Count.
type ReadOptions struct {
	// MinRevision makes the read wait until the copy has reached it. Pass the
	// Revision of a write to see that write.
	MinRevision int64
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
	s, state, err := m.view(ctx, key, opts)
	if err != nil {
		return GetResponse{}, err
	}
	response := GetResponse{State: state}
	if e := s.get(key); e != nil {
		response.KV = e.keyValue()
	}
	return response, nil
}

// List returns copies of the keys under prefix, which must start with the Mirror's.
func (m *Mirror) List(ctx context.Context, prefix string, opts ReadOptions) (ListResponse, error) {
	s, state, err := m.view(ctx, prefix, opts)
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
	s, state, err := m.view(ctx, prefix, opts)
	if err != nil {
		return CountResponse{}, err
	}
	response := CountResponse{State: state}
	for range s.under(prefix) {
		response.Count++
	}
	return response, nil
}

func (m *Mirror) view(ctx context.Context, key string, opts ReadOptions) (*snapshot, State, error) {
	switch {
	case !strings.HasPrefix(key, m.prefix):
		return nil, State{}, m.annotate(fmt.Errorf("%w: %.256q is outside it", store.ErrInvalid, key))
	case opts.MinRevision < 0:
		return nil, State{}, m.annotate(fmt.Errorf("%w: negative revision %d", store.ErrInvalid, opts.MinRevision))
	}
	s, err := m.await(ctx, opts.MinRevision)
	if err != nil {
		return nil, State{}, m.annotate(err)
	}
	return s, State{Revision: s.revision, InTouch: m.inTouch.Load()}, nil
}

// await returns the current snapshot once it has reached revision.
func (m *Mirror) await(ctx context.Context, revision int64) (*snapshot, error) {
	for m.ctx.Err() == nil {
		s := m.current.Load()
		if s.revision >= revision {
			return s, nil
		}
		m.store.RequestProgress(revision)
		select {
		case <-s.replaced:
		case <-m.stopped:
			if m.current.Load() == s {
				return nil, cmp.Or(context.Cause(m.ctx), ErrClosed)
			}
		case <-ctx.Done():
			return nil, fmt.Errorf("at revision %d, waiting for %d: %w", s.revision, revision, ctx.Err())
		}
	}
	return nil, context.Cause(m.ctx)
}
