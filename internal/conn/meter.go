package conn

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"sync/atomic"

	"golang.org/x/net/http2"
	"google.golang.org/grpc/credentials"
)

// gRPC does not expose whether bytes are arriving on a connection, or the server's limit on
// concurrent streams. This file learns both by wrapping the net.Conn in the transport credentials'
// handshake. A custom dialer could do the same, but would be replaced when the user brings a
// dialer, and would turn off gRPC's support for proxies.

const (
	// streamingBytes in one read is more than acknowledgements take, and less
	// than the smallest full TCP segment.
	streamingBytes = 512
	// maxSettingsBytes is far more than a frame with every setting takes.
	maxSettingsBytes = 1024
)

var errConnectionLost = errors.New("the connection was lost")

// meter notes what happens on a connection below gRPC. See core.Activity.
type meter struct{ received, streaming, connected, redialled atomic.Bool }

type meteredCredentials struct {
	credentials.TransportCredentials
	meter       *meter
	streamLimit *atomic.Int64
}

func (c meteredCredentials) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	// gRPC dials again by itself when a connection is lost. The new one may lead to another
	// cluster, and must not get the calls that are waiting for it.
	if c.meter.connected.Load() {
		c.meter.redialled.Store(true)
		return nil, nil, errConnectionLost
	}
	// The meter goes below TLS, which passes on only whole records.
	secured, info, err := c.TransportCredentials.ClientHandshake(ctx, authority, meteredConn{raw, c.meter})
	if err != nil {
		return nil, nil, err
	}
	c.meter.connected.Store(true)
	return &settingsConn{Conn: secured, streamLimit: c.streamLimit}, info, nil
}

func (c meteredCredentials) Clone() credentials.TransportCredentials {
	c.TransportCredentials = c.TransportCredentials.Clone()
	return c
}

type meteredConn struct {
	net.Conn
	meter *meter
}

func (c meteredConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if n > 0 {
		c.meter.received.Store(true)
	}
	if n >= streamingBytes {
		c.meter.streaming.Store(true)
	}
	return n, err
}

// settingsConn takes the stream limit from the SETTINGS frame with which every
// HTTP/2 server begins.
type settingsConn struct {
	net.Conn
	streamLimit *atomic.Int64
	peeked      io.Reader // the first frame, and then the rest; nil before the first Read
}

func (c *settingsConn) Read(b []byte) (int, error) {
	if c.peeked == nil {
		var first bytes.Buffer
		framer := http2.NewFramer(nil, io.TeeReader(c.Conn, &first))
		framer.SetMaxReadFrameSize(maxSettingsBytes)
		frame, err := framer.ReadFrame()
		if err != nil && first.Len() == 0 {
			return 0, err
		}
		// Anything else is for gRPC to report.
		if settings, ok := frame.(*http2.SettingsFrame); ok {
			limit, limited := settings.Value(http2.SettingMaxConcurrentStreams)
			if !limited {
				limit = math.MaxInt32
			}
			c.streamLimit.Store(int64(min(limit, math.MaxInt32)))
		}
		c.peeked = io.MultiReader(&first, c.Conn)
	}
	return c.peeked.Read(b)
}
