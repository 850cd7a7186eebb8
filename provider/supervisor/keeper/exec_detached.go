package keeper

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"syscall"
)

// In the foreground, crun's exec waits for every orphan that comes to it, and in the
// host's PID namespace the command's daemons do. So there crun detaches, and this
// binary stands in as the command's parent.

// underWaiter has cmd, an OCI runtime's detached exec, run by awaitDetached.
func underWaiter(cmd command) (command, error) {
	self, err := executable()
	cmd.Args = slices.Concat([]string{self, commandName, awaitMode}, cmd.Args)
	return cmd, err
}

// awaitDetached runs the runtime, and returns the exit code of the command that it leaves behind.
func awaitDetached(args []string) (int, error) {
	nameProcess()
	if err := becomeSubreaper(); err != nil {
		return 0, err
	}
	runtime := exec.Command(args[0], args[1:]...)
	runtime.Stdin, runtime.Stdout, runtime.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := runtime.Run(); runtime.ProcessState == nil {
		return 0, err
	}
	command, err := readPID(ExecPIDFile)
	if err != nil {
		return max(runtime.ProcessState.ExitCode(), 1), nil //nolint:nilerr // The runtime has said why.
	}
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, 0, nil); {
		case pid == command:
			return ExitCode(status), nil
		case err != nil && !errors.Is(err, syscall.EINTR):
			return 0, os.NewSyscallError("wait", err)
		}
	}
}
