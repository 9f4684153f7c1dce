package store_test

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/testkit/model"
	"github.com/modrev-kv/modrev/store"
)

// These tests are about the Store's own timers. They run a real Store, with real
// gRPC, on a fake clock, against the model.

type server struct {
	pb.UnimplementedKVServer
	pb.UnimplementedClusterServer
	etcd       *model.Etcd
	grpc       *grpc.Server
	dialTakes  time.Duration
	writeTakes time.Duration
	pings      bool
	overloaded atomic.Bool

	probes, attempts, dials atomic.Int64
}

func (s *server) MemberList(context.Context, *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	s.probes.Add(1)
	return &pb.MemberListResponse{Header: &pb.ResponseHeader{ClusterId: 1, MemberId: 1}}, nil
}

func (s *server) Range(_ context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	return serve[*pb.RangeResponse](s, r)
}

func (s *server) Txn(_ context.Context, r *pb.TxnRequest) (*pb.TxnResponse, error) {
	time.Sleep(s.writeTakes)
	return serve[*pb.TxnResponse](s, r)
}

func serve[R proto.Message](s *server, request proto.Message) (reply R, _ error) {
	s.attempts.Add(1)
	if s.overloaded.Load() {
		return reply, rpctypes.ErrGRPCRequestTooManyRequests
	}
	answer, err := s.etcd.Apply(request)
	reply, _ = answer.(R)
	return reply, err
}

func (s *server) run(t *testing.T, test func(*testing.T, *store.Store)) {
	synctest.Test(t, func(t *testing.T) {
		listener := bufconn.Listen(1 << 16)
		s.etcd, s.grpc = model.New(), grpc.NewServer()
		pb.RegisterKVServer(s.grpc, s)
		pb.RegisterClusterServer(s.grpc, s)
		go func() { _ = s.grpc.Serve(listener) }()
		defer s.grpc.Stop()
		dial := func(ctx context.Context, _ string) (net.Conn, error) {
			s.dials.Add(1)
			select {
			case <-time.After(s.dialTakes):
				return listener.DialContext(ctx)
			case <-ctx.Done():
				return nil, syscall.ETIMEDOUT
			}
		}
		cfg := clientv3.Config{Endpoints: []string{"etcd:2379"}, DialTimeout: time.Minute, DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)}}
		if s.pings {
			cfg.DialKeepAliveTime, cfg.PermitWithoutStream = 10*time.Second, true
		}
		opened, err := store.Open(t.Context(), cfg)
		require.NoError(t, err)
		defer opened.Close()
		test(t, opened)
	})
}

func create(ctx context.Context, s *store.Store) error {
	_, err := s.OptimisticPut(ctx, "k", nil, 0, store.PutOptions{})
	return err
}

func TestIdleStoreProbesOnlyToKeepItsConnection(t *testing.T) {
	etcd := &server{}
	etcd.run(t, func(t *testing.T, s *store.Store) {
		time.Sleep(10 * time.Minute)
		assert.InDelta(t, 15, etcd.probes.Load(), 1)
		require.NoError(t, create(t.Context(), s))
	})
}

func TestDialTimeoutGovernsConnecting(t *testing.T) {
	for _, takes := range []time.Duration{8 * time.Second, 45 * time.Second} {
		(&server{dialTakes: takes}).run(t, func(t *testing.T, s *store.Store) { require.NoError(t, create(t.Context(), s)) })
	}
}

func TestOverloadGetsBackoff(t *testing.T) {
	etcd := &server{}
	etcd.run(t, func(t *testing.T, s *store.Store) {
		etcd.overloaded.Store(true)
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		err := create(ctx, s)
		require.ErrorIs(t, err, rpctypes.ErrTooManyRequests)
		require.NotErrorIs(t, err, store.ErrOutcomeUnknown)
		assert.LessOrEqual(t, etcd.attempts.Load(), int64(11))
	})
}

func TestCallsWithoutADeadlineGiveUpOnADeadCluster(t *testing.T) {
	etcd := &server{}
	etcd.run(t, func(t *testing.T, s *store.Store) {
		etcd.grpc.Stop()
		began := time.Now()
		var calls sync.WaitGroup
		for range 4 {
			calls.Go(func() { assert.ErrorIs(t, create(t.Context(), s), store.ErrUnavailable) })
			calls.Go(func() {
				_, err := s.Update(t.Context(), "k", func(*mvccpb.KeyValue) (*store.Edit, error) { return nil, nil }, store.UpdateOptions{})
				assert.ErrorIs(t, err, store.ErrUnavailable)
			})
		}
		calls.Wait()
		assert.InDelta(t, 30, time.Since(began).Seconds(), 1, "callers that queue must not each take their own 30 s")
	})
}

// Like etcd, gRPC's server by default closes a connection that is pinged while it has no stream.
func TestIdleConnectionIsNotPinged(t *testing.T) {
	etcd := &server{pings: true}
	etcd.run(t, func(t *testing.T, _ *store.Store) {
		time.Sleep(10 * time.Minute)
		assert.EqualValues(t, 1, etcd.dials.Load())
	})
}

func TestWriteAfterAQuietSpellWaitsForNoProbe(t *testing.T) {
	etcd := &server{writeTakes: time.Millisecond}
	etcd.run(t, func(t *testing.T, s *store.Store) {
		for range 20 {
			require.NoError(t, create(t.Context(), s))
			time.Sleep(10 * time.Second)
		}
		assert.EqualValues(t, 1, etcd.probes.Load())
	})
}

func TestSlowClusterHoldsBackOnlyTheFirstWrites(t *testing.T) {
	etcd := &server{writeTakes: 300 * time.Millisecond}
	etcd.run(t, func(t *testing.T, s *store.Store) {
		var writes sync.WaitGroup
		for i := range 500 {
			writes.Go(func() {
				began := time.Now()
				assert.NoError(t, create(t.Context(), s))
				assert.True(t, i < 40 || time.Since(began) == etcd.writeTakes, "write %d took %v", i, time.Since(began))
			})
			time.Sleep(10 * time.Millisecond)
		}
		writes.Wait()
	})
}
