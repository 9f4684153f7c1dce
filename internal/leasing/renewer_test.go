package leasing

import (
	"context"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
)

const ttl = 4 * time.Second

// script says, for the nth stream that is opened, how late it answers and with what TTL.
type script struct {
	grpc.ClientConnInterface
	answer func(n int) (after time.Duration, seconds int64)

	mu           sync.Mutex
	opened, open int
}

type scriptedStream struct {
	grpc.ClientStream
	ctx     context.Context
	after   time.Duration
	seconds int64
	ids     chan int64 // 0 ends it
}

func (s *script) NewStream(ctx context.Context, _ *grpc.StreamDesc, _ string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream := &scriptedStream{ctx: ctx, ids: make(chan int64, 1000)}
	stream.after, stream.seconds = s.answer(s.opened)
	s.opened++
	s.open++
	context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.open--
	})
	return stream, nil
}

func (s *scriptedStream) SendMsg(m any) error {
	time.AfterFunc(s.after, func() { s.ids <- m.(*pb.LeaseKeepAliveRequest).ID })
	return nil
}

func (s *scriptedStream) CloseSend() error { return s.SendMsg(&pb.LeaseKeepAliveRequest{}) }

func (s *scriptedStream) RecvMsg(m any) error {
	select {
	case id := <-s.ids:
		if id == 0 {
			return io.EOF
		}
		reply := m.(*pb.LeaseKeepAliveResponse)
		reply.ID, reply.TTL = id, s.seconds
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

// run calls test with a renewer on s, and checks that its streams end once that is released.
func (s *script) run(t *testing.T, test func(renew func(id clientv3.LeaseID) (time.Time, error))) {
	synctest.Test(t, func(t *testing.T) {
		leases := New(s, func() bool { return false }, nil)
		r, release := leases.share(t.Context())
		test(func(id clientv3.LeaseID) (time.Time, error) {
			ctx, cancel := context.WithTimeout(t.Context(), ttl)
			defer cancel()
			renewal, err := r.renew(ctx, id)
			if err == nil {
				renewal, err = leases.confirm(ctx, id, renewal, ttl)
			}
			return renewal.Sent, err
		})
		release()
		time.Sleep(time.Minute)
		synctest.Wait()
		assert.Zero(t, s.open)
	})
}

func TestSlowRenewalIsWaitedForAndCountsFromItsSending(t *testing.T) {
	s := &script{answer: func(int) (time.Duration, int64) { return 2 * time.Second, 4 }}
	s.run(t, func(renew func(clientv3.LeaseID) (time.Time, error)) {
		began := time.Now()
		sent, err := renew(1)
		require.NoError(t, err)
		assert.Equal(t, began, sent)
		assert.Equal(t, 2*time.Second, time.Since(began))
	})
}

func TestRenewalsShareAStream(t *testing.T) {
	s := &script{answer: func(int) (time.Duration, int64) { return time.Millisecond, 4 }}
	s.run(t, func(renew func(clientv3.LeaseID) (time.Time, error)) {
		began := time.Now()
		var all sync.WaitGroup
		for id := range clientv3.LeaseID(100) {
			all.Go(func() {
				_, err := renew(id + 1)
				assert.NoError(t, err)
			})
		}
		all.Wait()
		assert.Equal(t, time.Millisecond, time.Since(began))
	})
	assert.Equal(t, 1, s.opened)
}

func TestOnlyTheFullDurationIsARenewal(t *testing.T) {
	for seconds, want := range map[int64]error{3: fault.ErrUnavailable, 0: fault.ErrLeaseNotFound, 5: nil} {
		s := &script{answer: func(int) (time.Duration, int64) { return time.Millisecond, seconds }}
		s.run(t, func(renew func(clientv3.LeaseID) (time.Time, error)) {
			_, err := renew(1)
			assert.ErrorIs(t, err, want)
		})
	}
}

func TestKeeperGetsPastAStreamThatIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &script{answer: func(n int) (time.Duration, int64) {
			if n == 0 {
				return time.Hour, 4
			}
			return time.Millisecond, 4
		}}
		k := New(s, func() bool { return false }, nil).Keep(t.Context(), Grant{ID: 1, TTL: ttl, Sent: time.Now()}, func(err error) error { return err }, func(error) {})
		time.Sleep(10 * ttl)
		assert.NoError(t, context.Cause(k.Context()))
		k.Stop()
		time.Sleep(2 * time.Hour)
	})
}
