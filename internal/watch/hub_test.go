package watch

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// script stands where the connection would be. The test says what arrives, in an
// order that real etcd can produce but cannot be made to.
type script struct {
	hub     *Hub
	version conn.Version
	sample  int // the size of the values that a read finds
	creates chan *scriptedWatch
}

type scriptedStream struct {
	grpc.ClientStream
	*script
	ctx               context.Context
	replies           chan *pb.WatchResponse
	progress, cancels chan struct{} // one for each such request
	lastID            int64
}

// scriptedWatch is a create request, and the stream that it came on.
type scriptedWatch struct {
	*pb.WatchCreateRequest
	*scriptedStream
	id int64
}

func newScript(revision int64) *script {
	s, history := &script{version: "3.7.4", creates: make(chan *scriptedWatch, 1000)}, &conn.History{}
	history.Epoch().Saw(revision)
	s.hub = NewHub(s, history, nil)
	return s
}

func at(revision int64) *pb.ResponseHeader { return &pb.ResponseHeader{Revision: revision} }

func (s *script) Invoke(_ context.Context, _ string, _, reply any, _ ...grpc.CallOption) error {
	found := &pb.RangeResponse{Kvs: []*mvccpb.KeyValue{{Value: make([]byte, s.sample)}}}
	r := reply.(*pb.TxnResponse)
	r.Header, r.Responses = at(s.hub.history.Epoch().Newest()), []*pb.ResponseOp{{Response: &pb.ResponseOp_ResponseRange{ResponseRange: found}}}
	return nil
}

func (s *script) NewStream(ctx context.Context, _ *grpc.StreamDesc, _ string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	return &scriptedStream{script: s, ctx: ctx, replies: make(chan *pb.WatchResponse, 10_000), progress: make(chan struct{}, 100), cancels: make(chan struct{}, 1000)}, nil
}

func (s *scriptedStream) Peer() conn.Peer     { return conn.Peer{Version: s.version} }
func (s *scriptedStream) TokenOutdated() bool { return false }

func (s *scriptedStream) SendMsg(m any) error {
	switch r := m.(*pb.WatchRequest); {
	case r.GetCreateRequest() != nil:
		s.lastID++
		s.creates <- &scriptedWatch{r.GetCreateRequest(), s, s.lastID}
	case r.GetCancelRequest() != nil:
		s.cancels <- struct{}{}
	default:
		s.progress <- struct{}{}
	}
	return nil
}

func (s *scriptedStream) RecvMsg(m any) error {
	select {
	case from := <-s.replies:
		to := m.(*pb.WatchResponse)
		to.Header, to.WatchId, to.Created, to.Events = from.Header, from.WatchId, from.Created, from.Events
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

func (s *scriptedStream) reply(r *pb.WatchResponse) {
	s.hub.history.Epoch().Saw(r.Header.Revision)
	s.replies <- r
	synctest.Wait()
}

func (s *scriptedStream) mark(revision int64) {
	s.reply(&pb.WatchResponse{Header: at(revision), WatchId: -1})
}

func (s *scriptedStream) cancelled() bool { return s.ctx.Err() != nil || len(s.cancels) > 0 }

// watch starts a consumer, which takes a revision whenever the test receives one.
func (s *script) watch(t *testing.T, key string, after int64) <-chan int64 {
	revisions := make(chan int64)
	go func() {
		_ = s.hub.Run(t.Context(), Watch{Range: Range{Key: key}, After: after, Kind: Marked}, func(revision int64, _ []*mvccpb.Event) bool {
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

// confirm accepts the next create request.
func (s *script) confirm(revision int64) *scriptedWatch {
	w := <-s.creates
	w.reply(&pb.WatchResponse{Header: at(revision), WatchId: w.id, Created: true})
	return w
}

// goLive confirms a watch while the cluster is still at its first revision, and returns its live feed.
func (s *script) goLive() *scriptedWatch {
	s.confirm(1)
	return s.confirm(1)
}

var megabyte = make([]byte, 1<<20)

// put sends one event, while the cluster is at head.
func (w *scriptedWatch) put(revision, head int64, size int) {
	kv := &mvccpb.KeyValue{Key: []byte("k"), Value: megabyte[:size], ModRevision: revision}
	w.reply(&pb.WatchResponse{Header: at(head), WatchId: w.id, Events: []*mvccpb.Event{{Kv: kv}}})
}

func TestMarkThatPredatesAWatchSkipsNoneOfItsEvents(t *testing.T) {
	for _, markFirst := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			s := newScript(10)
			s.watch(t, "other", 9)
			other := s.confirm(10)
			require.Len(t, other.progress, 1)
			late := s.watch(t, "k", 5)
			if markFirst {
				other.mark(10)
			}
			w := s.confirm(10)
			if !markFirst {
				other.mark(10)
			}
			w.put(7, 10, 1)
			assert.EqualValues(t, 7, <-late)
			w.mark(10)
			assert.EqualValues(t, 10, <-late)
		})
	}
}

func TestWatchKeepsItsFeedUntilTheLiveOneHasAllThatItLacks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(10)
		revisions := s.watch(t, "k", 10)
		first := s.confirm(10)
		require.EqualValues(t, 11, first.StartRevision)
		live := s.confirm(12) // two writes have overtaken it
		require.Zero(t, live.StartRevision)
		first.put(11, 11, 1)
		assert.EqualValues(t, 11, <-revisions)
		live.put(13, 13, 1)
		assert.False(t, first.cancelled())

		first.put(13, 13, 1)
		assert.EqualValues(t, 13, <-revisions)
		assert.True(t, first.cancelled())
		live.put(14, 14, 1)
		assert.EqualValues(t, 14, <-revisions)
	})
}

