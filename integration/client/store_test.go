package client

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestClientOfAStoreSharesItsConnectionAndOptions(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithAuth())
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg, store.WithReceipts(rig.ReceiptPrefix))
	first, second := rig.Must(s.Client()), rig.Must(s.Client())

	c.Members()[0].Link().DropReply()
	put, err := first.Put(t.Context(), "k", "v")
	require.NoError(t, err, "the Store's receipts settle the lost reply")
	assert.Equal(t, put.Header.Revision, rig.Get(t, s, "k").ModRevision)
	assert.Equal(t, 1, spy.Count("Authenticate"))

	require.NoError(t, first.Close())
	require.Error(t, rig.Second(first.Get(t.Context(), "k")))
	events := second.Watch(t.Context(), "k", clientv3.WithRev(put.Header.Revision+1))
	assert.Equal(t, rig.Set(t, s, "k", "2"), rig.Receive(t, events).Events[0].Kv.ModRevision)

	require.NoError(t, s.Close())
	for range events { // the channel closes with the Store
	}
	require.Error(t, rig.Second(second.Get(t.Context(), "k")))
	require.ErrorIs(t, rig.Second(s.Client()), store.ErrClosed)
}
