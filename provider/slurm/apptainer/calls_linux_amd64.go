package apptainer

import "golang.org/x/sys/unix"

func chownCalls() []int {
	return []int{unix.SYS_CHOWN, unix.SYS_LCHOWN, unix.SYS_FCHOWN, unix.SYS_FCHOWNAT}
}
