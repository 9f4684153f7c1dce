package main

import (
	"context"
	"errors"
	"log"
	"slices"
	"time"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
	"github.com/modrev-kv/modrev/txn"
)

// schedule runs until ctx ends or the Store is closed. Any number may run, and one leads.
func (c cluster) schedule(ctx context.Context, name string) {
	for {
		// After an unknown outcome too, the next leader starts from what is stored.
		err := c.lead(ctx, name)
		if ctx.Err() != nil || errors.Is(err, store.ErrClosed) {
			return
		}
		log.Printf("%s does not lead: %v", name, err)
		time.Sleep(ttl / 10) // so that a lasting error does not spin
	}
}

// lead looks at its views after each change. If they show work, it does that in a
// transaction, which decides again from what is stored.
func (c cluster) lead(ctx context.Context, name string) error {
	hold, err := c.store.Leases("/leases/").Acquire(ctx, "scheduler", name, ttl)
	if err != nil {
		return err
	}
	defer func() { _ = hold.Release(ctx) }() // if that fails, the tenure runs out
	fenced := store.TransactOptions{Guards: []txn.Guard{hold.Lease().Guard()}}
	ctx, stop := context.WithCancel(ctx)
	defer context.AfterFunc(hold.Context(), stop)()
	for _, err := range c.mirror.Watch(ctx, root) {
		nodes, nodesErr := c.nodeView.Read(ctx, mirror.ReadOptions{})
		jobs, jobsErr := c.jobView.Read(ctx, mirror.ReadOptions{})
		if err = errors.Join(err, nodesErr, jobsErr); err == nil && nextMove(slices.Collect(nodes.All()), slices.Collect(jobs.All())) != nil {
			_, err = c.store.Transact(ctx, c.move, fenced)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c cluster) move(tx *store.Tx) error {
	nodes, nodesErr := c.nodes.In(tx).List(resource.ListOptions{})
	jobs, jobsErr := c.jobs.In(tx).List(resource.ListOptions{AllNamespaces: true})
	moved := nextMove(nodes, jobs)
	if err := errors.Join(nodesErr, jobsErr); err != nil || moved == nil {
		return err
	}
	_, err := c.jobs.In(tx).Update(*moved, resource.WriteOptions{})
	return err
}

// nextMove returns a job that is taken off a lost node or put on one with room, or nil.
func nextMove(nodes []resource.Object[node], jobs []resource.Object[job]) *resource.Object[job] {
	free := map[string]int{}
	for _, n := range nodes {
		free[n.Name] = n.Value.Capacity
	}
	for _, j := range jobs {
		if free[j.Value.Node] -= j.Value.Size; j.Value.Node != "" && free[j.Value.Node] < 0 {
			j.Value.Node = ""
			return &j
		}
	}
	for _, j := range jobs {
		fits := func(n resource.Object[node]) bool { return free[n.Name] >= j.Value.Size }
		if i := slices.IndexFunc(nodes, fits); j.Value.Node == "" && i >= 0 {
			j.Value.Node = nodes[i].Name
			return &j
		}
	}
	return nil
}
