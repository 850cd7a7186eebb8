package keeper

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// The descriptors that a trampoline gets beside the task's stdio.
const (
	// gateFD brings the command, once the keeper has recorded this process.
	gateFD = 3 + iota
	// failureFD takes the reason why the command did not run; exec closes it.
	failureFD
	// taskDirFD is the task's folder, locked.
	taskDirFD
)

// trampoline turns this process into a task's main process. It returns only if
// the command did not run.
func trampoline() int {
	// Several of the settings belong to the thread that calls exec.
	runtime.LockOSThread()
	// Exec resets the signals that have a handler, and keeps ignored ones ignored.
	signal.Notify(make(chan os.Signal, 1))

	var cmd command
	if err := json.NewDecoder(os.NewFile(gateFD, "gate")).Decode(&cmd); err != nil {
		// The keeper died or gave up. Without its intent the task can start again.
		_ = unix.Unlinkat(taskDirFD, intentFile, 0)
		return StartErrorCode
	}
	_, _ = os.NewFile(failureFD, "failure").WriteString(become(&cmd).Error())
	return StartErrorCode
}

// Become replaces the process with the command of spec, or says why it cannot. Of spec
// it uses Args, Env, Dir, User, NoNewPrivileges and Confidential. The thread must be locked.
func Become(spec Spec) error {
	cmd := spec.command()
	err := become(&cmd)
	if spec.Confidential {
		return errors.New(withhold(err.Error()))
	}
	return err
}

// become replaces the process with cmd, or says why it cannot.
func become(cmd *command) error {
	if err := cmp.Or(ForbidDumps(), cmd.check()); err != nil {
		return err
	}
	if err := becomeSubreaper(); err != nil {
		return err
	}
	if err := confineThread(cmd.NoNewPrivileges); err != nil {
		return err
	}
	syscall.Umask(taskUmask)
	if user := cmd.credential(); user != nil {
		if err := switchUser(user); err != nil {
			return fmt.Errorf("switch to user %d and group %d: %w", user.Uid, user.Gid, err)
		}
	}
	if err := syscall.Chdir(cmd.Dir); err != nil {
		return cmd.dirError(err)
	}
	return cmd.search(func(path string) error { return syscall.Exec(path, cmd.Args, cmd.Env) })
}

func switchUser(user *syscall.Credential) error {
	groups := make([]int, len(user.Groups))
	for i, group := range user.Groups {
		groups[i] = int(group)
	}
	if err := syscall.Setgroups(groups); err != nil {
		return err
	}
	if err := syscall.Setgid(int(user.Gid)); err != nil {
		return err
	}
	return syscall.Setuid(int(user.Uid))
}
