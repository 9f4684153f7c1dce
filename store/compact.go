package store

import (
	"context"
	"errors"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/rpc"
)

// compactKey is where kube-apiserver's compactors take turns, and where its
// watch caches learn what was compacted.
const compactKey = "compact_rev_key"

// Compact discards the whole cluster's history before revision. If that is
// already gone, it does nothing. Under auth it needs the root role. An API
// server's watch cache hears only of compactions made by WithCompaction.
func (s *Store) Compact(ctx context.Context, revision int64) error {
	if revision <= 0 {
		return annotateCall("compact", fault.Invalid("revision %d is not positive", revision))
	}
	_, err := s.kv.Compact(ctx, &pb.CompactionRequest{Revision: revision})
	if errors.Is(err, ErrCompacted) {
		return nil
	}
	return annotateCall("compact", err)
}

// compactRound is what a compactor remembers from one round to the next.
type compactRound struct {
	version  int64 // of compactKey
	revision int64 // of the cluster
}

func (s *Store) compactLoop() {
	var last compactRound
	for {
		select {
		case <-time.After(s.settings.compactEvery):
		case <-s.ctx.Done():
			return
		}
		var err error
		last, err = s.compactOnce(last)
		if err != nil && s.ctx.Err() == nil {
			s.log.Warn("compaction failed", "error", err)
		}
	}
}

// compactOnce compacts to the last round's revision, unless another compactor
// has taken a turn since then.
func (s *Store) compactOnce(last compactRound) (compactRound, error) {
	key := []byte(compactKey)
	reply, err := s.kv.Txn(s.ctx, &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: key, Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{Version: last.version}}},
		Success: []*pb.RequestOp{rpc.PutOp(&pb.PutRequest{Key: key, Value: strconv.AppendInt(nil, last.revision, 10)})},
		Failure: []*pb.RequestOp{rpc.RangeOp(&pb.RangeRequest{Key: key})},
	})
	next := compactRound{version: last.version + 1, revision: reply.GetHeader().GetRevision()}
	switch {
	case errors.Is(err, ErrNoSpace):
		// Nobody can take a turn on a full database, which needs compacting most.
		next = last
		next.revision, err = s.revision(s.ctx)
		if err != nil {
			return last, err
		}
	case err != nil:
		return last, err
	case !reply.Succeeded && len(reply.Responses) > 0:
		next.version = rpc.Found(reply.Responses[0].GetResponseRange()).GetVersion()
		return next, nil
	}
	if last.revision == 0 {
		return next, nil
	}
	return next, s.Compact(s.ctx, last.revision)
}
