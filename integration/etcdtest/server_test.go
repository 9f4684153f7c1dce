package etcdtest

import (
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
)

// A busy server notices late that Stop has cut its links. Callers that bypass
// the Link stand in for that: their connection outlives etcd's backend.
func TestNoCallReachesAStoppedMember(t *testing.T) {
	c := New(t)
	m := c.Members()[0]
	conn, err := grpc.NewClient("unix://"+filepath.Join(c.dir, m.clientSocket()), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	call := func() error {
		_, err := pb.NewMaintenanceClient(conn).Status(t.Context(), &pb.StatusRequest{})
		return err
	}

	var started, callers sync.WaitGroup
	for range 16 {
		started.Add(1)
		callers.Go(func() {
			err := call()
			assert.NoError(t, err)
			started.Done()
			for err == nil {
				err = call()
			}
			assert.Equal(t, codes.Unavailable, status.Code(err), err)
		})
	}
	started.Wait()
	m.Stop()
	callers.Wait()
}
