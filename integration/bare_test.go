package integration

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/txn"
)

func TestConstructorsWorkOnABareConnection(t *testing.T) {
	c, s := start(t)
	ctx := within(t, patience)
	conn, err := grpc.NewClient(address(c.Members()[0]), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()

	committer := txn.NewCommitter(conn, txn.Config{ReceiptPrefix: receiptPrefix})
	c.Members()[0].Link().DropReply()
	require.NoError(t, lease.NewPool(conn, lease.Config{}).Use(ctx, time.Hour, func(id clientv3.LeaseID) error {
		result, err := committer.CommitShared(ctx, txn.Request{Writes: []txn.Write{{Key: "k", LeaseID: id}}})
		assert.True(t, result.Succeeded)
		return err
	}))
	committer.Close()
	assert.NotZero(t, get(t, s, "k").Lease)
	assert.Zero(t, count(t, s, receiptPrefix))

	closed := make(chan struct{})
	session, err := lease.NewSession(ctx, conn, time.Minute, lease.Config{Closed: closed})
	require.NoError(t, err)
	close(closed)
	receive(t, session.Context().Done())

	hold, err := lease.NewRegistry(conn, leasePrefix, lease.Config{}).Acquire(ctx, "leader", "a", 6*time.Second)
	require.NoError(t, err)
	eventually(t, "it is renewed", func() bool { return hold.Lease().RenewTime.After(hold.Lease().AcquireTime) })
	require.NoError(t, s.Leases(leasePrefix).Delete(ctx, "leader"))
	require.ErrorIs(t, cause(t, hold), lease.ErrLost)
}