func TestUnreadWatchIsDetachedAndResumesFromItsCursor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1)
		unread := s.watch(t, "k", 1)
		live := s.goLive()
		for revision := int64(2); revision < 20; revision++ {
			live.put(revision, revision, 1<<20)
		}
		assert.True(t, live.cancelled())
		assert.Less(t, s.hub.queuedBytes.Load(), int64(currentBytes+1<<20))
		for last := int64(1); ; {
			select {
			case revision := <-unread:
				require.Equal(t, last+1, revision)
				last = revision
			case w := <-s.creates:
				assert.Equal(t, last+1, w.StartRevision)
				assert.Zero(t, s.hub.queuedBytes.Load())
				return
			}
		}
	})
}

func TestAllQueuesTogetherAreBoundedAndAShortOneIsSpared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1)
		var feeds []*scriptedWatch
		for i := range 60 {
			s.watch(t, fmt.Sprint(i), 1)
			feeds = append(feeds, s.goLive())
		}
		short := s.watch(t, "short", 1)
		shortFeed := s.goLive()
		shortFeed.put(2, 2, 1)
		shortFeed.put(3, 3, 1)
		for revision := int64(2); revision < 7; revision++ {
			time.Sleep(time.Millisecond)
			for _, w := range feeds {
				w.put(revision, revision, 1<<20)
				require.LessOrEqual(t, s.hub.queuedBytes.Load(), int64(maxQueuedBytes))
			}
		}
		assert.Equal(t, []int64{2, 3}, []int64{<-short, <-short})
		assert.Empty(t, s.creates)
	})
}

func TestBacklogsAreReadOnlyWhileThereIsRoomAndNeverAskedForAgain(t *testing.T) {
	for _, valueSize := range []int{1, 1 << 20} { // on one stream, and each on its own
		synctest.Test(t, func(t *testing.T) {
			s := newScript(1000)
			s.sample = valueSize
			var consumers []<-chan int64
			var feeds []*scriptedWatch
			for i := range 20 {
				consumers, feeds = append(consumers, s.watch(t, fmt.Sprint(i), 1)), append(feeds, s.confirm(1000))
				require.Equal(t, valueSize > 1, feeds[i].Fragment)
			}
			for revision := int64(2); revision < 22; revision++ {
				for _, w := range feeds {
					w.put(revision, 1000, 1<<20)
				}
			}
			for revision := int64(2); revision < 22; revision++ {
				for _, consumer := range consumers {
					require.LessOrEqual(t, s.hub.queuedBytes.Load(), int64(backlogBudget+2<<20))
					require.Equal(t, revision, <-consumer)
					time.Sleep(time.Millisecond)
				}
			}
			assert.Empty(t, s.creates)
		})
	}
}

func TestAbandonedBacklogIsCancelledInEtcd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1000)
		s.sample = 1 << 20
		s.watch(t, "k", 1)
		w := s.confirm(1000)
		for revision := int64(2); revision < 20; revision++ {
			w.put(revision, 1000, 1<<20)
		}
		time.Sleep(abandonedAfter - time.Second)
		assert.False(t, w.cancelled())
		time.Sleep(2 * time.Second)
		assert.True(t, w.cancelled())
	})
}

func TestIgnoredProgressRequestIsRepeatedEverLessOften(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1)
		s.watch(t, "k", 1)
		live := s.goLive()
		s.hub.RequestProgress(Marked, 2)
		synctest.Wait()
		assert.Len(t, live.progress, 1)
		time.Sleep(100 * time.Millisecond)
		assert.Len(t, live.progress, 4)
		time.Sleep(10 * time.Second)
		assert.InDelta(t, 11, len(live.progress), 1)
	})
}

func TestOldVersionIsAskedForProgressOnlyByAProgram(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(10)
		s.version = "3.4.23"
		s.watch(t, "k", 5)
		w := s.confirm(10)
		s.hub.RequestProgress(Marked, 10)
		time.Sleep(time.Minute)
		assert.Empty(t, w.progress)

		relay := s.hub.Relay(t.Context(), &Handovers{}, nil)
		relay.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k"), StartRevision: 5}}})
		w = s.confirm(10)
		time.Sleep(time.Minute)
		relay.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
		synctest.Wait()
		assert.Len(t, w.progress, 1)
		w.mark(12) // ahead of the events, as that version may
		assert.EqualValues(t, 5, relay.watches[0].next)
	})
}

// clientv3 drops what its caller has yet to read when it is told that a watch was cancelled.
func TestCompactedWatchIsReportedCancelledOnlyWhenItsCallerCancels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(10)
		relay := s.hub.Relay(t.Context(), &Handovers{}, nil)
		relay.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k"), StartRevision: 5}}})
		s.confirm(10)
		relay.mu.Lock()
		w := relay.watches[0]
		w.onResponse(&pb.WatchResponse{Header: at(10), Canceled: true, CompactRevision: 8})
		w.feed.stream.fail(fault.Unavailable("the connection broke"))
		relay.mu.Unlock()
		require.Len(t, relay.unread, 2)

		relay.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{}}})
		require.Len(t, relay.unread, 3)
		assert.True(t, relay.unread[2].Canceled)
	})
}
