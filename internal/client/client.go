// Package client puts etcd's own client type on a Store.
package client

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/parts"
	"github.com/modrev-kv/modrev/internal/write"
)

var errClientClosed = status.Error(codes.Canceled, "grpc: the client connection is closing")

// Backend is what a client needs of a Store.
type Backend struct {
	*parts.Parts
	Config  clientv3.Config
	Sharing write.Options
}

// bridge puts a real clientv3.Client on the Store's connection. Its two
// interceptors replace clientv3's, which resend writes, and never call on, so
// the client's own connection is never dialled. clientv3.NewCtxClient would be
// plainer, but has no Endpoints, which the API server needs to probe features.
type bridge struct {
	*Backend
	client *clientv3.Client
}

// NewClient returns a client that lasts until it is closed or ctx ends.
func NewClient(ctx context.Context, backend *Backend) (*kubernetes.Client, error) {
	if ctx.Err() != nil {
		return nil, fault.ErrClosed
	}
	b, cfg := &bridge{Backend: backend}, backend.Config
	var err error
	b.client, err = clientv3.New(clientv3.Config{
		Endpoints: b.Cluster.Endpoints(), TLS: cfg.TLS, DialTimeout: cfg.DialTimeout, Context: ctx, Logger: zap.NewNop(),
		DialOptions: append(slices.Clone(cfg.DialOptions), grpc.WithUnaryInterceptor(b.invoke), grpc.WithStreamInterceptor(b.newStream)),
	})
	if err != nil {
		return nil, err
	}
	client := &kubernetes.Client{Client: b.client}
	client.Kubernetes = &adapter{backend, b.client.Ctx(), client, client.KV}
	return client, nil
}

// direct reports whether cc was dialled to one member, as Status, Defragment
// and HashKV do. Such a call needs only the Store's token.
func (b *bridge) direct(cc *grpc.ClientConn) bool { return cc != b.client.ActiveConnection() }

// invoke drops the call options: they hold clientv3's defaults, which would
// override the Store's limits.
func (b *bridge) invoke(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if b.client.Ctx().Err() != nil {
		return errClientClosed
	}
	if b.direct(cc) {
		return whileOpen(ctx, b.client.Ctx(), func(ctx context.Context) error {
			return b.Cluster.Direct(ctx, func(ctx context.Context) error { return next(ctx, method, request, reply, cc, opts...) })
		})
	}
	return whileOpen(ctx, b.client.Ctx(), func(ctx context.Context) error {
		return conn.Retrying{ClientConnInterface: b.Cluster}.Invoke(ctx, method, request, reply)
	})
}

// whileOpen ends call, and with it any retries, when the client is closed. It
// returns gRPC's own error.
func whileOpen(ctx, client context.Context, call func(context.Context) error) error {
	bound, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(client, cancel)()
	return asGRPC(ctx, call(bound))
}

// asGRPC returns what gRPC would have told a caller under ctx in place of err.
func asGRPC(ctx context.Context, err error) error {
	err = fault.Original(err)
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		return errClientClosed
	}
	return err
}

func (b *bridge) newStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (stream grpc.ClientStream, err error) {
	if b.client.Ctx().Err() != nil {
		return nil, errClientClosed
	}
	if b.direct(cc) {
		err = b.Cluster.Direct(ctx, func(ctx context.Context) error {
			stream, err = next(ctx, desc, cc, method, opts...)
			return err
		})
		return stream, fault.Original(err)
	}
	s := &bridgedStream{caller: ctx}
	ctx, s.cancel = context.WithCancel(ctx)
	unhook := context.AfterFunc(b.client.Ctx(), s.cancel)
	context.AfterFunc(ctx, func() { unhook() })
	if method == pb.KV_RangeStream_FullMethodName {
		s.ClientStream = &rangeStream{Backend: b.Backend, ctx: ctx}
		return s, nil
	}
	err = conn.Bounded.Do(ctx, func() error {
		s.ClientStream, err = b.Cluster.NewStream(ctx, desc, method)
		return err
	})
	if err != nil {
		return nil, s.end(err)
	}
	return s, nil
}

// bridgedStream ends when its client is closed, and reports errors as gRPC does,
// for clientv3 to judge.
type bridgedStream struct {
	grpc.ClientStream
	caller context.Context
	cancel context.CancelFunc
}

func (s *bridgedStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return s.end(err)
	}
	return nil
}

func (s *bridgedStream) end(err error) error {
	s.cancel()
	return asGRPC(s.caller, err)
}
