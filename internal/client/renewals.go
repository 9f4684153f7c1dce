package client

import (
	"errors"
	"io"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
)

// renewalStream answers a LeaseKeepAlive call from the Store's stream of renewals.
type renewalStream struct {
	localStream[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse]
	shared *leasing.Shared

	mu sync.Mutex
	// unanswered counts the requests for each lease. clientv3 repeats one twice a second
	// until it is answered, and a single renewal answers them all.
	unanswered map[int64]int
	sendClosed bool
}

func (b *bridge) newRenewalStream(sc streamContext) grpc.ClientStream {
	s := &renewalStream{shared: b.Leases.Share(sc.ctx), unanswered: map[int64]int{}}
	s.streamContext, s.replies = sc, make(chan *pb.LeaseKeepAliveResponse)
	s.copyReply = func(to, from *pb.LeaseKeepAliveResponse) { to.Header, to.ID, to.TTL = from.Header, from.ID, from.TTL }
	s.onRequest = func(r *pb.LeaseKeepAliveRequest) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.unanswered[r.ID]++; s.unanswered[r.ID] == 1 {
			go s.renew(r.ID, b.Cluster)
		}
	}
	s.onCloseSend = func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.sendClosed = true
		s.endIfDone()
	}
	go s.closeAtEnd(b.Cluster)
	return s
}

// closeAtEnd also ends a stream that requires a leader when there is none, as etcd would.
func (s *renewalStream) closeAtEnd(cluster *conn.Cluster) {
	defer s.shared.Close()
	for ticks := time.Tick(time.Second); ; {
		select {
		case <-ticks:
			if conn.RequiresLeader(s.ctx) && cluster.Leaderless() {
				s.end(rpctypes.ErrGRPCNoLeader)
			}
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *renewalStream) renew(id int64, cluster *conn.Cluster) {
	renewal, err := s.shared.Renew(s.ctx, clientv3.LeaseID(id), 0, func(error) {})
	if errors.Is(err, fault.ErrLeaseNotFound) {
		renewal.Header = &pb.ResponseHeader{ClusterId: cluster.ID(), Revision: cluster.History().Epoch().Newest()}
	} else if err != nil {
		s.end(err)
		return
	}
	for more := true; more && s.reply(&pb.LeaseKeepAliveResponse{Header: renewal.Header, ID: id, TTL: int64(renewal.TTL / time.Second)}); {
		s.mu.Lock()
		s.unanswered[id]--
		if more = s.unanswered[id] > 0; !more {
			delete(s.unanswered, id)
			s.endIfDone()
		}
		s.mu.Unlock()
	}
}

// endIfDone ends the stream after its last answer. The caller holds mu.
func (s *renewalStream) endIfDone() {
	if s.sendClosed && len(s.unanswered) == 0 {
		s.end(io.EOF)
	}
}
