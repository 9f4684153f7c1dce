package watches

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

// countingCodec is JSON, and counts what it decodes.
type countingCodec struct{ decoded atomic.Int64 }

func (*countingCodec) Encode(p rig.Pod) ([]byte, error) { return json.Marshal(p) }

func (c *countingCodec) Decode(data []byte) (p rig.Pod, err error) {
	c.decoded.Add(1)
	err = json.Unmarshal(data, &p)
	return p, err
}

func TestConsistentReadsSeeEveryEarlierWrite(t *testing.T) {
	t.Parallel()
	for _, proxied := range []bool{false, true} {
		t.Run(fmt.Sprint("proxied=", proxied), func(t *testing.T) {
			c, writer := rig.Start(t)
			cfg := c.Config()
			if proxied {
				cfg = rig.ViaProxy(t, c)
			}
			s, ctx := rig.Open(t, cfg), rig.Within(t, rig.Patience)
			m := rig.OpenMirror(t, s, "")
			v := rig.ViewOfPods(t, s, m, nil)
			rig.Concurrently(8, func(i int) {
				for n := range rig.Bulk(20) {
					name := fmt.Sprint(i, "-", n)
					rig.Set(t, writer, "/m/pods/"+name, "{}")
					revision := rig.Set(t, writer, "/elsewhere"+name, "")
					got, getErr := m.Get(ctx, "/m/pods/"+name, rig.Consistently)
					list, listErr := m.List(ctx, fmt.Sprint("/m/pods/", i), rig.Consistently)
					counted, countErr := m.Count(ctx, fmt.Sprint("/m/pods/", i), rig.Consistently)
					objects, viewErr := v.Read(ctx, rig.Consistently)
					if assert.Equal(t, make([]error, 4), []error{getErr, listErr, countErr, viewErr}) {
						assert.NotNil(t, got.KV)
						assert.Equal(t, []int{n + 1, n + 1}, []int{len(list.Kvs), int(counted.Count)})
						assert.NoError(t, rig.Second(objects.Get(resource.Ref{Name: name})))
						assert.GreaterOrEqual(t, min(got.Revision, list.Revision, counted.Revision, objects.Revision), revision)
					}
				}
			})
		})
	}
}

func TestConsistentReadsComeFromTheCopy(t *testing.T) {
	c, writer := rig.Start(t)
	rig.NeedsProgress(t, c) // Without it, every consistent read goes to etcd.
	rig.Fill(t, c, []string{"/m/large"}, 1<<20)
	received, cfg := rig.CountTraffic(c.Config())
	m := rig.OpenMirror(t, rig.Open(t, cfg), "")
	rig.Eventually(t, "a consistent read after a write elsewhere moves no value", func() bool {
		before := received.Count("bytes")
		rig.Set(t, writer, "/elsewhere", "")
		got, err := m.Get(t.Context(), "/m/large", rig.Consistently)
		require.NoError(t, err)
		return len(got.KV.Value) == 1<<20 && received.Count("bytes")-before < 1<<19
	})
}

func TestConsistentReadsBehindAProxyComeFromEtcd(t *testing.T) {
	c, writer := rig.Start(t)
	received, cfg := rig.CountTraffic(rig.ViaProxy(t, c))
	m := rig.OpenMirror(t, rig.Open(t, cfg), "")
	rig.Mirrored(t, m, writer, rig.Set(t, writer, "/m/large", strings.Repeat("v", 1<<20)))
	before := received.Count("bytes")
	require.NoError(t, rig.Second(m.Get(t.Context(), "/m/large", rig.Consistently)))
	assert.Greater(t, received.Count("bytes")-before, 1<<20)
}

func TestConsistentReadsFailWithoutAQuorum(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	m := rig.OpenMirror(t, rig.Open(t, c.Config()), "")
	c.Members()[1].Stop()
	c.Members()[2].Stop()
	require.ErrorIs(t, rig.Second(m.Get(rig.Within(t, 500*time.Millisecond), "/m/k", rig.Consistently)), context.DeadlineExceeded)
	require.NoError(t, rig.Second(m.Get(t.Context(), "/m/k", mirror.ReadOptions{})))
}

// follower keeps what a mirror's feed has told it.
type follower struct {
	next  func() (store.Changes, error, bool)
	kvs   map[string]*mvccpb.KeyValue
	items int
}

func follow(t *testing.T, m *mirror.Mirror, prefix string) *follower {
	next, stop := iter.Pull2(m.Watch(rig.Within(t, rig.Patience), prefix))
	t.Cleanup(stop)
	return &follower{next: next, kvs: map[string]*mvccpb.KeyValue{}}
}

