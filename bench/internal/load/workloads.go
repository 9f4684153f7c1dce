package load

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
)

const (
	valueSize     = 1024
	counterDigits = 10
	pageSize      = 500
	pages         = -2 // as a limit: pageSize, in the quickest way that the client has
	whole         = -1 // as a limit: one call that returns everything
	benchTTL      = 10 * time.Minute
)

var (
	errWrongAnswer = errors.New("wrong answer")

	value = func() []byte {
		v := make([]byte, valueSize)
		_, _ = rand.NewChaCha8([32]byte{}).Read(v) // it never fails
		copy(v, fmt.Sprintf("%0*d", counterDigits, 0))
		return v
	}()
)

func counter(n int) []byte {
	return append(fmt.Appendf(make([]byte, 0, valueSize), "%0*d", counterDigits, n), value[counterDigits:]...)
}

// expect turns an answer that is not right into an error.
func expect(right bool, err error) error {
	if err == nil && !right {
		return errWrongAnswer
	}
	return err
}

// round is one timed run: ops operations by callers goroutines, under a prefix
// that is empty at the start.
type round struct {
	*Bench
	client       client
	prefix       string
	callers, ops int
}

// work is a prepared round.
type work struct {
	do     func(ctx context.Context, caller, i int) error
	finish func() error                      // if not nil, is timed too
	check  func(kvs []*mvccpb.KeyValue) bool // of all that is under the prefix afterwards
}

type workload func(context.Context, round) (work, error)

// keyName gives keys the shape of pods, in namespaces of 1,000.
func keyName(prefix string, i int) string {
	return fmt.Sprintf("%spods/namespace-%04d/pod-%07d", prefix, i/1000, i)
}

// skewedKeyName puts nine keys in ten into one namespace, between tiny ones.
func skewedKeyName(prefix string, i int) string {
	if i%10 == 0 {
		return fmt.Sprintf("%spods/%c-%07d/pod", prefix, 'a'+i/10%26, i)
	}
	return fmt.Sprintf("%spods/m-huge/pod-%07d", prefix, i)
}

func (r round) keys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = keyName(r.prefix, i)
	}
	return keys
}

// store creates n keys with etcd's client, and returns their revisions.
func (b *Bench) store(ctx context.Context, n int, key func(int) string) ([]int64, error) {
	revisions, text := make([]int64, n), string(b.value)
	calls, cancel := withGrace(ctx)
	defer cancel()
	writers, running := errgroup.WithContext(ctx)
	writers.SetLimit(16) // one at a time would take minutes when etcd is far away
	for from, size := 0, min(100, (1<<20)/len(text)); from < n && running.Err() == nil; from += size {
		var puts []clientv3.Op
		for i := from; i < min(from+size, n); i++ {
			puts = append(puts, clientv3.OpPut(key(i), text))
		}
		writers.Go(func() error {
			reply, err := b.peer.Txn(calls).Then(puts...).Commit()
			for i := 0; err == nil && i < len(puts); i++ {
				revisions[from+i] = reply.Header.Revision
			}
			return err
		})
	}
	return revisions, cmp.Or(writers.Wait(), ctx.Err())
}

func (r round) stored(ctx context.Context, n int) (keys []string, revisions []int64, err error) {
	keys = r.keys(n)
	revisions, err = r.store(ctx, n, func(i int) string { return keys[i] })
	return keys, revisions, err
}

// at checks that the keys are at these revisions, after so many writes in all.
func (r round) at(revisions []int64, writes func() int) func([]*mvccpb.KeyValue) bool {
	return func(kvs []*mvccpb.KeyValue) bool {
		versions := 0
		for i, kv := range kvs {
			if i >= len(revisions) || kv.ModRevision != revisions[i] || !bytes.Equal(kv.Value, r.value) {
				return false
			}
			versions += int(kv.Version)
		}
		return len(kvs) == len(revisions) && versions == writes()
	}
}

func creating(put func(ctx context.Context, c client, key string) (verdict, error), leased bool) workload {
	return func(_ context.Context, r round) (work, error) {
		keys, revisions := r.keys(r.ops), make([]int64, r.ops)
		created := r.at(revisions, func() int { return r.ops })
		return work{
			do: func(ctx context.Context, _, i int) error {
				v, err := put(ctx, r.client, keys[i])
				revisions[i] = v.Revision
				return expect(v.Succeeded, err)
			},
			check: func(kvs []*mvccpb.KeyValue) bool {
				return created(kvs) && !slices.ContainsFunc(kvs, func(kv *mvccpb.KeyValue) bool { return (kv.Lease != 0) != leased })
			},
		}, nil
	}
}

var (
	create = creating(func(ctx context.Context, c client, key string) (verdict, error) {
		return c.put(ctx, key, value, 0)
	}, false)
	createWithTTL = creating(func(ctx context.Context, c client, key string) (verdict, error) {
		return c.createWithTTL(ctx, key, value, benchTTL)
	}, true)
)

func update(ctx context.Context, r round) (work, error) {
	keys, revisions, err := r.stored(ctx, r.callers)
	return work{
		do: func(ctx context.Context, caller, _ int) error {
			v, err := r.client.put(ctx, keys[caller], r.value, revisions[caller])
			revisions[caller] = v.Revision
			return expect(v.Succeeded, err)
		},
		check: r.at(revisions, func() int { return r.callers + r.ops }),
	}, err
}

func conflict(ctx context.Context, r round) (work, error) {
	keys, revisions, err := r.stored(ctx, r.callers)
	return work{
		do: func(ctx context.Context, caller, _ int) error {
			v, err := r.client.put(ctx, keys[caller], value, 1)
			return expect(!v.Succeeded && v.KV.GetModRevision() == revisions[caller], err)
		},
		check: r.at(revisions, func() int { return r.callers }),
	}, err
}

