package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/store"
)

// The keys that only one of the two clusters has start with "!", below all that the requests name.
const ownReceipts, ownKeys = "!receipts/", "!other/"

// setting is one way to run the comparison.
type setting struct {
	receipts, shared, lostReplies, restricted bool
	receiptsForbidden                         bool
}

var settings = map[string]setting{
	"default":                {},
	"receipts":               {receipts: true},
	"shared":                 {shared: true},
	"shared with receipts":   {shared: true, receipts: true},
	"lost replies":           {lostReplies: true},
	"lost replies, receipts": {lostReplies: true, receipts: true},
	"restricted":             {restricted: true},
	"restricted with both":   {restricted: true, receipts: true, shared: true},
	"receipts forbidden":     {restricted: true, receipts: true, receiptsForbidden: true},
}

// side is one client on a fresh cluster.
type side struct {
	client, root *clientv3.Client
	header       *pb.ResponseHeader // has its cluster's IDs
	loseReply    atomic.Bool        // of the next call that etcd's client would not tell from another
	batches      atomic.Int64
}

func startSide(t *testing.T, how setting, connect func(clientv3.Config) *clientv3.Client) *side {
	var opts []etcdtest.Option
	if how.restricted {
		opts = append(opts, etcdtest.WithAuth())
	}
	c := etcdtest.New(t, opts...)
	if how.shared {
		rig.NeedsNesting(t, c)
	}
	s, cfg := &side{root: rig.EtcdClient(t, c.Config())}, c.Config()
	if how.restricted {
		prefixes := []string{ownKeys, ownReceipts}
		if how.receiptsForbidden {
			prefixes = prefixes[:1]
		}
		cfg = rig.AddUser(t, c, prefixes...)
		for permission, keys := range map[clientv3.PermissionType][2]string{
			clientv3.PermissionType(clientv3.PermReadWrite): {"k0", "k6"},
			clientv3.PermissionType(clientv3.PermRead):      {"k6", ""}, clientv3.PermissionType(clientv3.PermWrite): {"k7", ""},
		} {
			require.NoError(t, rig.Second(s.root.RoleGrantPermission(t.Context(), "app", keys[0], keys[1], permission)))
		}
	}
	s.header = rig.Must(s.root.Get(t.Context(), "k")).Header
	s.client = connect(rig.ViaGateway(t, rig.InterceptMessages(cfg, s.onWire)))
	return s
}

func (s *side) onWire(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
	err, losable := call(ctx), false
	switch r := request.(type) {
	case *pb.TxnRequest:
		losable = !rpc.ReadOnly(r) // etcd's client does not retry one that only reads
		if len(r.Compare) < 2 && len(r.Success) > 4 && len(r.Success) < 100 {
			s.batches.Add(1)
		}
	case *pb.PutRequest:
		losable = !bytes.HasPrefix(r.Key, []byte("!"))
	case *pb.LeaseGrantRequest:
		losable = r.ID != 0
	case *pb.RangeRequest, *pb.DeleteRangeRequest, *pb.CompactionRequest, *pb.LeaseRevokeRequest, *pb.LeaseLeasesRequest:
		losable = !rig.IsProbe(r)
	}
	if err == nil && losable && s.loseReply.Swap(false) {
		return status.Error(codes.Unavailable, "the reply was lost")
	}
	return err
}

