package keeperruntime_test

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeperruntime"
)

// The test binary stands for a program that does not list the keeper's command.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == keeper.CommandName {
		os.Exit(2)
	}
	os.Exit(m.Run())
}

func TestForgottenKeeperCommandIsNamed(t *testing.T) {
	runner, err := keeperruntime.Open(provider.Host{StateDir: t.TempDir()}, supervisor.Options{})
	if err != nil {
		t.Fatal(err)
	}
	if err := runner.Signal(t.Context(), "run", syscall.SIGTERM); err == nil || !strings.Contains(err.Error(), "daemon.Command()") {
		t.Errorf("got %v", err)
	}
}
