package docs

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.opentelemetry.io/otel/metric"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
	"github.com/modrev-kv/modrev/txn"
)

// These functions give the pages' code the variables that it takes for granted.

type Pod struct {
	Image    string `json:"image"`
	Replicas int    `json:"replicas"`
}

var _ = func(ctx context.Context, s *store.Store) error {
	got, err := s.Get(ctx, "/pods/web", store.GetOptions{})
	if err != nil {
		return err
	}
	fmt.Println(got.KV != nil, got.Revision)

	for page, err := range s.Pages(ctx, "/pods/", store.ListOptions{}) {
		if err != nil {
			return err
		}
		fmt.Println(len(page.Kvs), "keys at revision", page.Revision)
	}
	return nil
}

var _ = func(ctx context.Context, s *store.Store, opts store.ListOptions) error {
	page, err := s.List(ctx, "/pods/", opts)
	if expired, ok := errors.AsType[*store.ExpiredTokenError](err); ok {
		opts.Continue = expired.Resume
		page, err = s.List(ctx, "/pods/", opts)
	}
	_ = page
	return err
}

var _ = func(ctx context.Context, s *store.Store, value []byte, revision int64) error {
	put, err := s.OptimisticPut(ctx, "/pods/web", value, revision, store.PutOptions{GetOnFailure: true})
	switch {
	case errors.Is(err, store.ErrOutcomeUnknown):
		log.Println("it may have been applied, or may still be:", err)
	case err != nil:
		log.Println("it was not applied, and never will be:", err)
	case put.Succeeded:
		log.Println("it was applied once, at revision", put.Revision)
	default:
		log.Println("it lost to the key at revision", put.KV.GetModRevision())
	}
	return nil
}

var _ = func(ctx context.Context, s *store.Store) error {
	_, err := s.Transact(ctx, func(tx *store.Tx) error {
		job, err := tx.Get("/queued/a")
		if err != nil || job == nil {
			return err
		}
		return errors.Join(
			tx.Write("/queued/a", store.Edit{Delete: true}),
			tx.Write("/running/a", store.Edit{Value: job.Value}))
	}, store.TransactOptions{})
	return err
}

var _ = func(ctx context.Context, cfg clientv3.Config) error {
	group := func(key string) string { // "pods", for /registry/pods/default/web
		name, _, _ := strings.Cut(strings.TrimPrefix(key, "/registry/"), "/")
		return name
	}
	s, err := store.Open(ctx, cfg, store.WithSharedRevisionsAcross(group))
	return errors.Join(err, s.Close())
}

var _ = func(ctx context.Context, s *store.Store, request txn.Request) error {
	result, err := s.Commit(ctx, request)
	switch {
	case errors.Is(err, store.ErrOutcomeUnknown): // test for this first
		return fmt.Errorf("the writes may have been applied, or may still be: %w", err)
	case err != nil:
		return fmt.Errorf("nothing was written: %w", err)
	case !result.Succeeded:
		return errors.New("another writer came first, and nothing was written")
	default:
		return nil
	}
}

var _ = func(ctx context.Context, s *store.Store) error {
	list, err := s.List(ctx, "/pods/", store.ListOptions{})
	if err != nil {
		return err
	}
	for changes, err := range s.Watch(ctx, "/pods/", store.WatchOptions{AfterRevision: list.Revision}) {
		if err != nil {
			return err
		}
		for _, event := range changes.Events {
			fmt.Printf("%v %q at revision %d\n", event.Type, event.Kv.Key, changes.Revision)
		}
	}
	return nil
}

var _ = func(ctx context.Context, s *store.Store) error {
	gone := func(kv *mvccpb.KeyValue) (bool, error) { return kv == nil, nil }
	_, err := s.WaitFor(ctx, "/pods/web", gone)
	return err
}

var _ = func(ctx context.Context, s *store.Store, value []byte) error {
	// The key goes an hour from now, or a little later.
	_, err := s.OptimisticPut(ctx, "/events/a", value, 0, store.PutOptions{TTL: time.Hour})
	return err
}

var _ = func(ctx context.Context, s *store.Store, id string) error {
	session, err := s.NewSession(ctx, 15*time.Second)
	if err != nil {
		return err
	}
	defer func() { _ = session.Close(ctx) }() // deletes its keys, also if ctx has ended

	if _, err := s.OptimisticPut(ctx, "/uploads/"+id, nil, 0, store.PutOptions{LeaseID: session.ID()}); err != nil {
		return err
	}
	<-session.Context().Done() // context.Cause says why it ended
	return nil
}

