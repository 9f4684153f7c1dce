package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

type options struct {
	only      *regexp.Regexp
	members   int
	long      bool
	rounds    int
	roundTime time.Duration
	out       string
	etcd      string
	prefix    string
	cluster   *clientv3.Config // the user's own, or nil
}

func parseFlags(args []string, usage io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("modrev-bench", flag.ContinueOnError)
	flags.SetOutput(usage)
	only := flags.String("run", "", "run only the scenarios that match this `regexp`")
	flags.IntVar(&o.members, "members", 0, "run only the scenarios for 1 member, or for 3")
	flags.BoolVar(&o.long, "long", false, "add the large lists, which take about 5 minutes")
	flags.IntVar(&o.rounds, "rounds", 5, "interleaved rounds of each scenario")
	flags.DurationVar(&o.roundTime, "round-time", 500*time.Millisecond, "how long each contender's part of a round should take")
	flags.StringVar(&o.out, "out", "modrev-bench-results", "`directory` for results.json, results.txt (for benchstat) and chart.svg")
	flags.StringVar(&o.etcd, "etcd", "", "start this etcd `program` and not the one built in")

	endpoints := flags.String("endpoints", "", "measure this cluster, and start none; comma-separated")
	flags.StringVar(&o.prefix, "prefix", "/modrev-bench/", "make the fresh prefixes under this one")
	var files transport.TLSInfo
	flags.StringVar(&files.TrustedCAFile, "cacert", "", "CA `file` that the servers are verified with")
	flags.StringVar(&files.CertFile, "cert", "", "client certificate `file`")
	flags.StringVar(&files.KeyFile, "key", "", "client key `file`")
	flags.BoolVar(&files.InsecureSkipVerify, "insecure-skip-tls-verify", false, "do not verify the servers")
	user := flags.String("user", "", "`name`, or name:password")
	password := flags.String("password", "", "password; or set ETCDCTL_PASSWORD")
	if err := flags.Parse(args); err != nil {
		return o, err
	}

	secure := files.TrustedCAFile+files.CertFile+files.KeyFile != "" || files.InsecureSkipVerify
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("argument %d belongs to no flag", len(args)-flags.NArg()+1) // it may be a password
	case o.rounds < 1 || o.roundTime <= 0:
		return o, errors.New("-rounds and -round-time must be positive")
	case o.members != 0 && o.members != 1 && o.members != 3:
		return o, errors.New("-members must be 1 or 3")
	case *endpoints == "" && (secure || *user != ""):
		return o, errors.New("the TLS and user flags need -endpoints")
	case *endpoints != "" && (o.etcd != "" || o.members != 0 || o.long):
		return o, errors.New("-endpoints excludes -etcd, -members and -long")
	}
	o.only, err = regexp.Compile(*only)
	if err != nil {
		return o, fmt.Errorf("-run: %w", err)
	}
	if *endpoints == "" {
		return o, nil
	}
	o.cluster = &clientv3.Config{Endpoints: strings.Split(*endpoints, ","), DialTimeout: 5 * time.Second, Logger: zap.NewNop()}
	name, inline, _ := strings.Cut(*user, ":")
	o.cluster.Username, o.cluster.Password = name, cmp.Or(*password, inline, os.Getenv("ETCDCTL_PASSWORD"))
	if name != "" && o.cluster.Password == "" {
		return o, errors.New("-user needs a password")
	}
	if secure {
		o.cluster.TLS, err = files.ClientConfig()
	}
	return o, err
}
