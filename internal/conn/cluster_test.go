package conn

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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

func FuzzParseEndpoint(f *testing.F) {
	for _, seed := range []string{" HTTPS://[::1]:2379/ ", "unix:///run/etcd.sock", "unixs:a:1", "host:1", "http://:"} {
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
