package main

import (
	"context"
	"errors"
	"time"

	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

const (
	root  = "/cluster/"
	ttl   = 3 * time.Second // short, for the demonstration
	quota = 20              // jobs for each tenant
)

var errOverQuota = errors.New("the tenant has too many jobs")

// node exists for as long as its process does.
type node struct{ Capacity int }

// job is in its tenant's namespace.
type job struct {
	Size int
	Node string // empty while it waits
}

func admitJob(old, next *resource.Object[job]) error {
	if next != nil && (next.Value.Size < 1 || old != nil && old.Value.Size != next.Value.Size) {
		return errors.New("a job's size is positive, and never changes")
	}
	return nil
}

// cluster is one process's access to it. Its mirror stops with its Store.
type cluster struct {
	store    *store.Store
	mirror   *mirror.Mirror
	nodes    *resource.Collection[node]
	jobs     *resource.Collection[job]
	nodeView *mirror.View[node]
	jobView  *mirror.View[job]
}

func openCluster(ctx context.Context, s *store.Store) (c cluster, err error) {
	c.store = s
	if c.nodes, err = resource.New(s, resource.Config[node]{Root: root, Resource: "nodes", ClusterWide: true}); err != nil {
		return c, err
	}
	if c.jobs, err = resource.New(s, resource.Config[job]{Root: root, Resource: "jobs", Admit: admitJob}); err != nil {
		return c, err
	}
	if c.mirror, err = mirror.Open(ctx, s, root, mirror.Options{}); err != nil {
		return c, err
	}
	if c.nodeView, err = mirror.NewView(c.mirror, c.nodes, nil); err != nil {
		return c, err
	}
	c.jobView, err = mirror.NewView(c.mirror, c.jobs, nil)
	return c, err
}

// join adds a node, which goes when the Session does.
func (c cluster) join(ctx context.Context, name string, capacity int) (*lease.Session, error) {
	session, err := c.store.NewSession(ctx, ttl)
	if err != nil {
		return nil, err
	}
	if _, err := c.nodes.Create(ctx, resource.Ref{Name: name}, node{capacity}, resource.WriteOptions{LeaseID: session.ID()}); err != nil {
		return nil, errors.Join(err, session.Close(ctx))
	}
	return session, nil
}

// submit adds a job, unless its tenant is at its quota.
func (c cluster) submit(ctx context.Context, ref resource.Ref, size int) error {
	_, err := c.store.Transact(ctx, func(tx *store.Tx) error {
		others, err := c.jobs.In(tx).List(resource.ListOptions{Namespace: ref.Namespace})
		if err != nil {
			return err
		} else if len(others) >= quota {
			return errOverQuota
		}
		_, err = c.jobs.In(tx).Create(ref, job{Size: size}, resource.WriteOptions{})
		return err
	}, store.TransactOptions{})
	return err
}
