// Package client puts etcd's own client type on a Store.
//
// The client is a real one from clientv3.New, called the shell here, with the user's dial options.
// A call on it goes this way:
//
//	clientv3 -> the user's interceptors -> our interceptor -> a fast path, or unchanged -> package conn -> etcd
//
// Our interceptor is the innermost, and does not hand the call back to gRPC. unary.go and stream.go
// decide how it reaches etcd. The shell's own connection is therefore never dialled, and balancer.go
// stands in for the network.
//
// The shell also dials single members, for Status, Defragment, HashKV and Dial. Those connections
// are real, and direct.go only adds the Store's token to their calls.
//
// clientv3.NewCtxClient would be plainer, but has no endpoints and no connection. What this package
// assumes of clientv3 and gRPC is pinned in shell_test.go.
package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/internal/watch"
	"github.com/modrev-kv/modrev/internal/write"
)

// clientv3's defaults for MaxUnaryRetries, BackoffWaitBetween and BackoffJitterFraction.
const defaultAttempts, defaultPause, defaultJitter = 100, 25 * time.Millisecond, 0.1

// Backend is what a client needs of a Store.
type Backend struct {
	Cluster   *conn.Cluster
	Getter    *read.Getter
	Scanner   *read.Scanner
	Committer *write.Committer
	Watches   *watch.Hub
	Metrics   *telemetry.Metrics

	// Config is the shell's. Its limits and dial options must be the Store's.
	Config clientv3.Config
	// Sharing says which writes may share a revision.
	Sharing write.Options
	// Open ends when the Store is closed.
	Open context.Context
	// Close, if not nil, closes the Store, which the client then owns.
	Close func()
}

// bridge joins a shell to a Store.
type bridge struct {
	Backend
	shell   *clientv3.Client
	waiting *conn.ClientCall // describes the calls that wait for a member, as all of clientv3's do
	open    context.Context  // ends when the client or the Store is closed
	stop    context.CancelFunc

	credentialed bool // see hasCallCredentials
	handovers    watch.Handovers
}

// New returns a client on backend.
func New(backend Backend) (*clientv3.Client, error) {
	b, cfg := &bridge{Backend: backend}, backend.Config
	b.waiting = &conn.ClientCall{
		MaxAttempts: cmp.Or(cfg.MaxUnaryRetries, defaultAttempts),
		Pause:       cmp.Or(max(cfg.BackoffWaitBetween, 0), defaultPause), Jitter: cmp.Or(max(cfg.BackoffJitterFraction, 0), defaultJitter),
	}

	// gRPC has one place for an outermost interceptor, where clientv3 puts one that retries and signs
	// in. Ours replaces that, and one of the user's replaces ours, as it would on etcd's client.
	cfg.DialOptions = slices.Concat(
		[]grpc.DialOption{grpc.WithUnaryInterceptor(b.beginCall), grpc.WithStreamInterceptor(b.beginStream)},
		cfg.DialOptions,
		[]grpc.DialOption{grpc.WithChainUnaryInterceptor(b.invoke), grpc.WithChainStreamInterceptor(b.newStream)},
		balancerOptions)
	// The Store signs in, checks versions and follows the member list, so the shell must not.
	cfg.Username, cfg.Password, cfg.Token, cfg.RejectOldCluster, cfg.AutoSyncInterval = "", "", "", false, 0
	shell, err := clientv3.New(cfg)
	if err != nil {
		return nil, err
	}
	shell.Username, shell.Password, shell.Token = b.Config.Username, b.Config.Password, b.Config.Token
	b.shell, b.credentialed = shell, hasCallCredentials(shell.ActiveConnection())
	b.open, b.stop = context.WithCancel(b.Open)
	context.AfterFunc(b.open, b.Cluster.FollowLogin(shell))
	b.startBalancer()

	if b.Close == nil { // a program may close only the Store
		cc, watcher, lessor := shell.ActiveConnection(), shell.Watcher, shell.Lease
		unhook := context.AfterFunc(b.Open, func() { _ = errors.Join(watcher.Close(), lessor.Close(), cc.Close()) })
		context.AfterFunc(shell.Ctx(), func() {
			if b.Open.Err() == nil {
				unhook()
			}
		})
	}
	return shell, nil
}

func (b *bridge) beginCall(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return next(b.withVersion(ctx), method, request, reply, cc, opts...)
}

func (b *bridge) beginStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return next(b.withVersion(ctx), desc, cc, method, opts...)
}

// withVersion adds the header that chained interceptors see on etcd's client. Package conn adds it
// to each request anyway, so a client that can have no interceptors is spared the work.
func (b *bridge) withVersion(ctx context.Context) context.Context {
	if len(b.Config.DialOptions) == 0 {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, rpctypes.MetadataClientAPIVersionKey, version.APIVersion)
}
