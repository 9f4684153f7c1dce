package transact

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// MaxRangeKeys bounds the keys of all the ranges that one transaction reads.
const MaxRangeKeys = 4096

// snapshot holds what a transaction has read, all at one revision. Callers get only copies of it.
type snapshot struct {
	revision int64                       // 0 until something is read
	kvs      map[string]*mvccpb.KeyValue // nil for an absent key
	ranges   map[span][]*mvccpb.KeyValue // in key order
}

// span is the keys under a prefix, with their values or without.
type span struct {
	prefix string
	values bool
}

func newSnapshot() snapshot {
	return snapshot{kvs: map[string]*mvccpb.KeyValue{}, ranges: map[span][]*mvccpb.KeyValue{}}
}

// knows reports whether the snapshot has key's value, or knows it to be absent. If it learns that
// from a loaded range, it adds the key to kvs.
func (s *snapshot) knows(key string) bool {
	if _, known := s.kvs[key]; known {
		return true
	}
	for r, kvs := range s.ranges {
		// Of a range with too many keys only the first are loaded, so it says nothing of the others.
		if !strings.HasPrefix(key, r.prefix) || len(kvs) > MaxRangeKeys {
			continue
		}
		switch i, found := slices.BinarySearchFunc(kvs, key, func(kv *mvccpb.KeyValue, key string) int { return strings.Compare(string(kv.Key), key) }); {
		case !found:
			s.kvs[key] = nil
			return true
		case r.values:
			s.kvs[key] = kvs[i]
			return true
		}
	}
	return false
}

// load makes keys known, at the newest revision if s has none yet.
func (s *snapshot) load(ctx context.Context, getter *read.Getter, keys ...string) error {
	keys = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(keys))), s.knows)
	switch {
	case len(keys) == 0:
		return nil
	case slices.Contains(keys, ""):
		return fault.Invalid("empty key")
	case len(keys) == 1:
		return s.loadOne(ctx, getter, keys[0])
	}
	kvs, revision, err := getter.Many(ctx, keys, s.revision)
	if err != nil {
		return err
	}
	s.revision = revision
	for i, key := range keys {
		s.kvs[key] = kvs[i]
	}
	return nil
}

func (s *snapshot) loadOne(ctx context.Context, getter *read.Getter, key string) (err error) {
	var entry read.Entry
	if s.revision == 0 {
		entry, err = getter.Get(ctx, key, 0)
		s.revision = entry.Header.GetRevision()
	} else {
		entry, err = getter.GetAgain(ctx, key, s.revision)
	}
	if err != nil {
		return fmt.Errorf("reading %s: %w", fault.Key(key), err)
	}
	s.kvs[key] = entry.KV
	return nil
}

// loadRanges makes spans known, and in the same request the first few of keys.
func (s *snapshot) loadRanges(ctx context.Context, kv pb.KVClient, spans []span, keys []string) error {
	const mostKeys = 32
	spans = slices.DeleteFunc(spans, func(r span) bool { _, known := s.ranges[r]; return known })
	if len(spans) == 0 {
		return nil
	}
	keys = keys[:min(len(keys), mostKeys)]
	request := &pb.TxnRequest{}
	for _, r := range spans {
		start, end := rpc.PrefixRange(r.prefix)
		request.Success = append(request.Success, rpc.RangeOp(&pb.RangeRequest{
			Key: []byte(start), RangeEnd: []byte(end), Revision: s.revision, KeysOnly: !r.values, Limit: MaxRangeKeys + 1,
		}))
	}
	for _, key := range keys {
		request.Success = append(request.Success, rpc.RangeOp(&pb.RangeRequest{Key: []byte(key), Revision: s.revision}))
	}
	reply, err := kv.Txn(ctx, request)
	if err == nil && len(reply.Responses) != len(request.Success) {
		err = fault.Unavailable("the reply is incomplete")
	}
	if err != nil {
		return fmt.Errorf("reading under %s: %w", fault.Key(spans[0].prefix), err)
	}
	s.revision = cmp.Or(s.revision, reply.Header.GetRevision())
	for i, r := range spans {
		s.ranges[r] = reply.Responses[i].GetResponseRange().GetKvs()
	}
	for i, key := range keys {
		s.kvs[key] = rpc.Found(reply.Responses[len(spans)+i].GetResponseRange())
	}
	return nil
}
