package integration

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

var shared = flag.Bool("shared", false, "open every Store WithSharedRevisions")

func TestMain(m *testing.M) {
	// clientv3 can deadlock in these when it is closed just after a watch was
	// refused, as the client inside a grpc-proxy sometimes is.
	const stream = "go.etcd.io/etcd/client/v3.(*watchGRPCStream)."
	// etcd never closes the client with which it serves the Lock call.
	const lessor, server = "go.etcd.io/etcd/client/v3.(*lessor).", "go.etcd.io/etcd/server/v3/"
	var ignored []goleak.Option
	for _, function := range []string{
		stream + "close", stream + "run.func1", stream + "serveSubstream.func1", lessor + "deadlineLoop", lessor + "sendKeepAliveLoop",
		server + "proxy/grpcproxy/adapter.(*chanStream).RecvMsg", server + "proxy/grpcproxy/adapter.newPipeStream.func1",
	} {
		ignored = append(ignored, goleak.IgnoreAnyFunction(function))
	}
	goleak.VerifyTestMain(m, ignored...)
}

// patience bounds a wait for something that must happen.
const patience = time.Minute

// bulk is n, or a fifth of it with -short, which is how the race detector runs.
func bulk(n int) int {
	if testing.Short() {
		return n / 5
	}
	return n
}

// slow skips a test with -short: one that is about a size, or about a deadline
// that etcd would miss under the race detector.
func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("it runs without -short")
	}
}

func open(t *testing.T, cfg clientv3.Config, opts ...store.Option) *store.Store {
	t.Helper()
	if *shared {
		opts = append(opts, store.WithSharedRevisions())
	}
	s, err := store.Open(within(t, patience), cfg, opts...)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

// start runs the test in parallel, on a cluster of its own.
func start(t *testing.T, opts ...etcdtest.Option) (*etcdtest.Cluster, *store.Store) {
	t.Helper()
	t.Parallel()
	c := etcdtest.New(t, opts...)
	return c, open(t, c.Config())
}

func etcdClient(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// ownLink returns a configuration that reaches one member by a link of its own.
func ownLink(t *testing.T, c *etcdtest.Cluster) (*etcdtest.Link, clientv3.Config) {
	t.Helper()
	link, err := c.Members()[0].NewLink()
	require.NoError(t, err)
	cfg := c.Config()
	cfg.Endpoints = []string{link.Endpoint()}
	return link, cfg
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(2 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timed out waiting until %s", what)
	}
}

func receive[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
		t.Fatal("timed out waiting on a channel")
	}
	return value
}

// background runs do, and returns a channel that gets its result.
func background(do func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- do() }()
	return result
}

func concurrently(n int, do func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { do(i) })
	}
	all.Wait()
}

// set writes key whatever it holds, and returns the revision.
func set(t *testing.T, s *store.Store, key, value string) int64 {
	t.Helper()
	response, err := s.Update(within(t, patience), key, func(*mvccpb.KeyValue) (*store.Edit, error) {
		return &store.Edit{Value: []byte(value)}, nil
	}, store.UpdateOptions{})
	require.NoError(t, err)
	return response.Revision
}

func remove(t *testing.T, s *store.Store, key string) int64 {
	t.Helper()
	response, err := s.OptimisticDelete(t.Context(), key, get(t, s, key).GetModRevision(), store.DeleteOptions{})
	require.NoError(t, err)
	require.True(t, response.Succeeded)
	return response.Revision
}

func get(t *testing.T, s *store.Store, key string) *mvccpb.KeyValue {
	t.Helper()
	response, err := s.Get(within(t, patience), key, store.GetOptions{})
	require.NoError(t, err)
	return response.KV
}

func count(t *testing.T, s *store.Store, prefix string) int {
	t.Helper()
	n, err := s.Count(within(t, patience), prefix, store.CountOptions{})
	require.NoError(t, err)
	return int(n)
}

// compactAll writes elsewhere, twice, and compacts to there.
func compactAll(t *testing.T, s *store.Store) {
	t.Helper()
	set(t, s, "~elsewhere", "")
	require.NoError(t, s.Compact(t.Context(), set(t, s, "~elsewhere", "")))
}

func numbered(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("%s%06d", prefix, i)
	}
	return keys
}

