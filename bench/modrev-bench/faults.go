package main

import (
	"context"
	"fmt"
	"io"

	"github.com/modrev-kv/modrev/bench/internal/load"
)

// faultResult adds up the rounds of one fault.
type faultResult struct {
	Name    string                        `json:"name"`
	Tallies map[load.Contender]load.Tally `json:"tallies"`
}

// faults returns none for a user's cluster or program: they strike embedded etcd.
func (o options) faults() (chosen []load.Fault) {
	for _, f := range load.Faults() {
		if o.cluster == nil && o.etcd == "" && o.members != 1 && o.only.MatchString(f.Name) {
			chosen = append(chosen, f)
		}
	}
	return chosen
}

// strikeAll returns what had finished also when it fails.
func (o options) strikeAll(ctx context.Context, faults []load.Fault, progress io.Writer) (results []faultResult, _ error) {
	for _, f := range faults {
		fmt.Fprint(progress, f.Name, " ")
		result := faultResult{Name: f.Name, Tallies: map[load.Contender]load.Tally{}}
		for range o.rounds {
			tallies, err := f.Run(ctx)
			if err != nil {
				fmt.Fprintln(progress)
				return results, err
			}
			for who, tally := range tallies {
				tally.Add(result.Tallies[who])
				result.Tallies[who] = tally
			}
			fmt.Fprint(progress, ".")
		}
		fmt.Fprintln(progress)
		results = append(results, result)
	}
	return results, nil
}

func (r report) writeFaults(w io.Writer) {
	if len(r.Faults) == 0 {
		return
	}
	fmt.Fprintln(w, "\nscenario\tclient\tcalls\terrors\tover 100 ms\tslowest s")
	for _, result := range r.Faults {
		name := result.Name
		for _, who := range []load.Contender{load.Peer, load.Modrev, load.Client, load.Receipts} {
			t := result.Tallies[who]
			fmt.Fprintf(w, "%s\t%s\t%d\t%d\t%d\t%.2f\n", name, who, t.Calls, t.Errors, t.Slow, t.Slowest)
			name = ""
		}
	}
}
