package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/hidden"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/parts"
	"github.com/modrev-kv/modrev/internal/rpc"
	"github.com/modrev-kv/modrev/internal/write"
	"github.com/modrev-kv/modrev/txn"
)

// Registry is a namespace of named leases, kept under one key prefix. It is
// safe for concurrent use. A name is not empty and holds no slash.
type Registry struct{ wiring }

type wiring = hidden.Field[parts.Registry]

func (r *Registry) store() *parts.Registry { return hidden.Of(r) }

func (r *Registry) recordKey(name string) string { return r.store().Prefix + name + recordSuffix }
func (r *Registry) tenureKey(name string) string { return r.store().Prefix + name + tenureSuffix }

// commit writes without a receipt. It needs none, because begin can tell from the etcd lease whether a
// write was applied.
func (r *Registry) commit(ctx context.Context, request txn.Request) (txn.Result, error) {
	return r.store().Committer.Commit(ctx, request, write.Options{NoReceipt: true})
}

func annotate(verb, name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("modrev: %s lease %s: %w", verb, fault.Key(name), err)
}

func (r *Registry) read(ctx context.Context, name string) (state, error) {
	if name == "" || strings.Contains(name, "/") {
		return state{}, fault.Invalid("a lease's name must not be empty or hold a slash")
	}
	reply, err := r.store().KV.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{
		rpc.RangeOp(&pb.RangeRequest{Key: []byte(r.recordKey(name))}),
		rpc.RangeOp(&pb.RangeRequest{Key: []byte(r.tenureKey(name))}),
	}})
	if err != nil {
		return state{}, err
	}
	if len(reply.Responses) != 2 {
		return state{}, fault.Unavailable("the reply is incomplete")
	}
	return state{
		name: name, revision: reply.Header.GetRevision(),
		record: rpc.Found(reply.Responses[0].GetResponseRange()), tenure: rpc.Found(reply.Responses[1].GetResponseRange()),
	}, nil
}

// readTenure is read, but fails with ErrLost unless l's tenure stands.
func (r *Registry) readTenure(ctx context.Context, l Lease) (state, error) {
	if l.Key == "" {
		return state{}, ErrLost
	}
	s, err := r.read(ctx, l.Name)
	if err == nil && !s.standing(l) {
		err = ErrLost
	}
	return s, err
}

// Get returns the lease, with no Holder if it is free, or ErrNotFound.
func (r *Registry) Get(ctx context.Context, name string) (Lease, error) {
	s, err := r.read(ctx, name)
	if err != nil {
		return Lease{}, annotate("get", name, err)
	}
	l, err := s.lease()
	return l, annotate("get", name, err)
}

// List returns every lease, held or free, at one revision and in order of
// name. If some records cannot be decoded, it returns the others and an error.
func (r *Registry) List(ctx context.Context) ([]Lease, error) {
	start, end := rpc.PrefixRange(r.store().Prefix)
	reply, err := r.store().KV.Range(ctx, &pb.RangeRequest{Key: []byte(start), RangeEnd: []byte(end)})
	if err != nil {
		return nil, fmt.Errorf("modrev: list leases under %s: %w", fault.Key(r.store().Prefix), err)
	}
	states := map[string]state{}
	for _, kv := range reply.Kvs {
		name, _, _ := strings.Cut(string(kv.Key[len(r.store().Prefix):]), "/")
		s := states[name]
		switch string(kv.Key) {
		case r.recordKey(name):
			s.record = kv
		case r.tenureKey(name):
			s.tenure = kv
		default:
			continue // another Registry's, or no lease at all
		}
		s.name = name
		states[name] = s
	}
	var leases []Lease
	for _, name := range slices.Sorted(maps.Keys(states)) {
		if l, failure := states[name].lease(); failure != nil {
			err = errors.Join(err, annotate("list", name, failure))
		} else {
			leases = append(leases, l)
		}
	}
	return leases, err
}

// Create begins a tenure of a lease that is new or free, or fails with
// ErrHeld, whoever the holder is. The tenure lasts d, rounded up to whole
// seconds, unless it is renewed.
func (r *Registry) Create(ctx context.Context, name, holder string, d time.Duration) (Lease, error) {
	t, _, err := r.create(ctx, name, holder, d)
	return t.Lease, annotate("create", name, err)
}

// errOutrun is added to ErrHeld if the lease was free when we read it, and another waiter wrote first.
var errOutrun = errors.New("who was quicker")

