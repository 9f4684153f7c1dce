package cluster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/fault"
)

func TestWhenACallIsAbandoned(t *testing.T) {
	const ms, none = time.Millisecond, time.Duration(0)
	for name, tc := range map[string]struct {
		kind                  kind
		member, best          rank
		age, timeout, elected time.Duration // elected: how long ago
		want                  bool
	}{
		"a Get leaves a slow member":              {pointRead, slow, well, ms, none, none, true},
		"but not for another slow one":            {pointRead, slow, slow, 5000 * ms, none, none, false},
		"a range stays while it has time":         {rangeRead, slow, well, 900 * ms, 2000 * ms, none, false},
		"and leaves at half time":                 {rangeRead, slow, well, 1100 * ms, 2000 * ms, none, true},
		"as a streamed one does":                  {rangeStream, slow, well, 1100 * ms, 2000 * ms, none, true},
		"a write waits for a slow member":         {write, slow, well, 1900 * ms, 2000 * ms, none, false},
		"and a moment for one that is going down": {write, down, well, 100 * ms, none, none, false},
		"but not for a silent one":                {write, silent, well, 2100 * ms, none, none, true},
		"a write from before an election ends":    {write, well, well, 1000 * ms, none, 400 * ms, true},
		"after a grace":                           {write, well, well, 1000 * ms, none, 100 * ms, false},
		"and one from after it goes on":           {write, well, well, 1000 * ms, none, 2000 * ms, false},
		"a call without a deadline ends":          {write, well, well, 31000 * ms, none, none, true},
		"a watch does not":                        {stream, well, well, time.Hour, none, none, false},
	} {
		now := time.Now()
		c, elected := call{kind: tc.kind, began: now.Add(-tc.age)}, time.Time{}
		if tc.timeout != none {
			c.deadline = c.began.Add(tc.timeout)
		}
		if tc.elected != none {
			elected = now.Add(-tc.elected)
		}
		assert.Equal(t, tc.want, c.reasonToAbandon(now, tc.member, tc.best, elected) != nil, name)
	}
}

func TestBusyMemberIsWellWhileItAnswers(t *testing.T) {
	now := time.Now()
	h := health{proven: true, waiting: now.Add(-3 * time.Second)}
	assert.Equal(t, well, h.rank(now, now.Add(-time.Millisecond)))
	assert.Equal(t, slow, h.rank(now, now.Add(-time.Second)))
	assert.Equal(t, silent, h.rank(now, time.Time{}))
}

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
