// Package telemetry names the metrics and records them.
package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Event is something that is counted.
type Event int

// The events.
const (
	Conflict Event = iota
	Resend
	UnknownOutcome
	WatchRestart
	LeaseGrant
	LeaseLoss
)

var counters = [...]struct{ name, description string }{
	Conflict:       {"modrev.write.conflicts", "Writes that lost their comparison."},
	Resend:         {"modrev.write.resends", "Write attempts after the first."},
	UnknownOutcome: {"modrev.write.unknown_outcomes", "Writes that ended with their outcome unknown."},
	WatchRestart:   {"modrev.watch.restarts", "Watches resumed after their stream broke."},
	LeaseGrant:     {"modrev.lease.grants", "etcd leases granted for TTLs, tenures and sessions."},
	LeaseLoss:      {"modrev.lease.losses", "Holds and sessions that ended lost or unreachable."},
}

// Metrics records to one MeterProvider. A nil *Metrics records nothing.
type Metrics struct {
	meter    metric.Meter
	counters [len(counters)]metric.Int64Counter
	duration metric.Float64Histogram
	batch    metric.Int64Histogram
	holds    metric.Int64UpDownCounter
	healthy  metric.Int64ObservableGauge
}

// New returns nil for a nil provider. Errors are dropped: OpenTelemetry
// returns a working instrument with each, and these names are valid.
func New(provider metric.MeterProvider) *Metrics {
	if provider == nil {
		return nil
	}
	m := &Metrics{meter: provider.Meter("github.com/modrev-kv/modrev")}
	for event, c := range counters {
		m.counters[event], _ = m.meter.Int64Counter(c.name, metric.WithDescription(c.description))
		// An alert on an increase would miss the first event of a series that starts at 1.
		m.counters[event].Add(context.Background(), 0)
	}
	m.duration, _ = m.meter.Float64Histogram("modrev.operation.duration", metric.WithUnit("s"),
		metric.WithDescription("Time that a call took, retries included."),
		metric.WithExplicitBucketBoundaries(.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30))
	m.batch, _ = m.meter.Int64Histogram("modrev.batch.size",
		metric.WithDescription("Calls in a request that was formed from a queue."),
		metric.WithExplicitBucketBoundaries(1, 2, 4, 8, 16, 32, 64, 128))
	m.holds, _ = m.meter.Int64UpDownCounter("modrev.lease.holds", metric.WithDescription("Named leases being held."))
	m.healthy, _ = m.meter.Int64ObservableGauge("modrev.member.healthy",
		metric.WithDescription("1 while a member answers promptly and has a quorum, else 0."))
	return m
}

// Count counts one event.
func (m *Metrics) Count(ctx context.Context, event Event) {
	if m != nil {
		m.counters[event].Add(ctx, 1)
	}
}

// Batch records the size of a shared request.
func (m *Metrics) Batch(ctx context.Context, operation string, size int) {
	if m != nil {
		m.batch.Record(ctx, int64(size), metric.WithAttributes(attribute.String("operation", operation)))
	}
}

// Holds records a change in the number of named leases being held.
func (m *Metrics) Holds(ctx context.Context, change int64) {
	if m != nil {
		m.holds.Add(ctx, change)
	}
}

// MemberHealth is one value of the gauge of members' health.
type MemberHealth struct {
	Endpoint string
	Address  string // empty unless the endpoint's name has several
	Healthy  bool
}

// ObserveMembers reports health at each collection until stop
// is called.
func (m *Metrics) ObserveMembers(health func() []MemberHealth) (stop func()) {
	if m == nil {
		return func() {}
	}
	registration, err := m.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for _, member := range health() {
			var value int64
			if member.Healthy {
				value = 1
			}
			labels := []attribute.KeyValue{attribute.String("endpoint", member.Endpoint)}
			if member.Address != "" {
				labels = append(labels, attribute.String("address", member.Address))
			}
			o.ObserveInt64(m.healthy, value, metric.WithAttributes(labels...))
		}
		return nil
	}, m.healthy)
	if err != nil {
		return func() {}
	}
	return func() { _ = registration.Unregister() }
}

// Operation is a call that is being timed.
type Operation struct {
	metrics *Metrics
	name    string
	began   time.Time
}

// Begin starts to time a call.
func (m *Metrics) Begin(name string) Operation {
	if m == nil {
		return Operation{}
	}
	return Operation{m, name, time.Now()}
}

// End records a call that ended with err.
func (o Operation) End(ctx context.Context, err error) { o.EndWrite(ctx, true, err) }

// EndWrite records a call that may have lost a comparison.
func (o Operation) EndWrite(ctx context.Context, succeeded bool, err error) {
	if o.metrics != nil {
		o.metrics.duration.Record(ctx, time.Since(o.began).Seconds(), metric.WithAttributes(
			attribute.String("operation", o.name), attribute.String("result", result(succeeded, err))))
	}
}

// results is in order of precedence.
var results = []struct {
	class error
	label string
}{
	{fault.ErrOutcomeUnknown, "outcome_unknown"},
	{fault.ErrInvalid, "invalid"},
	{fault.ErrCompacted, "compacted"},
	{fault.ErrFutureRevision, "future_revision"},
	{fault.ErrTooLarge, "too_large"},
	{fault.ErrNoSpace, "no_space"},
	{fault.ErrPermission, "permission"},
	{fault.ErrLeaseNotFound, "lease_not_found"},
	{fault.ErrGuardFailed, "guard_failed"},
	{fault.ErrClosed, "closed"},
	{fault.ErrUnavailable, "unavailable"},
	{context.Canceled, "canceled"},
	{context.DeadlineExceeded, "deadline"},
}

func result(succeeded bool, err error) string {
	switch {
	case err == nil && succeeded:
		return "ok"
	case err == nil:
		return "conflict"
	}
	for _, r := range results {
		if errors.Is(err, r.class) {
			return r.label
		}
	}
	return "caller_error"
}
