// Command example is a Kubernetes API server for one resource, widgets, on
// modrev. It listens on loopback, and writes a kubeconfig for kubectl. Without
// --etcd-servers it starts embedded etcd, whose data goes when it ends.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/authentication/authenticatorfactory"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/util/compatibility"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"github.com/modrev-kv/modrev/integration/apiserver"
	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func main() {
	if err := run(server.SetupSignalContext(), os.Args[1:]); err != nil && !errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "example:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	scheme := newScheme()
	codecs := serializer.NewCodecFactory(scheme)
	etcd := options.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", codecs.LegacyCodec(groupVersion)))
	flags := pflag.NewFlagSet("example", pflag.ContinueOnError)
	etcd.AddFlags(flags)
	port := flags.Int("port", 0, "port on 127.0.0.1; 0 picks a free one")
	kubeconfig := flags.String("write-kubeconfig", "example.kubeconfig", "file to write, and to remove at the end")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if len(etcd.StorageConfig.Transport.ServerList) == 0 {
		embedded, err := etcdtest.Start()
		if err != nil {
			return err
		}
		defer embedded.Close()
		etcd.StorageConfig.Transport.ServerList = embedded.Config().Endpoints
	}

	cfg := server.NewConfig(codecs)
	cfg.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	cfg.OpenAPIConfig = server.DefaultOpenAPIConfig(definitions, openapi.NewDefinitionNamer(scheme))
	cfg.OpenAPIV3Config = server.DefaultOpenAPIV3Config(definitions, openapi.NewDefinitionNamer(scheme))

	// This takes the place of etcd.ApplyTo(cfg), and is all that modrev needs.
	receipts := store.WithReceipts("/modrev/receipts/")
	stop, err := apiserver.Options{Etcd: etcd, StoreOptions: []store.Option{receipts}}.ApplyTo(ctx, cfg)
	if err != nil {
		return err
	}
	defer stop()

	access, err := listen(cfg, *port)
	if err != nil {
		return err
	}
	s, err := cfg.Complete(nil).New("example", server.NewEmptyDelegate())
	if err != nil {
		return err
	}
	storage, err := newWidgetStorage(scheme, cfg.RESTOptionsGetter)
	if err != nil {
		return err
	}
	group := server.NewDefaultAPIGroupInfo(groupVersion.Group, scheme, metav1.ParameterCodec, codecs)
	group.VersionedResourcesStorageMap[groupVersion.Version] = map[string]rest.Storage{widgets.Resource: storage}
	if err := s.InstallAPIGroup(&group); err != nil {
		return err
	}

	if _, err := os.Stat(*kubeconfig); err == nil {
		return fmt.Errorf("%s exists; remove it, or name another file with --write-kubeconfig", *kubeconfig)
	}
	if err := clientcmd.WriteToFile(access, *kubeconfig); err != nil {
		return err
	}
	defer func() { _ = os.Remove(*kubeconfig) }()
	fmt.Printf("try: kubectl --kubeconfig %s get widgets\n", *kubeconfig)
	return s.PrepareRun().RunWithContext(ctx)
}

// listen serves on loopback, with a new certificate, to whoever has a new token.
func listen(cfg *server.Config, port int) (access api.Config, err error) {
	serving := options.NewSecureServingOptions().WithLoopback()
	serving.ServerCert.CertDirectory = ""
	serving.Listener, err = net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return access, err
	}
	if err := serving.MaybeDefaultWithSelfSignedCerts("localhost", nil, []net.IP{net.IPv4(127, 0, 0, 1)}); err != nil {
		return access, err
	}
	if err := serving.ApplyTo(&cfg.SecureServing, &cfg.LoopbackClientConfig); err != nil {
		return access, err
	}
	cfg.PublicAddress = net.IPv4(127, 0, 0, 1)
	token := rand.Text()
	cfg.Authentication.Authenticator = authenticatorfactory.NewFromTokens(map[string]*user.DefaultInfo{token: {Name: "admin"}}, nil)
	cfg.Authorization.Authorizer = authorizerfactory.NewAlwaysAllowAuthorizer()
	certificate, _ := serving.ServerCert.GeneratedCert.CurrentCertKeyContent()
	return api.Config{
		Clusters:       map[string]*api.Cluster{"example": {Server: "https://" + serving.Listener.Addr().String(), CertificateAuthorityData: certificate}},
		AuthInfos:      map[string]*api.AuthInfo{"admin": {Token: token}},
		Contexts:       map[string]*api.Context{"example": {Cluster: "example", AuthInfo: "admin"}},
		CurrentContext: "example",
	}, nil
}
