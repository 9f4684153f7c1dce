package transact

import (
	"bytes"
	"cmp"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/txn"
)

// Edit is store.Edit.
type Edit struct {
	Value    []byte
	Delete   bool
	ClearTTL bool
	TTL      time.Duration
	LeaseID  clientv3.LeaseID
}

// leaseChoices counts the fields that say what becomes of the key's lease.
func (e *Edit) leaseChoices() (n int) {
	for _, set := range []bool{e.Delete, e.ClearTTL, e.TTL != 0, e.LeaseID != clientv3.NoLease} {
		if set {
			n++
		}
	}
	return n
}

func (e *Edit) check() error {
	switch {
	case e.leaseChoices() > 1:
		return fault.Invalid("an Edit has at most one of Delete, ClearTTL, TTL and LeaseID")
	case e.Delete && len(e.Value) > 0:
		return fault.Invalid("an Edit that deletes has a value")
	case e.TTL != 0:
		return leasing.CheckTTL(e.TTL)
	default:
		return nil
	}
}

// leaseAfter returns the lease that e leaves on old. It is none if e has a TTL,
// for which the pool has yet to give one.
func (e *Edit) leaseAfter(old *mvccpb.KeyValue) clientv3.LeaseID {
	if e.leaseChoices() > 0 {
		return e.LeaseID
	}
	return clientv3.LeaseID(old.GetLease())
}

// write returns e as a write that compares old's revision.
func (e *Edit) write(key string, old *mvccpb.KeyValue) txn.Write {
	return txn.Write{Key: key, Value: e.Value, Delete: e.Delete, ExpectedRevision: old.GetModRevision(), LeaseID: e.leaseAfter(old)}
}

// applied returns key as it is after e was applied to old at revision.
func (e *Edit) applied(key string, old *mvccpb.KeyValue, lease clientv3.LeaseID, revision int64) *mvccpb.KeyValue {
	if e.Delete {
		return nil
	}
	return &mvccpb.KeyValue{
		Key: []byte(key), Value: bytes.Clone(e.Value), Lease: int64(lease), Version: old.GetVersion() + 1,
		CreateRevision: cmp.Or(old.GetCreateRevision(), revision), ModRevision: revision,
	}
}

// then returns the one edit that does what e and then next would.
func (e *Edit) then(next Edit) Edit {
	if next.leaseChoices() == 0 {
		// A key that was deleted on the way has lost its lease.
		next.ClearTTL, next.TTL, next.LeaseID = e.ClearTTL || e.Delete, e.TTL, e.LeaseID
	}
	return next
}
