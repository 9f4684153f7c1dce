package leasing

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
)

// lapsing is a server that answers renewals and TimeToLive as scripted, until it falls silent.
type lapsing struct {
	script
	left     int64 // seconds, in the answer to TimeToLive
	received atomic.Pointer[time.Time]
}

func (l *lapsing) Invoke(_ context.Context, _ string, _, reply any, _ ...grpc.CallOption) error {
	reply.(*pb.LeaseTimeToLiveResponse).TTL = l.left
	return nil
}

// NewStream returns a stream that answers the first renewal of all, and no other.
func (l *lapsing) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := l.script.NewStream(ctx, desc, method, opts...)
	return lapsingStream{stream, l}, err
}

type lapsingStream struct {
	grpc.ClientStream
	server *lapsing
}

func (s lapsingStream) SendMsg(m any) error {
	if s.server.received.CompareAndSwap(nil, new(time.Now())) {
		return s.ClientStream.SendMsg(m)
	}
	return nil
}

// outlives returns how long a Keeper of 30 s lasts after the server got its one renewal.
func outlives(t *testing.T, answerTakes time.Duration, proxied bool, left int64) (lasted time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		server := &lapsing{left: left, script: script{answer: func(int) (time.Duration, int64) { return answerTakes, 30 }}}
		leases := New(server, func() bool { return proxied }, nil)
		k := leases.Keep(t.Context(), Grant{ID: 1, TTL: 30 * time.Second, Sent: time.Now()}, func(err error) error { return err }, func(error) {})
		<-k.Context().Done()
		require.ErrorIs(t, context.Cause(k.Context()), fault.ErrUnavailable)
		assert.False(t, k.Valid())
		lasted = time.Since(*server.received.Load())
		time.Sleep(time.Minute) // for its streams to end
	})
	return lasted
}

func TestKeeperEndsATenthBeforeItsLease(t *testing.T) {
	assert.Equal(t, 27*time.Second, outlives(t, time.Millisecond, false, 0))
}

func TestLateAnswerDoesNotProlongAKeeper(t *testing.T) {
	assert.Equal(t, 27*time.Second, outlives(t, 8*time.Second, false, 0))
}

func TestBehindAProxyAKeeperGoesByTheTimeThatIsLeft(t *testing.T) {
	assert.Equal(t, 22*time.Second, outlives(t, 0, true, 25), "the proxy's answer was 5 s old")
}

func TestKeeperEndsWhenTheMachineWakesTooLate(t *testing.T) {
	for _, asks := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			var slept atomic.Int64
			leases := New(&lapsing{}, nil, nil)
			leases.now = func() time.Time { return time.Now().Add(time.Duration(slept.Load())) } // no timer sees that time
			k := leases.Keep(t.Context(), Grant{ID: 1, TTL: time.Hour, Sent: time.Now()}, func(err error) error { return err }, func(error) {})
			time.Sleep(time.Millisecond)
			require.True(t, k.Valid())
			if slept.Store(int64(time.Hour)); asks {
				assert.False(t, k.Valid())
			}
			time.Sleep(suspensionCheck)
			require.ErrorIs(t, context.Cause(k.Context()), fault.ErrUnavailable)
		})
	}
}

func TestElapsedTimeCountsASuspension(t *testing.T) {
	then := time.Now()
	// Package time has no way to move only the wall clock. This keeps the monotonic reading of then,
	// which is the struct's second word.
	woke := then.Add(time.Hour)
	(*[2]int64)(unsafe.Pointer(&woke))[1] = (*[2]int64)(unsafe.Pointer(&then))[1]
	require.Zero(t, woke.Sub(then))
	assert.Equal(t, time.Hour, elapsed(then, woke))
}
