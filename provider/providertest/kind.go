package providertest

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/caarlos0/env/v10"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// Main is the TestMain of a provider that has hidden commands, such as the keeper.
// The provider runs them through the test binary, which Main then lets play their part.
func Main(m *testing.M, kind provider.Kind) {
	for _, command := range kind.Commands {
		if len(os.Args) > 1 && os.Args[1] == command.Name {
			os.Exit(command.Run(os.Args[2:], func() (string, error) { return "", errors.New("a test has no default state directory") }))
		}
	}
	os.Exit(m.Run())
}

// Opener opens the provider as the agent does: its settings are read from the NAME=value
// entries and their defaults, completed and checked. The test's own environment is not read.
func Opener(kind provider.Kind, environ ...string) provider.Open {
	return func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		settings := kind.Settings()
		loader := setting.NewLoader(env.ToMap(environ))
		if _, err := loader.Declare("", settings); err != nil {
			return nil, err
		}
		loader.Parse()
		for _, variable := range loader.Variables {
			if variable.Missing() {
				loader.Refuse(variable.Name, "it is required")
			}
		}
		if completer, ok := settings.(provider.Completer); ok {
			completer.Complete(provider.AgentSettings{
				StateDir:       host.StateDir,
				ClusterDomain:  "cluster.local",
				LoadKubeconfig: func(path string) (*rest.Config, error) { return clientcmd.BuildConfigFromFlags("", path) },
			}, loader)
		}
		if mistakes := loader.Mistakes(); len(mistakes) > 0 {
			return nil, errors.New(strings.Join(mistakes, "\n"))
		}
		if checker, ok := settings.(provider.HostChecker); ok {
			if err := checker.CheckHost(); err != nil {
				return nil, err
			}
		}
		return settings.Open(ctx, host)
	}
}
