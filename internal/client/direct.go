package client

import (
	"context"

	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
)

// directConn is what follows our interceptor on a connection that the shell has dialled to one member.
type directConn struct {
	*grpc.ClientConn
	cluster *conn.Cluster
	next    grpc.UnaryInvoker
}

// Invoke makes one attempt, with the Store's token.
func (d directConn) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	return d.cluster.Direct(ctx, func(ctx context.Context) error { return d.next(ctx, method, request, reply, d.ClientConn, opts...) })
}

// newDirectStream signs in first, as etcd's client does, since a stream learns only from its first
// answer that its token has expired.
func (b *bridge) newDirectStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts []grpc.CallOption) (stream grpc.ClientStream, err error) {
	b.Cluster.DropToken()
	err = b.Cluster.Direct(ctx, func(ctx context.Context) error {
		stream, err = next(ctx, desc, cc, method, opts...)
		return err
	})
	return stream, asGRPC(ctx, err)
}
