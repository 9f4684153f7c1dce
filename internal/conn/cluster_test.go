package conn

import (
	"context"
	"fmt"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/fault"
)

func TestBrokenConnectionIsNotTakenForNone(t *testing.T) {
	for message, want := range map[string]bool{
		`connection error: desc = "transport: Error while dialing: connection refused"`:                              true,
		`closing transport due to: connection error: desc = "error reading from server: EOF", received prior goaway`: false,
		`error reading from server: EOF`: false,
	} {
		assert.Equal(t, want, neverConnected(status.Error(codes.Unavailable, message)), message)
	}
}

func TestProbeMayEndBeforeTheFirstReviewDoes(t *testing.T) {
	refuse := func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
		return status.Error(codes.Unavailable, "at once")
	}
	cfg := clientv3.Config{DialOptions: []grpc.DialOption{grpc.WithUnaryInterceptor(refuse)}}
	for i := range 100 {
		cfg.Endpoints = append(cfg.Endpoints, fmt.Sprint("unix:///nowhere/", i))
	}
	for range 20 {
		c, err := New(cfg, nil, slog.New(slog.DiscardHandler))
		require.NoError(t, err)
		c.Close()
	}
}

func FuzzParseEndpoint(f *testing.F) {
	for _, seed := range []string{" HTTPS://[::1]:2379/ ", "unix:///run/etcd.sock", "unixs:a:1", "unix:a /", "host:1", "http://:"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		e, err := parseEndpoint(text, false)
		if err != nil {
			require.ErrorIs(t, err, fault.ErrInvalid)
			return
		}
		again, err := parseEndpoint(e.name, false)
		require.NoError(t, err)
		require.Equal(t, e, again)
	})
}

// gRPC reports our refusal of its redial as a failed "authentication handshake", which would send the
// reader of a log looking for a problem with TLS or a password.
func TestLostConnectionIsNotBlamedOnAuthentication(t *testing.T) {
	err := status.Error(codes.Unavailable, `connection error: desc = "transport: authentication handshake failed: `+errConnectionLost.Error()+`"`)
	assert.Equal(t, errConnectionLost, failureOf(err).Cause)
}