var _ = func(ctx context.Context, s *store.Store, hostname string, value []byte, revision int64) error {
	hold, err := s.Leases("/leases/").Acquire(ctx, "scheduler", hostname, 15*time.Second)
	if err != nil {
		return err
	}
	defer func() { _ = hold.Release(ctx) }() // takes up to 5 s if ctx has ended

	guards := []txn.Guard{hold.Lease().Guard()}
	_, err = s.OptimisticPut(hold.Context(), "/plan", value, revision, store.PutOptions{Guards: guards})
	return err
}

var _ = func(ctx context.Context, tlsConfig *tls.Config, provider metric.MeterProvider) error {
	cfg := clientv3.Config{Endpoints: []string{"https://etcd-1:2379", "https://etcd-2:2379", "https://etcd-3:2379"}, TLS: tlsConfig}
	s, err := store.Open(ctx, cfg,
		store.WithReceipts("/modrev/receipts/"), // settles the writes whose replies are lost
		store.WithCompaction(5*time.Minute),     // unless something else compacts
		store.WithLogger(slog.Default()),
		store.WithMeterProvider(provider))
	return errors.Join(err, s.Close())
}

var _ = func(ctx context.Context, cfg clientv3.Config) error {
	s, err := store.Open(ctx, cfg, store.WithLogin(func(context.Context) (store.Login, error) {
		password, err := os.ReadFile("/run/secrets/etcd-password")
		return store.Login{Username: "app", Password: strings.TrimSpace(string(password))}, err
	}))
	return errors.Join(err, s.Close())
}

var _ = func(t *testing.T) error {
	c := etcdtest.New(t, etcdtest.WithMembers(3)) // or Start, in a plain program
	s, err := store.Open(t.Context(), c.Config())
	require.NoError(t, err)
	defer s.Close()

	c.Members()[0].Freeze()
	_, err = s.Get(t.Context(), "/pods/web", store.GetOptions{})
	require.NoError(t, err)
	return nil
}

var _ = func(ctx context.Context, cfg clientv3.Config) error {
	s, err := store.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer s.Close()
	client, err := s.Kubernetes()
	_ = client
	return err
}

var _ = func(ctx context.Context, s *store.Store) error {
	pods, err := resource.New(s, resource.Config[Pod]{Root: "/registry", Resource: "pods"})
	if err != nil {
		return err
	}
	web, err := pods.Create(ctx, resource.Ref{Name: "web"}, Pod{Image: "web:1"}, resource.WriteOptions{})
	if err != nil {
		return err
	}
	web, err = pods.Modify(ctx, web.Ref, func(p *Pod) error {
		p.Image = "web:2"
		return nil
	}, resource.WriteOptions{})
	_ = web
	return err
}

var _ = func(ctx context.Context, s *store.Store, queued, running *resource.Collection[Pod], ref resource.Ref) error {
	_, err := s.Transact(ctx, func(tx *store.Tx) error {
		pod, err := queued.In(tx).Get(ref)
		if err != nil {
			return err
		}
		if _, err := running.In(tx).Create(ref, pod.Value, resource.WriteOptions{}); err != nil {
			return err
		}
		return queued.In(tx).Delete(ref, resource.DeleteOptions{})
	}, store.TransactOptions{})
	return err
}

var _ = func(ctx context.Context, s *store.Store) error {
	discovery := resource.NewDiscovery(s, "/discovery/")
	if err := discovery.Register(ctx, resource.Descriptor{Plural: "pods", Kind: "Pod", ShortNames: []string{"po"}, Namespaced: true}); err != nil {
		return err
	}
	descriptor, err := discovery.Resolve(ctx, "po")
	_ = descriptor
	return err
}

var _ = func(ctx context.Context, pods *resource.Collection[Pod], ref resource.Ref) error {
	_, err := pods.Apply(ctx, ref, []byte(`{"image": "web:2"}`), resource.ApplyOptions{Manager: "ci"})
	if conflict, ok := errors.AsType[*resource.ApplyConflictError](err); ok {
		log.Println(conflict.Fields[0].Path, "belongs to", conflict.Fields[0].Manager)
	}

	_, err = pods.MergePatch(ctx, ref, []byte(`{"replicas": 3}`), resource.WriteOptions{Manager: "scaler"})
	return err
}

