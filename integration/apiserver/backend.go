// Package apiserver puts k8s.io/apiserver's storage on a modrev Store.
//
// [Options.Open] returns a [Storage] for a whole API server, from the usual
// flags. [Backend] gives a storage.Interface to programs that want only that.
// Either way the storage logic is Kubernetes' own, and so is what is stored.
package apiserver

import (
	"cmp"
	"context"
	"net/http"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/identity"
	"k8s.io/apiserver/pkg/util/feature"
	"k8s.io/utils/clock"

	"github.com/modrev-kv/modrev/store"
)

// Backend is what the resources on one etcd cluster share: a Store and a compactor.
type Backend struct {
	store  *store.Store
	groups *prefixGroups // nil unless revisions are shared

	// Both are nil if the compaction interval is 0.
	compactorClient *kubernetes.Client
	compactor       interface {
		etcd3.Compactor
		Stop()
	}
}

// NewBackend starts Kubernetes' compactor on s, unless the interval is 0.
func NewBackend(s *store.Store, compactionInterval time.Duration) (*Backend, error) {
	b := &Backend{store: s}
	if err := b.startCompactor(compactionInterval); err != nil {
		return nil, err
	}
	return b, nil
}

func (b *Backend) startCompactor(interval time.Duration) error {
	if interval == 0 {
		return nil
	}
	client, err := b.store.Kubernetes()
	if err != nil {
		return err
	}
	b.compactorClient = client
	b.compactor = etcd3.NewCompactor(client.Client, interval, clock.RealClock{}, nil)
	return nil
}

// Close stops the compactor. It leaves the Store open.
func (b *Backend) Close() {
	if b.compactor != nil {
		b.compactor.Stop()
		_ = b.compactorClient.Close() // fails only if already closed
	}
}

// NewStorage is storagebackend/factory.Create on the Backend's Store, so it
// ignores cfg.Transport. The storage has no watch cache.
func (b *Backend) NewStorage(cfg storagebackend.ConfigForResource, newFunc, newListFunc func() runtime.Object, resourcePrefix string) (storage.Interface, factory.DestroyFunc, error) {
	client, err := b.store.Kubernetes()
	if err != nil {
		return nil, nil, err
	}
	client.KV = etcd3.NewETCDLatencyTracker(client.KV)
	client.Kubernetes = serverClient{client.Kubernetes, b.groups}
	b.groups.add(path.Join("/", cfg.Prefix, resourcePrefix))

	transformer := cmp.Or[value.Transformer](cfg.Transformer, identity.NewEncryptCheckTransformer())
	decoder := etcd3.NewDefaultDecoder(cfg.Codec, storage.APIObjectVersioner{})
	unsafeDeletion := feature.DefaultFeatureGate.Enabled(features.AllowUnsafeMalformedObjectDeletion)
	if unsafeDeletion {
		transformer = etcd3.WithCorruptObjErrorHandlingTransformer(transformer)
		decoder = etcd3.WithCorruptObjErrorHandlingDecoder(decoder)
	}
	s, err := etcd3.New(client, b.compactor, cfg.Codec, newFunc, newListFunc, cfg.Prefix, resourcePrefix,
		cfg.GroupResource, transformer, cfg.LeaseManagerConfig, decoder, storage.APIObjectVersioner{})
	if err != nil {
		_ = client.Close()
		return nil, nil, err
	}
	destroy := sync.OnceFunc(func() {
		s.Close()
		_ = client.Close()
	})
	if unsafeDeletion {
		return etcd3.NewStoreWithUnsafeCorruptObjectDeletion(s, cfg.GroupResource), destroy, nil
	}
	return s, destroy, nil
}

// healthCheck returns a function that makes a linearizable read. Like the stock
// check, it lets a success stand for half the timeout, which spares etcd.
func (b *Backend) healthCheck(key string, timeout time.Duration) func(*http.Request) error {
	var passed atomic.Pointer[time.Time]
	return func(r *http.Request) error {
		began := time.Now()
		if last := passed.Load(); last != nil && began.Sub(*last) < timeout/2 {
			return nil
		}
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		_, err := b.store.Get(ctx, key, store.GetOptions{})
		if err == nil {
			passed.Store(&began)
		}
		return err
	}
}
