package client

import (
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// The balancer of a gRPC connection learns of its addresses and of its closing, and says
// what state it is in. clientv3 has no other hook for those three. So the shell's connection
// gets a balancer that dials nothing, and passes them between the shell and the Store.

const balancerName = "modrev_client"

func init() { balancer.Register(builder{}) }

func (b *bridge) balancerOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDisableServiceConfig(), // clientv3's asks for round robin
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig":[{"` + balancerName + `":{}}]}`),
		grpc.WithIdleTimeout(0), // an idle connection closes its balancer
		grpc.WithTransportCredentials(carrier{insecure.NewCredentials(), b}),
	}
}

// carrier takes a bridge to its balancer. Builders are global, and the credentials are the
// one value of ours that gRPC hands to them.
type carrier struct {
	credentials.TransportCredentials
	bridge *bridge
}

func (c carrier) Clone() credentials.TransportCredentials { return c }

type builder struct{}

func (builder) Name() string { return balancerName }

func (builder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	b := opts.DialCreds.(carrier).bridge
	report := func() (changed <-chan struct{}) {
		state, changed := b.Cluster.State()
		cc.UpdateState(balancer.State{ConnectivityState: state, Picker: base.NewErrPicker(errClosed)}) // no call gets that far
		return changed
	}
	go func(changed <-chan struct{}) {
		for {
			select {
			case <-changed:
				changed = report()
			case <-b.open.Done():
				return
			}
		}
	}(report())
	return &storeBalancer{bridge: b}
}

type storeBalancer struct {
	bridge  *bridge
	started bool // it has had the first endpoints, which are the Store's
}

// UpdateClientConnState is called by the shell's SetEndpoints, which waits for it.
func (s *storeBalancer) UpdateClientConnState(state balancer.ClientConnState) error {
	if !s.started {
		s.started = true
		return nil
	}
	var addresses []string
	if cfg := s.bridge.Config; cfg.AutoSyncInterval > 0 {
		addresses = slices.Clone(cfg.Endpoints) // the members' own URLs may be out of reach
	}
	for _, endpoint := range state.ResolverState.Endpoints {
		addresses = append(addresses, endpoint.Addresses[0].Addr)
	}
	s.bridge.Cluster.SetEndpoints(addresses)
	return nil
}

// Close is called by the shell's Close, which waits for it.
func (s *storeBalancer) Close() {
	s.bridge.stop()
	if s.bridge.Close != nil {
		s.bridge.Close()
	}
}

func (*storeBalancer) ResolverError(error)                                        {}
func (*storeBalancer) UpdateSubConnState(balancer.SubConn, balancer.SubConnState) {}
func (*storeBalancer) ExitIdle()                                                  {}
