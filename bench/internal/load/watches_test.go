package load

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/integration/etcdtest"
)

func TestInterruptWaitsForTheWriteThatStartsWatches(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	var answers []error
	cfg := etcdtest.New(t).Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			interrupt()
			err := invoke(ctx, method, request, reply, cc, opts...)
			answers = append(answers, err)
			return err
		}))
	client, err := kubernetes.New(cfg)
	require.NoError(t, err)
	defer func() { _ = client.Close() }()

	r := round{Bench: &Bench{peer: &peer{Client: client}, value: value}, prefix: "/round/"}
	_, err = r.follow(ctx, 0, 0)
	require.ErrorIs(t, err, context.Canceled)
	assert.NoError(t, answers[0], "the write was abandoned")
}
