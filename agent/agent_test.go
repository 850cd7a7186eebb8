package agent

import (
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// systemd restarts an agent that fails in any other way, for ever.
func TestAnotherTenantsStateDirIsAConfigurationError(t *testing.T) {
	path := t.TempDir()
	state, err := statedir.Open(path, statedir.Tenant{Node: "a", Provider: "mock"})
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(state.Bind(), state.Close()); err != nil {
		t.Fatal(err)
	}
	for _, c := range []*config.Config{
		{StateDir: setting.Path(path), NodeName: "b", Provider: "mock"},
		{StateDir: setting.Path(path), NodeName: "a", Provider: "process"},
	} {
		err := Run(t.Context(), Options{Config: c, Log: slog.New(slog.DiscardHandler)})
		if _, ok := errors.AsType[*config.Error](err); !ok || !strings.Contains(err.Error(), "reset command") {
			t.Errorf("node %s with %s: got %v, want a config.Error that offers a reset", c.NodeName, c.Provider, err)
		}
	}
}
