package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// GetOptions are the options of Get and GetMany.
type GetOptions struct {
	Revision int64 // 0: the newest
}

// GetResponse is the result of Get.
type GetResponse struct {
	KV       *mvccpb.KeyValue // nil if the key is absent
	Revision int64            // that was read
}

// GetManyResponse is the result of GetMany.
type GetManyResponse struct {
	Kvs      []*mvccpb.KeyValue // in the order asked for; nil where absent
	Revision int64              // at which all were read
}

// Get reads one key. An absent key is no error. Concurrent Gets may share a
// request, but never one that was sent before they began.
func (s *Store) Get(ctx context.Context, key string, opts GetOptions) (GetResponse, error) {
	call := s.metrics.Begin("get")
	var entry read.Entry
	err := cmp.Or(checkKey(key), fault.CheckRevision(opts.Revision))
	if err == nil {
		entry, err = s.getter.Get(ctx, key, opts.Revision)
	}
	call.End(ctx, err)
	if err != nil {
		return GetResponse{}, annotate("get", key, err)
	}
	return GetResponse{KV: entry.KV, Revision: cmp.Or(opts.Revision, entry.Header.GetRevision())}, nil
}

// GetMany reads any number of keys at one revision.
func (s *Store) GetMany(ctx context.Context, keys []string, opts GetOptions) (GetManyResponse, error) {
	call := s.metrics.Begin("get_many")
	response, err := s.getMany(ctx, keys, opts.Revision)
	call.End(ctx, err)
	return response, annotateCall("get many", err)
}

func (s *Store) getMany(ctx context.Context, keys []string, revision int64) (GetManyResponse, error) {
	if err := fault.CheckRevision(revision); err != nil {
		return GetManyResponse{}, err
	}
	for i, key := range keys {
		if err := checkKey(key); err != nil {
			return GetManyResponse{}, fmt.Errorf("key %d: %w", i, err)
		}
	}
	if len(keys) == 0 && revision == 0 {
		current, err := s.revision(ctx)
		return GetManyResponse{Revision: current}, err
	}
	kvs, revision, err := s.getter.Many(ctx, keys, revision)
	return GetManyResponse{Kvs: kvs, Revision: revision}, err
}

// Revision returns the cluster's current revision, linearizably.
func (s *Store) Revision(ctx context.Context) (int64, error) {
	call := s.metrics.Begin("revision")
	revision, err := s.revision(ctx)
	call.End(ctx, err)
	return revision, annotateCall("revision", err)
}

func (s *Store) revision(ctx context.Context) (revision int64, err error) {
	reply, err := s.kv.Range(ctx, &pb.RangeRequest{Key: []byte{0}, CountOnly: true})
	if !errors.Is(err, ErrPermission) {
		return reply.GetHeader().GetRevision(), err
	}
	// An empty nested transaction names no key, so any user may send it, and
	// it goes through raft.
	raised, err := s.kv.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{rpc.TxnOp(&pb.TxnRequest{})}})
	return raised.GetHeader().GetRevision(), err
}
