package watches

import (
	"context"
	"errors"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// spec is what a watch asks for. A Store has only the options of the first row.
type spec struct {
	key            string
	prefix, prevKV bool
	start          int64 // 0: the present

	noPuts, noDeletes, fragments, progress bool
}

// item is one thing that a watch has delivered.
type item struct {
	events  []*mvccpb.Event
	mark    int64 // nothing up to this revision is still to come
	created int64 // the revision after which a watch from the present starts
	err     error
}

// api is one of the three ways to watch. A watch goes on until ctx ends, or more returns false.
type api interface {
	watch(ctx context.Context, s spec, more func(item) bool)
	requestProgress(ctx context.Context, revision int64)
}

func connectTo(t *testing.T, name string, cfg clientv3.Config) api {
	switch name {
	case "Store":
		return storeAPI{rig.Open(t, cfg)}
	case "NewClient":
		return clientAPI{rig.NewClient(t, hideCancellations(cfg))}
	default:
		return clientAPI{rig.EtcdClient(t, hideCancellations(cfg))}
	}
}

// hideCancellations keeps etcd's confirmations of cancelled watches from clientv3, which does not wait for
// them. If one comes while clientv3 is still closing that watch, and the answer to a progress request
// follows, clientv3 3.7.4 sends on a closed channel and panics. It does so on either client.
func hideCancellations(cfg clientv3.Config) clientv3.Config {
	cfg.DialOptions = append(slices.Clone(cfg.DialOptions), grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, cc, method, opts...)
			return withoutCancellations{stream}, err
		}))
	return cfg
}

type withoutCancellations struct{ grpc.ClientStream }

func (s withoutCancellations) RecvMsg(message any) error {
	for {
		err := s.ClientStream.RecvMsg(message)
		if reply, _ := message.(*pb.WatchResponse); err != nil || !reply.GetCanceled() || reply.Created || reply.CompactRevision != 0 {
			return err
		}
	}
}

func isCompacted(err error) bool {
	return errors.Is(err, store.ErrCompacted) || errors.Is(err, rpctypes.ErrCompacted)
}

type clientAPI struct{ *clientv3.Client }

func (c clientAPI) requestProgress(ctx context.Context, _ int64) { _ = c.RequestProgress(ctx) }

func (c clientAPI) watch(ctx context.Context, s spec, more func(item) bool) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	opts := []clientv3.OpOption{clientv3.WithRev(s.start), clientv3.WithCreatedNotify()}
	for i, wanted := range []bool{s.prefix, s.prevKV, s.noPuts, s.noDeletes, s.fragments, s.progress} {
		if wanted {
			opts = append(opts, []func() clientv3.OpOption{
				clientv3.WithPrefix, clientv3.WithPrevKV, clientv3.WithFilterPut, clientv3.WithFilterDelete, clientv3.WithFragment, clientv3.WithProgressNotify,
			}[i]())
		}
	}
	for response := range c.Watch(ctx, s.key, opts...) {
		next := item{events: response.Events, err: response.Err()}
		if response.IsProgressNotify() {
			next.mark = response.Header.Revision
		} else if response.Created {
			next.created = response.Header.Revision
		}
		if ctx.Err() != nil || !more(next) || next.err != nil {
			return
		}
	}
	if ctx.Err() == nil {
		more(item{err: errors.New("the watch has ended without an error")})
	}
}

type storeAPI struct{ *store.Store }

func (s storeAPI) requestProgress(_ context.Context, revision int64) { s.RequestProgress(revision) }

func (s storeAPI) watch(ctx context.Context, w spec, more func(item) bool) {
	fromNow := w.start == 0
	for changes, err := range s.Watch(ctx, w.key, store.WatchOptions{AfterRevision: max(w.start-1, 0), ExactKey: !w.prefix, PrevKV: w.prevKV}) {
		next := item{events: changes.Events, err: err}
		if fromNow {
			next.created, fromNow = changes.Revision, false
		} else if len(changes.Events) == 0 {
			next.mark = changes.Revision
		}
		if ctx.Err() != nil || !more(next) {
			return
		}
	}
}
