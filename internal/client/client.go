// Package client puts etcd's own client type on a Store.
//
// The client is a real one from clientv3.New, called the shell here. Two gRPC interceptors
// take every call off its connection, and hand it to the part of the Store that serves that
// type of request: unary.go has the choice. Streams of watches, renewals and ranges are
// answered in this process, from the Store's own streams. The shell's connection is never
// dialled: balancer.go stands in for the network.
//
// clientv3.NewCtxClient would be plainer, but has no endpoints and no connection.
package client

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/parts"
	"github.com/modrev-kv/modrev/internal/write"
)

// Backend is what a client needs of a Store.
type Backend struct {
	*parts.Parts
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
	open context.Context // ends when the client or the Store is closed
	stop context.CancelFunc
}

// New returns a client on backend.
func New(backend Backend) (*clientv3.Client, error) {
	b, cfg := &bridge{Backend: backend}, backend.Config
	b.open, b.stop = context.WithCancel(b.Open)

	// clientv3 dials every connection with the same options. The first is the shell's own.
	// Later ones go to one member, for Status, Defragment, HashKV or Dial, and work as on
	// etcd's client, with the Store's token.
	var flip []func()
	add := func(first, later grpc.DialOption) {
		option := &struct{ grpc.DialOption }{first}
		cfg.DialOptions, flip = append(cfg.DialOptions, option), append(flip, func() { option.DialOption = later })
	}
	cfg.DialOptions = nil
	add(grpc.WithStreamInterceptor(b.newStream), grpc.WithStreamInterceptor(passStream))
	for _, option := range b.Config.DialOptions {
		add(grpc.EmptyDialOption{}, option)
	}
	add(grpc.WithUnaryInterceptor(b.invoke), grpc.WithChainUnaryInterceptor(b.invokeDirect))
	add(grpc.EmptyDialOption{}, grpc.WithChainStreamInterceptor(b.newDirectStream))
	for _, option := range b.balancerOptions() {
		add(option, grpc.EmptyDialOption{})
	}
	// The Store signs in and checks versions, so the shell must do neither.
	cfg.Username, cfg.Password, cfg.Token, cfg.RejectOldCluster = "", "", "", false
	shell, err := clientv3.New(cfg)
	if err != nil {
		b.stop()
		return nil, err
	}
	for _, toLater := range flip {
		toLater()
	}
	shell.Username, shell.Password, shell.Token = b.Config.Username, b.Config.Password, b.Config.Token
	cc, watcher, lessor := shell.ActiveConnection(), shell.Watcher, shell.Lease
	cc.Connect()        // which starts the balancer
	if b.Close == nil { // a program may close only the Store
		unhook := context.AfterFunc(b.Open, func() { _ = errors.Join(watcher.Close(), lessor.Close(), cc.Close()) })
		context.AfterFunc(shell.Ctx(), func() {
			if b.Open.Err() == nil {
				unhook()
			}
		})
	}
	return shell, nil
}

// passStream replaces clientv3's interceptor, which would sign in for each stream.
func passStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return next(ctx, desc, cc, method, opts...)
}
