package controlplane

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
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/modrev-kv/modrev/integration/apiserver"
	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
)

const listedPods, resources, rounds = 50_000, 16, 15

// layer has a storage of pods for each of several resources.
type layer []storage.Interface

type operation func(ctx context.Context, s layer, caller int) error

// rate returns the operations a second of callers goroutines that do ops in all.
func rate(b *testing.B, s layer, callers, ops int, do operation) float64 {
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

// layers returns pods in protobuf on one etcd: by the stock client, by modrev,
// and by modrev with ShareRevisions.
func layers(b *testing.B) (stock, plain, shared layer) {
	etcd, err := benchetcd.Start(b.Context(), "", 1, 0)
	require.NoError(b, err)
	b.Cleanup(etcd.Close)
	protobuf, _ := runtime.SerializerInfoForMediaType(codecs.SupportedMediaTypes(), runtime.ContentTypeProtobuf)
	codec := codecs.CodecForVersions(protobuf.Serializer, protobuf.Serializer, examplev1.SchemeGroupVersion, example.SchemeGroupVersion)
	cfg := storagebackend.NewDefaultConfig("", codec)
	cfg.Transport.ServerList, cfg.CompactionInterval = etcd.Config.Endpoints, 0
	flags := options.NewEtcdOptions(cfg)
	flags.EnableWatchCache = false

	open := func(getter generic.RESTOptionsGetter) (l layer) {
		for resource := range resources {
			l = append(l, podsAs(b, getter, fmt.Sprint("pods", resource)))
		}
		return l
	}
	return open(flags.CreateRESTOptionsGetter(&options.SimpleStorageFactory{StorageConfig: *cfg}, nil)),
		open(onModrev(b, apiserver.Options{Etcd: flags})),
		open(onModrev(b, apiserver.Options{Etcd: flags, ShareRevisions: true}))
}

func podKey(resource int, namespace string, n int) string {
	return fmt.Sprintf("/pods%d/%s/pod-%07d", resource, namespace, n)
}

// creating spreads its pods over that many resources.
func creating(namespace string, spread int) operation {
	var created atomic.Int64
	padding := strings.Repeat("x", 900) // for about 1 KiB in all
	return func(ctx context.Context, s layer, _ int) error {
		n := int(created.Add(1) - 1)
		meta := metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprintf("pod-%07d", n), Annotations: map[string]string{"padding": padding}}
		return s[n%spread].Create(ctx, podKey(n%spread, namespace, n), &example.Pod{ObjectMeta: meta}, &example.Pod{}, 0)
	}
}

func getting(ctx context.Context, s layer, caller int) error {
	return s[0].Get(ctx, podKey(0, "listed", caller), storage.GetOptions{}, &example.Pod{})
}

// updating gives each caller one of the pods that creating made with the same arguments.
func updating(namespace string, spread int) operation {
	return func(ctx context.Context, s layer, caller int) error {
		return s[caller%spread].GuaranteedUpdate(ctx, podKey(caller%spread, namespace, caller), &example.Pod{}, false, nil,
			storage.SimpleUpdate(func(o runtime.Object) (runtime.Object, error) {
				o.(*example.Pod).Generation++
				return o, nil
			}), nil)
	}
}

func listing(ctx context.Context, s layer, caller int) error {
	// At the same revision, modrev would remember the last list's page ends.
	if err := updating("listed", 1)(ctx, s, caller); err != nil {
		return err
	}
	opts, listed := storage.ListOptions{Recursive: true, Predicate: storage.Everything}, 0
	opts.Predicate.Limit = 500
	for {
		var page example.PodList
		if err := s[0].GetList(ctx, "/pods0/listed/", opts, &page); err != nil {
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
	stock, plain, shared := layers(b)
	rate(b, plain, 256, listedPods, creating("listed", 1))
	rate(b, plain, 256, 256, creating("spread", resources))
	for _, w := range []struct {
		name         string
		modrev       layer
		callers, ops int
		do           operation
	}{
		{"Get", plain, 1, 1000, getting}, {"Get", plain, 256, 5000, getting},
		{"Create", plain, 1, 400, creating("one", 1)}, {"Create", plain, 64, 2000, creating("many", 1)},
		{"GuaranteedUpdate", plain, 1, 300, updating("listed", 1)}, {"GuaranteedUpdate", plain, 64, 1500, updating("listed", 1)},
		{"GetList", plain, 1, 1, listing},
		{"ShareRevisions/Create", shared, 1, 400, creating("shared-one", resources)},
		{"ShareRevisions/Create", shared, 256, 4000, creating("shared", resources)},
		{"ShareRevisions/GuaranteedUpdate", shared, 1, 300, updating("spread", resources)},
		{"ShareRevisions/GuaranteedUpdate", shared, 256, 4000, updating("spread", resources)},
	} {
		b.Run(fmt.Sprintf("%s/callers=%d", w.name, w.callers), func(b *testing.B) {
			both := [2]layer{stock, w.modrev}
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
