// Shellagent is the shell provider behind the adapter, as its author would build it.
package main

import (
	"cmp"
	"os"

	"github.com/vkubelet/vkubelet/agent/cli"
	"github.com/vkubelet/vkubelet/e2e/upstream/shell"
	"github.com/vkubelet/vkubelet/provider/upstream"
)

func main() {
	config := shell.Config{Dir: cmp.Or(os.Getenv("SHELL_DIR"), "pods"), Polled: os.Getenv("SHELL_POLLED") != "", DropsUID: os.Getenv("SHELL_DROPS_UID") != ""}
	cli.Main(upstream.Kind("shell", config.New))
}
