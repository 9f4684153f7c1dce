package store

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// Option configures Open and NewClient. The zero Option does nothing.
type Option struct{ apply func(*settings) error }

type settings struct {
	sharedRevisions, loneGets, lazy bool
	group                           func(key string) string
	receiptPrefix                   string
	compactEvery                    time.Duration
	login                           conn.LoginFunc
	log                             *slog.Logger
	meters                          metric.MeterProvider
}

func set(change func(*settings)) Option {
	return Option{func(s *settings) error {
		change(s)
		return nil
	}}
}

// WithSharedRevisions sends concurrent writes in one transaction. Each keeps
// its own verdict, but those that travel together share a revision.
//
// Do not use it for keys that a Kubernetes API server watches, or with any
// other watcher that may resume between two events of a revision: it would lose
// events. It needs etcd 3.5.33, 3.6.14 or 3.7.1. Open refuses an older member if
// that tells its version in time. If one turns up later, writes go alone.
func WithSharedRevisions() Option {
	return set(func(s *settings) { s.sharedRevisions = true })
}

// WithSharedRevisionsAcross is WithSharedRevisions, but two writes of one group
// never share a revision. A watcher of one group therefore sees what it would
// without sharing, which makes this safe under a Kubernetes API server if each
// resource is within one group. It applies to writes through etcd's client types too.
//
// group is called for each key that is written, concurrently, and must always
// give the same answer. A request that writes in several groups claims them all.
// Guards and receipts are in no group.
func WithSharedRevisionsAcross(group func(key string) string) Option {
	return Option{func(s *settings) error {
		if group == nil {
			return fault.Invalid("nil group function")
		}
		if s.group != nil {
			return fault.Invalid("WithSharedRevisionsAcross is given twice")
		}
		s.group = group
		return nil
	}}
}

// WithoutSharedGets gives every Get a request of its own. Use it if a stats handler
// in the dial options must see each caller's context, or if an interceptor must
// see that of each of the Store's own Gets. The calls of etcd's client types pass
// the interceptors one by one in any case.
func WithoutSharedGets() Option {
	return set(func(s *settings) { s.loneGets = true })
}

// WithReceipts settles the outcome of every write while its context lives and
// the cluster answers. It keeps at most 1,025 small keys under prefix, which
// need read and write permission, and which a List or Watch of prefix sees.
// They go at Close, or a minute after a crash.
func WithReceipts(prefix string) Option {
	return Option{func(s *settings) error {
		if prefix == "" {
			return fault.Invalid("the receipt prefix is empty")
		}
		s.receiptPrefix = prefix
		return nil
	}}
}

// WithCompaction compacts the whole cluster's history every interval, to the
// revision of the round before. It takes turns with other Stores and with
// kube-apiserver, whose interval is 5 minutes. Under auth it needs the root role.
func WithCompaction(interval time.Duration) Option {
	return Option{func(s *settings) error {
		if interval < time.Millisecond {
			return fault.Invalid("the compaction interval %v is under 1ms", interval)
		}
		s.compactEvery = interval
		return nil
	}}
}

// WithLazyConnect makes Open return without waiting for a member, for a
// program that must start while etcd is unreachable. A wrong CA or password
// then shows in the first call, and Open refuses no member for its version.
func WithLazyConnect() Option {
	return set(func(s *settings) { s.lazy = true })
}

// Login is what a Store signs in with: a Username and a Password, or a Token.
type Login struct{ Username, Password, Token string }

// WithLogin lets a password or a token change while the Store is open. login is
// called for the first sign-in, and again whenever etcd refuses the Store's
// token, one call at a time. If it fails, it is retried like an unavailable
// member. It must not use the Store, and excludes the Config's Username,
// Password and Token.
func WithLogin(login func(context.Context) (Login, error)) Option {
	return Option{func(s *settings) error {
		if login == nil {
			return fault.Invalid("nil login function")
		}
		s.login = func(ctx context.Context) (conn.Login, error) {
			l, err := login(ctx)
			return conn.Login(l), err
		}
		return nil
	}}
}

// WithLogger reports changes of state, such as a member set aside or a lease
// lost. Without it the Store is silent, unless it has a client from [NewClient],
// [Store.Client] or [Store.Kubernetes], which logs warnings where etcd's client would.
func WithLogger(log *slog.Logger) Option {
	return set(func(s *settings) { s.log = cmp.Or(log, s.log) })
}

// WithMeterProvider records OpenTelemetry metrics. No label holds a key.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return set(func(s *settings) { s.meters = provider })
}