// send makes a call as clientv3's own methods do, which cannot spell an invalid request.
func (s *side) send(ctx context.Context, request proto.Message, streamed bool) (proto.Message, error) {
	kv, leases := clientv3.RetryKVClient(s.client), clientv3.RetryLeaseClient(s.client)
	opts := []grpc.CallOption{grpc.WaitForReady(true), grpc.MaxCallSendMsgSize(2 << 20), grpc.MaxCallRecvMsgSize(math.MaxInt32)}
	switch r := request.(type) {
	case *pb.RangeRequest:
		if !streamed {
			return kv.Range(ctx, r, opts...)
		}
		whole := &pb.RangeResponse{}
		chunks, err := kv.RangeStream(ctx, r, opts...)
		for err == nil {
			var chunk *pb.RangeStreamResponse
			chunk, err = chunks.Recv()
			proto.Merge(whole, chunk.GetRangeResponse())
		}
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return whole, err
	case *pb.PutRequest:
		return kv.Put(ctx, r, opts...)
	case *pb.DeleteRangeRequest:
		return kv.DeleteRange(ctx, r, opts...)
	case *pb.TxnRequest:
		return kv.Txn(ctx, r, opts...)
	case *pb.CompactionRequest:
		return kv.Compact(ctx, r, opts...)
	case *pb.LeaseGrantRequest:
		return leases.LeaseGrant(ctx, r, opts...)
	case *pb.LeaseRevokeRequest:
		return leases.LeaseRevoke(ctx, r, opts...)
	case *pb.LeaseTimeToLiveRequest:
		return leases.LeaseTimeToLive(ctx, r, opts...)
	case *pb.LeaseLeasesRequest:
		return leases.LeaseLeases(ctx, r, opts...)
	default:
		reply, err := s.client.KeepAliveOnce(ctx, clientv3.LeaseID(r.(*pb.LeaseKeepAliveRequest).ID))
		if err != nil {
			return nil, err
		}
		return &pb.LeaseKeepAliveResponse{Header: reply.ResponseHeader, ID: int64(reply.ID), TTL: reply.TTL}, nil
	}
}

func headerOf(reply proto.Message) *pb.ResponseHeader {
	if headed, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		return headed.GetHeader()
	}
	return nil
}

// describe prints all fields of an answer, but for what differs between any two clusters.
func (s *side) describe(reply proto.Message, err error) string {
	if err != nil {
		return fmt.Sprintf("%T %v %v", err, status.Code(err), err)
	}
	if h := headerOf(reply); h.GetClusterId() == s.header.ClusterId && h.MemberId == s.header.MemberId && h.RaftTerm == s.header.RaftTerm {
		h.ClusterId, h.MemberId, h.RaftTerm = 1, 1, 1
	}
	switch r := reply.(type) {
	case *pb.LeaseTimeToLiveResponse:
		slices.SortFunc(r.Keys, bytes.Compare)
		r.TTL = min(r.TTL, 1000) // what is left depends on the moment
	case *pb.LeaseLeasesResponse:
		r.Leases = slices.DeleteFunc(r.Leases, func(l *pb.LeaseStatus) bool { return l.ID > 100 }) // that of the receipts
		slices.SortFunc(r.Leases, func(a, b *pb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
	}
	return fmt.Sprint(reply)
}

// blurInnerHeaders leaves it open whether each operation of t came before or after the first change
// of t's revision. A receipt, or another caller's write in the same batch, is such a change.
func blurInnerHeaders(t *pb.TxnResponse, revision int64) {
	for _, op := range t.GetResponses() {
		blurInnerHeaders(op.GetResponseTxn(), revision)
		if h := cmp.Or(op.GetResponseRange().GetHeader(), op.GetResponsePut().GetHeader(), op.GetResponseDeleteRange().GetHeader()); h != nil && h.Revision == revision-1 {
			h.Revision = revision
		}
	}
}

// stored returns the keys that the requests name, and the cluster's revision.
func (s *side) stored(ctx context.Context) (string, int64) {
	all := rig.Must(s.root.Get(ctx, "k", clientv3.WithFromKey()))
	return fmt.Sprint(all.Kvs), all.Header.Revision
}

// advance makes up for the revisions that the other cluster has spent on its own keys.
func (s *side) advance(ctx context.Context, to int64) {
	for _, revision := s.stored(ctx); revision < to; {
		revision = rig.Must(s.root.Put(ctx, ownKeys, "")).Header.Revision
	}
}

// sendInACrowd is send beside calls on other keys, with which it can be batched.
func (s *side) sendInACrowd(t *testing.T, request proto.Message, streamed, writes bool) (reply proto.Message, err error) {
	rig.Concurrently(24, func(i int) {
		for round := range 3 {
			switch key := fmt.Sprint(ownKeys, i); {
			case i == 0 && round == 1:
				reply, err = s.send(rig.Within(t, rig.Patience), request, streamed)
			case writes:
				assert.NoError(t, rig.Second(s.client.Put(t.Context(), key, "")))
			default:
				assert.NoError(t, rig.Second(s.client.Get(t.Context(), key)))
			}
		}
	})
	return reply, err
}

func TestRandomCallsGetWhatEtcdsClientGets(t *testing.T) {
	t.Parallel()
	for name, how := range settings {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			rig.EachSeed(t, func(t *testing.T, seed uint64) { compareCalls(t, how, seed) })
		})
	}
}

