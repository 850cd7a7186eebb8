package daemon_test

import (
	"fmt"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

// A provider lists the command, so that its program can also run as the keeper.
func ExampleCommand() {
	kind := provider.Kind{Name: "command", Commands: []provider.Command{daemon.Command()}}
	fmt.Println(kind.Commands[0].Name)
	// Output: keeper
}
