package main

import (
	"context"
	"fmt"
	"io"

	"github.com/modrev-kv/modrev/bench/internal/load"
)

// idleResult is one contender's cost for one crowd. It has one round.
type idleResult struct {
	Name   string         `json:"name"`
	Client load.Contender `json:"client"`
	load.Cost
}

func (o options) idles() (chosen []load.Idle) {
	for _, d := range load.Idles() {
		if o.cluster == nil && (o.members == 0 || o.members == d.Members) && o.only.MatchString(d.Name) {
			chosen = append(chosen, d)
		}
	}
	return chosen
}

// idleAll returns what had finished also when it fails.
func (o options) idleAll(ctx context.Context, idles []load.Idle, progress io.Writer) (results []idleResult, _ error) {
	for _, d := range idles {
		fmt.Fprintln(progress, d.Name)
		for _, who := range []load.Contender{load.Peer, load.Modrev} {
			cost, err := d.Run(ctx, o.etcd, who)
			if err != nil {
				return results, err
			}
			results = append(results, idleResult{d.Name, who, cost})
		}
	}
	return results, nil
}

func (r report) writeIdle(w io.Writer) {
	if len(r.Idle) == 0 {
		return
	}
	fmt.Fprintln(w, "\nscenario\tclient\tetcd's cores\trequests/s\tetcd's MiB\tclient's MiB")
	for _, result := range r.Idle {
		fmt.Fprintf(w, "%s\t%s\t%.3f\t%.0f\t%.0f\t%.0f\n", result.Name, result.Client, result.EtcdCores, result.EtcdRequests, result.EtcdBytes/(1<<20), result.ClientBytes/(1<<20))
	}
}
