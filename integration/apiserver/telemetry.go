package apiserver

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/klog/v2"

	"github.com/modrev-kv/modrev/store"
)

// serverTelemetry sends the log of the Store of the nth cluster to klog, and its metrics to /metrics.
func serverTelemetry(n int) ([]store.Option, error) {
	id := fmt.Sprint("etcd-", n) // as the server's own metrics have it
	meters, err := metersOf(id)
	if err != nil {
		return nil, fmt.Errorf("registering metrics: %w", err)
	}
	withoutTime := func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}
	log := slog.New(slog.NewTextHandler(klogWriter{}, &slog.HandlerOptions{ReplaceAttr: withoutTime})).With("storage_cluster_id", id)
	return []store.Option{store.WithLogger(log), store.WithMeterProvider(meters)}, nil
}

// klogWriter passes on the lines of a slog.TextHandler. klog's structured calls would not
// do, since they have no level for a warning.
type klogWriter struct{}

func (klogWriter) Write(line []byte) (int, error) {
	if text, isInfo := bytes.CutPrefix(line, []byte("level=INFO ")); isInfo {
		klog.Infof("modrev: %s", text)
	} else {
		klog.Warningf("modrev: %s", bytes.TrimPrefix(line, []byte("level=WARN ")))
	}
	return len(line), nil
}

// meters has a func that returns the provider for each cluster's ID. They are the process's,
// as the registry behind /metrics is.
var meters sync.Map

func metersOf(id string) (*metric.MeterProvider, error) {
	once, _ := meters.LoadOrStore(id, sync.OnceValues(func() (*metric.MeterProvider, error) {
		registry := prometheus.WrapRegistererWith(prometheus.Labels{"storage_cluster_id": id}, legacyregistry.Registerer())
		reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
		if err != nil {
			return nil, err
		}
		return metric.NewMeterProvider(metric.WithReader(reader)), nil
	}))
	return once.(func() (*metric.MeterProvider, error))()
}

func (cs clusters) monitors() ([]metrics.Monitor, error) {
	monitors := make([]metrics.Monitor, len(cs))
	for i, c := range cs {
		monitors[i] = sizeMonitor{c.store}
	}
	return monitors, nil
}

// sizeMonitor feeds apiserver_storage_size_bytes.
type sizeMonitor struct{ store *store.Store }

// Monitor asks the one member that the Store picks. Store.Status would wait for all of them.
func (m sizeMonitor) Monitor(ctx context.Context) (metrics.StorageMetrics, error) {
	client, err := m.store.Kubernetes()
	if err != nil {
		return metrics.StorageMetrics{}, err
	}
	defer func() { _ = client.Close() }()
	status, err := pb.NewMaintenanceClient(client.ActiveConnection()).Status(ctx, &pb.StatusRequest{})
	return metrics.StorageMetrics{Size: status.GetDbSize()}, err
}

func (sizeMonitor) Close() error { return nil }
