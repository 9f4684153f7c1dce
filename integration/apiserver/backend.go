// Package apiserver puts k8s.io/apiserver's storage on a modrev Store.
//
// [Options.ApplyTo] does it for a whole generic API server, from the usual
// flags. [Backend] gives a storage.Interface to programs that want only that.
// Either way the storage logic is Kubernetes' own, and so is what is stored.
package apiserver

import (
	"cmp"
	"context"
	"sync"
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
	store     *store.Store
	client    *kubernetes.Client // the compactor's
	compactor interface {
		etcd3.Compactor
		Stop()
	}
}

// NewBackend starts Kubernetes' compactor on s. With an interval of 0 that only
// follows the compactions of others.
func NewBackend(s *store.Store, compactionInterval time.Duration) (*Backend, error) {
	client, err := s.Kubernetes()
	if err != nil {
		return nil, err
	}
	return &Backend{s, client, etcd3.NewCompactor(client.Client, compactionInterval, clock.RealClock{}, nil)}, nil
}

// Close stops the compactor. It leaves the Store open.
func (b *Backend) Close() {
	b.compactor.Stop()
	_ = b.client.Close() // fails only if already closed
}

// NewStorage is storagebackend/factory.Create on the Backend's Store, so it
// ignores cfg.Transport. The storage has no watch cache.
func (b *Backend) NewStorage(cfg storagebackend.ConfigForResource, newFunc, newListFunc func() runtime.Object, resourcePrefix string) (storage.Interface, factory.DestroyFunc, error) {
	// A client for each resource, so that one's watches share a stream with no other's.
	client, err := b.store.Kubernetes()
	if err != nil {
		return nil, nil, err
	}
	client.KV, client.Kubernetes = etcd3.NewETCDLatencyTracker(client.KV), timed{client.Kubernetes}

	r := resource{cfg, newFunc, newListFunc, resourcePrefix}
	r.Transformer = cmp.Or[value.Transformer](r.Transformer, identity.NewEncryptCheckTransformer())
	decoder := etcd3.NewDefaultDecoder(cfg.Codec, storage.APIObjectVersioner{})
	if !feature.DefaultFeatureGate.Enabled(features.AllowUnsafeMalformedObjectDeletion) {
		return b.open(client, r, decoder)
	}
	r.Transformer = etcd3.WithCorruptObjErrorHandlingTransformer(r.Transformer)
	s, destroy, err := b.open(client, r, etcd3.WithCorruptObjErrorHandlingDecoder(decoder))
	if err != nil {
		return nil, nil, err
	}
	return etcd3.NewStoreWithUnsafeCorruptObjectDeletion(s, cfg.GroupResource), destroy, nil
}

type resource struct {
	storagebackend.ConfigForResource
	newObject, newList func() runtime.Object
	keyPrefix          string
}

// open takes over client.
func (b *Backend) open(client *kubernetes.Client, r resource, decoder etcd3.Decoder) (storage.Interface, factory.DestroyFunc, error) {
	s, err := etcd3.New(client, b.compactor, r.Codec, r.newObject, r.newList, r.Prefix, r.keyPrefix,
		r.GroupResource, r.Transformer, r.LeaseManagerConfig, decoder, storage.APIObjectVersioner{})
	if err != nil {
		_ = client.Close()
		return nil, nil, err
	}
	return s, sync.OnceFunc(func() {
		s.Close()
		_ = client.Close()
	}), nil
}

// check makes a linearizable read, as the stock health check does.
func (b *Backend) check(ctx context.Context, key string, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := b.store.Get(ctx, key, store.GetOptions{})
	return err
}
