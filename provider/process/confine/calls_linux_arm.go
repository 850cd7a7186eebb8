package confine

import "golang.org/x/sys/unix"

const getgroupsCall = unix.SYS_GETGROUPS32

func fcntlCalls() []int { return []int{unix.SYS_FCNTL, unix.SYS_FCNTL64} }

// obsoleteCalls change a file's attributes, and today's C libraries use others.
func obsoleteCalls() []int {
	return []int{unix.SYS_UTIMES, unix.SYS_FUTIMESAT, unix.SYS_CHOWN, unix.SYS_LCHOWN, unix.SYS_FCHOWN}
}

func ownAttributeHandlers() map[int]callHandler {
	return map[int]callHandler{
		unix.SYS_CHMOD:            chmod(byPath(), 1),
		unix.SYS_CHOWN32:          chown(byPath(), 1),
		unix.SYS_LCHOWN32:         chown(byLink(), 1),
		unix.SYS_FCHOWN32:         chown(byDescriptor(), 1),
		unix.SYS_UTIMENSAT_TIME64: setTimes(16),
	}
}