// until takes items up to revision, and checks each against etcd's.
func (f *follower) until(t *testing.T, s *store.Store, prefix string, revision int64) (last store.Changes) {
	t.Helper()
	for last.Revision < revision {
		var err error
		last, err, _ = f.next()
		require.NoError(t, err)
		f.items++
		for _, event := range last.Events {
			key := string(event.Kv.Key)
			require.Equal(t, f.kvs[key].String(), event.PrevKv.String())
			if f.kvs[key] = event.Kv; event.Type == mvccpb.Event_DELETE {
				delete(f.kvs, key)
			}
		}
	}
	want, err := s.List(t.Context(), prefix, store.ListOptions{Revision: last.Revision})
	require.NoError(t, err)
	require.ElementsMatch(t, rig.KeysOf(want.Kvs), slices.Collect(maps.Keys(f.kvs)))
	for _, kv := range want.Kvs {
		require.Equal(t, kv.ModRevision, f.kvs[string(kv.Key)].ModRevision)
	}
	return last
}

func TestFeedServesQuickAndSlowConsumersAndARelist(t *testing.T) {
	c, s := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	rig.Set(t, s, "/m/a/same", "")
	rig.Set(t, s, "/m/a/doomed", "")
	revision := rig.Set(t, s, "/m/b", "")
	m := rig.OpenMirror(t, rig.Open(t, cfg), "")
	quick, slow := follow(t, m, "/m/a/"), follow(t, m, "/m/")
	assert.Len(t, quick.until(t, s, "/m/a/", revision).Events, 2)
	slow.until(t, s, "/m/", revision)

	const writes = 12 // of more than the backlog holds
	for range writes {
		rig.Set(t, s, "/m/b", "")
		revision = rig.Set(t, s, "/m/a/large", strings.Repeat("v", 256<<10))
		quick.until(t, s, "/m/a/", revision)
	}
	assert.Equal(t, 1+writes, quick.items)
	assert.Len(t, slow.until(t, s, "/m/", revision).Events, 2)
	assert.Equal(t, 2, slow.items)

	link.Cut()
	rig.Remove(t, s, "/m/a/doomed")
	revision = rig.Set(t, s, "/m/a/new", "")
	rig.CompactAll(t, s)
	link.Heal()
	assert.Len(t, quick.until(t, s, "/m/a/", revision).Events, 2)

	require.NoError(t, m.Close())
	_, err, _ := quick.next()
	require.ErrorIs(t, err, mirror.ErrClosed)
}

func TestViewDecodesEachChangeOnceAndKeepsItsIndex(t *testing.T) {
	c, s := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	for name, value := range map[string]string{"a": `{"image":"x y y"}`, "b": `{"image":"y"}`, "c": `{"image":"yy"}`, "bad": "junk"} {
		rig.Set(t, s, "/m/pods/"+name, value)
	}
	rig.Set(t, s, "/m/other", "junk")
	var codec countingCodec
	m := rig.OpenMirror(t, rig.Open(t, cfg), "")
	v := rig.ViewOfPods(t, s, m, &codec)
	at := func(revision int64) *mirror.Snapshot[rig.Pod] {
		objects, err := v.Read(rig.Within(t, rig.Patience), mirror.ReadOptions{MinRevision: revision})
		require.NotNil(t, objects)
		assert.Equal(t, len(objects.Undecodable()) > 0, err != nil)
		return objects
	}
	with := func(objects *mirror.Snapshot[rig.Pod], image string) (names string) {
		found, err := objects.ByIndex("image", image)
		require.NoError(t, err)
		for _, object := range found {
			names += object.Name
		}
		return names
	}
	first := at(0)
	assert.Len(t, slices.Collect(first.All()), 3)
	assert.Equal(t, "/m/pods/bad", first.Undecodable()[0].Key)
	require.ErrorIs(t, rig.Second(first.Get(resource.Ref{Name: "absent"})), resource.ErrNotFound)
	require.ErrorContains(t, rig.Second(first.Get(resource.Ref{Name: "bad"})), "cannot decode")
	require.ErrorIs(t, rig.Second(first.ByIndex("colour", "")), store.ErrInvalid)

	moved := at(rig.Set(t, s, "/m/pods/a", `{"image":"z"}`))
	assert.Equal(t, []string{"", "b", "a"}, []string{with(moved, "x"), with(moved, "y"), with(moved, "z")})
	link.Cut()
	rig.Remove(t, s, "/m/pods/b")
	revision := rig.Set(t, s, "/m/pods/bad", `{"image":"y"}`)
	rig.CompactAll(t, s)
	link.Heal()
	assert.Equal(t, "bad", with(at(revision), "y"))
	assert.Equal(t, "ab", with(first, "y"), "a snapshot never changes")
	assert.EqualValues(t, 4+2, codec.decoded.Load())

	require.ErrorIs(t, rig.Second(mirror.NewView(m, rig.Collection[rig.Pod](t, s, "outside"), nil)), store.ErrInvalid)
	v.Close()
	require.ErrorIs(t, rig.Second(v.Read(t.Context(), mirror.ReadOptions{})), mirror.ErrClosed)
}
