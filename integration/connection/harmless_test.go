package connection

import (
	"context"
	"errors"
	"net"
	"path"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// These tests are about what the library sends by itself: probes, dials and sign-ins.

// A member that has been removed stops, and goes on serving gRPC. A Status call there would end this process.
func TestRemovedMemberIsNotAskedForItsStatus(t *testing.T) {
	t.Parallel()
	for i, name := range []string{"leader", "follower"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, s := rig.StartThree(t)
			id := rig.Must(s.Status(t.Context())).Members[i].ID
			admin := rig.EtcdClient(t, clientv3.Config{Endpoints: c.Config().Endpoints[2:], Logger: c.Config().Logger})
			rig.Eventually(t, "it is removed", func() bool {
				_, err := admin.MemberRemove(rig.Within(t, 5*time.Second), id)
				return err == nil || errors.Is(err, rpctypes.ErrMemberNotFound)
			})
			for began := time.Now(); time.Since(began) < 3*time.Second; {
				client := rig.NewClient(t, c.Config())
				require.NoError(t, rig.Second(client.Get(rig.Within(t, rig.Patience), "k")))
				require.NoError(t, client.Close())
				assert.Zero(t, rig.Count(t, s, "k"))
				assert.False(t, rig.Must(s.Status(t.Context())).Members[i].Healthy)
			}
		})
	}
}

// Its answer may be that it has stopped.
func TestMemberIsNotAskedForItsStatusWhileItsProofIsUnanswered(t *testing.T) {
	t.Parallel()
	s := rig.Open(t, rig.InterceptMessages(etcdtest.New(t).Config(), func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		if list, ok := request.(*pb.MemberListRequest); ok && list.Linearizable {
			<-ctx.Done()
		}
		return call(ctx)
	}), store.WithLazyConnect())
	member := rig.Must(s.Status(t.Context())).Members[0]
	assert.Empty(t, member.Version)
	assert.ErrorIs(t, member.Err, store.ErrUnavailable)
}

func TestTokenFromAfterABackupIsReplaced(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithAuth())
	restore := rig.BackUp(t, c.Members()[0])
	for writer, i := rig.Open(t, c.Config()), 0; i < 100; i++ { // so that raft's index is far ahead of the backup's
		rig.Set(t, writer, "k", "")
	}
	s, client := rig.Open(t, c.Config()), rig.NewClient(t, c.Config())
	restore()
	ctx := rig.Within(t, 25*time.Second)
	require.NoError(t, rig.Getting(s, "k")(ctx))
	require.NoError(t, rig.Second(client.Put(ctx, "k", "")))
}

func TestRefusedCertificateIsOfferedEverLessOften(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	dials, cfg := rig.CountDials(etcdtest.New(t, etcdtest.WithTLS()).Config())
	cfg.TLS.Certificates = nil
	assert.Equal(t, context.DeadlineExceeded, rig.Second(rig.NewClient(t, cfg).Get(rig.Within(t, 20*time.Second), "k")))
	t.Log(dials.Load(), "handshakes")
	assert.LessOrEqual(t, dials.Load(), int64(25))
}

func TestConnectionThatIsClosedAsSoonAsItAnswersIsNotRedialledAtOnce(t *testing.T) {
	t.Parallel()
	var dials atomic.Int64
	var last atomic.Pointer[net.Conn]
	cfg := rig.DialWith(etcdtest.New(t).Config(), func(ctx context.Context, to string) (net.Conn, error) {
		dials.Add(1)
		conn, err := rig.DialTCP(ctx, to)
		if err == nil {
			last.Store(&conn)
		}
		return conn, err
	})
	began := time.Now()
	rig.Open(t, rig.Intercept(cfg, func(method, _ string, call func() error) error {
		if method == pb.Maintenance_Status_FullMethodName {
			_ = (*last.Load()).Close() // as a gateway that allows one request would
		}
		return call()
	}), store.WithLazyConnect())
	rig.Eventually(t, "it has kept trying", func() bool { return dials.Load() > 20 })
	assert.Greater(t, time.Since(began), 500*time.Millisecond)
}

