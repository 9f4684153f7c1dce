// Package parts lists what the public packages that build on a Store may use of its insides. They get
// it through package hidden, since their constructors can take only public types.
package parts

import (
	"log/slog"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/internal/transact"
	"github.com/modrev-kv/modrev/internal/watch"
	"github.com/modrev-kv/modrev/internal/write"
)

// Store is what a *store.Store shows to packages mirror and resource.
type Store struct {
	Mirror     Mirror
	Transactor *transact.Transactor // by which a Collection knows a transaction of its own Store
}

// Mirror is what a mirror.Mirror uses besides the Store's public calls.
type Mirror struct {
	Cluster *conn.Cluster
	KV      pb.KVClient // retries reads
	Watches *watch.Hub
}

// Registry is what a lease.Registry is made of.
type Registry struct {
	Prefix    string
	KV        pb.KVClient // retries reads
	Committer *write.Committer
	Leases    *leasing.Leases
	Watches   *watch.Hub
	Metrics   *telemetry.Metrics
	Log       *slog.Logger
}
