package rig

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// ViaGateway puts a gRPC gateway in front of each of cfg's endpoints, and moves cfg's dial options to
// the gateways. Interceptors there see the requests on the wire, whatever client has sent them.
func ViaGateway(t *testing.T, cfg clientv3.Config) clientv3.Config {
	t.Helper()
	opts := append(slices.Clone(cfg.DialOptions), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	cfg.Endpoints, cfg.DialOptions = slices.Clone(cfg.Endpoints), nil
	for i, endpoint := range cfg.Endpoints {
		member, err := grpc.NewClient(strings.TrimPrefix(endpoint, "http://"), opts...)
		require.NoError(t, err)
		listener := Listen(t)
		server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, caller grpc.ServerStream) error { return passOn(caller, member) }))
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(func() {
			server.Stop()
			_ = member.Close()
		})
		cfg.Endpoints[i] = "http://" + listener.Addr().String()
	}
	return cfg
}

func passOn(caller grpc.ServerStream, member *grpc.ClientConn) error {
	name, _ := grpc.MethodFromServerStream(caller)
	method := Must(protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.ReplaceAll(name[1:], "/", ".")))).(protoreflect.MethodDescriptor)
	empty := func(d protoreflect.MessageDescriptor) proto.Message {
		return Must(protoregistry.GlobalTypes.FindMessageByName(d.FullName())).New().Interface()
	}
	md, _ := metadata.FromIncomingContext(caller.Context())
	ctx := metadata.NewOutgoingContext(caller.Context(), md)
	if !method.IsStreamingServer() {
		request, reply := empty(method.Input()), empty(method.Output())
		if err := caller.RecvMsg(request); err != nil {
			return err
		}
		if err := member.Invoke(ctx, name, request, reply); err != nil {
			return err
		}
		return caller.SendMsg(reply)
	}
	stream, err := member.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, name)
	if err != nil {
		return err
	}
	pump := func(d protoreflect.MessageDescriptor, receive, send func(any) error) (err error) {
		for err == nil {
			message := empty(d)
			if err = receive(message); err == nil {
				err = send(message)
			}
		}
		return err
	}
	go func() {
		_ = pump(method.Input(), caller.RecvMsg, stream.SendMsg)
		_ = stream.CloseSend()
	}()
	if err := pump(method.Output(), stream.RecvMsg, caller.SendMsg); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// InterceptMessages is Intercept for a function that needs the call's context or messages.
func InterceptMessages(cfg clientv3.Config, around func(ctx context.Context, request, reply proto.Message, call func(context.Context) error) error) clientv3.Config {
	cfg.DialOptions = append(slices.Clone(cfg.DialOptions), grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return around(ctx, request.(proto.Message), reply.(proto.Message), func(ctx context.Context) error { return next(ctx, method, request, reply, cc, opts...) })
		}))
	return cfg
}

// FakeVersion makes the members that cfg reaches claim to be of version.
func FakeVersion(cfg clientv3.Config, version string) clientv3.Config {
	return InterceptMessages(cfg, func(ctx context.Context, _, reply proto.Message, call func(context.Context) error) error {
		err := call(ctx)
		if status, ok := reply.(*pb.StatusResponse); ok {
			status.Version = version
		}
		return err
	})
}
