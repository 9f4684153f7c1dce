package watch

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
)

// script stands where the stream would be. The test says what arrives, in an
// order that real etcd can produce but cannot be made to.
type script struct {
	grpc.ClientConnInterface
	hub      *Hub
	requests chan *pb.WatchRequest
	replies  chan *pb.WatchResponse
}

type scriptedStream struct {
	grpc.ClientStream
	*script
	ctx context.Context
}

func newScript(revision int64) *script {
	s, tracker := &script{requests: make(chan *pb.WatchRequest, 1000), replies: make(chan *pb.WatchResponse)}, &conn.History{}
	tracker.Epoch().Saw(revision)
	s.hub = NewHub(s, tracker, func() time.Duration { return 0 }, nil)
	return s
}

func at(revision int64) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: 1, Revision: revision}
}

func (s *script) NewStream(ctx context.Context, _ *grpc.StreamDesc, _ string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	return scriptedStream{script: s, ctx: ctx}, nil
}

func (s scriptedStream) SendMsg(m any) error {
	s.requests <- m.(*pb.WatchRequest)
	return nil
}

func (s scriptedStream) RecvMsg(m any) error {
	select {
	case reply := <-s.replies:
		proto.Merge(m.(*pb.WatchResponse), reply)
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

func (s *script) reply(r *pb.WatchResponse) {
	s.hub.history.Epoch().Saw(r.Header.Revision)
	s.replies <- r
	synctest.Wait()
}

// watch starts a consumer, which takes a revision whenever the test receives one.
func (s *script) watch(t *testing.T, key string, after int64) <-chan int64 {
	revisions := make(chan int64)
	go func() {
		_ = s.hub.Run(t.Context(), Watch{Range: Range{Key: key}, After: after, Kind: Marked, Permitted: true}, func(revision int64, _ []*mvccpb.Event) bool {
			select {
			case revisions <- revision:
			case <-t.Context().Done():
			}
			return true
		})
	}()
	synctest.Wait()
	return revisions
}

func (s *script) nextCreate() *pb.WatchCreateRequest {
	for {
		if create := (<-s.requests).GetCreateRequest(); create != nil {
			return create
		}
	}
}

func (s *script) confirm(revision int64) (id int64) {
	id = s.nextCreate().WatchId
	s.reply(&pb.WatchResponse{Header: at(revision), WatchId: id, Created: true})
	return id
}

func put(id, revision int64, size int) *pb.WatchResponse {
	kv := &mvccpb.KeyValue{Key: []byte("k"), Value: make([]byte, size), ModRevision: revision}
	return &pb.WatchResponse{Header: at(revision), WatchId: id, Events: []*mvccpb.Event{{Kv: kv}}}
}

func TestMarkThatPredatesAWatchSkipsNoneOfItsEvents(t *testing.T) {
	for _, markFirst := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			s := newScript(10)
			s.watch(t, "other", 10)
			s.confirm(10)
			require.NotNil(t, (<-s.requests).GetProgressRequest())
			late, mark := s.watch(t, "k", 5), &pb.WatchResponse{Header: at(10), WatchId: -1}
			if markFirst {
				s.reply(mark)
			}
			id := s.confirm(10)
			if !markFirst {
				s.reply(mark)
			}
			s.reply(put(id, 7, 1))
			assert.EqualValues(t, 7, <-late)
			s.reply(mark)
			assert.EqualValues(t, 10, <-late)
		})
	}
}

func TestUnreadWatchIsCutBackAndResumesFromItsCursor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1)
		unread := s.watch(t, "k", 1)
		id := s.confirm(1)
		for revision := int64(2); revision < 5000; revision++ {
			s.reply(put(id, revision, 1100))
		}
		assert.Less(t, s.hub.queuedBytes.Load(), int64(9<<20))
		time.Sleep(2 * firstGrace)
		assert.LessOrEqual(t, s.hub.queuedBytes.Load(), int64(2<<20))

		resumed, last := make(chan *pb.WatchCreateRequest), int64(1)
		go func() { resumed <- s.nextCreate() }()
		for {
			select {
			case revision := <-unread:
				require.Equal(t, last+1, revision)
				last = revision
			case create := <-resumed:
				assert.Equal(t, last+1, create.StartRevision)
				assert.Zero(t, s.hub.queuedBytes.Load())
				return
			}
		}
	})
}

func TestAllQueuesTogetherAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1)
		var ids []int64
		for i := range 120 {
			s.watch(t, string(rune('a'+i)), 1)
			ids = append(ids, s.confirm(1))
		}
		s.watch(t, "keeps the stream open", 1)
		s.confirm(1)
		for revision := int64(2); revision < 5; revision++ {
			for _, id := range ids {
				s.reply(put(id, revision, 900<<10))
			}
		}
		time.Sleep(2 * firstGrace)
		assert.LessOrEqual(t, s.hub.queuedBytes.Load(), int64(maxQueuedBytes))
	})
}

func TestIgnoredProgressRequestIsRepeatedEverLessOften(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1)
		s.watch(t, "k", 1)
		s.confirm(1)
		s.hub.RequestProgress(Marked, 2)
		synctest.Wait()
		assert.Len(t, s.requests, 1)
		time.Sleep(100 * time.Millisecond)
		assert.Len(t, s.requests, 4)
		time.Sleep(10 * time.Second)
		assert.InDelta(t, 11, len(s.requests), 1)
	})
}

func TestWriteThatOvertakesTheStartOfAWatchIsAskedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(10)
		s.watch(t, "k", 10)
		create := s.nextCreate()
		require.Zero(t, create.StartRevision)
		s.reply(&pb.WatchResponse{Header: at(11), WatchId: create.WatchId, Created: true})
		assert.EqualValues(t, 11, s.nextCreate().StartRevision)
	})
}

func TestWatchFromNowResumesWhereItBegan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(10)
		for _, w := range []Watch{{After: 10}, {FromNow: true}} { // the second finds a feed that is not yet confirmed
			w.Key, w.Kind = "k", Client
			go func() { _ = s.hub.Run(t.Context(), w, func(int64, []*mvccpb.Event) bool { return true }) }()
			synctest.Wait()
		}
		s.confirm(10)
		s.confirm(10)
		s.hub.mu.Lock()
		defer s.hub.mu.Unlock()
		for subscriber := range s.hub.subscribers {
			assert.False(t, subscriber.FromNow)
			assert.EqualValues(t, 10, subscriber.cursor)
		}
	})
}
