package rig

import (
	"context"
	"errors"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/store"
)

// Getting returns a call that gets key.
func Getting(s *store.Store, key string) func(context.Context) error {
	return func(ctx context.Context) error { return Second(s.Get(ctx, key, store.GetOptions{})) }
}

// GetTogether makes the Gets of keys wait for the same request, and returns
// their errors. It checks that each that succeeds gets its own key.
func GetTogether(t *testing.T, spy *Spy, s *store.Store, keys []string) []error {
	t.Helper()
	resume := spy.Stall(t, Getting(s, keys[0]))
	var results []<-chan error
	for _, key := range keys {
		results = append(results, Queue(t.Context(), t, func(ctx context.Context) error {
			response, err := s.Get(ctx, key, store.GetOptions{})
			if err == nil {
				assert.Equal(t, key, string(response.KV.GetKey()))
			}
			return err
		}))
	}
	resume()
	errs := make([]error, len(keys))
	for i, result := range results {
		errs[i] = Receive(t, result)
	}
	return errs
}

// IsProbe reports whether request is the read with which modrev probes a member of an older etcd.
// Store.Revision sends the same one, so on the embedded etcd no request is taken for a probe.
func IsProbe(request any) bool {
	r, ok := request.(*pb.RangeRequest)
	return ok && r.GetCountOnly() && string(r.Key) == "\x00" && len(r.RangeEnd) == 0 && os.Getenv("ETCDTEST_BINARY") != ""
}

// Spy watches the unary calls of a real connection, and can delay the replies
// to key-value calls. It ignores the reads of probes.
type Spy struct {
	mu      sync.Mutex
	calls   map[string]int // by the last part of the method
	counted int64          // keys that etcd counted for Range calls
	largest int            // operations in one transaction
	LastTxn int            // likewise, in the last
	paused  chan struct{}
	held    int
}

// SpyOn returns cfg with a Spy on it.
func SpyOn(cfg clientv3.Config) (*Spy, clientv3.Config) {
	s := &Spy{calls: map[string]int{}}
	cfg.DialOptions = append(slices.Clone(cfg.DialOptions), grpc.WithChainUnaryInterceptor(s.intercept))
	return s, cfg
}

func (s *Spy) intercept(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := next(ctx, method, request, reply, cc, opts...)
	if IsProbe(request) {
		return err
	}
	s.mu.Lock()
	s.calls[method[strings.LastIndex(method, "/")+1:]]++
	if r, ok := reply.(*pb.RangeResponse); ok {
		s.counted += r.Count
	}
	if r, ok := reply.(*pb.TxnResponse); ok {
		s.largest, s.LastTxn = max(s.largest, len(r.Responses)), len(r.Responses)
	}
	paused := s.paused
	if paused == nil || !strings.Contains(method, ".KV/") {
		s.mu.Unlock()
		return err
	}
	s.held++
	s.mu.Unlock()
	<-paused
	return err
}

// Read calls field under the Spy's lock.
func (s *Spy) Read(field func() int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return field()
}

// Count returns how often method was called.
func (s *Spy) Count(method string) int { return s.Read(func() int { return s.calls[method] }) }

// KeysCounted returns how many keys etcd has counted for Range calls.
func (s *Spy) KeysCounted() int { return s.Read(func() int { return int(s.counted) }) }

// LargestTxn returns the most operations that one transaction had.
func (s *Spy) LargestTxn() int { return s.Read(func() int { return s.largest }) }

// Jam holds up the replies to two calls, and to any that follow. resume lets
// all go on.
func (s *Spy) Jam(t *testing.T, call func(i int)) (resume func()) {
	t.Helper()
	paused := make(chan struct{})
	s.mu.Lock()
	s.paused, s.held = paused, 0
	s.mu.Unlock()
	var calls sync.WaitGroup
	for i := range 2 {
		calls.Go(func() { call(i) })
	}
	resume = sync.OnceFunc(func() {
		s.mu.Lock()
		s.paused = nil
		s.mu.Unlock()
		close(paused)
		calls.Wait()
	})
	t.Cleanup(resume)
	Eventually(t, "both calls are held", func() bool { return s.Read(func() int { return s.held }) == 2 })
	return resume
}

// Stall jams a Store with call until it takes etcd for stalled, so that the
// calls which follow wait together in its queue.
func (s *Spy) Stall(t *testing.T, call func(context.Context) error) (resume func()) {
	t.Helper()
	release := s.Jam(t, func(int) { _ = call(t.Context()) })
	var sent []<-chan error
	Eventually(t, "a call stays in the queue", func() bool {
		ctx, cancel := context.WithCancel(t.Context())
		t.Cleanup(cancel) // a call that was sent stays in flight
		queued := make(chan bool, 1)
		note := sync.OnceFunc(func() { queued <- strings.Contains(string(debug.Stack()), ").join(") })
		held := s.Read(func() int { return s.held })
		result := Background(func() error { return call(waiting{ctx, note}) })
		if !Receive(t, queued) {
			sent = append(sent, result)
			Eventually(t, "that call is held too", func() bool { return s.Read(func() int { return s.held }) > held })
			<-Within(t, 20*time.Millisecond).Done()
			return false
		}
		cancel()
		return errors.Is(Receive(t, result), context.Canceled)
	})
	return sync.OnceFunc(func() {
		release()
		for _, result := range sent { // or else the next Jam could hold one of them
			_ = Receive(t, result)
		}
	})
}

// waiting is a context that tells when a call begins to wait on it.
type waiting struct {
	context.Context
	began func()
}

func (w waiting) Done() <-chan struct{} {
	w.began()
	return w.Context.Done()
}

// Queue starts call, and returns once that is waiting on its context.
func Queue(ctx context.Context, t *testing.T, call func(context.Context) error) <-chan error {
	t.Helper()
	began := make(chan struct{})
	result := Background(func() error { return call(waiting{ctx, sync.OnceFunc(func() { close(began) })}) })
	Receive(t, began)
	return result
}
