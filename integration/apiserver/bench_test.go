package apiserver

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"

	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
	"github.com/modrev-kv/modrev/store"
)

const listedPods, rounds = 50_000, 15

type operation func(ctx context.Context, s storage.Interface, caller int) error

// rate returns the operations a second of callers goroutines that do ops in all.
func rate(b *testing.B, s storage.Interface, callers, ops int, do operation) float64 {
	var made atomic.Int64
	var group errgroup.Group
	began := time.Now()
	for caller := range callers {
		group.Go(func() (err error) {
			ctx, cancel := context.WithCancel(b.Context())
			defer cancel()
			for err == nil && made.Add(1) <= int64(ops) {
				err = do(ctx, s, caller)
			}
			return err
		})
	}
	require.NoError(b, group.Wait())
	return float64(ops) / time.Since(began).Seconds()
}

// storages returns pods in protobuf on one etcd: by the stock client, and by modrev.
func storages(b *testing.B) (both [2]storage.Interface) {
	etcd, err := benchetcd.Start(b.Context(), "", 1, 0)
	require.NoError(b, err)
	b.Cleanup(etcd.Close)
	protobuf, _ := runtime.SerializerInfoForMediaType(codecs.SupportedMediaTypes(), runtime.ContentTypeProtobuf)
	cfg := podConfig(codecs.CodecForVersions(protobuf.Serializer, protobuf.Serializer, examplev1.SchemeGroupVersion, example.SchemeGroupVersion))
	cfg.Transport.ServerList, cfg.CompactionInterval = etcd.Config.Endpoints, 0

	var destroy func()
	both[0], destroy, err = factory.Create(cfg, newPod, newPodList, podPrefix)
	require.NoError(b, err)
	b.Cleanup(destroy)

	client, err := clientConfig(cfg.Transport)
	require.NoError(b, err)
	s, err := store.Open(b.Context(), client)
	require.NoError(b, err)
	b.Cleanup(func() { _ = s.Close() })
	backend, err := NewBackend(s, 0)
	require.NoError(b, err)
	b.Cleanup(backend.Close)
	both[1], destroy, err = backend.NewStorage(cfg, newPod, newPodList, podPrefix)
	require.NoError(b, err)
	b.Cleanup(destroy)
	return both
}

func podKey(namespace string, n int64) string {
	return fmt.Sprintf("%s%s/pod-%07d", podPrefix, namespace, n)
}

func creating(namespace string) operation {
	var created atomic.Int64
	padding := strings.Repeat("x", 900) // for about 1 KiB in all
	return func(ctx context.Context, s storage.Interface, _ int) error {
		n := created.Add(1) - 1
		meta := metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprintf("pod-%07d", n), Annotations: map[string]string{"padding": padding}}
		return s.Create(ctx, podKey(namespace, n), &example.Pod{ObjectMeta: meta}, &example.Pod{}, 0)
	}
}

func getting(ctx context.Context, s storage.Interface, caller int) error {
	return s.Get(ctx, podKey("listed", int64(caller)), storage.GetOptions{}, &example.Pod{})
}

func updating(ctx context.Context, s storage.Interface, caller int) error {
	return s.GuaranteedUpdate(ctx, podKey("listed", int64(caller)), &example.Pod{}, false, nil,
		storage.SimpleUpdate(func(o runtime.Object) (runtime.Object, error) {
			o.(*example.Pod).Generation++
			return o, nil
		}), nil)
}

func listing(ctx context.Context, s storage.Interface, caller int) error {
	// At the same revision, modrev would remember the last list's page ends.
	if err := updating(ctx, s, caller); err != nil {
		return err
	}
	opts, listed := storage.ListOptions{Recursive: true, Predicate: storage.Everything}, 0
	opts.Predicate.Limit = 500
	for {
		var page example.PodList
		if err := s.GetList(ctx, podPrefix+"listed/", opts, &page); err != nil {
			return err
		}
		listed += len(page.Items)
		if opts.Predicate.Continue = page.Continue; page.Continue == "" {
			break
		}
	}
	if listed != listedPods {
		return fmt.Errorf("listed %d pods of %d", listed, listedPods)
	}
	return nil
}

// BenchmarkStorage makes its own interleaved rounds: run it with -benchtime 1x.
func BenchmarkStorage(b *testing.B) {
	both := storages(b)
	rate(b, both[1], 256, listedPods, creating("listed"))
	for _, w := range []struct {
		name         string
		callers, ops int
		do           operation
	}{
		{"Get", 1, 1000, getting}, {"Get", 256, 5000, getting},
		{"Create", 1, 400, creating("one")}, {"Create", 64, 2000, creating("many")},
		{"GuaranteedUpdate", 1, 300, updating}, {"GuaranteedUpdate", 64, 1500, updating},
		{"GetList", 1, 1, listing},
	} {
		b.Run(fmt.Sprintf("%s/callers=%d", w.name, w.callers), func(b *testing.B) {
			var rates [2][]float64
			var ratios []float64
			for round := range rounds {
				for turn := range 2 {
					who := (round + turn) % 2
					rates[who] = append(rates[who], rate(b, both[who], w.callers, w.ops, w.do))
				}
				ratios = append(ratios, rates[1][round]/rates[0][round])
			}
			for unit, values := range map[string][]float64{"stock-ops/s": rates[0], "modrev-ops/s": rates[1], "ratio": ratios} {
				slices.Sort(values)
				b.ReportMetric(values[rounds/2], unit)
			}
			b.ReportMetric(ratios[0], "ratio-least")
			b.ReportMetric(ratios[rounds-1], "ratio-most")
			b.ReportMetric(0, "ns/op")
		})
	}
}
