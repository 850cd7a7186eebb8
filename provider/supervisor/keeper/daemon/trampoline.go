package daemon

import (
	"encoding/json"
	"os"
	"os/signal"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// The descriptors that a trampoline gets beside the task's stdio.
const (
	// gateFD supplies the command, once the keeper has recorded this process.
	gateFD = 3 + iota
	// failureFD takes the reason why the command did not run; exec closes it.
	failureFD
	// taskDirFD is the task's directory, locked.
	taskDirFD
)

// trampoline turns this process into a task's main process. It returns only if
// the command did not run.
func trampoline() int {
	// Several of the settings belong to the thread that calls exec.
	runtime.LockOSThread()
	// Exec resets the signals that have a handler, and keeps ignored ones ignored.
	signal.Notify(make(chan os.Signal, 1))

	var cmd proc.Command
	if err := json.NewDecoder(os.NewFile(gateFD, "gate")).Decode(&cmd); err != nil {
		// The keeper died or gave up. Without its intent the task can start again.
		_ = unix.Unlinkat(taskDirFD, keeper.IntentFile, 0)
		return proc.StartErrorCode
	}
	_, _ = os.NewFile(failureFD, "failure").WriteString(cmd.Become().Error())
	return proc.StartErrorCode
}
