package connection

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

// collect returns each series as name{labels}, with its value or its count.
func collect(t *testing.T, reader sdkmetric.Reader) map[string]int64 {
	t.Helper()
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	series := map[string]int64{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			add := func(labels attribute.Set, value int64) {
				series[fmt.Sprintf("%s{%s}", m.Name, labels.Encoded(attribute.DefaultEncoder()))] = value
			}
			var points []metricdata.DataPoint[int64]
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				points = data.DataPoints
			case metricdata.Gauge[int64]:
				points = data.DataPoints
			case metricdata.Histogram[int64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, p.Sum)
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, int64(p.Count))
				}
			}
			for _, p := range points {
				add(p.Attributes, p.Value)
			}
		}
	}
	return series
}

func TestMetricsTellWhatHappenedAndHoldNoKey(t *testing.T) {
	c, _ := rig.Start(t)
	reader := sdkmetric.NewManualReader()
	spy, cfg := rig.SpyOn(c.Config())
	s := rig.Open(t, cfg, store.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))))
	assert.Subset(t, collect(t, reader), map[string]int64{
		"modrev.write.unknown_outcomes{}": 0, "modrev.lease.losses{}": 0,
	}, "counters start at zero")
	const key = "/private"
	w := rig.WatchInBackground(t, s, key, store.WatchOptions{})
	revision := rig.Set(t, s, key, "v")
	w.Next(t)
	require.NoError(t, rig.Second(s.OptimisticPut(t.Context(), key, nil, 0, store.PutOptions{TTL: time.Hour})))
	c.Members()[0].Link().DropReply()
	require.Error(t, rig.Second(s.OptimisticPut(t.Context(), key, nil, revision, store.PutOptions{})))
	w.Next(t)
	rig.Fill(t, c, []string{key}, 1)
	w.Next(t)
	// If the watch's own connection was slow to come up, it was on the one that has lost the reply.
	restarts := collect(t, reader)["modrev.watch.restarts{}"]
	assert.LessOrEqual(t, restarts, int64(1))
	c.Members()[0].Link().Cut()
	c.Members()[0].Link().Heal()
	rig.Eventually(t, "the watch resumes", func() bool { return collect(t, reader)["modrev.watch.restarts{}"] > restarts })
	rig.Fill(t, c, []string{key}, 1)
	w.Next(t) // so that the Spy does not hold the read with which the watch resumes
	rig.GetTogether(t, spy, s, []string{key, key, key})
	hold := rig.Acquire(t, s, "a", time.Hour)
	assert.EqualValues(t, 1, collect(t, reader)["modrev.lease.holds{}"])
	require.NoError(t, s.Leases(rig.LeasePrefix).Delete(t.Context(), "leader"))
	require.Error(t, rig.Cause(t, hold))
	rig.Eventually(t, "the loss is counted", func() bool { return collect(t, reader)["modrev.lease.losses{}"] == 1 })

	series := collect(t, reader)
	assert.Subset(t, series, map[string]int64{
		"modrev.operation.duration{operation=update,result=ok}":           1,
		"modrev.operation.duration{operation=put,result=conflict}":        1,
		"modrev.operation.duration{operation=put,result=outcome_unknown}": 1,
		"modrev.write.conflicts{}":                                        1,
		"modrev.write.unknown_outcomes{}":                                 1,
		"modrev.batch.size{operation=get}":                                3,
		"modrev.lease.grants{}":                                           2,
		"modrev.lease.holds{}":                                            0,
		"modrev.watch.restarts{}":                                         restarts + 1,
	})
	assert.Positive(t, series["modrev.write.resends{}"])
	assert.Contains(t, series, "modrev.member.healthy{endpoint="+cfg.Endpoints[0]+"}")
	assert.NotContains(t, fmt.Sprint(series), key)
}

type logBuffer struct {
	mu sync.Mutex
	bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.Buffer.Write(p)
}

func (b *logBuffer) await(t *testing.T, message string) {
	t.Helper()
	rig.Eventually(t, "the log says "+message, func() bool { return strings.Contains(b.text(), message) })
}

