// Command modrev-bench measures modrev beside etcd's own client.
//
// By default it starts its own etcd for each scenario, and takes about 25
// minutes. With -endpoints it measures your cluster instead, under fresh
// prefixes that it removes even when interrupted. It never compacts there.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/bench/internal/load"
	"github.com/modrev-kv/modrev/internal/testkit/benchetcd"
)

// On a user's cluster, all that is written stays in its history until it
// compacts, so rounds are kept small.
const (
	maxOpsOnUsersCluster  = 1000
	maxKeysOnUsersCluster = 20_000
)

func main() {
	benchetcd.BecomeEtcdIfChild()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "modrev-bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out, progress io.Writer) error {
	o, err := parseFlags(args, progress)
	if err != nil {
		return err
	}
	scenarios, faults, idles := o.scenarios(), o.faults(), o.idles()
	if len(scenarios)+len(faults)+len(idles) == 0 {
		return errors.New("no scenario matches")
	}
	if err := os.MkdirAll(o.out, 0o750); err != nil {
		return err
	}
	r := newReport()
	r.Results, err = o.measureAll(ctx, scenarios, progress)
	if err == nil {
		r.Faults, err = o.strikeAll(ctx, faults, progress)
	}
	if err == nil {
		r.Idle, err = o.idleAll(ctx, idles, progress)
	}
	if len(r.Results)+len(r.Faults)+len(r.Idle) == 0 {
		return err
	}
	fmt.Fprint(out, r.tables())
	fmt.Fprintln(progress, "results are in", o.out)
	return errors.Join(err, r.save(o.out))
}

// measureAll returns what had finished also when it fails.
func (o options) measureAll(ctx context.Context, scenarios []load.Scenario, progress io.Writer) (results []result, _ error) {
	for i, s := range scenarios {
		fmt.Fprintf(progress, "[%d/%d] %s ", i+1, len(scenarios), s.Name())
		switch result, err := o.measure(ctx, s, progress); {
		case errors.Is(err, clientv3.ErrOldCluster):
			fmt.Fprintln(progress, "skipped:", err)
		case err != nil:
			fmt.Fprintln(progress)
			return results, err
		default:
			fmt.Fprintln(progress, "", result.ratio(load.Modrev, throughput))
			results = append(results, result)
		}
	}
	return results, nil
}

func (o options) scenarios() (chosen []load.Scenario) {
	for _, s := range load.Scenarios() {
		if o.cluster != nil && (s.RoundTrip > 0 || s.Events > 0) {
			continue
		}
		if o.cluster != nil {
			s.Members, s.Keys = len(o.cluster.Endpoints), min(s.Keys, maxKeysOnUsersCluster)
		}
		repeated := slices.ContainsFunc(chosen, func(c load.Scenario) bool { return c.Name() == s.Name() })
		if o.only.MatchString(s.Name()) && (o.long || !s.Long) && (o.members == 0 || o.members == s.Members) && !repeated {
			chosen = append(chosen, s)
		}
	}
	return chosen
}

func (o options) measure(ctx context.Context, s load.Scenario, progress io.Writer) (r result, err error) {
	cfg := o.cluster
	etcdCPU := func() float64 { return 0 }
	if cfg == nil {
		etcd, err := benchetcd.Start(ctx, o.etcd, s.Members, s.RoundTrip)
		if err != nil {
			return r, err
		}
		defer etcd.Close()
		cfg, etcdCPU = &etcd.Config, func() float64 { return etcd.Usage(ctx).CPU }
	}
	bench, err := load.Open(ctx, *cfg, o.prefix, s)
	defer func() { err = errors.Join(err, bench.Close(o.cluster != nil)) }()
	if err != nil {
		return r, err
	}
	round := func(who load.Contender, ops int) (load.Sample, error) {
		if o.cluster != nil {
			ops = min(ops, maxOpsOnUsersCluster)
		}
		var spent float64
		sample, err := bench.Round(ctx, who, ops, func(timed func()) {
			before := etcdCPU()
			timed()
			spent = etcdCPU() - before
		})
		sample.EtcdCPU = spent / float64(max(sample.Ops, 1))
		return sample, err
	}

	// A warm-up finds how many operations fill a round. A list is one.
	contenders, ops := s.Contenders(), map[load.Contender]int{}
	for _, who := range contenders {
		ops[who] = 1
		if s.Ops > 0 {
			ops[who] = s.Ops
		} else if s.Keys+s.Events == 0 {
			warm, err := round(who, max(100, 4*s.Callers))
			if err != nil {
				return r, err
			}
			ops[who] = max(4*s.Callers, int(warm.OpsPerSecond*o.roundTime.Seconds()))
		}
	}
	r = result{Name: s.Name(), Etcd: bench.Version, Rounds: map[load.Contender][]load.Sample{}, scenario: s}
	for n := range o.rounds {
		for i := range contenders {
			who := contenders[(i+n)%len(contenders)] // each takes its turn at going first
			sample, err := round(who, ops[who])
			if err != nil {
				return r, err
			}
			r.Rounds[who] = append(r.Rounds[who], sample)
		}
		fmt.Fprint(progress, ".")
	}
	return r, nil
}