func compareCalls(t *testing.T, how setting, seed uint64) {
	var opts []store.Option
	if how.receipts {
		opts = append(opts, store.WithReceipts(ownReceipts))
	}
	if how.shared {
		opts = append(opts, store.WithSharedRevisionsAcross(func(key string) string { return key }))
	}
	peer := startSide(t, how, func(cfg clientv3.Config) *clientv3.Client { return rig.EtcdClient(t, cfg) })
	ours := startSide(t, how, func(cfg clientv3.Config) *clientv3.Client { return rig.NewClient(t, cfg, opts...) })
	ctx, exact := rig.Within(t, 5*rig.Patience), !how.receipts && !how.shared
	r := &requests{Rand: rand.New(rand.NewPCG(seed, 29)), wholeKeys: exact}
	calls, succeeded, notRebuilt := rig.Bulk(400), 0, 0
	for i := range calls {
		var before string
		before, r.revision = ours.stored(ctx)
		request, streamed := r.next()
		original, lose := proto.Clone(request), how.lostReplies && r.IntN(3) == 0
		_, isRead := request.(*pb.RangeRequest)
		isWrite := slices.Contains([]string{"PutRequest", "DeleteRangeRequest", "TxnRequest"}, string(proto.MessageName(request).Name()))

		var got proto.Message
		var gotErr error
		ours.loseReply.Store(lose)
		if r.IntN(3) == 0 && !lose && (isRead || isWrite && how.shared) {
			got, gotErr = ours.sendInACrowd(t, request, streamed, isWrite)
		} else {
			got, gotErr = ours.send(ctx, request, streamed)
		}
		// A receipt hides the loss of a write's reply, unless that cannot be rebuilt.
		lost := lose && !ours.loseReply.Swap(false)
		if lost && how.receipts && isWrite {
			if lost = gotErr != nil; lost {
				notRebuilt++
			}
		}
		require.True(t, proto.Equal(original, request), "call %d has changed its request", i)

		after, newest := ours.stored(ctx)
		if revision := cmp.Or(headerOf(got).GetRevision(), newest); !exact && after != before {
			peer.advance(ctx, revision-1)
		} else if !exact {
			peer.advance(ctx, revision)
		}
		peer.loseReply.Store(lost)
		want, wantErr := peer.send(ctx, request, streamed)
		if txn, ok := got.(*pb.TxnResponse); ok && !exact {
			blurInnerHeaders(txn, txn.GetHeader().GetRevision())
			blurInnerHeaders(want.(*pb.TxnResponse), txn.GetHeader().GetRevision())
		}
		if !exact && status.Code(wantErr) == codes.ResourceExhausted {
			// gRPC names the size of the message, which is a few bytes more in a transaction.
			gotErr, wantErr = status.Error(status.Code(gotErr), ""), status.Error(codes.ResourceExhausted, "")
		}
		require.Equal(t, peer.describe(want, wantErr), ours.describe(got, gotErr), "call %d: %T %.2000v", i, request, fmt.Sprint(request))
		peers, revision := peer.stored(ctx)
		require.Equal(t, peers, after, "what call %d has stored: %T %.2000v", i, request, fmt.Sprint(request))
		require.True(t, !exact || revision == newest, "the revision after call %d", i)
		if gotErr == nil {
			succeeded++
		}
	}
	t.Logf("%d of %d calls succeeded, %d requests were batches, and %d lost replies were not rebuilt", succeeded, calls, ours.batches.Load(), notRebuilt)
	assert.Greater(t, succeeded, calls/4)
	assert.Less(t, notRebuilt, calls/10)
}
