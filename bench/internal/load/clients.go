package load

import (
	"cmp"
	"context"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/store"
)

// writer makes single writes, all with GetOnFailure but creates, as the API
// server does.
type writer interface {
	put(ctx context.Context, key string, value []byte, revision int64) (verdict, error)
	remove(ctx context.Context, key string, revision int64) (verdict, error)
}

type verdict = kubernetes.PutResponse

type client interface {
	writer
	get(ctx context.Context, key string) (*mvccpb.KeyValue, error)
	getMany(ctx context.Context, keys []string) ([]*mvccpb.KeyValue, error)
	createWithTTL(ctx context.Context, key string, value []byte, ttl time.Duration) (verdict, error)
	increment(ctx context.Context, key string, combine bool) error
	// watch shows more the events under prefix after a revision, until it has had enough.
	watch(ctx context.Context, prefix string, after int64, more func([]*mvccpb.Event) bool) error
	// list reads all of prefix, limit keys at a time, as it likes if that is 0,
	// or at once if it is whole.
	list(ctx context.Context, prefix string, limit int64, page func([]*mvccpb.KeyValue)) error
}

// incremented adds one to the number that a value starts with.
func incremented(kv *mvccpb.KeyValue) []byte {
	n, _ := strconv.Atoi(string(kv.Value[:counterDigits]))
	return counter(n + 1)
}

type modrev struct{ *store.Store }

func (m modrev) put(ctx context.Context, key string, value []byte, revision int64) (verdict, error) {
	response, err := m.OptimisticPut(ctx, key, value, revision, store.PutOptions{GetOnFailure: revision != 0})
	return verdict(response), err
}

func (m modrev) remove(ctx context.Context, key string, revision int64) (verdict, error) {
	response, err := m.OptimisticDelete(ctx, key, revision, store.DeleteOptions{GetOnFailure: true})
	return verdict(response), err
}

func (m modrev) get(ctx context.Context, key string) (*mvccpb.KeyValue, error) {
	response, err := m.Get(ctx, key, store.GetOptions{})
	return response.KV, err
}

func (m modrev) getMany(ctx context.Context, keys []string) ([]*mvccpb.KeyValue, error) {
	response, err := m.GetMany(ctx, keys, store.GetOptions{})
	return response.Kvs, err
}

func (m modrev) createWithTTL(ctx context.Context, key string, value []byte, ttl time.Duration) (verdict, error) {
	response, err := m.OptimisticPut(ctx, key, value, 0, store.PutOptions{TTL: ttl})
	return verdict(response), err
}

func (m modrev) increment(ctx context.Context, key string, combine bool) error {
	_, err := m.Update(ctx, key, func(kv *mvccpb.KeyValue) (*store.Edit, error) {
		return &store.Edit{Value: incremented(kv)}, nil
	}, store.UpdateOptions{Combine: combine})
	return err
}

func (m modrev) list(ctx context.Context, prefix string, limit int64, page func([]*mvccpb.KeyValue)) error {
	if limit == whole || limit > 0 {
		for opts := (store.ListOptions{Limit: max(limit, 0)}); ; {
			response, err := m.List(ctx, prefix, opts)
			page(response.Kvs)
			if response.Continue == "" {
				return err
			}
			opts.Continue = response.Continue
		}
	}
	if limit == pages {
		limit = pageSize
	}
	for response, err := range m.Pages(ctx, prefix, store.ListOptions{Limit: limit}) {
		if err != nil {
			return err
		}
		page(response.Kvs)
	}
	return nil
}

// peer uses etcd's kubernetes.Client as the API server does.
type peer struct {
	*kubernetes.Client

	mu       sync.Mutex
	lease    clientv3.LeaseID
	leaseUse int
}

func newClient(cfg clientv3.Config, opts ...store.Option) (*peer, error) {
	c, err := store.NewClient(cfg, opts...)
	if err != nil {
		return nil, err
	}
	k := &kubernetes.Client{Client: c}
	k.Kubernetes = k
	return &peer{Client: k}, nil
}