// fill stores keys with values of the given size, with etcd's client.
func fill(t *testing.T, c *etcdtest.Cluster, keys []string, size int) {
	t.Helper()
	client, value := etcdClient(t, c.Config()), strings.Repeat("v", size)
	for chunk := range slices.Chunk(keys, min(100, max(1, (1<<20)/max(size, 1)))) {
		var puts []clientv3.Op
		for _, key := range chunk {
			puts = append(puts, clientv3.OpPut(key, value))
		}
		_, err := client.Txn(t.Context()).Then(puts...).Commit()
		require.NoError(t, err)
	}
}

func keysOf(kvs []*mvccpb.KeyValue) []string {
	var keys []string
	for _, kv := range kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys
}

// addUser makes a user who may read and write only under the prefixes.
func addUser(t *testing.T, c *etcdtest.Cluster, prefixes ...string) clientv3.Config {
	t.Helper()
	root, cfg, ctx := etcdClient(t, c.Config()), c.Config(), t.Context()
	cfg.Username, cfg.Password = "app", "app-secret"
	_, err := root.UserAdd(ctx, cfg.Username, cfg.Password)
	require.NoError(t, err)
	_, err = root.RoleAdd(ctx, "app")
	require.NoError(t, err)
	for _, prefix := range prefixes {
		_, err = root.RoleGrantPermission(ctx, "app", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite))
		require.NoError(t, err)
	}
	_, err = root.UserGrantRole(ctx, cfg.Username, "app")
	require.NoError(t, err)
	return cfg
}

// spy watches the unary calls of a real connection, and can delay the replies
// to key-value calls.
type spy struct {
	mu      sync.Mutex
	calls   map[string]int // by the last part of the method
	counted int64          // keys that etcd counted for Range calls
	largest int            // operations in one transaction
	lastTxn int            // likewise, in the last
	paused  chan struct{}
	held    int
}

func spyOn(cfg clientv3.Config) (*spy, clientv3.Config) {
	s := &spy{calls: map[string]int{}}
	cfg.DialOptions = append(slices.Clone(cfg.DialOptions), grpc.WithChainUnaryInterceptor(s.intercept))
	return s, cfg
}

func (s *spy) intercept(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := next(ctx, method, request, reply, cc, opts...)
	s.mu.Lock()
	s.calls[method[strings.LastIndex(method, "/")+1:]]++
	if r, ok := reply.(*pb.RangeResponse); ok {
		s.counted += r.Count
	}
	if r, ok := reply.(*pb.TxnResponse); ok {
		s.largest, s.lastTxn = max(s.largest, len(r.Responses)), len(r.Responses)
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

func (s *spy) read(field func() int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return field()
}

func (s *spy) count(method string) int { return s.read(func() int { return s.calls[method] }) }
func (s *spy) keysCounted() int        { return s.read(func() int { return int(s.counted) }) }
func (s *spy) largestTxn() int         { return s.read(func() int { return s.largest }) }

// jam holds up the replies to two calls, and to any that follow. resume lets
// all go on.
func (s *spy) jam(t *testing.T, call func(i int)) (resume func()) {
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
	eventually(t, "both calls are held", func() bool { return s.read(func() int { return s.held }) == 2 })
	return resume
}

// stall jams a Store with call until it takes etcd for stalled, so that the
// calls which follow wait together in its queue.
func (s *spy) stall(t *testing.T, call func(context.Context) error) (resume func()) {
	t.Helper()
	resume = s.jam(t, func(int) { _ = call(t.Context()) })
	eventually(t, "a call stays in the queue", func() bool {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		queued := make(chan bool, 1)
		note := sync.OnceFunc(func() { queued <- strings.Contains(string(debug.Stack()), ").join(") })
		held := s.read(func() int { return s.held })
		result := background(func() error { return call(waiting{ctx, note}) })
		if !receive(t, queued) {
			eventually(t, "that call is held too", func() bool { return s.read(func() int { return s.held }) > held })
			<-within(t, 20*time.Millisecond).Done()
			return false
		}
		cancel()
		return errors.Is(receive(t, result), context.Canceled)
	})
	return resume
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

// queue starts call, and returns once that is waiting on its context.
func queue(ctx context.Context, t *testing.T, call func(context.Context) error) <-chan error {
	t.Helper()
	began := make(chan struct{})
	result := background(func() error { return call(waiting{ctx, sync.OnceFunc(func() { close(began) })}) })
	receive(t, began)
	return result
}
