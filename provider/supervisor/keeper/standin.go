package keeper

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"syscall"
)

// A service manager takes a stop for complete when the process that it started
// has ended, and a keeper that has stopped may have to stay as its tasks' parent.
// So that process is a stand-in, and the keeper its child. A shell costs far
// less memory than a second copy of this program.
//
// The stand-in passes a stop on, and ends when the keeper does or sends SIGUSR1.
const standInScript = `trap 'exit 0' USR1
"$@" $$ &
trap 'trap "" TERM INT HUP; stopping=1; kill -CONT $!; kill $!' TERM INT HUP
wait $!
code=$?
[ "$stopping" ] || exit $code
wait $!
exit 0`

// becomeStandIn returns only if it cannot, as on a host with no shell.
func becomeStandIn(stateDir string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{"sh", "-c", standInScript, "vkubelet-keeper", self, commandName, serviceMode, stateDir}
	// Without it a panic exits with 2, after which systemd starts no other keeper.
	environ := []string{"GOTRACEBACK=crash"}
	return os.NewSyscallError("execute /bin/sh", syscall.Exec("/bin/sh", args, environ))
}

// standIn is the PID of a keeper's stand-in.
type standIn int

// joinStandIn ties the keeper's life to its parent's, so that a service manager
// can kill a keeper that hangs. The tie belongs to the calling goroutine's thread.
func joinStandIn(pid string) (standIn, error) {
	runtime.LockOSThread()
	if err := setParentDeathSignal(syscall.SIGKILL); err != nil {
		return 0, err
	}
	parent := os.Getppid()
	if strconv.Itoa(parent) != pid {
		return 0, errors.New("the process that started the keeper has ended")
	}
	return standIn(parent), nil
}

// dismiss ends the stand-in alone. It is for the goroutine that joined it.
func (s standIn) dismiss() error {
	if err := setParentDeathSignal(0); err != nil {
		return err
	}
	return os.NewSyscallError("kill", syscall.Kill(int(s), syscall.SIGUSR1))
}