func (p *peer) put(ctx context.Context, key string, value []byte, revision int64) (verdict, error) {
	return p.Kubernetes.OptimisticPut(ctx, key, value, revision, kubernetes.PutOptions{GetOnFailure: revision != 0})
}

func (p *peer) remove(ctx context.Context, key string, revision int64) (verdict, error) {
	response, err := p.Kubernetes.OptimisticDelete(ctx, key, revision, kubernetes.DeleteOptions{GetOnFailure: true})
	return verdict(response), err
}

func (p *peer) get(ctx context.Context, key string) (*mvccpb.KeyValue, error) {
	response, err := p.Kubernetes.Get(ctx, key, kubernetes.GetOptions{})
	return response.KV, err
}

// getMany reads 128 keys to a transaction, 16 transactions at a time.
func (p *peer) getMany(ctx context.Context, keys []string) ([]*mvccpb.KeyValue, error) {
	now, err := p.Kubernetes.Get(ctx, keys[0], kubernetes.GetOptions{})
	if err != nil {
		return nil, err
	}
	const chunk = 128
	kvs := make([]*mvccpb.KeyValue, len(keys))
	var requests errgroup.Group
	requests.SetLimit(16)
	for first := 0; first < len(keys); first += chunk {
		requests.Go(func() error {
			var reads []clientv3.Op
			for _, key := range keys[first:min(first+chunk, len(keys))] {
				reads = append(reads, clientv3.OpGet(key, clientv3.WithRev(now.Revision)))
			}
			reply, err := p.Txn(ctx).Then(reads...).Commit()
			for i, read := range (*pb.TxnResponse)(reply).GetResponses() {
				copy(kvs[first+i:], read.GetResponseRange().Kvs)
			}
			return err
		})
	}
	return kvs, requests.Wait()
}

func (p *peer) createWithTTL(ctx context.Context, key string, value []byte, ttl time.Duration) (verdict, error) {
	id, err := p.sharedLease(ctx, ttl)
	if err != nil {
		return verdict{}, err
	}
	return p.Kubernetes.OptimisticPut(ctx, key, value, 0, kubernetes.PutOptions{LeaseID: id})
}

// sharedLease grants one lease for each 1,000 keys.
func (p *peer) sharedLease(ctx context.Context, ttl time.Duration) (clientv3.LeaseID, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.leaseUse%1000 == 0 {
		grant, err := p.Grant(ctx, int64((ttl + ttl/20).Seconds()))
		if err != nil {
			return 0, err
		}
		p.lease = grant.ID
	}
	p.leaseUse++
	return p.lease, nil
}

func (p *peer) increment(ctx context.Context, key string, _ bool) error {
	kv, err := p.get(ctx, key)
	for v := (verdict{KV: kv}); err == nil && !v.Succeeded; {
		v, err = p.put(ctx, key, incremented(v.KV), v.KV.ModRevision)
	}
	return err
}

func (p *peer) list(ctx context.Context, prefix string, limit int64, page func([]*mvccpb.KeyValue)) error {
	if limit == 0 {
		return p.stream(ctx, prefix, page)
	}
	if limit == pages {
		limit = pageSize
	}
	for opts := (kubernetes.ListOptions{Limit: limit}); ; {
		response, err := p.Kubernetes.List(ctx, prefix, opts)
		if err != nil {
			return err
		}
		page(response.Kvs)
		if response.Count == int64(len(response.Kvs)) {
			return nil
		}
		opts.Revision = cmp.Or(opts.Revision, response.Revision)
		opts.Continue = string(response.Kvs[len(response.Kvs)-1].Key) + "\x00"
	}
}

func (p *peer) stream(ctx context.Context, prefix string, page func([]*mvccpb.KeyValue)) error {
	chunks, err := p.GetStream(ctx, prefix, clientv3.WithPrefix())
	if err != nil {
		return err
	}
	for chunk := range chunks {
		if err := chunk.Err(); err != nil {
			return err
		}
		page(chunk.Kvs)
	}
	return nil
}
