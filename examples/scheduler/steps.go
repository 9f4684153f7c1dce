package main

import (
	"errors"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// Each step is a transaction that does nothing if it is no longer called for.

// bind gives a job to a node, and takes the node's capacity. The node keeps its Session.
func (c cluster) bind(jobRef, nodeRef resource.Ref) func(*store.Tx) error {
	return func(tx *store.Tx) error {
		jobs, nodes := c.jobs.In(tx), c.nodes.In(tx)
		j, jobExists, jobErr := jobs.Lookup(jobRef)
		n, nodeExists, nodeErr := nodes.Lookup(nodeRef)
		if !jobExists || !nodeExists || j.Value.Node != "" || n.Value.free() < j.Value.Size {
			return errors.Join(jobErr, nodeErr)
		}
		if n.Value.Reserved == nil {
			n.Value.Reserved = map[string]int{}
		}
		j.Value.Node, n.Value.Reserved[j.String()] = n.Name, j.Value.Size
		_, jobErr = jobs.Update(j, resource.WriteOptions{})
		_, nodeErr = nodes.Update(n, resource.WriteOptions{})
		return errors.Join(jobErr, nodeErr)
	}
}

// unbind makes a job wait again if its node no longer has it.
func (c cluster) unbind(jobRef resource.Ref) func(*store.Tx) error {
	return func(tx *store.Tx) error {
		j, _, err := c.jobs.In(tx).Lookup(jobRef)
		if err != nil || j.Value.Node == "" {
			return err
		}
		n, _, err := c.nodes.In(tx).Lookup(resource.Ref{Name: j.Value.Node})
		if err != nil || n.Value.holds(j.Ref) {
			return err
		}
		j.Value.Node = ""
		_, err = c.jobs.In(tx).Update(j, resource.WriteOptions{})
		return err
	}
}

// release frees what a node holds for a job that is no longer its own.
func (c cluster) release(nodeRef resource.Ref, id string) func(*store.Tx) error {
	return func(tx *store.Tx) error {
		j, _, jobErr := c.jobs.In(tx).Lookup(jobRef(id))
		n, nodeExists, nodeErr := c.nodes.In(tx).Lookup(nodeRef)
		if err := errors.Join(jobErr, nodeErr); err != nil || !nodeExists || j.Value.Node == n.Name {
			return err
		}
		delete(n.Value.Reserved, id)
		_, err := c.nodes.In(tx).Update(n, resource.WriteOptions{})
		return err
	}
}
