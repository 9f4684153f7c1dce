package controlplane

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/modrev-kv/modrev/integration/etcdtest"
)

// cutWatch ends after a few events, so that its informer resumes from the last.
func cutWatch(whole watch.Interface, events int) watch.Interface {
	passed := make(chan watch.Event)
	cut := watch.NewProxyWatcher(passed)
	go func() {
		defer close(passed)
		defer whole.Stop()
		for range events {
			select {
			case event, open := <-whole.ResultChan():
				if !open {
					return
				}
				select {
				case passed <- event:
				case <-cut.StopChan():
				}
			case <-cut.StopChan():
				return
			}
		}
	}()
	return cut
}

// versionsSeen runs an informer on r whose watches are cut again and again. It
// returns a function that gives the resource version of each event so far.
func versionsSeen(t *testing.T, r customResource, cuts *atomic.Int64) (cache.Store, func() []string) {
	var mu sync.Mutex
	var seen []string
	note := func(object any) {
		mu.Lock()
		defer mu.Unlock()
		if o, ok := object.(*unstructured.Unstructured); ok { // or else a relist found it gone
			seen = append(seen, o.GetResourceVersion())
		}
	}
	objects, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: &unstructured.Unstructured{},
		Handler:    cache.ResourceEventHandlerFuncs{AddFunc: note, UpdateFunc: func(_, object any) { note(object) }, DeleteFunc: note},
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) { return r.List(ctx, o) },
			WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
				whole, err := r.Watch(ctx, o)
				if err != nil {
					return nil, err
				}
				return cutWatch(whole, 2+int(cuts.Add(1)%2)), nil
			},
		},
	})
	var running sync.WaitGroup
	running.Go(func() { informer.RunWithContext(t.Context()) })
	t.Cleanup(running.Wait)
	require.Eventually(t, informer.HasSynced, patience, time.Millisecond)
	return objects, func() []string {
		mu.Lock()
		defer mu.Unlock()
		return append([]string(nil), seen...)
	}
}

func TestInformersMissNothingWithSharedRevisions(t *testing.T) {
	const resourceCount, writers, eventsPerWriter = 8, 12, 4
	etcd := etcdtest.New(t)
	resources := defineResources(t, startCRDServer(t, etcd, true), resourceCount)
	var cuts atomic.Int64
	informers, seen := make([]cache.Store, resourceCount), make([]func() []string, resourceCount)
	for i, r := range resources {
		informers[i], seen[i] = versionsSeen(t, r, &cuts)
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var objects [writers][resourceCount]*unstructured.Unstructured
	write := func(step, n, i int) (err error) {
		switch name := fmt.Sprint("o", n); {
		case step == 0:
			objects[n][i], err = resources[i].create(ctx, name)
		case step == eventsPerWriter-1 && n%2 == 0:
			err = resources[i].Delete(ctx, name, metav1.DeleteOptions{})
		default:
			objects[n][i].SetLabels(map[string]string{"step": strconv.Itoa(step)})
			objects[n][i], err = resources[i].Update(ctx, objects[n][i], metav1.UpdateOptions{})
		}
		return err
	}
	// Writes share a revision only when etcd falls behind, and an API server on
	// the same cores is too slow to bring that about. So in each step etcd answers
	// the first writer quickly, and then stalls while the others arrive.
	const arrivalGap = 30 * time.Millisecond
	link := etcd.Members()[0].Link()
	for step := range eventsPerWriter {
		var writing errgroup.Group
		for n := range writers {
			for i := range resources {
				writing.Go(func() error { return write(step, n, i) })
			}
			if n == 0 {
				require.NoError(t, writing.Wait())
				link.Freeze()
			}
			time.Sleep(arrivalGap)
		}
		link.Heal()
		require.NoError(t, writing.Wait())
	}

	client, revisions := etcdClient(t, etcd.Config()), map[string]bool{}
	for i, r := range resources {
		var want []string
		for history := client.Watch(ctx, r.prefix, clientv3.WithPrefix(), clientv3.WithRev(1)); len(want) < writers*eventsPerWriter; {
			require.NoError(t, ctx.Err())
			for _, event := range (<-history).Events {
				want = append(want, fmt.Sprint(event.Kv.ModRevision))
				revisions[want[len(want)-1]] = true
			}
		}
		require.EventuallyWithT(t, func(t *assert.CollectT) { assert.Equal(t, want, seen[i]()) }, patience, 10*time.Millisecond)

		stored, err := client.Get(ctx, r.prefix, clientv3.WithPrefix())
		require.NoError(t, err)
		require.Len(t, informers[i].List(), len(stored.Kvs))
		for _, kv := range stored.Kvs {
			object, found, _ := informers[i].GetByKey(string(kv.Key[len(r.prefix):]))
			require.True(t, found)
			assert.Equal(t, fmt.Sprint(kv.ModRevision), object.(*unstructured.Unstructured).GetResourceVersion())
		}
	}
	assert.Less(t, len(revisions), resourceCount*writers*eventsPerWriter, "some writes shared a revision")
	assert.Greater(t, cuts.Load(), int64(resourceCount*writers))
}
