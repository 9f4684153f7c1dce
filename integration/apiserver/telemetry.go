package apiserver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/klog/v2"

	"github.com/modrev-kv/modrev/store"
)

// serverTelemetry sends a Store's log to klog, and its metrics to /metrics.
func serverTelemetry() ([]store.Option, error) {
	meters, err := serverMeters()
	if err != nil {
		return nil, fmt.Errorf("registering metrics: %w", err)
	}
	log := slog.New(logr.ToSlogHandler(klog.Background().WithName("modrev")))
	return []store.Option{store.WithLogger(log), store.WithMeterProvider(meters)}, nil
}

// serverMeters is one for the process, as the registry behind /metrics is.
var serverMeters = sync.OnceValues(func() (*metric.MeterProvider, error) {
	exporter, err := prometheus.New(prometheus.WithRegisterer(legacyregistry.Registerer()), prometheus.WithoutScopeInfo(), prometheus.WithoutTargetInfo())
	if err != nil {
		return nil, err
	}
	return metric.NewMeterProvider(metric.WithReader(exporter)), nil
})

func (cs clusters) monitors() ([]metrics.Monitor, error) {
	monitors := make([]metrics.Monitor, len(cs))
	for i, c := range cs {
		monitors[i] = sizeMonitor{c.store}
	}
	return monitors, nil
}

// sizeMonitor feeds apiserver_storage_size_bytes.
type sizeMonitor struct{ store *store.Store }

func (m sizeMonitor) Monitor(ctx context.Context) (metrics.StorageMetrics, error) {
	status, err := m.store.Status(ctx)
	for _, member := range status.Members {
		if member.DBSize > 0 {
			return metrics.StorageMetrics{Size: member.DBSize}, nil
		}
		err = errors.Join(err, member.Err)
	}
	return metrics.StorageMetrics{}, err
}

func (sizeMonitor) Close() error { return nil }
