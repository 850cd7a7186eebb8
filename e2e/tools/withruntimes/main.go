// Withruntimes runs a command, such as go test, with crun and runc on PATH and the
// CNI plugins in CNI_PATH. It warns if the container tests will be skipped.
package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/vkubelet/vkubelet/e2e/tools"
)

func main() {
	if len(os.Args) < 2 {
		fmt.Fprintln(os.Stderr, "usage: withruntimes COMMAND [ARG...]")
		os.Exit(2)
	}
	fmt.Fprintln(os.Stderr, "withruntimes:", become(os.Args[1:]))
	os.Exit(1)
}

// become returns only if it fails.
func become(command []string) error {
	if err := tools.UseRuntimes(context.Background(), os.Stderr); err != nil {
		return err
	}
	if why := tools.CheckContainerTests(); why != nil && tools.Skip(why) != 0 {
		os.Exit(1)
	}
	program, err := exec.LookPath(command[0])
	if err != nil {
		return err
	}
	return syscall.Exec(program, command, os.Environ())
}