var _ = func(ctx context.Context, s *store.Store) error {
	m, err := mirror.Open(ctx, s, "/registry/", mirror.Options{File: "registry.db"}) // File is optional
	if err != nil {
		return err
	}
	defer func() { _ = m.Close() }()
	got, err := m.Get(ctx, "/registry/pods/default/web", mirror.ReadOptions{Consistent: true})
	_ = got
	return err
}

var _ = func(ctx context.Context, m *mirror.Mirror) error {
	for changes, err := range m.Watch(ctx, "/registry/pods/") {
		if err != nil {
			return err
		}
		fmt.Println(len(changes.Events), "changes up to revision", changes.Revision)
	}
	return nil
}

var _ = func(ctx context.Context, m *mirror.Mirror, pods *resource.Collection[Pod]) error {
	view, err := mirror.NewView(m, pods, mirror.Indexes[Pod]{
		"image": func(p resource.Object[Pod]) []string { return []string{p.Value.Image} },
	})
	if err != nil {
		return err
	}
	defer view.Close()
	snapshot, err := view.Read(ctx, mirror.ReadOptions{})
	if err != nil {
		return err
	}
	outdated, err := snapshot.ByIndex("image", "web:1")
	_ = outdated
	return err
}

var _ = func(ctx context.Context, s *store.Store, hostname, address string) error {
	registration, err := s.Register(ctx, "/services/web/"+hostname, []byte(address), 15*time.Second)
	if err != nil {
		return err
	}
	defer func() { _ = registration.Close(ctx) }() // removes the key, even if ctx has ended
	return nil
}

var _ = func(ctx context.Context, s *store.Store, value []byte) error {
	namespaceExists := txn.Guard{Key: "/namespaces/shop", ModRevision: txn.AnyRevision}
	_, err := s.OptimisticPut(ctx, "/pods/shop/web", value, 0, store.PutOptions{Guards: []txn.Guard{namespaceExists}})
	if errors.Is(err, store.ErrGuardFailed) {
		log.Println("the namespace is gone, so the pod was not created")
	}
	return err
}

var _ = func(ctx context.Context, s *store.Store, job *mvccpb.KeyValue) error {
	result, err := s.Commit(ctx, txn.Request{Writes: []txn.Write{
		{Key: "/queued/a", Delete: true, ExpectedRevision: job.ModRevision},
		{Key: "/running/a", Value: job.Value}, // with ExpectedRevision 0, it must not exist yet
	}})
	_ = result
	return err
}

var _ = func(ctx context.Context, s *store.Store) error {
	_, err := s.Update(ctx, "/log", func(current *mvccpb.KeyValue) (*store.Edit, error) {
		return &store.Edit{Value: append(current.GetValue(), "one more line\n"...)}, nil
	}, store.UpdateOptions{})
	return err
}

var _ = func(ctx context.Context, s *store.Store) error {
	response, err := s.DeletePrefix(ctx, "/pods/shop/", store.DeletePrefixOptions{})
	_ = response
	return err
}

var _ = func(ctx context.Context, cfg clientv3.Config) error {
	s, err := store.Open(ctx, cfg, store.WithReceipts("/modrev/receipts/"))
	return errors.Join(err, s.Close())
}

var _ = func(ctx context.Context, client *clientv3.Client) {
	_, err := client.Put(store.MarkUnknownOutcomes(ctx), "/pods/web", "v2")
	if errors.Is(err, store.ErrOutcomeUnknown) {
		log.Println("the Put may have been applied:", err)
	} else if err != nil {
		log.Println("the Put was not applied:", err)
	}
}

var _ = func(s *store.Store) error {
	pods, err := resource.New(s, resource.Config[Pod]{
		Root: "/registry", Resource: "pods",
		Admit: func(_, next *resource.Object[Pod]) error {
			if next != nil && next.Value.Image == "" {
				return errors.New("a pod needs an image")
			}
			return nil
		},
	})
	_ = pods
	return err
}

var _ = func(ctx context.Context, view *mirror.View[Pod]) error {
	large := func(p resource.Object[Pod]) bool { return p.Value.Replicas > 10 }
	for changes, err := range view.Watch(ctx, mirror.WatchOptions[Pod]{Filter: large}) {
		if err != nil {
			return err
		}
		for _, event := range changes.Events {
			fmt.Println(event.Type, event.Object.Name)
		}
	}
	return nil
}

var _ = func(ctx context.Context, s *store.Store) error {
	count, err := s.Count(ctx, "/pods/", store.CountOptions{}) // count is an int64
	_ = count
	return err
}
