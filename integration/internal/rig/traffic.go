package rig

import (
	"context"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Traffic counts what passes on the streams of a real connection.
type Traffic struct {
	mu     sync.Mutex
	counts map[string]int
}

// CountTraffic returns cfg with a Traffic on it.
func CountTraffic(cfg clientv3.Config) (*Traffic, clientv3.Config) {
	s := &Traffic{counts: map[string]int{}}
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(s))
	return s, cfg
}

// HandleRPC implements stats.Handler.
func (s *Traffic) HandleRPC(_ context.Context, event stats.RPCStats) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch e := event.(type) {
	case *stats.OutHeader:
		s.counts[e.FullMethod]++
	case *stats.OutPayload:
		if r, ok := e.Payload.(*pb.WatchRequest); ok && r.GetCreateRequest().GetFragment() {
			s.counts["asked for fragments"]++
		} else if r.GetCancelRequest() != nil {
			s.counts["open watches"]--
			s.counts["cancelled watches and calls"]++
		}
	case *stats.End:
		if status.Code(e.Error) == codes.Canceled {
			s.counts["cancelled watches and calls"]++
		}
	case *stats.InPayload:
		s.counts["bytes"] += e.Length
		if r, ok := e.Payload.(*pb.WatchResponse); ok {
			s.counts["events"] += len(r.Events)
			s.counts["largest message"] = max(s.counts["largest message"], proto.Size(r))
			if r.Created {
				s.counts["open watches"]++
			}
		}
	}
}

// Count returns how often a method was called, or one of the other figures that HandleRPC keeps.
func (s *Traffic) Count(what string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[what]
}

// TagRPC implements stats.Handler.
func (*Traffic) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }

// TagConn implements stats.Handler.
func (*Traffic) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

// HandleConn implements stats.Handler.
func (*Traffic) HandleConn(context.Context, stats.ConnStats) {}

// Meter adds up what weigh says of each message on a connection, in either direction.
type Meter struct {
	Traffic
	weigh func(proto.Message) int
	Total atomic.Int64
}

// MeterOn returns cfg with a Meter on it.
func MeterOn(cfg clientv3.Config, weigh func(proto.Message) int) (*Meter, clientv3.Config) {
	m := &Meter{weigh: weigh}
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(m))
	return m, cfg
}

// HandleRPC implements stats.Handler.
func (m *Meter) HandleRPC(_ context.Context, event stats.RPCStats) {
	switch e := event.(type) {
	case *stats.OutPayload:
		m.Total.Add(int64(m.weigh(e.Payload.(proto.Message))))
	case *stats.InPayload:
		m.Total.Add(int64(m.weigh(e.Payload.(proto.Message))))
	}
}

// Of returns what is counted while work runs.
func (m *Meter) Of(work func()) int64 {
	before := m.Total.Load()
	work()
	return m.Total.Load() - before
}
