// Package parts names what a Store is made of, for the packages that build on one.
package parts

import (
	"log/slog"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/leasing"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/telemetry"
	"github.com/modrev-kv/modrev/internal/watch"
	"github.com/modrev-kv/modrev/internal/write"
)

// Parts are those of one Store. All are safe for concurrent use.
type Parts struct {
	Cluster   *conn.Cluster // makes one attempt at each call
	KV        pb.KVClient   // sends a call again where that is safe
	Getter    *read.Getter
	Scanner   *read.Scanner
	Watches   *watch.Hub
	Committer *write.Committer
	Leases    *leasing.Leases
	Metrics   *telemetry.Metrics
	Log       *slog.Logger
}

// Under is the Parts for the keys under one prefix.
type Under struct {
	*Parts
	Prefix string
}
