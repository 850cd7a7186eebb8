package agent

import (
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/agent/statedir"
)

// systemd restarts an agent that fails in any other way, for ever.
func TestAnotherTenantsStateDirIsAConfigurationError(t *testing.T) {
	path := t.TempDir()
	state, err := statedir.Open(path, statedir.Tenant{Node: "a", Provider: string(Mock)})
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(state.Bind(), state.Close()); err != nil {
		t.Fatal(err)
	}
	for _, config := range []*Config{
		{StateDir: Path(path), NodeName: "b", Provider: Mock},
		{StateDir: Path(path), NodeName: "a", Provider: Process},
	} {
		err := Run(t.Context(), Options{Config: config, Log: slog.New(slog.DiscardHandler)})
		if _, ok := errors.AsType[*ConfigError](err); !ok || !strings.Contains(err.Error(), "vkubelet reset") {
			t.Errorf("node %s with %s: got %v, want a ConfigError that offers a reset", config.NodeName, config.Provider, err)
		}
	}
}
