package conn

import (
	"cmp"
	"math"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	defaultSendLimit = 2 << 20
	// minConnectTimeout is gRPC's default, which a longer DialTimeout raises.
	minConnectTimeout = 20 * time.Second
	// wideWindow is the largest flow-control window that gRPC would grow to by itself.
	wideWindow = 16 << 20
	// gRPC buffers a whole window for a stream that is not being read. So the window for a paced watch is
	// only as large as it takes to fetch backlogRate bytes a second, and at least narrowWindow.
	backlogRate, narrowWindow = 320 << 20, 1 << 20
)

// MessageLimits returns the sizes of the largest request and reply under cfg.
func MessageLimits(cfg clientv3.Config) (send, receive int) {
	return cmp.Or(cfg.MaxCallSendMsgSize, defaultSendLimit), cmp.Or(cfg.MaxCallRecvMsgSize, math.MaxInt32)
}

// neverWait keeps a call from waiting for a lost connection to come back, which would be in vain:
// it is replaced, and the call is sent again on the new one.
var neverWait = grpc.WaitForReady(false)

func dial(c *conn) (*grpc.ClientConn, error) {
	m, cfg := c.member, c.member.cluster.cfg
	transport := insecure.NewCredentials()
	if m.secure {
		transport = credentials.NewTLS(cfg.TLS)
	}
	opts := []grpc.DialOption{
		grpc.WithTransportCredentials(meteredCredentials{transport, &c.meter, &m.streamLimit}),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: max(cfg.DialTimeout, minConnectTimeout)}),
		grpc.WithDefaultCallOptions(m.cluster.options...),
	}
	// On a connection that carries both large and small messages, gRPC sizes the windows to the link, so
	// that little data can queue ahead of a small message. It needs pings to do that. The other connections
	// get a wide, fixed window, which takes no pings and fills a long link at once.
	if c.use != core.Bulk && c.use != core.Streams {
		window := int32(wideWindow)
		if c.use == core.Backlogs {
			window = int32(min(max(m.cluster.roundTrip().Seconds()*backlogRate, narrowWindow), wideWindow))
		}
		opts = append(opts, grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(wideWindow))
	}
	if m.socket != "" && (cfg.TLS == nil || cfg.TLS.ServerName == "") {
		opts = append(opts, grpc.WithAuthority(m.socket))
	}
	if m.resolvable() {
		// A dialer among the user's options replaces this one, and gets the name.
		opts = append(opts, grpc.WithContextDialer(m.dialName))
	}
	if cfg.DialKeepAliveTime > 0 {
		// PermitWithoutStream is left out. etcd closes a connection that is pinged while it has no
		// stream, which is true of most of ours, and the probe of an idle connection does the same job.
		opts = append(opts, grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: cfg.DialKeepAliveTime, Timeout: cfg.DialKeepAliveTimeout}))
	}
	if len(cfg.DialOptions) > 0 {
		opts = append(append(opts, cfg.DialOptions...), grpc.WithChainUnaryInterceptor(depart))
	}
	// These come last, so that no option of the user's can make gRPC resend a write or wait.
	conn, err := grpc.NewClient(m.target, append(opts, grpc.WithDisableRetry(), grpc.WithDefaultCallOptions(neverWait))...)
	if err != nil {
		return nil, fault.Invalid("endpoint %q: %w", m.name, err)
	}
	return conn, nil
}