func TestSignInOutlivesTheCallThatStartedIt(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithAuth())
	root, user := rig.EtcdClient(t, c.Config()), rig.AddUser(t, c, "k")
	var signIns atomic.Int64
	finish := make(chan struct{})
	client := rig.NewClient(t, rig.InterceptMessages(user, func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		err := call(ctx)
		if _, ok := request.(*pb.AuthenticateRequest); ok && signIns.Add(1) > 1 {
			select { // the reply is slow to come
			case <-finish:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return err
	}))
	require.NoError(t, rig.Second(root.UserChangePassword(t.Context(), user.Username, user.Password)), "which ends its tokens")
	for failed := 0; failed < 4 || signIns.Load() < 2; failed++ {
		require.Equal(t, context.DeadlineExceeded, rig.Second(client.Get(rig.Within(t, 50*time.Millisecond), "k")))
	}
	close(finish)
	require.NoError(t, rig.Second(client.Get(rig.Within(t, rig.Patience), "k")))
	assert.EqualValues(t, 2, signIns.Load())
}

func TestRefusedPasswordIsTriedEverLessOften(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithAuth())
	root := rig.EtcdClient(t, c.Config())
	spy, cfg := rig.SpyOn(rig.AddUser(t, c, "k"))
	s := rig.Open(t, cfg)
	require.NoError(t, rig.Second(root.UserChangePassword(t.Context(), cfg.Username, "another")))
	for began := time.Now(); time.Since(began) < 2*time.Second; {
		require.ErrorIs(t, rig.Getting(s, "k")(t.Context()), rpctypes.ErrAuthFailed)
	}
	assert.LessOrEqual(t, spy.Count("Authenticate"), 10)
	require.NoError(t, rig.Second(root.UserChangePassword(t.Context(), cfg.Username, cfg.Password)))
	require.NoError(t, rig.Getting(s, "k")(t.Context()))
}

func TestLeaderThatRefusesWhatTheOthersAcceptIsSetAside(t *testing.T) {
	t.Parallel()
	for name, refusal := range map[string]error{
		"password": rpctypes.ErrGRPCInvalidAuthToken, "token": rpctypes.ErrGRPCInvalidAuthToken,
		"overload": rpctypes.ErrGRPCRequestTooManyRequests, "gateway": status.Error(codes.Unavailable, "no healthy upstream"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := etcdtest.New(t, etcdtest.WithMembers(3), etcdtest.WithAuth())
			require.NoError(t, c.MoveLeader(t.Context(), c.Members()[0]))
			var refusals, signIns atomic.Int64
			cfg := rig.Intercept(c.Config(), func(method, target string, call func() error) error {
				switch {
				case method == pb.Auth_Authenticate_FullMethodName:
					signIns.Add(1)
				case method == pb.KV_Txn_FullMethodName && path.Base(target) == rig.Address(c.Members()[0]):
					refusals.Add(1)
					return refusal
				}
				return call()
			})
			if name == "token" {
				cfg.Username, cfg.Password, cfg.Token = "", "", rig.Must(rig.EtcdClient(t, c.Config()).Authenticate(t.Context(), cfg.Username, cfg.Password)).Token
			}
			s, began := rig.Open(t, cfg), time.Now()
			rig.Eventually(t, "all are healthy", func() bool { return rig.Healthy(t, s) == 3 })
			read := func() {
				require.NoError(t, rig.Second(s.GetMany(rig.Within(t, 20*time.Second), []string{"a", "b"}, store.GetOptions{})))
			}
			// On a busy machine, the leader can be avoided at first for having answered a probe slowly.
			rig.Eventually(t, "the leader has refused a read", func() bool {
				read()
				return refusals.Load() > 0
			})
			for range 100 {
				read()
			}
			assert.LessOrEqual(t, max(refusals.Load(), signIns.Load()), 4+int64(time.Since(began).Seconds()))
		})
	}
}

func TestStatusSaysWhatIsTrueNow(t *testing.T) {
	t.Parallel()
	c, _ := rig.StartThree(t)
	s := rig.Open(t, rig.ViaProxy(t, c))
	rig.Eventually(t, "all are healthy", func() bool { return rig.Healthy(t, s) == 3 })
	c.Members()[1].Isolate()
	cutOff := rig.Must(s.Status(t.Context())).Members[1]
	assert.False(t, cutOff.Healthy)
	require.ErrorContains(t, cutOff.Err, "quorum")
}
