// Package load runs the same workloads through modrev and etcd's own client,
// measures them, and checks that the answers were right.
package load

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdcredentials "go.etcd.io/etcd/client/v3/credentials"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/modrev-kv/modrev/store"
)

// Contender is a way of talking to etcd.
type Contender string

// The contenders.
const (
	Peer   Contender = "etcd"
	Modrev Contender = "modrev"
	// Client is the peer's code on store.NewClient.
	Client Contender = "client"
	// Floor is a bare gRPC call with a ready-made request, which no client can pass.
	Floor Contender = "floor"
	// Unshared is modrev without the scenario's options.
	Unshared Contender = "unshared"
)

const cleanupTimeout, cleanupAttempts = 30 * time.Second, 5

// Bench runs one scenario on one cluster, under a fresh prefix.
type Bench struct {
	scenario Scenario
	root     string
	peer     *peer
	value    []byte
	modrev   modrev
	unshared modrev // nil unless it contends
	client   *peer  // likewise
	bare     *grpc.ClientConn
	floor    *floor
	Version  string // of the leader
}

// Open connects the contenders and stores what the scenario lists. The prefix
// is made under parent. Close must be called whatever the error.
func Open(ctx context.Context, cfg clientv3.Config, parent string, s Scenario) (b *Bench, err error) {
	b = &Bench{scenario: s, root: parent + rand.Text()[:8] + "/", peer: &peer{}, value: value}
	if s.valueSize > 0 {
		b.value = bytes.Repeat(value, 1+s.valueSize/valueSize)[:s.valueSize]
	}
	b.modrev.Store, err = store.Open(ctx, cfg, s.options(b.root)...)
	if err != nil {
		return b, err
	}
	if slices.Contains(s.Contenders(), Unshared) {
		b.unshared.Store, err = store.Open(ctx, cfg)
		if err != nil {
			return b, err
		}
	}
	status, err := b.modrev.Status(ctx)
	if err != nil {
		return b, err
	}
	leader := status.Members[0]
	cfg.Endpoints = nil
	for _, m := range status.Members {
		cfg.Endpoints = append(cfg.Endpoints, m.Endpoint)
		if m.Role == store.RoleLeader {
			leader = m
		}
	}
	b.Version = leader.Version
	b.peer.Client, err = kubernetes.New(cfg)
	if err != nil {
		return b, err
	}
	if slices.Contains(s.Contenders(), Client) {
		if b.client, err = newClient(cfg, s.options(b.root)...); err != nil {
			return b, err
		}
	}
	if err := b.dialFloor(ctx, cfg, leader.Endpoint); err != nil {
		return b, err
	}
	name := keyName
	if s.skewed {
		name = skewedKeyName
	}
	_, err = b.store(ctx, s.Keys, func(i int) string { return name(b.listPrefix(), i) })
	return b, err
}

func (b *Bench) dialFloor(ctx context.Context, cfg clientv3.Config, endpoint string) (err error) {
	transport := insecure.NewCredentials()
	if cfg.TLS != nil && !strings.HasPrefix(endpoint, "http://") || strings.HasPrefix(endpoint, "https://") {
		transport = credentials.NewTLS(cfg.TLS)
	}
	opts := []grpc.DialOption{
		grpc.WithTransportCredentials(transport), grpc.WithStaticStreamWindowSize(2 << 20), grpc.WithStaticConnWindowSize(16 << 20),
	}
	if cfg.Username != "" {
		reply, err := b.peer.Authenticate(ctx, cfg.Username, cfg.Password)
		if err == nil {
			token := etcdcredentials.NewPerRPCCredentialBundle()
			token.UpdateAuthToken(reply.Token)
			opts = append(opts, grpc.WithPerRPCCredentials(token.PerRPCCredentials()))
		}
	}
	target := strings.NewReplacer("http://", "passthrough:///", "https://", "passthrough:///", "unix://", "unix:", "unixs://", "unix:").Replace(endpoint)
	b.bare, err = grpc.NewClient(target, opts...)
	if err != nil {
		return err
	}
	b.floor = &floor{kv: pb.NewKVClient(b.bare)}
	b.floor.requests.New = newReadyMade
	return nil
}

func (b *Bench) listPrefix() string { return b.root + "list/" }

// Round makes ops operations and checks what they left. around is given the
// timed part to run.
func (b *Bench) Round(ctx context.Context, who Contender, ops int, around func(timed func())) (Sample, error) {
	r := round{Bench: b, prefix: b.root + "round/", callers: b.scenario.Callers, ops: ops}
	r.client = map[Contender]client{Peer: b.peer, Modrev: b.modrev, Client: b.client, Floor: b.floor, Unshared: b.unshared}[who]
	ctx, cancel := context.WithCancel(ctx) // ends the round's watches
	defer cancel()
	workload, perCall := b.scenario.workload, 1
	if who == Floor && b.scenario.batches != nil {
		workload, perCall = b.scenario.batches, floorBatch
		r.callers, r.ops = r.callers/floorBatch, max(ops/floorBatch, 1)
	}
	w, err := workload(ctx, r)
	var sample Sample
	if err == nil {
		around(func() { sample, err = measure(ctx, r.callers, r.ops, perCall, w) })
	}
	if err == nil {
		var left []*mvccpb.KeyValue
		err = b.peer.list(ctx, r.prefix, 10_000, func(kvs []*mvccpb.KeyValue) { left = append(left, kvs...) })
		if err == nil && !w.check(left) {
			err = fmt.Errorf("%w: the final state is not what the operations should have left", errWrongAnswer)
		}
	}
	if err == nil {
		_, err = b.peer.Delete(ctx, r.prefix, clientv3.WithPrefix())
	}
	if err != nil {
		return Sample{}, fmt.Errorf("%s, %s: %w", b.scenario.Name(), who, err)
	}
	return sample, nil
}

// Close disconnects. With clean it first removes the prefix, whether or not
// the context of the run has ended.
func (b *Bench) Close(clean bool) (err error) {
	if b.modrev.Store == nil {
		return nil
	}
	if b.bare != nil {
		err = b.bare.Close()
	}
	if b.peer.Client != nil {
		err = errors.Join(err, b.peer.Close())
	}
	if b.client != nil {
		err = errors.Join(err, b.client.Close())
	}
	if b.unshared.Store != nil {
		err = errors.Join(err, b.unshared.Close())
	}
	if clean {
		err = errors.Join(err, b.clean())
	}
	return errors.Join(err, b.modrev.Close())
}

// clean goes through modrev, since a run is likely to be interrupted because
// the peer hangs on a sick member. It repeats until it finds nothing, since
// writes that got no answer may still be on their way.
func (b *Bench) clean() error {
	client, err := b.modrev.Kubernetes()
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	for empty, failures := 0, 0; empty < 2; {
		reply, err := client.Delete(ctx, b.root, clientv3.WithPrefix())
		if err != nil {
			failures++
			if failures == cleanupAttempts {
				return fmt.Errorf("removing %q: %w", b.root, err)
			}
		} else if empty++; reply.Deleted > 0 {
			empty = 0
		}
	}
	return nil
}
