package watch

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// consume starts a consumer that spends perItem on each revision.
func (s *script) consume(t *testing.T, key string, perItem time.Duration) {
	go func() {
		_ = s.hub.Run(t.Context(), Watch{Range: Range{Key: key}, After: 1, Kind: Marked}, func(int64, []*mvccpb.Event) bool {
			busy, cancel := context.WithTimeout(t.Context(), perItem)
			defer cancel()
			<-busy.Done()
			return true
		})
	}()
	synctest.Wait()
}

// putMany sends the n revisions after the first in one message.
func (w *scriptedWatch) putMany(n, head int64, size int) {
	var events []*mvccpb.Event
	for i := range n {
		events = append(events, &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte("k"), Value: megabyte[:size], ModRevision: 2 + i}})
	}
	w.reply(&pb.WatchResponse{Header: at(head), WatchId: w.id, Events: events})
}

func TestSlowWatchesDelayAnotherThatIsCatchingUpOnlyForAMoment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(1)
		var feeds []*scriptedWatch
		for i := range 16 {
			s.consume(t, fmt.Sprint(i), 100*time.Millisecond)
			feeds = append(feeds, s.goLive())
		}
		for _, w := range feeds {
			w.putMany(5500, 5501, 1024)
		}
		assert.Greater(t, s.hub.queuedBytes.Load(), int64(backlogBudget))
		began, healthy := time.Now(), s.watch(t, "healthy", 5400)
		s.confirm(5501).put(5401, 5501, 1)
		<-healthy
		assert.Less(t, time.Since(began), 3*stalledAfter)
	})
}

func TestBacklogThatNobodyElseNeedsRoomForIsKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(2000)
		s.consume(t, "k", 2*stalledAfter)
		w := s.confirm(2000)
		w.putMany(1000, 2000, 105<<10)
		time.Sleep(10 * stalledAfter)
		assert.False(t, w.cancelled())
	})
}

func TestSmallMessageForOneBacklogDoesNotDiscardAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(2000)
		s.consume(t, "large", time.Millisecond)
		large := s.confirm(2000)
		s.sample = 1 << 20
		s.consume(t, "small", time.Millisecond)
		small := s.confirm(2000)
		large.putMany(1000, 2000, 140<<10)
		time.Sleep(time.Millisecond / 2)
		small.put(2, 2000, 10<<10)
		assert.False(t, large.cancelled())
	})
}
