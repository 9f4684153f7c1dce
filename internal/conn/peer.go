package conn

import (
	"time"

	"google.golang.org/grpc"
)

// Peer is what is known of the other end of one connection.
type Peer struct {
	Version Version // empty if it has not told
	// HidesVersion says that etcd would not tell this user its version.
	HidesVersion bool
	Proxy        bool      // it is grpc-proxy, or a gateway that may hide one
	Since        time.Time // when it first answered on this connection, which has not broken since

	memberID uint64
}

// PeerOption is a call option that receives the Peer of the call's connection.
type PeerOption struct {
	grpc.EmptyCallOption
	Peer *Peer
}

func tellPeer(c *conn, opts []grpc.CallOption) {
	for _, opt := range opts {
		if wanted, ok := opt.(PeerOption); ok {
			*wanted.Peer = *c.peer.Load()
		}
	}
}
