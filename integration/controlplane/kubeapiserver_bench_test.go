//go:build kubeapiserver

package controlplane

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
)

type build struct {
	name, program string
	flags         []string
}

func builds() []build {
	return []build{{"stock", *stockServer, nil}, {"modrev", *modrevServer, nil}, {"shared", *modrevServer, []string{"--etcd-share-revisions"}}}
}

// BenchmarkKubeAPIServerFaults starts a create or a get every 10 ms, each with 5 s
// to finish. After one second a member fails, for eight. Run it with -benchtime 1x.
func BenchmarkKubeAPIServerFaults(b *testing.B) {
	for _, fault := range []struct {
		name   string
		member int // the first one leads
		strike func(*etcdtest.Member)
	}{
		{"frozen-follower", 1, (*etcdtest.Member).Freeze},
		{"frozen-leader", 0, (*etcdtest.Member).Freeze},
		{"killed-leader", 0, (*etcdtest.Member).Stop},
	} {
		for _, build := range builds()[:2] {
			b.Run(fault.name+"/"+build.name, func(b *testing.B) {
				etcd := etcdtest.New(b, etcdtest.WithMembers(3), etcdtest.WithFlags("--heartbeat-interval=100", "--election-timeout=1000"))
				require.NoError(b, etcd.MoveLeader(b.Context(), etcd.Members()[0]))
				maps := startKubeAPIServer(b, build.program, etcd.Config().Endpoints).CoreV1().ConfigMaps(metav1.NamespaceSystem)
				defer etcd.Members()[fault.member].Heal()
				_, err := maps.Create(b.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "read"}}, metav1.CreateOptions{})
				require.NoError(b, err)

				const requests = 900
				var failed atomic.Int64
				took := make([]time.Duration, requests)
				var requesting sync.WaitGroup
				ticks := time.Tick(10 * time.Millisecond)
				for n := range requests {
					<-ticks
					if n == 100 {
						requesting.Go(func() { fault.strike(etcd.Members()[fault.member]) })
					}
					requesting.Go(func() {
						ctx, cancel := context.WithTimeout(b.Context(), 5*time.Second)
						defer cancel()
						began := time.Now()
						var err error
						if n%2 == 0 {
							_, err = maps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(n)}}, metav1.CreateOptions{})
						} else {
							_, err = maps.Get(ctx, "read", metav1.GetOptions{})
						}
						took[n] = time.Since(began)
						if err != nil {
							failed.Add(1)
						}
					})
				}
				requesting.Wait()
				b.ReportMetric(float64(failed.Load()), "errors")
				b.ReportMetric(slices.Max(took).Seconds(), "slowest-s")
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}

// writeMix has each of 128 callers renew its lease, patch its pod and create an
// event, in turn. It returns the number of writes.
func writeMix(b *testing.B, s kubeAPIServer, first bool) int {
	const callers, turns, namespace = 128, 6, metav1.NamespaceSystem
	ctx, leases, pods := b.Context(), s.CoordinationV1().Leases(namespace), s.CoreV1().Pods(namespace)
	var writing errgroup.Group
	for caller := range callers {
		meta := metav1.ObjectMeta{Name: fmt.Sprint("caller-", caller)}
		if first {
			_, err := leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: meta}, metav1.CreateOptions{})
			require.NoError(b, err)
			_, err = pods.Create(ctx, &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "i"}}}}, metav1.CreateOptions{})
			require.NoError(b, err)
		}
		writing.Go(func() (err error) {
			for turn := 0; err == nil && turn < 3*turns; turn++ {
				now := time.Now().UTC().Format(metav1.RFC3339Micro)
				switch (caller + turn) % 3 {
				case 0:
					_, err = leases.Patch(ctx, meta.Name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"renewTime":%q}}`, now), metav1.PatchOptions{})
				case 1:
					_, err = pods.Patch(ctx, meta.Name, types.MergePatchType, fmt.Appendf(nil, `{"status":{"message":%q}}`, now), metav1.PatchOptions{}, "status")
				default:
					_, err = s.CoreV1().Events(namespace).Create(ctx, &corev1.Event{
						ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprint(meta.Name, ".", time.Now().UnixNano())},
						InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: namespace, Name: meta.Name},
					}, metav1.CreateOptions{})
				}
			}
			return err
		})
	}
	require.NoError(b, writing.Wait())
	return callers * 3 * turns
}

// BenchmarkKubeAPIServerWrites gives each build an etcd of its own, and takes
// them in turn. Run it with -benchtime 1x.
func BenchmarkKubeAPIServerWrites(b *testing.B) {
	const rounds = 7
	figures := map[string][]float64{}
	var measures []func()
	for _, build := range builds() {
		etcd, err := benchetcd.Start(b.Context(), "", 1, 0)
		require.NoError(b, err)
		b.Cleanup(etcd.Close)
		s, client := startKubeAPIServer(b, build.program, etcd.Config.Endpoints, build.flags...), etcdClient(b, etcd.Config)
		raftIndex := func() float64 {
			status, err := client.Status(b.Context(), etcd.Config.Endpoints[0])
			require.NoError(b, err)
			return float64(status.RaftIndex)
		}
		writeMix(b, s, true)
		measures = append(measures, func() {
			cpu, index, began := etcd.Usage(b.Context()).CPU, raftIndex(), time.Now()
			writes := float64(writeMix(b, s, false))
			for unit, figure := range map[string]float64{
				"-writes/s":      writes / time.Since(began).Seconds(),
				"-etcd-µs/write": (etcd.Usage(b.Context()).CPU - cpu) * 1e6 / writes,
				"-entries/write": (raftIndex() - index) / writes,
			} {
				figures[build.name+unit] = append(figures[build.name+unit], figure)
			}
		})
	}
	for round := range rounds {
		for turn := range measures {
			measures[(round+turn)%len(measures)]()
		}
	}
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric(values[rounds/2], unit)
	}
	b.ReportMetric(0, "ns/op")
}
