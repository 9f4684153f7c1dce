package etcdtest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// server is one run of a member.
type server interface {
	failure() error // nil while it runs
	kill()
}

type embedded struct {
	etcd *embed.Etcd
	// Each handler holds a read lock: etcd must not be stopped under one.
	handlers sync.RWMutex
	stopped  bool // guarded by handlers
}

// flagParser is made once, because defining etcd's flags writes to globals
// that running servers read.
type flagParser struct {
	mu     sync.Mutex
	flags  *flag.FlagSet
	target *embed.Config
}

var etcdFlags = func() *flagParser {
	p := &flagParser{flags: flag.NewFlagSet("etcd", flag.ContinueOnError), target: embed.NewConfig()}
	p.flags.SetOutput(io.Discard)
	all := flag.NewFlagSet("etcd", flag.ContinueOnError)
	p.target.AddFlags(all)
	// Only flags of the standard types write to the Config. etcd's main function
	// copies the others there, and embedded etcd does not run that.
	all.VisitAll(func(f *flag.Flag) {
		switch _, standard := f.Value.(flag.Getter); {
		case standard:
			p.flags.Var(f.Value, f.Name, "")
		case f.Name == "max-concurrent-streams":
			p.flags.Func(f.Name, "", p.setMaxStreams)
		default:
			p.flags.Func(f.Name, "", func(string) error { return errors.New("embedded etcd cannot take this flag; set ETCDTEST_BINARY") })
		}
	})
	return p
}()

func (p *flagParser) setMaxStreams(text string) error {
	n, err := strconv.ParseUint(text, 10, 32)
	p.target.MaxConcurrentStreams = uint32(n)
	return err
}

func (p *flagParser) parse(args []string) (*embed.Config, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	*p.target = *embed.NewConfig()
	if err := p.flags.Parse(args); err != nil {
		return nil, err
	}
	if p.flags.NArg() > 0 {
		return nil, fmt.Errorf("%q is not a flag", p.flags.Arg(0))
	}
	cfg := *p.target
	return &cfg, nil
}

func startEmbedded(m *Member) (server, error) {
	cfg, err := etcdFlags.parse(m.flags())
	if err != nil {
		return nil, err
	}
	cfg.ListenClientUrls = []url.URL{{Scheme: m.socketScheme(), Path: filepath.Join(m.cluster.dir, m.clientSocket())}}
	cfg.ListenPeerUrls = []url.URL{{Scheme: "unix", Host: filepath.Join(m.cluster.dir, m.peerSocket())}}
	cfg.AdvertiseClientUrls = []url.URL{m.link.url}
	cfg.AdvertisePeerUrls = []url.URL{m.peers.url}
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())

	e := &embedded{}
	cfg.GRPCAdditionalServerOptions = []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (reply any, err error) {
			err = e.handle(func() error {
				reply, err = next(ctx, request)
				return err
			})
			return reply, err
		}),
		grpc.ChainStreamInterceptor(func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			return e.handle(func() error { return next(service, stream) })
		}),
	}
	e.etcd, err = embed.StartEtcd(cfg)
	if err != nil {
		return nil, err
	}
	return e, nil
}

// handle runs handler unless etcd has stopped: it would panic on the closed backend.
func (e *embedded) handle(handler func() error) error {
	e.handlers.RLock()
	defer e.handlers.RUnlock()
	if e.stopped {
		return rpctypes.ErrGRPCStopped
	}
	return handler()
}

func (e *embedded) failure() error {
	select {
	case err := <-e.etcd.Err():
		return err
	default:
		return nil
	}
}

// kill needs the member's connections to be closed, which ends its handlers.
func (e *embedded) kill() {
	e.handlers.Lock()
	e.stopped = true
	e.etcd.Server.HardStop()
	e.handlers.Unlock()
	e.etcd.Close()
}

type process struct {
	cmd     *exec.Cmd
	logFile string
	exited  chan struct{}
}

func startProcess(program string, m *Member) (server, error) {
	p := &process{logFile: m.DataDir() + ".log", exited: make(chan struct{})}
	log, err := os.Create(p.logFile)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	for _, socket := range []string{m.clientSocket(), m.peerSocket()} {
		_ = os.Remove(filepath.Join(m.cluster.dir, socket)) // a kill leaves it behind, and etcd 3.4 does not remove it
	}
	p.cmd = exec.Command(program, append(m.flags(), "--log-level=error",
		"--listen-client-urls="+m.socketScheme()+"://"+m.clientSocket(), "--listen-peer-urls=unix://"+m.peerSocket(),
		"--advertise-client-urls="+m.link.Endpoint(), "--initial-advertise-peer-urls="+m.peers.Endpoint())...)
	p.cmd.Dir, p.cmd.Stderr = m.cluster.dir, log
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = p.cmd.Wait() // ProcessState has the result
		close(p.exited)
	}()
	return p, nil
}

func (p *process) failure() error {
	select {
	case <-p.exited:
		log, _ := os.ReadFile(p.logFile)
		return fmt.Errorf("%v: %.1000s", p.cmd.ProcessState, log)
	default:
		return nil
	}
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // fails only if it has exited
	<-p.exited
}
