package client

import (
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/modrev-kv/modrev/internal/watch"
)

// watchStream makes a grpc.ClientStream of a watch.Relay.
type watchStream struct {
	streamContext
	relay *watch.Relay
}

var errWrongMessage = status.Error(codes.Internal, "the message is not of the stream's type")

func (s watchStream) SendMsg(message any) error {
	request, ok := message.(*pb.WatchRequest)
	switch {
	case !ok:
		return s.fail(errWrongMessage)
	case s.ctx.Err() != nil:
		return io.EOF // RecvMsg tells why
	}
	s.relay.Send(request)
	return nil
}

func (s watchStream) RecvMsg(message any) error {
	to, ok := message.(*pb.WatchResponse)
	if !ok {
		return s.fail(errWrongMessage)
	}
	from, err := s.relay.Recv()
	if err != nil {
		return s.fail(err)
	}
	// The protobuf package has no shallow copy.
	to.Header, to.WatchId, to.Events, to.Fragment = from.Header, from.WatchId, from.Events, from.Fragment
	to.Created, to.Canceled, to.CancelReason, to.CompactRevision = from.Created, from.Canceled, from.CancelReason, from.CompactRevision
	return nil
}

// CloseSend does nothing, since etcd goes on sending events after it.
func (watchStream) CloseSend() error             { return nil }
func (watchStream) Header() (metadata.MD, error) { return nil, nil }
func (watchStream) Trailer() metadata.MD         { return nil }
