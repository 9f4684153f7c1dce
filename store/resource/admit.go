package resource

import (
	"bytes"
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/store"
)

// admit shows Config.Admit the write of data over old, and returns data as that leaves it.
func (c *Collection[T]) admit(old record, data []byte) ([]byte, error) {
	if c.cfg.Admit == nil {
		return data, nil
	}
	ref := Ref{old.Namespace, old.Name}
	value, err := c.readBack(bytes.Clone(data))
	if err != nil {
		return nil, err
	}
	seen, err := c.of.Encode(value)
	if err != nil {
		return nil, err
	}
	seen, next := bytes.Clone(seen), Object[T]{Ref: ref, Value: value, Revision: old.Revision}
	if err := c.consult(old.kv, &next); err != nil {
		return nil, err
	}
	if next.Ref != ref {
		return nil, fault.Invalid("Admit may not change an object's name or namespace")
	}
	return c.of.Amend(old.Stored, data, seen, next.Value)
}

// consult calls Config.Admit, if there is one. current and next may be nil.
func (c *Collection[T]) consult(current *mvccpb.KeyValue, next *Object[T]) error {
	if c.cfg.Admit == nil {
		return nil
	}
	var old *Object[T]
	if current != nil {
		decoded, err := c.Decode(proto.CloneOf(current)) // the value may share its memory
		if err != nil {
			return err
		}
		old = &decoded
	}
	if err := c.cfg.Admit(old, next); err != nil {
		return fmt.Errorf("not admitted: %w", err)
	}
	return nil
}

// deleteAdmitted deletes the objects under prefix once Admit has seen each as it is then.
func (c *Collection[T]) deleteAdmitted(ctx context.Context, prefix string, opts store.DeletePrefixOptions) (store.DeletePrefixResponse, error) {
	for listed := int64(0); ; {
		admitted := listed // Admit has seen every object that is older
		for page, err := range c.store.Pages(ctx, prefix, store.ListOptions{}) {
			if listed = page.Revision; err != nil {
				return store.DeletePrefixResponse{}, err
			}
			for _, kv := range page.Kvs {
				if kv.ModRevision <= admitted {
					continue
				}
				if err := c.consult(kv, nil); err != nil {
					return store.DeletePrefixResponse{}, fmt.Errorf("%s: %w", fault.Key(string(kv.Key)), err)
				}
			}
		}
		callers := opts.UnchangedSince != 0 && opts.UnchangedSince <= listed // their condition is the stricter
		guarded := opts
		if !callers {
			guarded.UnchangedSince = listed
		}
		if response, err := c.store.DeletePrefix(ctx, prefix, guarded); err != nil || response.Succeeded || callers {
			return response, err
		}
	}
}
