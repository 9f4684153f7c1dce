package client

import (
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
	"google.golang.org/grpc/balancer/roundrobin"

	"github.com/modrev-kv/modrev/internal/conn"
)

// The balancer of a gRPC connection learns of its addresses and of its closing, and says
// what state it is in. clientv3 has no other hook for those three. So the shell's connection
// gets a balancer that dials nothing, and passes them between the shell and the Store.

const balancerName = "modrev_client"

func init() { balancer.Register(builder{}) }

var balancerOptions = []grpc.DialOption{
	grpc.WithDisableServiceConfig(), // clientv3's asks for round robin
	grpc.WithDefaultServiceConfig(`{"loadBalancingConfig":[{"` + balancerName + `":{}}]}`),
	grpc.WithIdleTimeout(0), // an idle connection closes its balancer
}

// starting holds each bridge whose balancer is about to be built, by its connection's target. gRPC's
// builders are global, and this is how one finds its bridge.
var starting sync.Map

// startBalancer builds the balancer of the shell's connection.
func (b *bridge) startBalancer() {
	cc := b.shell.ActiveConnection()
	starting.Store(cc.CanonicalTarget(), b)
	cc.Connect()
}

type builder struct{}

func (builder) Name() string { return balancerName }

// Build gives a connection that the shell dials later the balancer that it has on etcd's client.
func (builder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	b, isShell := starting.LoadAndDelete(opts.Target.String())
	if !isShell {
		return balancer.Get(roundrobin.Name).Build(cc, opts)
	}
	return &storeBalancer{bridge: b.(*bridge), cc: cc}
}

type storeBalancer struct {
	*bridge
	cc      balancer.ClientConn
	started bool                     // it has had the first endpoints, which are the Store's
	showing atomic.Pointer[[]string] // the endpoints that follow is giving to the shell, or nil
}

// UpdateClientConnState is called by the shell's SetEndpoints, which waits for it.
func (s *storeBalancer) UpdateClientConnState(state balancer.ClientConnState) error {
	if !s.started {
		s.started = true
		_, synced := s.Cluster.Listed()
		go s.follow(s.reportState(), synced)
		return nil
	}
	var addresses []string
	for _, endpoint := range state.ResolverState.Endpoints {
		addresses = append(addresses, endpoint.Addresses[0].Addr)
	}
	if ours := s.showing.Load(); ours == nil || !conn.SameEndpoints(*ours, addresses) {
		s.Cluster.SetEndpoints(addresses)
	}
	return nil
}

// follow shows the Store's state and its synced endpoints on the shell, until that is closed.
func (s *storeBalancer) follow(stateChanged, synced <-chan struct{}) {
	for {
		select {
		case <-stateChanged:
			stateChanged = s.reportState()
		case <-synced:
			var urls []string
			if urls, synced = s.Cluster.Listed(); len(urls) > 0 {
				s.showing.Store(&urls)
				s.shell.SetEndpoints(urls...)
				s.showing.Store(nil)
			}
		case <-s.open.Done():
			return
		}
	}
}

func (s *storeBalancer) reportState() (changed <-chan struct{}) {
	state, changed := s.Cluster.State()
	s.cc.UpdateState(balancer.State{ConnectivityState: state, Picker: base.NewErrPicker(errClosed)}) // no call gets that far
	return changed
}

// Close is called by the shell's Close, which waits for it.
func (s *storeBalancer) Close() {
	s.stop()
	if s.Backend.Close != nil {
		s.Backend.Close()
	}
}

func (*storeBalancer) ResolverError(error)                                        {}
func (*storeBalancer) UpdateSubConnState(balancer.SubConn, balancer.SubConnState) {}
func (*storeBalancer) ExitIdle()                                                  {}
