package rpc

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// minTTL catches a number of seconds that was passed as a Duration.
	minTTL = time.Millisecond
	maxTTL = 10 * 365 * 24 * time.Hour
)

// CheckTTL refuses an absurd TTL.
func CheckTTL(ttl time.Duration) error {
	if ttl < minTTL || ttl > maxTTL {
		return fault.Invalid("TTL %v is not between 1ms and 10 years", ttl)
	}
	return nil
}

// RoundUpTTL rounds ttl up to etcd's unit, the second.
func RoundUpTTL(ttl time.Duration) time.Duration {
	return (ttl + time.Second - 1).Truncate(time.Second)
}

// Leases makes the lease calls of etcd, all of which are harmless to repeat. Its errors are classified.
type Leases struct{ client pb.LeaseClient }

// NewLeases returns Leases on conn.
func NewLeases(conn grpc.ClientConnInterface) Leases { return Leases{pb.NewLeaseClient(conn)} }

// Grant is a new lease, which lasts at least TTL from Sent.
type Grant struct {
	ID   clientv3.LeaseID
	TTL  time.Duration // what was asked for, or etcd's minimum
	Sent time.Time
}

// Grant asks for a lease of at least ttl. An attempt whose reply is lost leaves
// an empty lease, which expires.
func (c Leases) Grant(ctx context.Context, ttl time.Duration) (grant Grant, err error) {
	err = Bounded.Do(ctx, func() error {
		sent := time.Now()
		reply, err := c.client.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(RoundUpTTL(ttl) / time.Second)})
		grant = Grant{ID: clientv3.LeaseID(reply.GetID()), TTL: time.Duration(reply.GetTTL()) * time.Second, Sent: sent}
		return err
	})
	return grant, err
}

// RenewOnce restarts a lease, on a stream of its own, and returns the time that
// it has left. Leases that are renewed again and again are for a Renewer.
func (c Leases) RenewOnce(ctx context.Context, id clientv3.LeaseID) (left time.Duration, sent time.Time, err error) {
	err = Bounded.Do(ctx, func() error {
		sent = time.Now()
		left, err = c.exchange(ctx, id)
		return err
	})
	return left, sent, err
}

func (c Leases) exchange(ctx context.Context, id clientv3.LeaseID) (time.Duration, error) {
	// The stream outlives ctx by the moment that it takes to close.
	open, cancel := context.WithTimeout(context.WithoutCancel(ctx), Patience)
	defer context.AfterFunc(ctx, cancel)()
	stream, err := c.client.LeaseKeepAlive(open)
	var reply *pb.LeaseKeepAliveResponse
	if err == nil {
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) // Recv reports the failure
		reply, err = stream.Recv()
	}
	if err != nil {
		cancel()
		return 0, streamFailure(ctx, err)
	}
	// etcd 3.5 and 3.6 count a stream that is cancelled as a failure. grpc-proxy
	// does not answer on one that was closed before its reply.
	_ = stream.CloseSend()
	go func() {
		defer cancel()
		defer time.AfterFunc(drainTimeout, cancel).Stop()
		_, _ = stream.Recv()
	}()
	if reply.TTL <= 0 {
		return 0, rpctypes.ErrGRPCLeaseNotFound
	}
	return time.Duration(reply.TTL) * time.Second, nil
}

// streamFailure classifies the error that ended a keep-alive stream, which a
// caller under ctx was waiting on.
func streamFailure(ctx context.Context, err error) *fault.Error {
	switch {
	case ctx.Err() != nil:
		return fault.Classify(ctx, ctx.Err())
	case errors.Is(err, io.EOF):
		return fault.Unavailable("the keep-alive stream ended")
	default:
		return fault.Classify(ctx, err)
	}
}

// TimeToLive returns what is left of a lease, in whole seconds.
func (c Leases) TimeToLive(ctx context.Context, id clientv3.LeaseID) (left time.Duration, err error) {
	err = Bounded.Do(ctx, func() error {
		reply, err := c.client.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: int64(id)})
		if err == nil && reply.TTL < 0 {
			return rpctypes.ErrGRPCLeaseNotFound
		}
		left = time.Duration(reply.GetTTL()) * time.Second
		return err
	})
	return left, err
}

// Revoke ends a lease and deletes its keys. A lease that is already gone is
// no error, since a lost attempt may have revoked it.
func (c Leases) Revoke(ctx context.Context, id clientv3.LeaseID) error {
	return Ensure(ctx, fault.ErrLeaseNotFound, func() error {
		_, err := c.client.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: int64(id)})
		return err
	})
}
