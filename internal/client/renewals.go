package client

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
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
	bridge  *bridge
	shared  *leasing.Shared
	renewed atomic.Bool // a request has been answered

	mu sync.Mutex
	// unanswered counts the requests for each lease. clientv3 repeats one twice a second
	// until it is answered, and a single renewal answers them all.
	unanswered map[int64]int
	sendClosed bool
}

func (b *bridge) newRenewalStream(sc streamContext) grpc.ClientStream {
	s := &renewalStream{bridge: b, shared: b.Leases.Share(sc.ctx), unanswered: map[int64]int{}}
	s.streamContext, s.replies = sc, make(chan *pb.LeaseKeepAliveResponse)
	s.copyReply = func(to, from *pb.LeaseKeepAliveResponse) { to.Header, to.ID, to.TTL = from.Header, from.ID, from.TTL }
	s.onRequest = func(r *pb.LeaseKeepAliveRequest) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.unanswered[r.ID]++; s.unanswered[r.ID] == 1 {
			go s.renew(r.ID)
		}
	}
	s.onCloseSend = func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.sendClosed = true
		s.endIfDone()
	}
	go s.closeAtEnd()
	return s
}

// closeAtEnd also ends a stream that requires a leader when there is none, as etcd would.
func (s *renewalStream) closeAtEnd() {
	defer s.shared.Close()
	for ticks := time.Tick(leaderPatience / 6); ; {
		select {
		case <-ticks:
			if conn.RequiresLeader(s.ctx) && s.bridge.Cluster.LeaderlessFor() >= leaderPatience {
				s.end(rpctypes.ErrGRPCNoLeader)
			}
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *renewalStream) renew(id int64) {
	var renewal leasing.Renewal
	err := conn.Unbounded.Repeat(s.ctx, func() (again bool, err error) {
		renewal, err = s.shared.Renew(s.ctx, clientv3.LeaseID(id), 0, func(error) {})
		return s.renewed.Load() && s.bridge.mayBeAnElection(err), err
	})
	s.renewed.Store(true)
	if errors.Is(err, fault.ErrLeaseNotFound) {
		renewal.Header = s.bridge.newestHeader()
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