func (b *logBuffer) text() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.String()
}

func TestLoggerReportsChangesOfState(t *testing.T) {
	t.Parallel()
	var log logBuffer
	c, s := rig.StartThree(t, store.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	for range 100 {
		rig.Set(t, s, "k", "hunter2")
	}
	rig.Acquire(t, s, "a", time.Hour)
	require.NoError(t, s.Leases(rig.LeasePrefix).Delete(t.Context(), "leader"))
	log.await(t, "lease lost")
	c.Members()[0].Stop()
	log.await(t, "member set aside")
	log.await(t, "leader changed")
	require.NoError(t, c.Members()[0].Restart())
	log.await(t, `readmitted" endpoint=`+c.Config().Endpoints[0])
	assert.Less(t, strings.Count(log.text(), "\n"), 30)
	assert.NotContains(t, log.text(), "hunter2")
}

// stuckWriter blocks until the test ends.
type stuckWriter struct {
	t       *testing.T
	entered func()
}

func (w stuckWriter) Write(p []byte) (int, error) {
	w.entered()
	<-w.t.Context().Done()
	return len(p), nil
}

func TestBlockedLoggerDelaysNoCall(t *testing.T) {
	c, _ := rig.Start(t)
	entered := make(chan struct{})
	s := rig.Open(t, c.Config(), store.WithLogger(slog.New(slog.NewTextHandler(stuckWriter{t, sync.OnceFunc(func() { close(entered) })}, nil))))
	c.Members()[0].Link().Cut()
	require.ErrorIs(t, rig.Receive(t, rig.Background(func() error { return rig.Getting(s, "k")(rig.Within(t, time.Second)) })), context.DeadlineExceeded)
	rig.Receive(t, entered)
	c.Members()[0].Link().Heal()
	assert.Positive(t, rig.Set(t, s, "k", "v"))
}

// probeKey marks the context of a probe's read.
type probeKey struct{}

// sentTraces notes the traceparent header of each call as it is sent, unless that is a probe's read.
type sentTraces struct {
	stats.Handler
	byMethod sync.Map
}

func (s *sentTraces) HandleRPC(ctx context.Context, event stats.RPCStats) {
	if header, ok := event.(*stats.OutHeader); ok && ctx.Value(probeKey{}) == nil {
		s.byMethod.Store(header.FullMethod, fmt.Sprint(header.Header.Get("traceparent")))
	}
	s.Handler.HandleRPC(ctx, event)
}

func TestTraceContextReachesEtcd(t *testing.T) {
	c, _ := rig.Start(t)
	provider := sdktrace.NewTracerProvider()
	sent := &sentTraces{Handler: otelgrpc.NewClientHandler(otelgrpc.WithTracerProvider(provider), otelgrpc.WithPropagators(propagation.TraceContext{}))}
	spy, cfg := rig.SpyOn(c.Config())
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(sent))
	s := rig.Open(t, rig.InterceptMessages(cfg, func(ctx context.Context, request, _ proto.Message, call func(context.Context) error) error {
		if rig.IsProbe(request) {
			ctx = context.WithValue(ctx, probeKey{}, true)
		}
		return call(ctx)
	}))
	traced, span := provider.Tracer("test").Start(t.Context(), "caller")
	defer span.End()
	read := func(ctx context.Context) error { return rig.Second(s.Get(ctx, "k", store.GetOptions{})) }

	resume := spy.Stall(t, func(ctx context.Context) error { return read(trace.ContextWithSpan(ctx, span)) })
	first, other := rig.Queue(t.Context(), t, read), rig.Queue(traced, t, read)
	resume()
	require.NoError(t, rig.Receive(t, first))
	require.NoError(t, rig.Receive(t, other))
	for _, method := range []string{"Range", "Txn"} { // alone, and shared
		header, _ := sent.byMethod.Load("/etcdserverpb.KV/" + method)
		assert.Contains(t, header, span.SpanContext().TraceID().String())
	}
}
