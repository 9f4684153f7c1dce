package main

import (
	"context"
	"errors"
	"log"
	"strings"
	"time"

	"github.com/modrev-kv/modrev/lease"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
	"github.com/modrev-kv/modrev/txn"
)

const (
	root = "/cluster/"
	ttl  = 3 * time.Second // short, for the demonstration
)

// node exists for as long as its process does.
type node struct {
	Capacity int
	Reserved map[string]int // the size of each of its jobs, by namespace/name
}

func (n node) free() int {
	free := n.Capacity
	for _, size := range n.Reserved {
		free -= size
	}
	return free
}

func (n node) holds(job resource.Ref) bool {
	_, reserved := n.Reserved[job.String()]
	return reserved
}

// job is in its tenant's namespace.
type job struct {
	Size int
	Node string // empty while it waits
}

// jobRef undoes Ref.String.
func jobRef(id string) resource.Ref {
	tenant, name, _ := strings.Cut(id, "/")
	return resource.Ref{Namespace: tenant, Name: name}
}

type cluster struct {
	store *store.Store
	nodes *resource.Collection[node]
	jobs  *resource.Collection[job]
}

func newCluster(s *store.Store) (cluster, error) {
	nodes, nodesErr := resource.New(s, resource.Config[node]{Root: root, Resource: "nodes", ClusterWide: true})
	jobs, jobsErr := resource.New(s, resource.Config[job]{Root: root, Resource: "jobs"})
	return cluster{s, nodes, jobs}, errors.Join(nodesErr, jobsErr)
}

// join adds a node, which goes when the Session does.
func (c cluster) join(ctx context.Context, name string, capacity int) (*lease.Session, error) {
	session, err := c.store.NewSession(ctx, ttl)
	if err != nil {
		return nil, err
	}
	_, err = c.nodes.Create(ctx, resource.Ref{Name: name}, node{Capacity: capacity}, resource.WriteOptions{LeaseID: session.ID()})
	if err != nil {
		return nil, errors.Join(err, session.Close(ctx))
	}
	return session, nil
}

// scheduler decides from its views, which may be stale, and acts in transactions,
// which check again.
type scheduler struct {
	cluster
	mirror   *mirror.Mirror
	nodeView *mirror.View[node]
	jobView  *mirror.View[job]
}

// schedule runs a scheduler until ctx ends or the Store is closed. Any number may
// run, and one leads.
func (c cluster) schedule(ctx context.Context, name string) (err error) {
	s := scheduler{cluster: c}
	if s.mirror, err = mirror.Open(ctx, c.store, root, mirror.Options{}); err != nil {
		return err
	}
	defer func() { _ = s.mirror.Close() }() // and the views with it
	if s.nodeView, err = mirror.NewView(s.mirror, c.nodes, nil); err != nil {
		return err
	}
	byNode := func(j resource.Object[job]) []string { return []string{j.Value.Node} }
	if s.jobView, err = mirror.NewView(s.mirror, c.jobs, mirror.Indexes[job]{"node": byNode}); err != nil {
		return err
	}
	for {
		// After an unknown outcome too, the next leader starts from what is stored.
		err := s.lead(ctx, name)
		if ctx.Err() != nil || errors.Is(err, store.ErrClosed) {
			return nil
		}
		log.Printf("%s does not lead: %v", name, err)
		select {
		case <-time.After(ttl / 10): // so that a lasting error does not spin
		case <-ctx.Done():
		}
	}
}

func (s scheduler) lead(ctx context.Context, name string) error {
	hold, err := s.store.Leases("/leases/").Acquire(ctx, "scheduler", name, ttl)
	if err != nil {
		return err
	}
	resign := func() { _ = hold.Release(ctx) } // if that fails, the tenure runs out
	defer resign()
	defer context.AfterFunc(ctx, resign)()
	fenced := store.TransactOptions{Guards: []txn.Guard{hold.Lease().Guard()}}
	for _, err := range s.mirror.Watch(hold.Context(), root) {
		if err == nil {
			err = s.pass(hold.Context(), fenced)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// pass frees what deleted jobs held, takes back the jobs of lost nodes, and binds
// the jobs that wait.
func (s scheduler) pass(ctx context.Context, fenced store.TransactOptions) error {
	nodes, nodesErr := s.nodeView.Read(ctx, mirror.ReadOptions{Consistent: true})
	jobs, jobsErr := s.jobView.Read(ctx, mirror.ReadOptions{Consistent: true})
	if err := errors.Join(nodesErr, jobsErr); err != nil {
		return err
	}
	var steps []func(*store.Tx) error
	free := map[resource.Ref]int{}
	for n := range nodes.All() {
		free[n.Ref] = n.Value.free()
		for id := range n.Value.Reserved {
			if j, _ := jobs.Get(jobRef(id)); j.Value.Node != n.Name {
				steps = append(steps, s.release(n.Ref, id))
			}
		}
	}
	for j := range jobs.All() {
		if n, _ := nodes.Get(resource.Ref{Name: j.Value.Node}); j.Value.Node != "" && !n.Value.holds(j.Ref) {
			steps = append(steps, s.unbind(j.Ref))
		}
	}
	waiting, err := jobs.ByIndex("node", "")
	for _, j := range waiting {
		for n := range nodes.All() {
			if free[n.Ref] >= j.Value.Size {
				free[n.Ref] -= j.Value.Size
				steps = append(steps, s.bind(j.Ref, n.Ref))
				break
			}
		}
	}
	for ; err == nil && len(steps) > 0; steps = steps[1:] {
		_, err = s.store.Transact(ctx, steps[0], fenced)
	}
	return err
}