// create implements Create. If the lease is held, it also returns the revision at which it saw that.
func (r *Registry) create(ctx context.Context, name, holder string, d time.Duration) (tenure, int64, error) {
	if err := errors.Join(checkHolder(holder), leasing.CheckTTL(d)); err != nil {
		return tenure{}, 0, err
	}
	s, err := r.read(ctx, name)
	if err != nil {
		return tenure{}, 0, err
	}
	seenAt, wasFree := s.revision, s.tenure == nil
	t, err := r.begin(ctx, s, holder, leasing.RoundUpTTL(d), func(s state) error {
		seenAt = s.revision
		if s.tenure == nil {
			return nil
		}
		current, err := s.lease()
		return cmp.Or(err, fmt.Errorf("%w by %s", ErrHeld, fault.Key(current.Holder)))
	})
	if wasFree && errors.Is(err, ErrHeld) {
		err = fmt.Errorf("%w, %w", err, errOutrun)
	}
	return t, seenAt, err
}

func checkHolder(holder string) error {
	if holder == "" || !utf8.ValidString(holder) {
		return fault.Invalid("a holder must be UTF-8 and not empty")
	}
	return nil
}

// Transfer ends l's tenure and begins one for holder in the same revision, or
// fails with ErrLost. The new holder renews it, usually with Get and Keep.
func (r *Registry) Transfer(ctx context.Context, l Lease, holder string) (Lease, error) {
	t, err := r.transfer(ctx, l, holder)
	return t.Lease, annotate("transfer", l.Name, err)
}

func (r *Registry) transfer(ctx context.Context, l Lease, holder string) (tenure, error) {
	if err := checkHolder(holder); err != nil {
		return tenure{}, err
	}
	old, err := r.readTenure(ctx, l)
	if err != nil {
		return tenure{}, err
	}
	l, err = old.lease()
	if err != nil {
		return tenure{}, err
	}
	t, err := r.begin(ctx, old, holder, l.Duration, func(s state) error {
		if !s.standing(l) {
			return ErrLost
		}
		return nil
	})
	if err == nil {
		r.discard(ctx, old.etcdLease())
	}
	return t, err
}

// Renew restarts the Duration of l's tenure, or fails with ErrLost. If the new
// RenewTime cannot be stored, as on a full database, the renewal still counts
// and the result has the old one.
func (r *Registry) Renew(ctx context.Context, l Lease) (Lease, error) {
	t, err := r.renew(ctx, l)
	return t.Lease, annotate("renew", l.Name, err)
}

func (r *Registry) renew(ctx context.Context, l Lease) (tenure, error) {
	s, err := r.readTenure(ctx, l)
	if err != nil {
		return tenure{}, err
	}
	if l, err = s.lease(); err != nil {
		return tenure{}, err
	}
	renewal, err := r.store().Leases.Renew(ctx, s.etcdLease(), l.Duration)
	if err != nil {
		return tenure{}, leasing.Lost(err)
	}
	t := tenure{l, leasing.Grant{ID: s.etcdLease(), TTL: l.Duration, Sent: renewal.Sent}}
	// The lease is already running down, so storing RenewTime may take only a small part of its duration.
	ctx, cancel := context.WithTimeout(ctx, min(max(t.Duration/5, 400*time.Millisecond), conn.NoReplyTimeout))
	defer cancel()
	t.Lease, err = r.stamp(ctx, s, t.Lease)
	return t, err
}

// stamp stores a new RenewTime in the record, if that is still as in s, and returns l with the new time.
// RenewTime decides nothing, so if the write fails, stamp returns l unchanged and no error. Only a lost
// tenure is an error.
func (r *Registry) stamp(ctx context.Context, s state, l Lease) (Lease, error) {
	stamped := l
	stamped.RenewTime = now()
	result, err := r.commit(ctx, txn.Request{
		Guards: []txn.Guard{l.Guard()},
		Writes: []txn.Write{{Key: r.recordKey(l.Name), Value: encodeRecord(stamped), ExpectedRevision: s.record.GetModRevision()}},
	})
	switch {
	case errors.Is(err, txn.ErrGuardFailed):
		return Lease{}, ErrLost
	case result.Succeeded:
		return stamped, nil
	default:
		return l, nil
	}
}

// Delete removes the lease and ends its tenure, whoever holds it, or fails
// with ErrNotFound. Transitions then starts again; Fence does not.
func (r *Registry) Delete(ctx context.Context, name string) error {
	return annotate("delete", name, r.delete(ctx, name))
}

func (r *Registry) delete(ctx context.Context, name string) error {
	remove := func(key string, kv *mvccpb.KeyValue) txn.Write {
		return txn.Write{Key: key, Delete: true, ExpectedRevision: kv.GetModRevision()}
	}
	return conn.Bounded.Retry(ctx, func() (again bool, _ error) {
		s, err := r.read(ctx, name)
		if err != nil {
			return false, err
		}
		if !s.exists() {
			return false, ErrNotFound
		}
		result, err := r.commit(ctx, txn.Request{Writes: []txn.Write{
			remove(r.recordKey(name), s.record), remove(r.tenureKey(name), s.tenure),
		}})
		if err != nil {
			return false, err
		}
		if !result.Succeeded {
			return true, errContended
		}
		r.discard(ctx, s.etcdLease())
		return false, nil
	})
}
