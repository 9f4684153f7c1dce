// Package benchetcd runs etcd in processes of its own, with its default settings
// and fsync on, so that the CPU and allocations of this process are a client's.
package benchetcd

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdmain"
	"go.uber.org/zap"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

const childVariable = "MODREV_BENCH_CHILD"

// BecomeEtcdIfChild never returns in a process that Start made. Call it first.
func BecomeEtcdIfChild() {
	if os.Getenv(childVariable) == "" {
		return
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends when the parent does, however that is
		os.Exit(1)
	}()
	etcdmain.Main(os.Args)
	os.Exit(0)
}

// Cluster is a running etcd cluster on loopback.
type Cluster struct {
	Config  clientv3.Config
	dir     string
	members []*exec.Cmd
	metrics []string // URLs
	links   []*etcdtest.Link
}

// Start runs members copies of program, or of this program if that is empty. If
// roundTrip is set, Config reaches them through links that add it.
func Start(ctx context.Context, program string, members int, roundTrip time.Duration) (c *Cluster, err error) {
	for range 3 { // another process can take a port before etcd does
		c = &Cluster{Config: clientv3.Config{Logger: zap.NewNop()}}
		if err = c.start(ctx, program, members); err == nil {
			err = c.moveAway(roundTrip)
		}
		if err == nil {
			return c, nil
		}
		log, _ := os.ReadFile(filepath.Join(c.dir, "log"))
		err = fmt.Errorf("starting etcd: %w\n%.500s", err, log)
		c.Close()
	}
	return nil, err
}

func (c *Cluster) start(ctx context.Context, program string, members int) (err error) {
	if program == "" {
		program, err = os.Executable()
		if err != nil {
			return err
		}
	}
	c.dir, err = os.MkdirTemp("", "modrev-bench")
	if err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(c.dir, "log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	urls, err := freeURLs(2 * members)
	if err != nil {
		return err
	}
	c.Config.Endpoints = urls[:members]
	var peers []string
	for _, url := range urls[:members] {
		c.metrics = append(c.metrics, url+"/metrics")
	}
	for i, url := range urls[members:] {
		peers = append(peers, fmt.Sprintf("m%d=%s", i, url))
	}
	for i, peer := range peers {
		name, peerURL, _ := strings.Cut(peer, "=")
		cmd := exec.Command(program, "--name="+name, "--data-dir="+filepath.Join(c.dir, name), "--log-level=error",
			"--listen-client-urls="+urls[i], "--advertise-client-urls="+urls[i],
			"--listen-peer-urls="+peerURL, "--initial-advertise-peer-urls="+peerURL,
			"--initial-cluster="+strings.Join(peers, ","), "--quota-backend-bytes=8589934592")
		cmd.Env, cmd.Stderr = []string{childVariable + "=1"}, log
		if _, err := cmd.StdinPipe(); err != nil {
			return err
		}
		if err := cmd.Start(); err != nil {
			return err
		}
		c.members = append(c.members, cmd)
	}
	return c.awaitServing(ctx)
}

func (c *Cluster) moveAway(roundTrip time.Duration) error {
	if roundTrip == 0 {
		return nil
	}
	for i, endpoint := range c.Config.Endpoints {
		link, err := etcdtest.NewLink(strings.TrimPrefix(endpoint, "http://"))
		if err != nil {
			return err
		}
		link.SetLatency(roundTrip)
		c.links, c.Config.Endpoints[i] = append(c.links, link), link.Endpoint()
	}
	return nil
}

func freeURLs(n int) (urls []string, err error) {
	for range n {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer func() { _ = listener.Close() }()
		urls = append(urls, "http://"+listener.Addr().String())
	}
	return urls, nil
}

func (c *Cluster) awaitServing(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	for _, endpoint := range c.Config.Endpoints {
		s, err := store.Open(ctx, clientv3.Config{Endpoints: []string{endpoint}})
		if err != nil {
			return err
		}
		_ = s.Close()
	}
	return nil
}

// Close kills the members and removes their data.
func (c *Cluster) Close() {
	for _, link := range c.links {
		link.Close()
	}
	for _, cmd := range c.members {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // reports the kill
	}
	_ = os.RemoveAll(c.dir)
}