func remove(ctx context.Context, r round) (work, error) {
	keys, revisions, err := r.stored(ctx, r.ops)
	return work{
		do: func(ctx context.Context, _, i int) error {
			v, err := r.client.remove(ctx, keys[i], revisions[i])
			return expect(v.Succeeded, err)
		},
		check: func(kvs []*mvccpb.KeyValue) bool { return len(kvs) == 0 },
	}, err
}

func get(ctx context.Context, r round) (work, error) {
	keys, revisions, err := r.stored(ctx, 1000)
	return work{
		do: func(ctx context.Context, _, i int) error {
			kv, err := r.client.get(ctx, keys[i%len(keys)])
			return expect(string(kv.GetKey()) == keys[i%len(keys)] && bytes.Equal(kv.GetValue(), value), err)
		},
		check: r.at(revisions, func() int { return len(keys) }),
	}, err
}

func hotKey(combine bool) workload {
	return func(ctx context.Context, r round) (work, error) {
		keys, _, err := r.stored(ctx, 1)
		return work{
			do:    func(ctx context.Context, _, _ int) error { return r.client.increment(ctx, keys[0], combine) },
			check: func(kvs []*mvccpb.KeyValue) bool { return len(kvs) == 1 && bytes.Equal(kvs[0].Value, counter(r.ops)) },
		}, err
	}
}

// Each letter is an equal share of the writes, and names their group.
const (
	sixGroups     = "aaaaaaaabbbbbccccdef" // 40, 25, 20, 5, 5 and 5%
	sixteenGroups = "abcdefghijklmnop"
)

// spreadOver is update, but each caller has a key in every group. The group is
// drawn for each write, so a group that is served slowly keeps its share.
func spreadOver(shares string) workload {
	return func(ctx context.Context, r round) (work, error) {
		groups := int(shares[len(shares)-1]-'a') + 1
		keys, text := make([]string, groups*r.callers), string(r.value)
		for i := range keys {
			keys[i] = fmt.Sprintf("%sgroup-%02d/object-%07d", r.prefix, i/r.callers, i)
		}
		revisions, err := r.store(ctx, len(keys), func(i int) string { return keys[i] })
		return work{
			do: func(ctx context.Context, caller, _ int) error {
				i := int(shares[rand.IntN(len(shares))]-'a')*r.callers + caller
				if p, ok := r.client.(*peer); ok && r.scenario.blind {
					reply, err := p.Put(ctx, keys[i], text)
					revisions[i] = (*pb.PutResponse)(reply).GetHeader().GetRevision()
					return err
				}
				v, err := r.client.put(ctx, keys[i], r.value, revisions[i])
				revisions[i] = v.Revision
				return expect(v.Succeeded, err)
			},
			check: r.at(revisions, func() int { return len(keys) + r.ops }),
		}, err
	}
}

// mix is, of each 20 operations: 14 Gets, 4 updates that read first, one create
// with its delete, and one list of 64 keys.
func mix(ctx context.Context, r round) (work, error) {
	keys, revisions, err := r.stored(ctx, r.callers)
	var updates atomic.Int64
	return work{
		do: func(ctx context.Context, caller, i int) error {
			switch i % 20 {
			case 0:
				listed := 0
				err := r.client.list(ctx, r.prefix+"pods/", pageSize, func(kvs []*mvccpb.KeyValue) { listed += len(kvs) })
				return expect(listed == len(keys), err)
			case 10:
				key := keyName(r.prefix+"brief/", caller)
				v, err := r.client.put(ctx, key, value, 0)
				if v.Succeeded {
					v, err = r.client.remove(ctx, key, v.Revision)
				}
				return expect(v.Succeeded, err)
			}
			kv, err := r.client.get(ctx, keys[caller])
			if err != nil || i%5 != 3 {
				return expect(kv.GetModRevision() == revisions[caller], err)
			}
			updates.Add(1)
			v, err := r.client.put(ctx, keys[caller], value, kv.GetModRevision())
			revisions[caller] = v.Revision
			return expect(v.Succeeded, err)
		},
		check: r.at(revisions, func() int { return r.callers + int(updates.Load()) }),
	}, err
}

// listing reads the scenario's keys, which stay from round to round. It writes
// before each list, since at the same revision modrev would remember the last
// list's page ends.
func listing(limit int64) workload {
	return func(ctx context.Context, r round) (work, error) {
		write, err := update(ctx, r)
		return work{
			do: func(ctx context.Context, caller, i int) error {
				if err := write.do(ctx, caller, i); err != nil {
					return err
				}
				var last []byte
				listed, sound := 0, true
				err := r.client.list(ctx, r.listPrefix(), limit, func(kvs []*mvccpb.KeyValue) {
					for _, kv := range kvs {
						sound = sound && bytes.Compare(last, kv.Key) < 0 && len(kv.Value) == valueSize
						last = kv.Key
					}
					listed += len(kvs)
				})
				return expect(sound && listed == r.scenario.Keys, err)
			},
			check: write.check,
		}, err
	}
}

func getMany(_ context.Context, r round) (work, error) {
	keys := make([]string, r.scenario.Keys)
	for i := range keys {
		keys[i] = keyName(r.listPrefix(), i)
	}
	return work{
		do: func(ctx context.Context, _, _ int) error {
			kvs, err := r.client.getMany(ctx, keys)
			return expect(slices.EqualFunc(kvs, keys, func(kv *mvccpb.KeyValue, key string) bool { return string(kv.GetKey()) == key }), err)
		},
		check: func(kvs []*mvccpb.KeyValue) bool { return len(kvs) == 0 },
	}, nil
}
