package upstream

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/upstream/shell"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
	adapter "github.com/vkubelet/vkubelet/provider/upstream"
)

// The adapter's own tests cannot check the rules that need commands to run.
func TestContract(t *testing.T) {
	t.Parallel()
	providertest.Run(t, func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		return adapter.Kind("shell", shell.Config{Dir: filepath.Join(host.StateDir, "pods")}.New).Settings().Open(ctx, host)
	}, providertest.Options{Runs: true, Durable: true, NeverRestarts: true, KeyedByName: true})
}
