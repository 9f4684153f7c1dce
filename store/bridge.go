package store

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/retry"
)

var errClientClosed = status.Error(codes.Canceled, "grpc: the client connection is closing")

// bridge puts a real clientv3.Client on the Store's connection. Its two
// interceptors replace clientv3's, which resend writes, and never call on, so
// the client's own connection is never dialled. clientv3.NewCtxClient would be
// plainer, but has no Endpoints, which the API server needs to probe features.
type bridge struct {
	store  *Store
	client *clientv3.Client
}

func (s *Store) bridgedClient() (*clientv3.Client, error) {
	if s.ctx.Err() != nil {
		return nil, ErrClosed
	}
	b := &bridge{store: s}
	var err error
	b.client, err = clientv3.New(clientv3.Config{
		Endpoints: s.cluster.Endpoints(), TLS: s.cfg.TLS, DialTimeout: s.cfg.DialTimeout, Context: s.ctx, Logger: zap.NewNop(),
		DialOptions: append(slices.Clone(s.cfg.DialOptions), grpc.WithUnaryInterceptor(b.invoke), grpc.WithStreamInterceptor(b.newStream)),
	})
	return b.client, err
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
		ctx, err := b.store.cluster.Authorize(ctx)
		if err != nil {
			return fault.Original(err)
		}
		return next(ctx, method, request, reply, cc, opts...)
	}
	return whileOpen(ctx, b.client.Ctx(), func(ctx context.Context) error {
		return b.store.retrying.Invoke(ctx, method, request, reply)
	})
}

// whileOpen ends call, and with it any retries, when the client is closed. It
// returns gRPC's own error.
func whileOpen(ctx, client context.Context, call func(context.Context) error) error {
	bound, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(client, cancel)()
	err := fault.Original(call(bound))
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		return errClientClosed
	}
	return err
}

func (b *bridge) newStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	switch {
	case b.client.Ctx().Err() != nil:
		return nil, errClientClosed
	case b.direct(cc):
		ctx, err := b.store.cluster.Authorize(ctx)
		if err != nil {
			return nil, fault.Original(err)
		}
		return next(ctx, desc, cc, method, opts...)
	case method == pb.KV_RangeStream_FullMethodName:
		return &rangeStream{ctx: ctx, store: b.store}, nil
	}
	var stream grpc.ClientStream
	err := retry.Do(ctx, func() (err error) {
		stream, err = b.store.cluster.NewStream(ctx, desc, method)
		return err
	})
	if err != nil {
		return nil, fault.Original(err)
	}
	return bridgedStream{stream}, nil
}

// bridgedStream reports errors as gRPC does, for clientv3 to judge.
type bridgedStream struct{ grpc.ClientStream }

func (s bridgedStream) RecvMsg(message any) error {
	return fault.Original(s.ClientStream.RecvMsg(message))
}
