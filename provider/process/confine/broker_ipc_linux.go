package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// System V objects outlast their processes, and nothing in them says which pod made them.
// So the broker makes them, and notes each for the agent to remove.

func ipcHandlers() map[int]handler {
	return map[int]handler{unix.SYS_SHMGET: getIPC("shm", 2), unix.SYS_SEMGET: getIPC("sem", 2), unix.SYS_MSGGET: getIPC("msg", 1)}
}

// getIPC serves a call that takes a key first, and its flags last.
func getIPC(kind string, flags int) handler {
	return func(b *Broker, c *call) error {
		args := [3]uintptr{uintptr(c.args[0]), uintptr(c.args[1]), uintptr(c.args[2])}
		asked := args[flags]
		if b.ipcNotes == "" || c.intArg(0) != unix.IPC_PRIVATE && asked&unix.IPC_CREAT == 0 {
			return errProceed
		}
		args[flags] |= unix.IPC_EXCL
		id, _, errno := unix.Syscall(uintptr(c.number), args[0], args[1], args[2])
		switch {
		case errors.Is(errno, unix.EEXIST) && asked&unix.IPC_EXCL == 0:
			return errProceed
		case errno != 0:
			return errno
		}
		c.result = int64(id)
		// A note for each of the kernel's slots bounds their number, however many objects come and go.
		const slots = 1 << 15
		_ = os.WriteFile(filepath.Join(b.ipcNotes, fmt.Sprint(kind, "-", id%slots)), fmt.Append(nil, id), 0o600)
		return nil
	}
}
