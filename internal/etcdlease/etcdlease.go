// Package etcdlease makes etcd's four lease calls, all of which are harmless
// to repeat.
package etcdlease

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
	"github.com/modrev-kv/modrev/internal/retry"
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

// RoundUp rounds ttl up to etcd's unit, the second.
func RoundUp(ttl time.Duration) time.Duration {
	return (ttl + time.Second - 1).Truncate(time.Second)
}

// Client retries transient failures. Its errors are classified.
type Client struct{ rpc pb.LeaseClient }

// New returns a Client on conn.
func New(conn grpc.ClientConnInterface) Client { return Client{pb.NewLeaseClient(conn)} }

// Grant returns a lease that lasts at least ttl from sent. An attempt whose
// reply is lost leaves an empty lease, which expires.
func (c Client) Grant(ctx context.Context, ttl time.Duration) (id clientv3.LeaseID, sent time.Time, err error) {
	err = retry.Do(ctx, func() error {
		sent = time.Now()
		reply, err := c.rpc.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(RoundUp(ttl) / time.Second)})
		id = clientv3.LeaseID(reply.GetID())
		return err
	})
	return id, sent, err
}

// Renew restarts a lease, which then lasts at least ttl from sent.
func (c Client) Renew(ctx context.Context, id clientv3.LeaseID) (ttl time.Duration, sent time.Time, err error) {
	err = retry.Do(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, retry.Patience)
		defer cancel()
		stream, err := c.rpc.LeaseKeepAlive(ctx)
		if err != nil {
			return err
		}
		sent = time.Now()
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) // Recv reports the failure
		reply, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return fault.Unavailable("the keep-alive stream ended")
		case err != nil:
			return err
		case reply.TTL <= 0:
			return rpctypes.ErrGRPCLeaseNotFound
		}
		ttl = time.Duration(reply.TTL) * time.Second
		return nil
	})
	return ttl, sent, err
}

// TimeToLive returns what is left of a lease, in whole seconds.
func (c Client) TimeToLive(ctx context.Context, id clientv3.LeaseID) (left time.Duration, err error) {
	err = retry.Do(ctx, func() error {
		reply, err := c.rpc.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: int64(id)})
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
func (c Client) Revoke(ctx context.Context, id clientv3.LeaseID) error {
	return retry.Ensure(ctx, fault.ErrLeaseNotFound, func() error {
		_, err := c.rpc.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: int64(id)})
		return err
	})
}
