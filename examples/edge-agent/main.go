// Command edge-agent keeps reading its node's pods while its link to etcd is
// down, even across its own restart, and catches up afterwards.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

const (
	node       = "edge-1" // its pods have a namespace of that name
	nodePrefix = "/registry/pods/" + node + "/"
)

type pod struct {
	Image string `json:"image"`
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	etcd, err := etcdtest.Start()
	if err != nil {
		return err
	}
	defer etcd.Close()
	uplink, err := etcd.Members()[0].NewLink()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "edge-agent")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	a := agent{uplink.Endpoint(), filepath.Join(dir, "pods.db")}

	control, err := store.Open(ctx, etcd.Config())
	if err != nil {
		return err
	}
	defer func() { _ = control.Close() }()
	pods, err := resource.New(control, resource.Config[pod]{Root: "/registry", Resource: "pods", DefaultNamespace: node})
	if err != nil {
		return err
	}
	camera, err := pods.Create(ctx, resource.Ref{Name: "camera"}, pod{Image: "camera:1"}, resource.WriteOptions{})
	if err != nil {
		return err
	}
	if err := a.run(ctx, "online", camera.Revision); err != nil {
		return err
	}

	uplink.Cut()
	camera, err = pods.MergePatch(ctx, camera.Ref, []byte(`{"image":"camera:2"}`), resource.WriteOptions{})
	if err != nil {
		return err
	}
	if err := a.run(ctx, "restarted offline", 0); err != nil {
		return err
	}

	uplink.Heal()
	return a.run(ctx, "back online", camera.Revision)
}

type agent struct{ endpoint, file string }

// run starts the agent, prints its pods once it has reached revision, and stops it.
func (a agent) run(ctx context.Context, when string, revision int64) error {
	s, err := store.Open(ctx, clientv3.Config{Endpoints: []string{a.endpoint}}, store.WithLazyConnect())
	if err != nil {
		return err
	}
	defer func() { _ = s.Close() }()
	m, err := mirror.Open(ctx, s, nodePrefix, mirror.Options{File: a.file})
	if err != nil {
		return err
	}
	list, err := m.List(ctx, nodePrefix, mirror.ReadOptions{MinRevision: revision})
	for _, kv := range list.Kvs {
		fmt.Printf("%s, at revision %d: %s %s\n", when, list.Revision, kv.Key, kv.Value)
	}
	return errors.Join(err, m.Close())
}
