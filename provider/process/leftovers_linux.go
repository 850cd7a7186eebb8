package process

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// removeIPC removes the chosen ones of the System V objects that a user made.
func removeIPC(creator uint32, chosen func(ipcObject) bool) error {
	return errors.Join(
		removeIPCKind("shm", creator, chosen, func(id uintptr) unix.Errno { return errno(unix.Syscall(unix.SYS_SHMCTL, id, unix.IPC_RMID, 0)) }),
		removeIPCKind("msg", creator, chosen, func(id uintptr) unix.Errno { return errno(unix.Syscall(unix.SYS_MSGCTL, id, unix.IPC_RMID, 0)) }),
		removeIPCKind("sem", creator, chosen, func(id uintptr) unix.Errno { return errno(unix.Syscall(unix.SYS_SEMCTL, id, 0, unix.IPC_RMID)) }),
	)
}

func errno(_, _ uintptr, err unix.Errno) unix.Errno { return err }

func removeIPCKind(kind string, creator uint32, chosen func(ipcObject) bool, remove func(id uintptr) unix.Errno) error {
	text, err := os.ReadFile("/proc/sysvipc/" + kind)
	header, rows, _ := strings.Cut(string(text), "\n")
	column := slices.Index(strings.Fields(header), "cuid")
	if column < 1 {
		return ignore(fs.ErrNotExist, err)
	}
	for row := range strings.Lines(rows) {
		fields := strings.Fields(row)
		if len(fields) <= column || fields[column] != strconv.FormatUint(uint64(creator), 10) || !chosen(ipcObject{kind, fields[1]}) {
			continue
		}
		if id, parseErr := strconv.ParseUint(fields[1], 10, 31); parseErr == nil {
			if failure := remove(uintptr(id)); failure != 0 {
				err = os.NewSyscallError(kind+"ctl", failure)
			}
		}
	}
	return err
}
