package keeper_test

import (
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

// TestMain lets this binary be the keeper too, so the tests here cover the client, the daemon and
// execs beside its tasks together.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == keeper.CommandName {
		os.Exit(daemon.Main(os.Args[2:], func() (string, error) { return os.Getenv("STATE_DIRECTORY"), nil }))
	}
	os.Exit(isolate.Main(m))
}
