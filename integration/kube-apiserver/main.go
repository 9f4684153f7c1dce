// Command kube-apiserver is Kubernetes' whole API server, with its resources on
// modrev. It takes the stock flags, and two more.
package main

import (
	"context"
	"errors"
	"os"
	_ "time/tzdata" // CronJobs name time zones

	"github.com/spf13/cobra"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/util/feature"
	"k8s.io/component-base/cli"
	logs "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"
	_ "k8s.io/component-base/metrics/prometheus/version"
	"k8s.io/component-base/version/verflag"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
	"k8s.io/kubernetes/cmd/kube-apiserver/app/options"

	"github.com/modrev-kv/modrev/integration/apiserver"
	"github.com/modrev-kv/modrev/store"
)

func main() {
	stock := options.NewServerRunOptions()
	cmd := &cobra.Command{Use: "kube-apiserver", Args: cobra.NoArgs, SilenceUsage: true}
	for _, flags := range stock.Flags().FlagSets {
		cmd.Flags().AddFlagSet(flags)
	}
	verflag.AddFlags(cmd.Flags())
	share := cmd.Flags().Bool("etcd-share-revisions", false, "Send concurrent writes to different resources in one transaction.")
	receipts := cmd.Flags().String("etcd-receipt-prefix", "/modrev/receipts/", "Keep receipts here, outside --etcd-prefix. Empty turns them off.")
	cmd.RunE = func(*cobra.Command, []string) error {
		verflag.PrintAndExitIfRequested()
		ctx := server.SetupSignalContext()
		completed, err := complete(ctx, stock)
		if err != nil {
			return err
		}
		modrev := apiserver.Options{ShareRevisions: *share}
		if *receipts != "" {
			modrev.StoreOptions = []store.Option{store.WithReceipts(*receipts)}
		}
		return run(ctx, completed, modrev)
	}
	os.Exit(cli.Run(cmd))
}

// complete puts the stock flags into effect.
func complete(ctx context.Context, stock *options.ServerRunOptions) (options.CompletedOptions, error) {
	globals := stock.GenericServerRunOptions.ComponentGlobalsRegistry
	if err := globals.Set(); err != nil {
		return options.CompletedOptions{}, err
	}
	if err := logs.ValidateAndApply(stock.Logs, feature.DefaultFeatureGate); err != nil {
		return options.CompletedOptions{}, err
	}
	feature.DefaultMutableFeatureGate.AddMetrics()
	globals.AddMetrics()
	completed, err := stock.Complete(ctx)
	if err != nil {
		return completed, err
	}
	return completed, errors.Join(completed.Validate()...)
}

func run(ctx context.Context, stock options.CompletedOptions, modrev apiserver.Options) error {
	config, err := app.NewConfig(stock)
	if err != nil {
		return err
	}
	modrev.Etcd, modrev.StorageFactory = stock.Etcd, config.KubeAPIs.ControlPlane.StorageFactory
	storage, err := modrev.Open(ctx)
	if err != nil {
		return err
	}
	defer storage.Close()
	for _, c := range []*server.Config{
		config.KubeAPIs.ControlPlane.Generic, &config.Aggregator.GenericConfig.Config, &config.ApiExtensions.GenericConfig.Config,
	} {
		if err := storage.ApplyTo(c); err != nil {
			return err
		}
	}
	custom := &config.ApiExtensions.ExtraConfig
	custom.CRDRESTOptionsGetter = storage.Wrap(custom.CRDRESTOptionsGetter)

	completed, err := config.Complete()
	if err != nil {
		return err
	}
	chain, err := app.CreateServerChain(completed)
	if err != nil {
		return err
	}
	prepared, err := chain.PrepareRun()
	if err != nil {
		return err
	}
	return prepared.Run(ctx)
}
